"""Every example in the README and the manual runs, and every link resolves."""

import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import unbraid as ub
from unbraid.cli import run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXECUTED_LANGUAGES, DISPLAYED_LANGUAGES = {"python", "sh"}, {"text", "json"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page):
    """The language, first line and text of each block of code."""
    text = page.read_text(encoding="utf-8")
    return [(match[1], text.count("\n", 0, match.start(2)) + 1, match[2]) for match in BLOCK.finditer(text)]


def read_prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def find_links(page):
    """The file and the anchor of each link within the repository."""
    targets = [each.partition("#") for each in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page))]
    return [((page.parent / path).resolve() if path else page.resolve(), anchor) for path, _, anchor in targets]


def find_anchors(page):
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_line(line, monkeypatch):
    """One line of a shell block, in this process."""
    words = shlex.split(line, comments=True)
    expected = re.search(r"# exit status (\d+)$", line)
    with ExitStack() as stack:
        if words[:1] == ["cat"] and words[2:3] == ["|"]:
            patch = stack.enter_context(monkeypatch.context())
            patch.setattr(sys, "stdin", stack.enter_context(open(words[1], encoding="utf-8")))
            words = words[3:]
        assert not {"|", "||", "&", "&&", ">", "<", ";"} & set(words), f"This test has no shell: {line}"
        match words:
            case []:
                pass
            case ["unbraid", *arguments]:
                assert run(arguments) == (int(expected[1]) if expected else 0), line
            case ["make", target, *_]:  # CI itself runs under make.
                assert f"\n{target}:" in (ROOT / "Makefile").read_text(encoding="utf-8"), line
            case ["pip", "install", *_] | ["uv", "tool", "install", *_]:  # `make install-check` installs.
                pass
            case _:
                pytest.fail(f"This test cannot run: {line}")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(language in EXECUTED_LANGUAGES for language, *_ in find_code_blocks(page))],
    ids=lambda p: p.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    variables = {"__name__": "__main__"}
    for language, first_line, code in find_code_blocks(page):
        assert "/tmp/" not in code, "Examples write into the current directory."
        printed = capsys.readouterr().out
        if language == "text" and "\n...\n" in code:
            for excerpt in code.split("\n...\n"):
                assert " ".join(excerpt.split()) in " ".join(printed.split())
        elif language == "python":
            exec(compile("\n" * (first_line - 1) + code, page, "exec"), variables)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line, monkeypatch)


def test_the_model_in_the_manual_loads(tmp_path):
    code = next(code for language, _, code in find_code_blocks(ROOT / "docs" / "model-format.md") if language == "json")
    (tmp_path / "model.json").write_text(code)
    assert ub.load(tmp_path / "model.json").predict(["ping"]) == pytest.approx({"ping": 0.1, "pong": 0.9})


@each_page
def test_every_code_block_has_a_known_language(page):
    assert {language for language, *_ in find_code_blocks(page)} <= EXECUTED_LANGUAGES | DISPLAYED_LANGUAGES


@each_page
def test_links_resolve(page):
    for path, anchor in find_links(page):
        assert path.exists()
        assert not anchor or anchor in find_anchors(path), f"{path.name} has no heading {anchor}"


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in find_links(PAGES[0])}
