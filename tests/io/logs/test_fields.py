import json

import numpy as np
import pytest

from unbraid import InputError, read
from unbraid.io.logs.entries import match_lines
from unbraid.io.logs.fields import find_slots
from unbraid.io.logs.kernels import BYTE_CLASSES, tokenize_lines

LOG = """2026-03-14 10:00:00 INFO [w-1] opened request_id=a7 for user ann
2026-03-14 10:00:01 INFO [w-2] opened request_id=b9 for user bob
2026-03-14 10:00:02 WARN [w-1] closed request_id=a7
\tat trace request_id=zz
2026-03-14 10:00:03 INFO [w-2] idle
"""
ACCESS = 'host.example - ann [14/Mar/2026:15:09:26 +0000] "GET /items/42?q=1 HTTP/1.1" 404 5 "/a b" "curl/8 (x)" 0.125'
EXAMPLES = {
    "Mar 14 15:09:26 gate sshd[81]: Closed [5]: now": {"pid": "81", "process": "81", "host": "gate", "service": "sshd"},
    "2026-03-14T16:09:26+01:00  INFO 44 --- [   main] o.s.Server : On": {"pid": "44", "thread": "main"},
    "260314 150926 14 INFO dfs.Node: Got blk_-77.": {"pid": "14", "blk": "blk_-77", "logger": "dfs.Node"},
    "03-14 15:09:26.000  170  239 W Window: Froze": {"thread": "239", "level": "WARN"},
    "2026-03-14 10:00:00.587 UTC [100] LOG:  statement: BEGIN": {"pid": "100"},
    "[Sat Mar 14 15:09:26 2026] [error] [client 192.0.2.1] No": {"ip": "192.0.2.1", "level": "ERROR"},
    "10:00:00 [req-3ea4-9e2d 7] [instance: b900-cd1d] up": {"req": "req-3ea4-9e2d", "instance": "b900-cd1d"},
    'level=info subuser=x user="ann lee" decision=failed': {"user": "ann lee", "decision": "failed"},
    '10:00:00 sent {"id": 12, "to": "b"}': {"id": "12", "to": "b"},
    "10:00:00 Order #5512 exited with code 137": {"order": "5512", "code": "137"},
    "10:00:00 copy src: /192.0.2.1:80 to 192.0.2.2:81": {"src": "192.0.2.1", "src_port": "80", "port": "81"},
    "10:00:00 moved a7 to b9": {r"to (\w+)": "b9", r"(?<=moved )\w+": "a7"},
    "10:00:00 订单177已创建，耗时567ms": {"订单": "177", "duration": "567ms"},  # noqa: RUF001
    ACCESS: {"ip": "host.example", "path": "/items/42", "items": "42", "status": "404", "user_agent": "curl/8 (x)"},
}


@pytest.fixture
def read_lines(saved):
    return lambda lines, **options: read(saved("\n".join(lines), "a.log"), **options)


@pytest.mark.parametrize("line", EXAMPLES)
def test_fields_are_found_where_loggers_put_them(read_lines, line):
    events = read_lines([line])
    assert {name: events.column(name).item() for name in EXAMPLES[line]} == EXAMPLES[line]


def test_vectorised_extraction_equals_parsing_each_line_alone(read_lines):
    rng = np.random.default_rng(0)
    frames = ["got blk_{0} from 10.0.{1}.1:{0} in {1}.5 ms", "user=é{0} saw /a/{1}/b{0}", "job {0:x} of {2} at -{1}"]
    words = ["ann", "bob", "x7", "José", "a.b"]
    lines = [rng.choice(frames).format(*10 ** rng.integers(7, size=2) + 11, rng.choice(words)) for _ in range(200)]
    events = read_lines(lines)
    found = {
        (row, name, value)
        for name, each in events.extract_fields().items()
        for row, value in zip(each.rows, each.values, strict=True)
    }
    expected = set()
    for row, line in enumerate(map(str.encode, lines)):
        boundaries, offsets = np.empty(2 * len(line) + 1, np.uint16), np.empty(2, np.int64)
        spans = np.array([[0, 0, 0, len(line)]])
        tokenize_lines(np.frombuffer(line, np.uint8), BYTE_CLASSES, spans, np.zeros(1, np.int64), boundaries, offsets)
        edges = boundaries[: offsets[1]].tolist()
        for name, first, before, last, after in find_slots(line, (0, 0), edges, events.symbols[events.codes[row]]):
            expected.add((row, name, line[edges[first] + before : edges[last] + after].decode()))
    assert found == expected
    assert len(found) > 2 * len(lines)


@pytest.mark.parametrize(
    ("text", "name", "number", "unit"),
    [
        ("took 12 ms", "duration", 0.012, "seconds"),
        ("done duration_ms=250", "duration_ms", 0.25, "seconds"),
        ("done in 0:01:00.5", "duration", 60.5, "seconds"),
        ("done elapsed=1m2.5s", "elapsed", 62.5, "seconds"),
        ("wrote 2 KiB", "size", 2048, "bytes"),
        ("load is -1.5", "value", -1.5, None),
    ],
)
def test_numbers_are_converted_to_their_unit(read_lines, text, name, number, unit):
    field = read_lines([f"10:00:00 {text}"]).extract_fields()[name]
    assert (field.numbers.tolist(), field.unit, field.kind) == (pytest.approx([number]), unit, "number")


@pytest.mark.parametrize("is_json", [False, True])
def test_one_field_spans_templates_and_has_a_kind(saved, is_json):
    records = [
        {"service": "api", "msg": f"{verb} cart {index} with {(index * 7 + len(verb)) % 31} items", "status": 200}
        for index in range(30)
        for verb in ("opened", "paid for")
    ]
    lines = (json.dumps(each) if is_json else "{service}-1 | {msg} status={status}".format(**each) for each in records)
    events = read(saved("\n".join(lines), "a.log"))
    rows = {name: rest for name, *rest, _ in events.list_fields().iter_rows()}
    assert rows["service"] == ["writer", 1, 60]
    assert rows["cart"] == ["identifier", 30, 60]
    assert rows["status"] == ["category", 1, 60]
    slots = list(events.extract_fields(["cart", "absent"])["cart"].split_by(events.codes).values())
    assert [each.rows[:2].tolist() for each in slots] == [[0, 2], [1, 3]]
    assert (slots[0].hashes == slots[1].hashes).all()
    assert events.drop_leading_rows(57).column("cart").to_list() == ["28", "29", "29"]
    assert events.drop_leading_rows(57).extract_fields()["cart"].rows.tolist() == [0, 1, 2]


def test_plain_event_table_has_no_fields(saved):
    assert read(saved("event,case\na,1\nb,1\n")).list_fields().is_empty()
    assert read(saved('{"event":"a","case":1}\n', "a.jsonl")).extract_fields() == {}


def test_credentials_are_not_fields(read_lines):
    assert set(read_lines(["10:00:00 login user=ann password=" + "hunter2"]).extract_fields()) == {"user"}


@pytest.mark.parametrize("case", ["request_id", r"request_id=(\w+)"])
def test_field_gives_cases_in_a_file_and_in_live_lines(read_lines, case):
    events = read_lines([LOG], case=case)
    assert (events.cases, list(map(len, events.sequences()))) == (["a7", "b9", ""], [2, 1, 1])
    assert match_lines(LOG.splitlines(), events.reading).field(case).to_list() == ["a7", "b9", "a7", None]


def test_fields_are_columns(read_lines):
    events = read_lines([LOG])
    assert events.table()["thread", "request_id"].row(1) == ("w-2", "b9")
    assert events.column("user").to_list() == ["ann", "bob", None, None]


@pytest.mark.parametrize(("case", "message"), [("basket", "found: .*'request_id'"), ("(a", "regular expression")])
def test_case_that_no_line_has_is_an_error(read_lines, case, message):
    with pytest.raises(InputError, match=message):
        read_lines([LOG], case=case)
