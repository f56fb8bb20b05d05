"""Generated logs with known sessions: workflows, service logs, access logs and noise."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

START_TIME = datetime(2026, 3, 2, 9)
TIME_KINDS = "none", "random", "bursty", "tied"
ID_KINDS = "request", "changing", "thread", "pid", "none"


def generate_workflow(seed, rows=4000, open_count=5, start_count=1):
    """Return sessions of a random ten-step process with skips and loops, as a frame of `time`, `event` and `case`.

    They begin at any of the first `start_count` steps, which therefore also occur within sessions.
    """
    rng, events = np.random.default_rng(seed), []
    choices = [([step + 1, min(step + 2, 9), rng.integers(1, 9)], rng.dirichlet([3, 1, 1])) for step in range(9)]
    paths = []
    while sum(map(len, paths)) < rows:
        paths.append(path := [int(rng.integers(start_count))])
        while path[-1] != 9:
            path.append(int(rng.choice(choices[path[-1]][0], p=choices[path[-1]][1])))
    length = np.mean([len(path) - 1 for path in paths])
    for case, start in enumerate(rng.exponential(length / open_count, len(paths)).cumsum()):
        times = start + np.concatenate([[0], rng.exponential(1, len(paths[case]) - 1).cumsum()])
        events += [(60 * time, step, case) for time, step in zip(times, paths[case], strict=True)]
    return pl.DataFrame(sorted(events), ["time", "event", "case"], orient="row")


def generate_noise(seed, rows, symbol_count, time_kind):
    """Return independent symbols of unequal frequencies, and their times by one of `TIME_KINDS`."""
    rng = np.random.default_rng(seed)
    codes = rng.choice(symbol_count, rows, p=rng.dirichlet([2] * symbol_count))
    gaps = rng.lognormal(0, 3, rows) if time_kind == "bursty" else rng.exponential(60, rows)
    if time_kind == "tied":
        gaps *= rng.random(rows) < 0.1
    return codes, None if time_kind == "none" else gaps.cumsum()


def generate_service_log(seed, id_kind, session_count=300, open_count=4.0, heartbeat_count=0):
    """Return the lines of a service's log and the session of each.

    Every line of a session names its user, who is only context. By `id_kind`, it also has a unique request id; an id
    that changes to a job's; a thread of a pool; a pid that wraps around; or none. Heartbeats belong to no session.
    """
    rng, rows, idle_times = np.random.default_rng(seed), [], np.zeros(16)
    for session, time in enumerate(rng.exponential(0.4 / open_count, session_count).cumsum()):
        user, request, job = f"u{rng.integers(1000, 1030)}", rng.bytes(8).hex(), rng.bytes(6).hex()
        middle = [["cache lookup hit"], ["cache lookup missed", "loaded the row from the database"]][rng.integers(2)]
        messages = ["accepted a request", *middle, "queued some work", "work has been picked up", "reply was sent"]
        thread = int(idle_times.argmin())
        for step, message in enumerate(messages):
            time += rng.exponential(0.1) * (step > 0)
            is_job = step >= len(messages) - 2
            link = f" job_id={job}" * (step == len(messages) - 3)
            header = {"thread": f"INFO [pool-{thread}]", "pid": f"box shop[{300 + session % 61}]:"}.get(id_kind, "INFO")
            suffix = {"request": f" request_id={request}"}.get(id_kind, "")
            if id_kind == "changing":
                suffix = f" task={job}" if is_job else f" request_id={request}{link}"
            rows.append((time, f"{header} {message} user={user}{suffix}", session))
        idle_times[thread] = time
    end = max(rows)[0]
    rows += [(time, "INFO health check passed", -2 - i) for i, time in enumerate(rng.uniform(0, end, heartbeat_count))]
    return format_rows(sorted(rows))


def generate_access_log(seed, visit_count=300, proxy_fraction=0.3):
    """Return the lines of an access log in the combined format, and the visit of each.

    `proxy_fraction` of the visits come through one of two addresses, with one of three user agents.
    """
    rng, rows = np.random.default_rng(seed), []
    pages = [f"/{section}/{name}.html" for section in ("docs", "blog", "shop") for name in "abcdefghijklmnopqrst"]
    for visit, time in enumerate(rng.exponential(120, visit_count).cumsum()):
        is_proxied = rng.random() < proxy_fraction
        address = f"192.0.2.{rng.integers(2)}" if is_proxied else f"198.18.{visit // 250}.{visit % 250}"
        agent, referrer = f"Browser/{rng.integers(3)}.0", ["-", "https://search.example.org/"][rng.integers(2)]
        for page in rng.choice(pages, rng.geometric(0.2)):
            for path, source in (page, referrer), ("/style.css", f"https://example.com{page}"):
                request = f'"GET {path} HTTP/1.1" 200 {rng.integers(9000)} "{source}" "{agent}"'
                rows.append((time := time + 0.2, address, request, visit))
            time, referrer = time + rng.exponential(60), f"https://example.com{page}"
    rows.sort()
    times = [f"{START_TIME + timedelta(seconds=row[0]):%d/%b/%Y:%H:%M:%S} +0000" for row in rows]
    return [f"{row[1]} - - [{time}] {row[2]}" for time, row in zip(times, rows, strict=True)], [row[3] for row in rows]


def generate_pool_log(seed, dispatch, slow_step=2, has_users=False, thread_count=8, session_count=600):
    """Return the lines of a window of a thread pool's log, and the session of each.

    `dispatch` is `busy` for a pool that is never idle. Otherwise requests arrive at random, and go to the thread that
    has been idle longest (`queue`), or shortest (`stack`). The gap before `slow_step` is the longest of a session.
    """
    rng, rows, idle_times, arrival = np.random.default_rng(seed), [], np.zeros(thread_count), 0.0
    messages = ["accepted a request", "sent the query", "rows have arrived", "page is rendered", "reply was sent"]
    for session in range(session_count):
        arrival += 0 if dispatch == "busy" else rng.exponential(3 / thread_count)
        idle_threads = np.flatnonzero(idle_times <= arrival)
        is_stack = dispatch == "stack" and len(idle_threads)
        thread = idle_threads[idle_times[idle_threads].argmax()] if is_stack else idle_times.argmin()
        time, user = max(arrival, idle_times[thread]), f" user=u{rng.integers(1000, 1030)}" * has_users
        for step, message in enumerate(messages):
            time += rng.exponential(1 if step == slow_step else 0.02)
            rows.append((time, f"INFO [pool-{thread}] {message}{user}", session))
        idle_times[thread] = time
    return format_rows(sorted(rows)[200:-200])


def generate_package_log(seed, version_count=60):
    """Return the lines of a package manager's log and the package of each. Several packages share each version."""
    rng, rows = np.random.default_rng(seed), []
    for version in range(version_count):
        for index in range(rng.integers(1, 5)):
            name = "".join(rng.choice(list("ghijklmnop"), 8)) + rng.choice(["", "7", "-x2"])
            package = len(rows)
            steps = ["install", "status unpacking", "status unpacked", "configure", "status configuring", "status done"]
            for step, message in enumerate(steps):
                rows.append(
                    (package + step + 100 * (step > 2) + index / 10, f"{message} {name}:all 2.{version}-1", package)
                )
    return format_rows(sorted(rows))


def format_rows(rows):
    """Return the timestamped line and the session of each of `rows`: seconds, text and session."""
    times = [(START_TIME + timedelta(seconds=time)).isoformat(timespec="milliseconds") for time, _, _ in rows]
    return [f"{time} {text}" for time, (_, text, _) in zip(times, rows, strict=True)], [row[2] for row in rows]
