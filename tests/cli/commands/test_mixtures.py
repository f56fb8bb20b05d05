import gzip
import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import unbraid as ub
from examples.make_shop_log import generate_log

EXAMPLE = Path(__file__).parents[3] / "examples" / "shop.log"
GROUPS = {frozenset(["open", "read", "close"]), frozenset(["ping", "pong"])}


def parse_groups(outcome):
    assert outcome.status == 0, outcome.err
    return set(map(frozenset, json.loads(outcome.out)["groups"]))


def save(stream):
    pl.DataFrame({"row": range(len(stream)), "event": stream}).write_csv("stream.csv")
    return "stream.csv"


def test_the_summary_says_what_was_read_and_found(command, table):
    status, out, err = command("split", "app.csv")
    assert (status, err) == (0, "")
    assert out.startswith("app.csv: 600 events, 5 symbols\nRead as a table: symbols from 'event'; no times.\n")
    assert "Found 2 sources." in out
    assert f"{table.read_text().count(',p') / 600:.1%} of events, 2 symbols" in out
    assert "open -> read -> close" in out
    assert f"by {ub.split(table).finding.bits_saved:.2g} bits an event" in " ".join(out.split())


def test_one_process_and_noise_are_called_so(command, interleave_cycles):
    assert "This looks like one process." in command("split", save(interleave_cycles(list("abcd")))).out
    noise = np.random.default_rng(0).choice(list("abcd"), 600).tolist()
    assert "this looks like noise" in command("split", save(noise)).out


def test_every_output_agrees_with_the_library(command, table):
    options = "--switch markov --seed 3 -o out.csv --save model.json --json"
    result = json.loads(command("split", table, *options.split()).out)
    mixture = ub.split(table, switch="markov", seed=3)
    assert result["groups"] == mixture.groups == ub.load("model.json").groups
    assert result["confidence"] == mixture.confidence
    assert (result["switch"], ub.load("model.json").seed) == ("markov", 3)
    assert result["written"] == {"model": "model.json", "output": "out.csv", "columns": {"source": "source"}}
    assert pl.read_csv("out.csv").equals(pl.read_csv(table).with_columns(source=pl.Series(mixture.label(table))))


def test_a_source_column_of_the_input_is_kept(command, table):
    table.write_text(table.read_text().replace("row,", "source,"))
    out = command("split", table, "--event", "event", "-o", "out.csv").out
    written = pl.read_csv("out.csv")
    assert written["source"].to_list() == list(range(600))
    assert f"'{written.columns[-1]}' (the input has its own 'source')" in " ".join(out.split())


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_it_works_as_a_filter(command, table, monkeypatch, compress):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(compress(table.read_bytes()))))
    status, out, err = command("split", "-", "-o", "-")
    assert status == 0
    assert pl.read_csv(out.encode())["source"].to_list() == ub.split(table).label(table).tolist()
    assert err.startswith("standard input: 600 events")


def test_like_reads_a_file_as_a_saved_model_did(command, table):
    table.write_text(table.read_text().replace("row,event", "event,[step]"))
    assert parse_groups(command("split", table, "--event", "[step]", "--save", "model.json", "--json")) == GROUPS
    assert parse_groups(command("split", table, "--like", "model.json", "--json")) == GROUPS


def test_memoryless_symbols_share_one_part_and_no_row_is_lost(command, interleave_cycles):
    stream = interleave_cycles(["open", "read", "close"], ["ping", "pong"], ["tick"], ["tock"], n=3000)
    stream[7] = None
    assert "Memoryless" in command("split", save(stream), "--parts", "parts").out
    parts = {path.stem: pl.read_csv(path) for path in Path("parts").iterdir()}
    assert set(parts) == {"source-0", "source-1", "source-memoryless", "unlabelled"}
    assert set(parts["source-memoryless"]["event"]) == {"tick", "tock"}
    assert sorted(row for part in parts.values() for row in part["row"]) == list(range(3000))


def test_the_example_log_is_split_into_its_services(command):
    lines = generate_log()
    assert EXAMPLE.read_text().splitlines() == [line for line, _ in lines]
    assert "Found 4 sources." in command("split", EXAMPLE, "--parts", "parts").out
    services = {name: [line for line, writer in lines if writer == name] for _, name in lines}
    assert sorted(path.read_text().splitlines() for path in Path("parts").iterdir()) == sorted(services.values())


def test_parts_left_by_another_run_are_kept_and_named(command, table):
    Path("source-7.csv").write_text("older")
    assert "not from this run: source-7.csv" in " ".join(command("split", table, "--parts", ".").out.split())
    assert Path("source-7.csv").read_text() == "older"


@pytest.mark.parametrize("verb", ["split", "unmix"])
def test_a_prior_smooths_the_saved_sources(command, table, verb):
    assert command(verb, table, "--prior", "7", "--save", "model.json").status == 0
    assert {source.prior for source in ub.load("model.json").sources} == {7}


WORKERS = Path(__file__).parents[3] / "examples" / "workers.csv"


def test_sources_and_posteriors_are_written_beside_the_rows(command):
    status, out, _ = command("unmix", WORKERS, "--chains", "auto", "-o", "out.csv", "--save", "m.json", "--parts", "p")
    assert status == 0
    assert "Found 3 sources that share 2 symbols." in out
    rows = pl.read_csv("out.csv")
    assert rows.columns == ["event", "truth", "source", "posterior"]
    is_correct = rows["source"] == rows["truth"].replace_strict({"upload": 0, "database": 1, "mailer": 2})
    assert is_correct.mean() > 0.95
    assert abs(is_correct.mean() - rows["posterior"].mean()) < 0.02
    assert len(list(Path("p").iterdir())) == 3
    assert "47% by 0" in command("show", "m.json").out


def test_a_saved_chain_is_held_fixed(command, interleave_cycles):
    ub.fit(["open", "ok", "close"] * 100).save("normal.json")
    Path("day.csv").write_text("event\n" + "\n".join(interleave_cycles(["open", "ok", "close"], ["scan", "ok"])))
    summary = json.loads(command("unmix", "day.csv", "--fixed", "normal.json", "--json").out)
    assert [source["fixed"] for source in summary["sources"]] == [True, False]
    assert sorted(summary["sources"][1]["symbols"]) == ["ok", "scan"]
    assert summary["converged"]
    assert command("unmix", "day.csv", "--fixed", "normal.json", "--save", "normal.json").status == 2


def test_one_process_and_the_iteration_limit_are_reported(command, monkeypatch):
    monkeypatch.setattr("unbraid.mixtures.overlapping.em.MAX_ITERATIONS", 1)
    Path("one.csv").write_text("event\n" + "a\nb\nc\n" * 100)
    out = " ".join(command("unmix", "one.csv").out.split())
    assert "This looks like one process." in out
    assert "did not converge" in out


def test_a_bad_number_of_chains_exits_with_status_2(command, table):
    status, _, err = command("unmix", table, "--chains", "many")
    assert status == 2
    assert "or 'auto'" in err


def test_source_of_one_symbol_is_counted(command, interleave_cycles):
    Path("day.csv").write_text("event\n" + "\n".join(interleave_cycles(["open", "read", "close"], ["tick"])))
    assert "Found 2 sources" in command("unmix", "day.csv").out
