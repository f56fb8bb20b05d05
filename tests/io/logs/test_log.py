import numpy as np
import pytest

from benchmarks.templates import compute_grouping_accuracy
from unbraid import Events, InputError, read, write
from unbraid.io.logs.entries import match_lines

LAYOUTS = [
    ("2026-03-14 15:09:26,000 INFO [pool-1 thread 3] org.shop.db.Pool: Took 3 ms", "db.Pool: Took <*>"),
    ("2026-03-14 15:09:26,000 - shop.db - WARNING - Lost 192.0.2.1:80", "shop.db: WARNING Lost <*>"),
    ("2026-03-14T16:09:26+01:00  INFO 44 --- [   main] o.s.Server  : On port 80", "s.Server: On port <*>"),
    ("[Sat Mar 14 15:09:26 2026] [error] [client 192.0.2.1] No file: /srv/a", "ERROR No file: <*>"),
    ("Mar 14 15:09:26 gate sshd[81]: Closed by a.example.com", "sshd: Closed by <*>"),
    ('192.0.2.1 - ann [14/Mar/2026:15:09:26 +0000] "GET /cart/7?x=1 HTTP/1.1" 200 5 "-"', "GET /cart/<*> 200"),
    ("03-14 15:09:26.000  170  239 W Window: Froze 0x1f", "Window: WARN Froze <*>"),
    ("I0314 15:09:26.000000   12 server.go:88] Serving 5 pods", "server.go: Serving <*> pods"),
    ("20260314-15:9:26:0|Steps|1001|Counted 7", "Steps: Counted <*>"),
    ("260314 150926 14 INFO dfs.Node: Got blk_-77", "dfs.Node: Got blk_<*>"),
    ("- 1773500966 R02-M1 2026-03-14-15.09.26.000000 R02-M1 RAS KERNEL INFO parity error", "KERNEL: parity error"),
    ("1773500966.000 job 3f2a9c1e-0000-4abc-8def-aaaaaaaaaaaa done", "job <*> done"),
    ('level=info msg="cart saved" ts=2026-03-14T15:09:26Z', 'msg="cart saved" ts=<*>'),
    ("web | \x1b[32m2026-03-14 15:09:26\x1b[0m INFO ready", "web: ready"),
    ("2026-03-14 15:09:26 INFO E12", "E12"),
]
TRACES = """2026-03-14 10:00:00 ERROR request 1 failed
java.io.IOException: closed at 2026-03-14 09:00:00
\tat shop.Cart.save(Cart.java:7)

2026-03-14 10:00:01 ERROR request 2 failed
Traceback (most recent call last):
  File "cart.py", line 7
cart.Missing: 'x'
2026-03-14 10:00:02 INFO done
"""


def read_templates(saved, messages):
    return read(saved("".join(f"2026-03-14 10:00:00 INFO {message}\n" for message in messages), "a.log")).symbols


@pytest.mark.parametrize(("line", "template"), LAYOUTS)
def test_line_gives_its_time_and_template(saved, line, template):
    events = read(saved(line + "\n", "output"))
    assert events.symbols == [template]
    assert str(events.times[0])[5:] == "03-14T15:09:26.000000"


def test_stack_trace_is_part_of_its_entry(saved):
    events = read(saved(TRACES, "a.log"))
    assert events.sequences() == [["ERROR request <*> failed", "ERROR request <*> failed", "done"]]
    assert events.lines.tolist() == [1, 5, 9]
    assert "\n".join(events.table()["text"]) + "\n" == TRACES


def test_names_and_lists_are_variables(saved):
    logins = [f"Failed password for {name} from 192.0.2.1" for name in ("root", "ann", "git", "test1")]
    others = ["mounted disk=left", "mounted disk=right", "freed b_1", "freed b_1, b_2", "freed b_1, b_2, b_3"]
    assert read_templates(saved, logins + others) == [
        "Failed password for <word> from <*>",
        "freed <*>",
        "mounted disk=<word>",
    ]


@pytest.mark.parametrize(
    "frame", ["order 7 {}", "the order was {} in 3 ms", "event={} id=4", "GET /{}/5", "user {} ok"]
)
def test_different_kinds_of_event_stay_apart(saved, frame):
    verbs = ["created", "paid", "packed", "shipped", "returned"]
    assert len(read_templates(saved, map(frame.format, verbs))) == len(verbs)


def test_saved_templates_are_used_unchanged_and_a_new_message_comes_last(saved):
    known = [f"2026-03-14 10:00:00 INFO login for user {name}" for name in ("ann", "bob")]
    training = read(saved("\n".join([*known, "2026-03-14 10:00:00 INFO job 5"]), "a.log"))
    new = ["2026-03-15 10:00:00 INFO " + message for message in ("a fire 1", "login for user eve", "job failed")]
    events = read(saved("\n".join(new), "b.txt"), like=training)
    assert events.symbols == [*training.symbols, "a fire <*>", "job failed"]
    assert events.codes.tolist() == [2, 1, 3]
    assert events.reading == training.reading
    batch = match_lines(["  tail of an earlier entry", *new], training.reading)
    assert (batch.lines.tolist(), batch.codes.tolist()) == ([1, 2, 3], [2, 1, 3])
    assert (batch.times.values == events.timestamps).all()
    assert len(match_lines([], training.reading).codes) == 0


def test_systems_in_one_file_get_their_own_layouts_and_one_clock(saved):
    forms = [
        "Mar 14 15:09:{:02} gate cron[5]: tick",
        "2026-03-14 15:09:{:02} INFO a: x",
        "2026-03-14 15:09:{:02} WARN b: y",
    ]
    forms += ["2026-03-14 15:09:{:02} [info] z", "26/03/14 15:09:{:02} INFO c: w"]
    events = read(saved("\n".join(forms[second % 5].format(second) for second in range(60)), "a.log"))
    assert (np.diff(events.timestamps) == 10**6).all()
    assert dict(zip(events.symbols, events.layouts.tolist(), strict=True)) == {
        "a: x": 0, "b: WARN y": 0, "c: w": 1, "cron: tick": 2, "z": 3,
    }  # fmt: skip


def test_clocks_that_disagree_do_not_reorder_the_file(saved):
    lines = [f"2005-01-01 10:00:{n:02} INFO old\n[2026-01-01 10:00:{n:02}] new\n" for n in range(20)]
    events = read(saved("".join(lines), "a.log"))
    assert (events.sequences(), events.timestamps) == ([["old", "new"] * 20], None)
    assert events.times[1] == np.datetime64("2026-01-01T10:00")


@pytest.mark.parametrize(
    "text",
    [
        "opened file 1\nclosed file 1\n",
        "03/04/2026 10:00:00 a\n03/04/2026 10:00:01 b\n",
        "2026-03-14 10:00:00 a\nb 5\n",
    ],
)
def test_times_are_not_guessed(saved, text):
    events = read(saved(text, "a.txt"))
    assert (events.reading.format, len(events), events.times) == ("log", 2, None)


def test_time_format_parses_an_unusual_timestamp(saved):
    events = read(saved("14h05 03~04~2026 opened 5\n", "a.log"), time_format="%Hh%M %d~%m~%Y")
    assert (events.symbols, events.times[0]) == (["opened <*>"], np.datetime64("2026-04-03T14:05"))


def test_interleaved_real_logs_are_grouped_correctly(real_data, saved):
    logs = sorted((real_data / "rawlogs").glob("*.log"))
    lines = [iter(log.read_text().splitlines()) for log in logs]
    truths = [iter(log.with_suffix(".truth.txt").read_text().split()) for log in logs]
    systems = np.random.default_rng(0).permutation(np.repeat(np.arange(len(logs)), 2000)).tolist()
    events = read(saved("\n".join(next(lines[system]) for system in systems), "interleaved.log"))
    assert (
        compute_grouping_accuracy(events.codes.tolist(), [(system, next(truths[system])) for system in systems]) > 0.95
    )
    assert compute_grouping_accuracy(events.layouts[events.codes].tolist(), systems) == 1
    assert not np.isnat(events.times).any()


def test_windows_line_ends_and_joined_files_change_nothing(saved):
    clean, joined = (
        read(saved(TRACES * 2, "a.log")),
        read(saved(TRACES.replace("\n", "\r\n").encode("utf-8-sig") * 2, "b.log")),
    )
    assert joined.to_frame().equals(clean.to_frame())


def test_two_words_that_vary_at_once_are_found(saved):
    names = [first + second + "x" for first in "gklmn" for second in "pqrs"]
    messages = [f"{name} uploaded {name[::-1]} to the shared drive" for name in names]
    assert read_templates(saved, messages) == ["<word> uploaded <word> to the shared drive"]


def test_id_of_many_parts_is_one_value(saved):
    assert read_templates(saved, ["read package Fix_7~amd64~~6.1", "read package Base~neutral~en-US~11"]) == [
        "read package <*>"
    ]


def test_untimed_writer_gives_events_and_a_clause_continues_its_message(saved):
    rng = np.random.default_rng(0)
    timed = [f"2026-03-14 10:00:00 INFO {word} 5" for word in rng.choice(["opened", "closed", "query"], 300)]
    foreign_lines = [line + "\ntick of the watchdog" * (row % 15 == 0) for row, line in enumerate(timed)]
    assert len(read(saved("\n".join(foreign_lines), "a.log"))) == 320
    continued_lines = [line + "\nfrom orders" * ("query" in line and row % 4 == 0) for row, line in enumerate(timed)]
    assert len(read(saved("\n".join(continued_lines), "a.log"))) == 300


def test_long_message_is_one_template_whichever_program_writes_it(saved):
    messages = ["su: lease ended for user ann", "su: lease ended for user bob", "cron: lease ended for user eve"]
    messages += ["su: started", "cron: started", "su: no such account here", "Sent: all of the mail"]
    assert read_templates(saved, [*messages, "Received: all of the mail"]) == [
        "<word>: lease ended for user <word>",
        "Received: all of the mail",
        "Sent: all of the mail",
        "cron: started",
        "su: no such account here",
        "su: started",
    ]


def test_request_keeps_its_status(saved):
    line = '192.0.2.1 - - [14/Mar/2026:15:09:26 +0000] "GET /cart/{0} HTTP/1.1" {0} 5\n'
    events = read(saved("".join(map(line.format, [200, 404, 200])), "a.log"))
    assert events.sequences() == [["GET /cart/<*> 200", "GET /cart/<*> 404", "GET /cart/<*> 200"]]


def test_user_template_takes_precedence_and_is_saved(saved):
    lines = ["app: exit code 0", "app: exit code 3", "app: hi ann", "app: hi bob lee", "db: up 1", "db: up 2 days"]
    path = saved("".join(f"2026-03-14 10:00:00 INFO {line}\n" for line in lines), "a.log")
    overrides = ["exit code 0", "hi <*>", "db: up <*>"]
    events = read(path, template=overrides)
    assert events.sequences() == [
        [overrides[0], "app: exit code <*>", overrides[1], overrides[1], overrides[2], overrides[2]]
    ]
    assert read(path, like=events).sequences() == events.sequences()
    with pytest.raises(InputError, match="No line fits"):
        read(path, template="bye <*>")


def test_table_of_templates_reads_like_the_log_that_they_came_from(saved, tmp_path):
    log = read(saved("".join(line + "\n" for line, _ in LAYOUTS[:2] + LAYOUTS[4:6]), "a.log"))
    write(log, tmp_path / "out.csv")
    write(Events.from_codes(log.codes, log.symbols), tmp_path / "simulated.csv")
    for name in "out.csv", "simulated.csv":
        assert read(tmp_path / name, like=log).sequences() == log.sequences()


def test_truncated_character_corrupts_no_other(saved):
    events = read(saved("10:00:00 größe geändert\n10:00:01 naïve ".encode() + b"\xc3\n", "a.log"))
    assert events.symbols[0] == "größe geändert"
