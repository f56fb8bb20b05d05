"""Run the command in process, on small files."""

from collections import namedtuple

import numpy as np
import pytest

from unbraid.cli import run

Outcome = namedtuple("Outcome", "status out err")


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `unbraid` in an empty directory and an 80-column terminal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr("unbraid.cli.progress.DISPLAY_DELAY_SECONDS", 600)
    return lambda *arguments: Outcome(run([str(each) for each in arguments]), *capsys.readouterr())


@pytest.fixture
def interleave_cycles():
    """Interleaves cycles of symbols at random."""

    def interleave_cycles(*cycles, n=600):
        positions = [0] * len(cycles)
        stream = []
        for source in np.random.default_rng(0).integers(len(cycles), size=n):
            stream.append(cycles[source][positions[source] % len(cycles[source])])
            positions[source] += 1
        return stream

    return interleave_cycles


@pytest.fixture
def table(tmp_path, interleave_cycles):
    """app.csv: two sources in the column `event`."""
    stream = interleave_cycles(["open", "read", "close"], ["ping", "pong"])
    path = tmp_path / "app.csv"
    path.write_text("row,event\n" + "".join(f"{row},{symbol}\n" for row, symbol in enumerate(stream)))
    return path
