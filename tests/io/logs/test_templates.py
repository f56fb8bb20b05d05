"""Templates of routes, of values with several words, and of text that is not plain English."""

import numpy as np
import pytest

from unbraid import fit, load, read

REQUEST = '192.0.2.1 - - [14/Mar/2026:15:09:26 +0000] "GET {} HTTP/1.1" {} 5\n'


@pytest.fixture
def read_messages(saved):
    def read_messages(messages, **options):
        encoded = (each if isinstance(each, bytes) else each.encode() for each in messages)
        return read(
            saved(b"".join(b"2026-03-14 10:00:00 INFO " + each + b"\n" for each in encoded), "a.log"), **options
        )

    return read_messages


def test_busy_routes_stay_apart_on_a_site_with_many_pages(saved):
    slugs = [first + second + "x" for first in "gklmnpqr" for second in "stuvwxyz"]
    routes = [f"/blog/{slug}" for slug in slugs] + [f"/{slug}.html" for slug in slugs] + ["/cart", "/blog/top"] * 40
    events = read(saved("".join(REQUEST.format(route, 200) for route in routes), "a.log"))
    assert events.symbols == ["GET /<word>.html 200", "GET /blog/<word> 200", "GET /blog/top 200", "GET /cart 200"]
    probes = [("/blog/new", 200), ("/blog/new", 500), ("/.git/config", 200), ("/blog/.env", 200), ("/dump.sql", 200)]
    new = read(saved("".join(REQUEST.format(*probe) for probe in probes), "b.log"), like=events)
    assert (new.codes >= len(events.symbols)).tolist() == [False, True, True, True, True]


@pytest.mark.parametrize(
    ("line", "template"),
    [
        ('localhost - - [10/Oct/2000:13:55:19 -0700] "GET /a HTTP/1.1" 200 12', "GET /a 200"),
        ('INFO:     192.0.2.1:5 - "POST /a/7 HTTP/1.1" 503 Service Unavailable', "POST /a/<*> 503"),
        ('192.0.2.1 - - [10/Oct/2000:13:55:19 -0700] "\\x16\\x03" 400 12', "INVALID request 400"),
        ("[2026-03-14 10:00:00.164][pool-4][shop.Cart][ERROR] empty", "shop.Cart: ERROR empty"),
        ('I, [2026-05-04T09:00:00.04 #8]  INFO -- : [17] Started GET "/users/7"', "Started GET /users/<*>"),
        ("W, [2026-05-04T09:00:00.04 #8]  WARN -- shop: sent to=<a@example.org>", "shop: WARN sent to=<*>"),
        ("fail: Shop.Cart[12]\n      cart 7 is empty", "Shop.Cart: ERROR cart <*> is empty"),
        ("\x1b]0;title\x07\x1b[38;5;41m10:00:00\x1b(B\x1b[m\x1b[K ready", "ready"),
    ],
)
def test_line_gives_its_template(saved, line, template):
    assert read(saved(line + "\n", "a.log")).symbols == [template]


def test_name_of_one_word_or_two_gives_one_template(read_messages):
    names = ["Cher", "Ann Lee", "Jo van Dam", "Bo Li", "Mia", "José Ruiz"]
    events = read_messages(f"Parcel for {name} has left the depot" for name in names)
    assert events.symbols == ["Parcel for <words> has left the depot"]
    assert events.column("name").to_list() == names
    assert read_messages(["Parcel for Al Roe has left the depot"], like=events).codes.tolist() == [0]


def test_messages_in_title_case_stay_apart(read_messages):
    units = [
        f"{first} {second}"
        for first in ("Local", "Remote", "Swap", "Login")
        for second in ["Disk", "Socket", "Timer", "Slice"]
    ]
    assert len(read_messages(f"systemd: Reached target {unit}." for unit in units).symbols) == len(units)


def test_script_without_spaces_merges_names_and_not_verbs(read_messages):
    logins = [f"用户{name}登录成功,耗时5ms" for name in ("周建国", "钱芳", "孙明", "赵小雨", "吴海")]
    orders = [f"订单17已{verb},金额6元" for verb in ("创建", "取消", "支付", "发货", "退款")]
    events = read_messages(logins + orders)
    assert (len(set(events.codes[:5])), len(set(events.codes))) == (1, 6)


def test_undecodable_bytes_stay_distinct(read_messages):
    events = read_messages(["Operação concluída"] * 20 + [b"Relat\xf3rio 5", b"Usu\xe1rio 5", b"Relat\xf4rio 5"])
    assert len(events.symbols) == 4


def test_rare_message_of_a_service_matches_its_digest(saved, tmp_path):
    path = saved("api-1 | INFO tick\n" * 5 + "api-1 | INFO left user=ann\napi-1 | INFO left user=bob\n", "a.log")
    fit(path, order=0).save(tmp_path / "model.json")
    model = load(tmp_path / "model.json")
    assert read(saved("api-2 | INFO left user=eve\n", "b.log"), like=model).symbols == model.symbols


@pytest.mark.parametrize("line", ["{t} got {id} for {name} at last", "{id} {t} got it for user {name}", "{t} {name}"])
@pytest.mark.parametrize(("constant", "value"), [("_MIN_LINES_TO_HASH", 0), ("_CHUNK_BYTES", 1000)])
def test_hashing_lines_changes_no_template_or_time(saved, monkeypatch, line, constant, value):
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list("ghjklmnpqr"), rng.integers(5, 9))) for _ in range(400)]
    lines = [line.format(t=f"2026-03-14 10:00:{len(name):02}", id=rng.bytes(8).hex(), name=name) for name in names]
    path = saved("\n".join([*lines, *lines[:50], "2026-03-14 10:00:00 kernel panic"]), "a.log")
    expected = read(path)
    monkeypatch.setattr(f"unbraid.io.logs.shapes.{constant}", value)
    assert read(path).to_frame().equals(expected.to_frame())
    assert read(path, like=expected).to_frame().equals(expected.to_frame())
