import json

import pytest

from benchmarks import stack
from unbraid import read
from unbraid.io import write_parts

INNER_LINES = [
    "2026-03-14 10:00:00,120 INFO shop.Cart: opened cart 7 request_id=a71f03",
    '192.0.2.1 - - [14/Mar/2026:10:00:01 +0000] "GET /pay/7 HTTP/1.1" 500 2 "-" "curl/8"',
    "2026-03-14 10:00:02,120 ERROR shop.Cart: save failed",
    "java.io.IOException: closed",
    "\tat shop.Cart.save(Cart.java:7)",
    '{"level":"info","time":"2026-03-14T10:00:03Z","msg":"request finished in 3 ms","status":200}',
    "Killed",
]
INNER_TEMPLATES = [
    "shop.Cart: opened cart <*> request_id=<*>",
    "GET /pay/<*> 500",
    "shop.Cart: ERROR save failed",
    "request finished in <*>",
    "Killed",
]
NANOSECONDS = "2026-03-14T11:00:00.123456789Z"
MICROSECONDS = 1773486000123456


def format_otlp(*records):
    attributes = [{"key": "service.name", "value": {"stringValue": "api"}}]
    scope = {"scope": {"name": "shop"}, "schemaUrl": "https://example.com/1", "logRecords": records}
    return json.dumps({"resourceLogs": [{"resource": {"attributes": attributes}, "scopeLogs": [scope]}]})


ENVELOPES = {
    "compose": lambda line: f"api-1  | {NANOSECONDS} {line}",
    "compose_v1": lambda line: f"\x1b[36mapi_1  |\x1b[0m {NANOSECONDS} {line}",
    "swarm": lambda line: f"{NANOSECONDS} api.2.k3j9x0q1w8e7@node1    | {line}",
    "json_file": lambda line: json.dumps(
        {"log": line + "\n", "stream": "stdout", "attrs": {"tag": "api"}, "time": NANOSECONDS}
    ),
    "kubectl": lambda line: f"[pod/api-7d9c6b5f4-x2k8p/app] {NANOSECONDS} {line}",
    "rfc5424": lambda line: f'<30>1 2026-03-14T12:00:00.123456+01:00 node1 api 7 ID1 [a@1 k="\\]x"][b] \ufeff{line}',
    "rfc3164": lambda line: f"<30>Mar 14 11:00:00.123456 node1 api: {line}",
    "journal": lambda line: f"2026-03-14T11:00:00.123456+0000 node1 api[7]: {line}",
    "journal_json": lambda line: json.dumps(
        {"__REALTIME_TIMESTAMP": str(MICROSECONDS), "_SYSTEMD_UNIT": "api@2.service", "MESSAGE": list(line.encode())}
    ),
    "otlp": lambda line: format_otlp({"observedTimeUnixNano": str(1000 * MICROSECONDS), "body": {"stringValue": line}}),
}


@pytest.fixture
def read_lines(saved):
    return lambda lines, **options: read(saved("".join(line + "\n" for line in lines), "output"), **options)


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_inner_lines_are_read_as_without_the_envelope(read_lines, envelope):
    lines = list(map(ENVELOPES[envelope], INNER_LINES))
    events = read_lines(lines)
    assert events.sequences() == [[f"api: {template}" for template in INNER_TEMPLATES]]
    assert events.lines.tolist() == [1, 2, 3, 6, 7]
    assert set(events.timestamps) == {MICROSECONDS}
    assert events.column("service").to_list() == events.writers == ["api"] * 5
    assert events.column("status").to_list() == [None, "500", None, "200", None]
    assert events.find_errors().tolist() == [False, True, True, False, True]
    assert events.get_texts([2]).to_list() == [INNER_LINES[2]]
    assert events.get_texts([2], whole=True).item().count("\n") == 2


@pytest.mark.parametrize("prefix", ["", f"{NANOSECONDS} ", f"{NANOSECONDS} stderr F "])
def test_envelope_without_a_service_adds_nothing_to_the_template(read_lines, prefix):
    assert read_lines(prefix + line for line in INNER_LINES).sequences() == [INNER_TEMPLATES]


def test_trace_continues_the_entry_of_its_own_service(read_lines):
    lines = ["api-1 | ERROR save failed", "db-1  | INFO tick", "api-1 | Traceback (most recent call last):"]
    lines += ["api-2 | INFO tick", 'api-1 |   File "a.py", line 1', "api-1 | shop.Missing: 7", "db-1  | INFO tick"]
    events = read_lines(lines)
    assert events.sequences() == [["api: ERROR save failed", "db: tick", "api: tick", "db: tick"]]
    assert events.column("text")[0].split("\n") == [lines[index] for index in (0, 2, 4, 5)]


def test_partial_lines_are_joined(read_lines):
    parts = ['stdout P {"msg":"cart', "stderr F disk full", 'stdout F  saved","n":7}']
    events = read_lines(f"{NANOSECONDS} {part}" for part in parts)
    assert events.sequences() == [["cart saved", "disk full"]]
    assert events.column("stream").to_list() == ["stdout", "stderr"]
    docker = [json.dumps({"log": text, "stream": "stdout"}) for text in ("got " + "7" * 16380, "7 rows\n", "done\n")]
    assert read_lines(docker).sequences() == [["got <*>", "done"]]


def test_syslog_gives_host_pid_level_and_structured_data(read_lines):
    lines = ['<27>1 2026-03-14T15:09:26Z alpha sshd 101 - [origin zone="east"] closed', "<30>1 - - - - - -"]
    events = read_lines([lines[0], "<30>1 2026-03-14T15:09:27Z beta sshd - - - closed", lines[1]])
    assert events.sequences() == [["sshd: ERROR closed", "sshd: closed"]]
    fields = [events.column(name).to_list() for name in ("host", "pid", "level", "zone")]
    assert fields == [["alpha", "beta"], ["101", None], ["ERROR", "INFO"], ["east", None]]


def test_otlp_request_gives_an_event_for_each_record(read_lines):
    attributes = [{"key": "order", "value": {"intValue": "7"}}]
    first = {"timeUnixNano": "1773500966000000000", "body": {"stringValue": "paid"}, "attributes": attributes}
    second = {
        "timeUnixNano": 1773500967000000000,
        "body": {"stringValue": "lost"},
        "severityNumber": 18,
        "traceId": "ab",
    }
    events = read_lines([format_otlp(first, second)] * 2)
    assert events.to_frame()["event"].to_list() == ["api: paid", "api: ERROR lost"] * 2
    assert events.lines.tolist() == [1, 1, 2, 2]
    assert (events.column("order")[0], events.column("trace_id")[1]) == ("7", "ab")


def test_otlp_ids_bodies_and_attributes_follow_the_specification(read_lines):
    body = {"kvlistValue": {"values": [{"key": "message", "value": {"stringValue": "saved"}}]}}
    records = [
        {"body": {"unknown": 1, "stringValue": "paid"}, "traceId": "5B8E"},
        {"body": {"stringValue": "\nsent"}, "traceId": "0000"},
        {"body": body, "traceId": "5b8e", "attributes": [{"key": "order", "value": {"intValue": 9}}]},
    ]
    events = read_lines([format_otlp(*records)])
    assert events.sequences() == [["api: paid", "api: sent", "api: saved"]]
    assert events.column("trace_id").to_list() == ["5b8e", None, "5b8e"]
    assert events.column("order").to_list() == [None, None, "9"]
    assert json.loads(events.column("text")[0]) == json.loads(format_otlp(records[0]))


@pytest.mark.parametrize(
    "entry",
    [
        "Sat 2026-03-14 11:00:00 UTC node1 api[7]: disk full\n" + " " * 30 + "on the second line",
        "[  12.000100] node1 api[7]: disk full",
        "__CURSOR=s=1\n__REALTIME_TIMESTAMP=1773486000123456\nSYSLOG_IDENTIFIER=api\nMESSAGE=disk full\n",
        '{\n\t"__REALTIME_TIMESTAMP" : "1773486000123456",\n\t"_COMM" : "api",\n\t"MESSAGE" : "disk full"\n}',
    ],
)
def test_other_output_modes_of_journalctl(read_lines, entry):
    events = read_lines([entry] * 3)
    assert (events.sequences(), events.timed) == ([["api: disk full"] * 3], True)


def test_journal_notices_are_counted_and_are_no_events(read_lines):
    events = read_lines(["-- Boot 0a1b --", *["2026-03-14T11:00:00+0000 node1 api[7]: up"] * 2])
    assert (len(events), events.notes) == (2, ("1 lines describe the log itself, and are not events.",))


def test_code_fence_and_trailing_commas_change_nothing(read_lines):
    line = ENVELOPES["json_file"]("disk full")
    assert read_lines(["```json", line + ",", line + ",", line, "```"]).sequences() == [["api: disk full"] * 3]


def test_leading_id_of_a_syslog_message_is_not_an_epoch(read_lines):
    events = read_lines(f"May  4 09:00:02 mx1 qmgr[900]: {key}: removed" for key in ("CDD8F16ADF", "1773500966"))
    assert events.symbols == ["qmgr: <*>: removed"]
    assert events.column("id").to_list() == ["CDD8F16ADF", "1773500966"]


@pytest.mark.parametrize("year", ["", "2026"])
def test_klog_level_is_part_of_the_template(read_lines, year):
    events = read_lines(f"{level}{year}1025 00:15:15.525108       1 main.go:20] sync finished" for level in "IE")
    assert events.sequences() == [["main.go: sync finished", "main.go: ERROR sync finished"]]
    assert events.column("level").to_list() == ["INFO", "ERROR"]


@pytest.mark.parametrize(
    ("text", "template", "level"),
    [
        ("WRN example.com/a/v3/pkg/pool.go:25 > pool is full", "pool.go: WARN pool is full", "WARN"),
        ("FTL pool is full", "FATAL pool is full", "FATAL"),
        ("TRC pool is full", "pool is full", "TRACE"),
        ("E | server/api: pool is full", "server/api: ERROR pool is full", "ERROR"),
        ("N | server/api: pool is full", "server/api: pool is full", "NOTICE"),
    ],
)
def test_abbreviated_levels_of_go_loggers(read_lines, text, template, level):
    events = read_lines([f"2026-03-14 10:00:00.120000 {text}"] * 2)
    assert (events.symbols, events.column("level")[0]) == ([template], level)


def test_relative_paths_are_values(read_lines):
    paths = ["src/a.py", "docs/guide/b.md"]
    events = read_lines(f"2026-03-14 10:00:00 INFO moved {path}.tmp to {path}" for path in paths)
    assert events.symbols == ["moved <*> to <*>"]
    assert events.column("path_2").to_list() == paths


def test_header_of_a_klog_file_is_no_event(read_lines):
    lines = ["Log file created at: 2026/10/25 00:15:15", "Running on machine: node1", "Binary: Built with gc go1.25"]
    lines += ["Log line format: [IWEF]mmdd hh:mm:ss.uuuuuu threadid file:line] msg"]
    events = read_lines([*lines, "I1025 00:15:15.525108       1 main.go:20] sync finished"])
    assert (events.symbols, events.timed) == (["main.go: sync finished"], True)


def test_w3c_entries_follow_the_specification(read_lines):
    lines = ["#Fields:\tdate time c-ip cs-method cs-uri sc-status cs(User-Agent) cs(Cookie)"]
    events = read_lines([*lines, '2026-08-19 09:15\t192.0.2.1:4312  GET /basket?a=1 200 "a ""b"" c" theme=dark'])
    values = {name: field.values[0] for name, field in events.extract_fields().items()}
    assert (events.symbols, values["ip"], values["user_agent"]) == (["GET /basket 200"], "192.0.2.1", 'a "b" c')
    assert "cs(Cookie)" not in values


def test_w3c_columns_are_fields_without_a_request(read_lines):
    events = read_lines(["#Fields: date time action dst-port", "2026-08-19 09:15:01 DROP 80"])
    assert events.column("dst-port").to_list() == ["80"]


def test_w3c_columns_follow_the_last_directive(read_lines, tmp_path):
    lines = ["#Version: 1.0", "#Fields: date time cs-method cs-uri-stem sc-status time-taken"]
    lines += [
        "2026-08-19 09:15:01 GET /basket 200 114",
        "#Fields: date time sc-status cs-method cs-uri-stem cs(User-Agent)",
    ]
    events = read_lines([*lines, "2026-08-19 09:15:05 500 POST /pay/7 curl/8"])
    assert events.sequences() == [["GET /basket 200", "POST /pay/<*> 500"]]
    assert events.extract_fields()["duration"].numbers.tolist() == [0.114]
    assert events.column("user_agent").to_list() == [None, "curl/8"]
    assert read(write_parts(events, [0, 1], tmp_path / "parts")[1]).symbols == ["POST /pay/<*> 500"]


@pytest.mark.parametrize(
    "record",
    [
        {"time_local": "14/Mar/2026:10:00:01 +0000", "request": "GET /pay?x=1 HTTP/1.1", "status": "502"},
        {"ts": 1773482401.0, "msg": "handled request", "request": {"method": "GET", "uri": "/pay"}, "status": 502},
    ],
)
def test_json_access_log_gives_method_route_and_status(read_lines, record):
    events = read_lines([json.dumps(record)] * 2)
    assert (events.symbols, str(events.times[0])) == (["GET /pay 502"], "2026-03-14T10:00:01.000000")
    assert events.column("status").to_list() == ["502"] * 2


def test_level_is_not_taken_for_a_service_or_a_host(read_lines):
    events = read_lines(["info | ready", "Mar 14 15:09:26 INFO db: ready"], format="log")
    assert events.writers is None


def test_recorded_stack_is_the_same_in_each_form(real_data, tmp_path):
    frames = []
    for form in "compose", "kubectl", "journal":
        path, records = stack.write_run(real_data, "faulty", form, tmp_path)
        events = read(path)
        assert events.column("service").to_list() == [record.service for record in records]
        frames.append(events.to_frame()["event"].to_list())
    assert frames[0] == frames[1] == frames[2]
