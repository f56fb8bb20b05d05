"""Seeded generators of irregular files. Each returns the bytes of a file and the arguments to read it with."""

import json
from datetime import datetime, timedelta

START = datetime(2026, 3, 1)
WORDS = ["open", "read", "close", "été", "x^2"]


def choose(rng, values):
    return values[rng.integers(len(values))]


def generate_times(rng, row_count, max_step_seconds=40):
    return [START + timedelta(seconds=int(each)) for each in rng.integers(max_step_seconds, size=row_count).cumsum()]


def generate_csv(rng, row_count):
    separator, line_end = choose(rng, ",;\t"), choose(rng, ["\n", "\r\n"])
    notes = [
        "",
        "plain",
        '"a,b;c"',
        '"say ""hi"""',
        '"two\nlines"',
        '"one\n\n2,3,4,5,6\nfive"',
        r'"say \"hi\" now"',
        ' "x"',
    ]
    notes += ['5" disk', '"x" and "y"'] * (separator != "\t")
    is_day_first = rng.random() < 0.4
    times = generate_times(rng, row_count, 2 * 13 * 86_400 // row_count + 500 if is_day_first else 40)
    times[-1] = max(times[-1], START + timedelta(days=13)) if is_day_first else times[-1]
    header = separator.join(["event", "time", "user", "note"])
    lines = [*choose(rng, [[], ["Export of March", ""]]), header]
    for index, time in enumerate(times):
        event = choose(rng, [*WORDS, '"open"', ' "read"', ""]) if index > 2 else WORDS[index]
        cells = [event, f"{time:%d/%m/%Y %H:%M:%S}" if is_day_first else str(time), f"u{index // 9}"]
        cells += [choose(rng, notes)] if index > 2 and rng.random() < 0.3 else ["plain"] * (rng.random() < 0.95)
        lines += [separator.join(cells), *([choose(rng, ["", separator * 3, header])] * (rng.random() < 0.05))]
    text = line_end.join(lines) + choose(rng, ["", line_end, line_end * 3])
    return text.encode(choose(rng, ["utf-8", "utf-8", "utf-8-sig", "utf-16"])), {"case": choose(rng, [None, "user"])}


def generate_single_column(rng, row_count):
    cells = [choose(rng, [*WORDS, "", "", '"a\nb"']) for _ in range(row_count)]
    return "\n".join(["event", "open", *cells, ""]).encode(), {}


def generate_jsonl(rng, row_count):
    gap_start, lines = rng.integers(row_count // 2), []
    for index, time in enumerate(generate_times(rng, row_count)):
        value = choose(rng, [*WORDS, 7, 7.0, True])
        record = choose(rng, [{"log.action": value}, {"log": {"action": value, "tags": [1]}}])
        record = {"heartbeat": index} if gap_start <= index < gap_start + row_count // 4 else record
        lines.append(json.dumps({"time": str(time), **record}))
        lines += choose(rng, [["Traceback (most recent call last):", '  File "a.py"'], ["Killed"], [""]]) * (
            rng.random() < 0.05
        )
    return "\n".join(lines).encode(), {"event": "log.action"}


def generate_free_text(rng, row_count):
    """Six message types, whose values start to vary only in the second half."""
    messages = [f"{verb} job {{}} on the {noun}" for verb in ("started", "stopped") for noun in ("disk", "bus", "net")]
    rows = [choose(rng, messages).format(index if 2 * index > row_count else "x") for index in range(row_count)]
    return "".join(f"{index},{row}\n" for index, row in enumerate(["action", *rows])).replace(
        "0,", "n,", 1
    ).encode(), {}


def generate_log(rng, row_count):
    time_format = choose(rng, ["%Y-%m-%d %H:%M:%S", "%b %d %H:%M:%S host app[7]:", "%d/%m/%Y %H:%M:%S"])
    times = generate_times(rng, row_count, 2 * 13 * 86_400 // row_count)
    untimed_count = choose(rng, [0, 1, 12])  # From a second writer, which starts late.
    times[-1], lines = max(times[-1], START + timedelta(days=13)), []
    for index, time in enumerate(times):
        message = choose(rng, ["opened file {}", "sent {} bytes to peer", "job {} is done", "réglé en {} ms"])
        lines.append(f"{time:{time_format}} INFO " + message.format(rng.integers(999)))
        lines += ["\tat a.b(C.java:1)"] * int(choose(rng, [1, 3, 150]) * (rng.random() < 0.04))
        lines += ["worker heartbeat ok"] * int(untimed_count * (2 * index > row_count) * (rng.random() < 0.3))
    return "\n".join(lines).encode(), {}


def generate_mixed_precision_log(rng, row_count):
    lines = []
    for milliseconds in rng.integers(1, 150, row_count).cumsum().tolist():
        time = (START + timedelta(milliseconds=milliseconds)).isoformat(" ", "milliseconds")
        lines.append(choose(rng, [f"{time} INFO enqueued job 7", f"{time[:-4]} INFO started job 7"]))
    return "\n".join(lines).encode(), {}


def generate_symbols(rng, row_count):
    gaps = choose(rng, [["\n"] * 9 + ["\n\n", "\n \n\n"], [" "] * 30 + ["\n", "\n\n"], [", "] * 9 + ["\n"]])
    return "".join(choose(rng, WORDS) + choose(rng, gaps) for _ in range(3 * row_count)).encode(), {"format": "lines"}


def generate_characters(rng, row_count):
    lines = ["".join(rng.choice(list("abcé"), rng.integers(20, 200))) for _ in range(row_count // 10)]
    return "\n".join(lines).encode(), {}


GENERATORS = {
    "table.csv": generate_csv,
    "column.csv": generate_single_column,
    "records.jsonl": generate_jsonl,
    "messages.csv": generate_free_text,
    "app.log": generate_log,
    "worker.log": generate_mixed_precision_log,
    "symbols.txt": generate_symbols,
    "characters.txt": generate_characters,
}
