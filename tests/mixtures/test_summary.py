import numpy as np
import pytest
from rich.cells import cell_len

import unbraid as ub
from tests.cycles import create_cycle
from unbraid.cli.terminal import Terminal
from unbraid.mixtures import FitDiagnostics
from unbraid.mixtures.summary import MixtureSummary


@pytest.fixture
def render_summary(capsys, monkeypatch):
    """Return a function that renders the summary, in 80 columns, of sources that each cycle through their symbols."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def render(groups, uncertain=(), show_all=False, bits_saved=1, **diagnostics):
        symbols = [symbol for group in groups for symbol in group]
        mixture = ub.Mixture(
            [create_cycle(group) for group in groups],
            confidence={symbol: 0.55 if symbol in uncertain else 1 for symbol in symbols},
            finding=FitDiagnostics(verdict="sources", n_events=len(symbols), bits_saved=bits_saved, **diagnostics),
        )
        MixtureSummary.from_model(mixture, ub.Events.from_codes(np.arange(len(symbols)), symbols)).render(
            Terminal(show_all=show_all)
        )
        return capsys.readouterr().out

    return render


@pytest.mark.parametrize("padding", ["", " with spaces"])
def test_users_text_stays_text(render_summary, padding):
    symbols = "[red]x[/b]", ":smile:", "\x1b[2Jx", "a\nb", "\u202ex", "é字"
    out = render_summary([[symbol + padding for symbol in symbols]])
    for escaped in "[red]x[/b]", ":smile:", r"\x1b[2Jx", r"a\nb", r"\u202ex", "é字":
        assert escaped + padding in out
    assert "\x1b" not in out


@pytest.mark.parametrize("filler", ["a long message ", "長いメッセージ"])
def test_300_long_templates_fit_a_few_screens_unless_show_all_is_set(render_summary, filler):
    templates = [f"{filler * 12} number {number}" for number in range(300)]
    groups = [templates[start : start + 20] for start in range(0, 260, 20)] + [[each] for each in templates[260:]]
    lines = render_summary(groups, uncertain=templates[:1]).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert len(lines) < 300
    assert any(line.endswith("number 0 (55%?)") for line in lines)
    assert "3 smaller sources: 20.0% of events" in lines
    whole = render_summary(groups, show_all=True)
    assert all(f"{template}\n" in whole for template in templates)


def test_uncertain_and_memoryless_symbols_are_marked(render_summary):
    out = render_summary([["a", "b"], ["c", "d"], ["tick"]], uncertain=["d"])
    assert "Found 2 sources and 1 memoryless symbol." in out
    assert "symbols: c, d(55%?)\n" in out
    assert "The source of 1 symbol (20.0% of events) is uncertain" in out
    assert "20.0% of events, 1 symbol\n  symbols: tick\n" in out


def test_a_split_that_depends_on_layouts_claims_no_gain(render_summary):
    out = render_summary([["a", "b"], ["c", "d"]], bits_saved=-0.1, used_layouts=True)
    assert "several layouts" in out
    assert "better" not in out


def test_a_frequent_message_of_a_raw_log_is_listed_as_a_source(render_summary):
    out = render_summary([["job started", "job finished"], ["clock synchronized"]], used_wording=True)
    assert "Found 2 sources." in out
    assert "Source 1 (clock synchronized): 33.3% of events, 1 symbol" in out
