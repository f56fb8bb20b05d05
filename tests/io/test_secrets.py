import random
import string

import polars as pl
import pytest

import unbraid as ub
from unbraid._events import ReadOptions
from unbraid.io.logs.entries import match_lines
from unbraid.io.logs.secrets import mask_secrets, mask_text

WORD = "Sword" + "fish"
LETTERS = "qZxKvBnW" + "pLmTrYhG" + "dFsJcXwQ"
SECRET_CASES = [
    ("mail to {} bounced", "anna.berg@firma.de"),
    ("mail to <{}>, retrying", "o'neil+tag@mail.example.museum"),
    ("mail to {}.", "jürgen@bücher.online"),
    ("GET /find?who={}&page=two", "anna%40firma.io"),
    ("login password={} refused", WORD),
    ("login password={}, user=bob", "a;b,c&d!"),
    ("login DB_PASSWORD={};Server=db", WORD),
    ("login with password {} refused", "hunter" + "2"),
    ("login with password {}", WORD.lower()),
    ("the password is {}", WORD.lower()),
    ("password for bob is {}", WORD),
    ("login Password: {}", WORD),
    ('sent {{"user": "bob", "password": "{}"}}', "correct horse battery"),
    ('sent {{\\"clientSecret\\":\\"{}\\"}}', WORD),
    ("sent <password>{}</password>", WORD),
    ("ALTER USER bob WITH PASSWORD '{}'", WORD),
    ("CREATE USER bob IDENTIFIED BY '{}'", WORD),
    ("ran tool --api-key {} --verbose", WORD),
    ("ran mysql -u root -p{} shop", WORD),
    ("ran curl -u {} localhost", f"bob:{WORD}"),
    ("sent Authorization: Bearer {}", WORD.lower()),
    ("sent Authorization: Basic {}", "Ym9iOn" + "NlY3JldA=="),
    ("sent bearer {} upstream", "abc.def" + ".ghi"),
    ("sent X-Api-Key: {}", WORD),
    ("sent Cookie: {}", f"theme=dark; sid={WORD}"),
    ("issued token {} to bob", "abcDEF" + "ghi"),
    ("opened postgres://{}@db/shop", f"bob:{WORD}@x"),
    ("opened {}@tcp(db)/shop", f"bob:{WORD}"),
    ("link example.io/reset?token={}&lang=en", WORD),
    ("link example.io/callback?code={}", WORD),
    ("served GET /reset/{}", "abcdEFGH" + "ijkl"),
    ("served GET /files/{}/download", LETTERS),
    ("using {} for upload", "AKIA" + "IOSFODNNXEXAMPLE"),
    ("using {} for upload", "wJalrXUtnFEMI/" + "KxMDENG/bPxRfiCYzq"),
    ("charging with {}", "sk_" + "live_" + "abcdefghijklmnop"),
    ("cloning with {}", "gh" + "p_" + LETTERS),
    ("decoded {}", "ey" + "JhbGciOiJub25lIn0.ey" + "JzdWIiOiJib2IifQ.c2ln"),
    ("using {}", LETTERS.lower()),
    ("using {}", "3f2a9c1e" * 4),
    ("charged {} twice", "4242 " * 3 + "4242"),
]
ORDINARY_LINES = [
    "Failed password for root from 10.0.0.7 port 22 ssh2",
    "Failed password for invalid user admin from <*> port <*>",
    "Accepted password for bob",
    'password authentication failed for user "bob"',
    "Password changed; password reset requested",
    "Invalid password: too short",
    "Access denied (using password: YES)",
    "Unexpected token < in JSON; token bucket empty; token expired",
    "bearer token missing; basic checks done",
    "sudo: bob : TTY=pts/0 ; PWD=/home/bob ; USER=root",
    "Started getty@tty1.service and user@1000.service with lodash@4.17.21",
    "java.lang.ArrayIndexOutOfBoundsException in getHTTPResponseCodeForURL",
    "attempt_200811092030_0001_m_000590_0 wrote /var/lib/postgresql/data/pg_xact",
    "request 3f2a9c1e-7b4d-4e8a-9c0f-1a2b3c4d5e6f took 12 ms, tokens=512 bypass=on",
    "served GET /password/reset/complete",
    "done request_id=" + "3f2a9c1e" * 4,
]


@pytest.mark.parametrize(("frame", "secret"), SECRET_CASES)
def test_secret_is_masked_and_surrounding_text_is_kept(frame, secret):
    expected = frame.format("<*>")
    assert mask_text(frame.format(secret)) == expected
    assert mask_text(expected) == expected


@pytest.mark.parametrize("line", ORDINARY_LINES)
def test_ordinary_text_is_unchanged(line):
    assert mask_text(line) == line


def test_vectorised_masking_equals_scalar_masking():
    lines = [frame.format(secret) for frame, secret in SECRET_CASES] + ORDINARY_LINES
    assert mask_secrets(pl.Series([*lines, None])).to_list() == [*map(mask_text, lines), None]
    assert mask_secrets(pl.Series([None])).to_list() == [None]


@pytest.mark.parametrize(
    ("alphabet", "length", "min_recall"),
    [
        (string.ascii_letters, 24, 0.99),
        (string.ascii_letters + string.digits + "+/", 40, 0.99),
        (string.ascii_uppercase, 20, 0.95),
        (string.ascii_lowercase, 32, 0.98),
    ],
)
def test_random_tokens_without_a_keyword_are_masked(alphabet, length, min_recall):
    rng = random.Random(0)
    masked = [mask_text("".join(rng.choices(alphabet, k=length))) for _ in range(500)]
    assert sum("<*>" in text for text in masked) >= min_recall * len(masked)


def test_repeated_secrets_do_not_reach_templates(tmp_path):
    lines = [frame.format(secret) for frame, secret in SECRET_CASES] * 3
    (tmp_path / "a.log").write_text("".join(f"2026-03-14 10:00:00 INFO {line}\n" for line in lines))
    templates = "\n".join(ub.read(tmp_path / "a.log").symbols)
    assert [secret for _, secret in SECRET_CASES if secret[:6] in templates or secret[-6:] in templates] == []
    assert "hunter" not in templates


def test_unmasked_template_of_a_version_1_model_still_matches():
    templates = [f"login password={WORD}", "login password=Other", "mail to anna@firma.de"]
    entries = match_lines(templates, ReadOptions(format="log", templates=tuple(templates)))
    assert entries.codes.tolist() == [0, 1, 2]
