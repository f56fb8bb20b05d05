"""A scan gives what reading the whole input gives."""

import gc
from dataclasses import astuple

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import unbraid as ub
from tests.scan.files import SCENARIOS, SMALL_BATCH_BYTES, create_table, write_files
from unbraid._stats import count_ngrams, count_packed
from unbraid.io.input_file import InputFile
from unbraid.mixtures.disjoint.sample import draw_sample
from unbraid.mixtures.estimation import estimate_mixture


@pytest.fixture(scope="module", params=SCENARIOS)
def events_and_scan(request, tmp_path_factory):
    paths, arguments = write_files(request.param, tmp_path_factory.mktemp("files"))
    return ub.read(paths, **arguments), ub.scan(paths, batch_bytes=SMALL_BATCH_BYTES, **arguments)


def serialize_model(model, directory):
    model.save(directory / "model.json")
    return (directory / "model.json").read_text()


def test_the_stream_is_that_of_the_whole_input(events_and_scan):
    events, scan = events_and_scan
    assert len(scan.runs) > 1
    assert (scan.symbols, scan.n_sequences, scan.reading) == (events.symbols, events.n_sequences, events.reading)
    assert scan.notes == events.notes
    whole = scan.take_events(np.arange(len(scan)))
    np.testing.assert_equal(
        (whole.codes, whole.timestamps, whole.offsets, whole.rows, scan.frequency),
        (
            events.codes,
            events.timestamps,
            events.offsets,
            events.to_stream_order(np.arange(len(events))),
            events.frequency,
        ),
    )
    if events.lines is not None:
        assert scan.locate_rows(np.arange(len(events)))["line"].to_list() == events.lines.tolist()


def test_counts_and_samples_lose_nothing_at_a_boundary(events_and_scan):
    events, scan = events_and_scan
    source_of = np.arange(len(events.symbols), dtype=np.int32) % 3
    assert count_ngrams(scan, source_of, order=3) == count_ngrams(events, source_of, order=3)
    actual, expected = (draw_sample(each, events.frequency, 400) for each in events_and_scan)
    np.testing.assert_equal(astuple(actual), astuple(expected))


def test_scores_and_written_rows_are_the_same(events_and_scan, tmp_path, monkeypatch):
    monkeypatch.setattr("unbraid._scan.stream.CONTEXT_EVENT_COUNT", 8)
    events, scan = events_and_scan
    model = estimate_mixture(events, np.arange(len(events.symbols)) % 2, markov=True, max_order=2)
    actual, expected = ub.score(model, scan), ub.score(model, events)
    assert actual.bits == pytest.approx(expected.bits, rel=1e-12)
    assert actual.most_surprising == expected.most_surprising
    ub.write(events, tmp_path / "whole.csv", event=model.surprise(events))
    scan.write(tmp_path / "batches.csv", lambda batch: {"event": model.surprise(batch)})
    assert (tmp_path / "batches.csv").read_text().splitlines() == (tmp_path / "whole.csv").read_text().splitlines()


@pytest.mark.parametrize("scenario", ["shuffled cases", "merged files", "log"])
def test_models_are_the_same(scenario, tmp_path):
    paths, arguments = write_files(scenario, tmp_path)
    events, scan = ub.read(paths, **arguments), ub.scan(paths, batch_bytes=SMALL_BATCH_BYTES, **arguments)
    declared = ["z", *reversed(events.symbols)]
    for learn in ub.split, ub.fit, lambda data: ub.fit(data, order=2, alphabet=declared).update(data):
        assert serialize_model(learn(scan), tmp_path) == serialize_model(learn(events), tmp_path)


@pytest.mark.parametrize(
    "scenario", ["jittered", "shuffled cases", "merged files", "files with cases", "parquet", "a sequence a line"]
)
def test_verdicts_are_the_same(scenario, tmp_path):
    paths, arguments = write_files(scenario, tmp_path, seed=5)
    normal = ub.baseline(ub.read(paths, **arguments), false_alarms=0.05)
    paths, _ = write_files(scenario, tmp_path)
    events, scan = ub.read(paths, like=normal), ub.scan(paths, like=normal, batch_bytes=SMALL_BATCH_BYTES)
    timeout = 20 if "cases" in scenario else None
    expected = normal.check(events, timeout=timeout)
    assert_frame_equal(normal.findings(scan, timeout=timeout, every=True).rows, expected)
    found = normal.findings(scan, timeout=timeout)
    assert found.checked == len(expected)
    assert len(found.rows)
    assert_frame_equal(found.rows, expected.filter("anomalous"))


def test_the_loggers_of_a_raw_log_are_distinguished_as_in_memory(tmp_path):
    events, scan = ub.read("examples/shop.log"), ub.scan("examples/shop.log", batch_bytes=100_000)
    assert serialize_model(ub.split(scan), tmp_path) == serialize_model(ub.split(events), tmp_path)


def test_messages_that_come_late_get_templates_too(tmp_path):
    names = [a + b + c for a in "bcdfg" for b in "aeiou" for c in "lmnr"]
    lines = ["cache warmed up", "worker is ready"] * 600 + [f"login refused for user {name} today" for name in names]
    (tmp_path / "app.log").write_text("".join(f"2026-03-01 10:00:00 INFO {line}\n" for line in lines))
    scan = ub.scan(tmp_path / "app.log", batch_bytes=SMALL_BATCH_BYTES)
    assert scan.symbols == ub.read(tmp_path / "app.log").symbols
    assert len(scan.symbols) == 3


def test_a_template_of_the_user_may_first_fit_late_but_must_fit(tmp_path):
    lines = ["cache warmed up", "worker is ready"] * 600 + ["disk is full now", "disk is lost now"]
    (path := tmp_path / "app.log").write_text("".join(f"2026-03-01 10:00:00 INFO {line}\n" for line in lines))
    scan = ub.scan(path, template="disk is <*> now", batch_bytes=SMALL_BATCH_BYTES)
    assert scan.reading == ub.read(path, template="disk is <*> now").reading
    with pytest.raises(ub.InputError, match="No line fits"):
        ub.scan(path, template="fan is <*> now", batch_bytes=SMALL_BATCH_BYTES)


def test_a_model_with_hidden_states_scores_alike():
    model = ub.unmix("examples/workers.csv", chains=3)
    scan = ub.scan("examples/workers.csv", like=model, batch_bytes=SMALL_BATCH_BYTES)
    assert ub.score(model, scan).bits == pytest.approx(model.surprise("examples/workers.csv").sum(), rel=1e-9)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl.gz", "rows.tsv"])
def test_other_formats_are_written_by_batches(name, tmp_path):
    paths, _ = write_files("jittered", tmp_path)
    events, read = ub.read(paths), {"t": pl.read_parquet, "z": pl.read_ndjson, "v": pl.read_csv}[name[-1]]
    chain = ub.fit(events, order=1)
    ub.scan(paths, batch_bytes=SMALL_BATCH_BYTES).write(tmp_path / name, lambda batch: {"class": chain.label(batch)})
    actual = read(tmp_path / name)
    ub.write(events, tmp_path / name, **{"class": chain.label(events)})
    assert_frame_equal(actual, read(tmp_path / name))


def test_an_error_far_into_a_file_names_its_line(tmp_path):
    lines = create_table().write_csv().splitlines()
    lines[3499] = "yesterday,e1,u1"
    (tmp_path / "app.csv").write_text("\n".join(lines))
    with pytest.raises(ub.InputError, match=r"app\.csv, line 3,500: 'yesterday'"):
        ub.scan(tmp_path / "app.csv", batch_bytes=SMALL_BATCH_BYTES)


@pytest.mark.parametrize("step", [30, 10**8])
def test_a_counter_keeps_one_unit_however_large_it_grows(step, tmp_path):
    create_table().with_columns(time=np.arange(4000) * step).write_csv(path := tmp_path / "app.csv")
    events, scan = ub.read(path), ub.scan(path, batch_bytes=3000)
    assert scan.notes == events.notes
    np.testing.assert_equal(scan.take_events(np.arange(len(scan))).timestamps, events.timestamps)


def test_a_file_without_the_times_of_the_first_is_rejected(tmp_path):
    paths, _ = write_files("merged files", tmp_path)
    create_table().drop("time").write_csv(paths[1])
    with pytest.raises(ub.InputError, match=r"part1\.csv has no column .time."):
        ub.scan(paths)


def test_large_paths_are_never_read_whole(tmp_path, monkeypatch):
    paths, _ = write_files("sorted", tmp_path)
    expected = ub.split(paths).groups, ub.fit(paths).patterns
    monkeypatch.setattr("unbraid._scan.LARGE_INPUT_BYTES", 1)
    monkeypatch.setattr("unbraid.io.reader.read", None)
    assert (ub.split(paths).groups, ub.fit(str(paths[0])).patterns) == expected


def test_an_in_memory_method_rejects_a_scan(tmp_path):
    scan = ub.scan(write_files("sorted", tmp_path)[0])
    for function in ub.unmix, lambda data: ub.split(data, method="tests"):
        with pytest.raises(ub.InputError, match="all events in memory"):
            function(scan)
    with pytest.raises(ub.InputError, match="is a pipe"):
        ub.scan("-")


@pytest.mark.parametrize("max_ngrams", [1, 200, 700, 10**6])
def test_a_limit_on_ngrams_gives_the_highest_order_within_it_however_the_stream_is_partitioned(max_ngrams, tmp_path):
    paths, _ = write_files("sorted", tmp_path)
    events = ub.read(paths)
    expected = max(
        [1, *(order for order in range(1, 6) if len(count_ngrams(events, order=order).counts) <= max_ngrams)]
    )
    for each in events, ub.scan(paths, batch_bytes=SMALL_BATCH_BYTES):
        assert count_packed(each, order=5, max_ngrams=max_ngrams).to_counts() == count_ngrams(events, order=expected)


@pytest.mark.parametrize(
    "scenario", ["cases", "compressed", "jsonl with a late key", "log", "a symbol a line", "fasta"]
)
def test_the_text_of_a_batch_is_freed_without_the_garbage_collector(scenario, tmp_path):
    paths, arguments = write_files(scenario, tmp_path)
    gc.collect(0)
    gc.disable()
    try:
        stream = ub.scan(paths, batch_bytes=SMALL_BATCH_BYTES, **arguments)
        stream.write(tmp_path / "rows.csv", lambda events: {"one": np.ones(len(events))})
        retained = [each for each in gc.get_objects(0) if isinstance(each, InputFile) and each.buffer]
    finally:
        gc.enable()
    assert len(retained) <= len(paths)


def test_a_wide_table_is_one_batch(saved):
    path = saved("id,t1,t2,t3,t4\n" + "".join(f"{row},a,b,{'ab'[row % 2]},\n" for row in range(60)))
    scan, events = ub.scan(path, batch_bytes=100), ub.read(path)
    assert (scan.reading, scan.n_sequences) == (events.reading, 60)
    assert scan.head_events.sequences() == events.sequences()


def test_a_sample_of_free_text_does_not_decide_for_a_table_of_few_symbols(saved, monkeypatch):
    monkeypatch.setattr("unbraid.io.planning.SAMPLE_BYTES", 4000)
    path = saved("n,action\n" + "".join(f"{row},go to page {row % 150}\n" for row in range(3000)))
    assert ub.scan(path, batch_bytes=SMALL_BATCH_BYTES).symbols == ub.read(path).symbols
    assert len(ub.read(path).symbols) == 150


def test_free_text_that_starts_late_may_exceed_the_symbol_limit(saved, monkeypatch):
    monkeypatch.setattr("unbraid.io.planning.SAMPLE_BYTES", 4000)
    monkeypatch.setattr("unbraid.io.limits.MAX_SYMBOLS", 200)
    path = saved("n,action\n" + "".join(f"{row},go to page {row * (row > 1000)}\n" for row in range(3000)))
    assert ub.scan(path, batch_bytes=SMALL_BATCH_BYTES).symbols == ub.read(path).symbols == ["go to page <*>"]


def test_new_columns_are_computed_and_written_per_batch(tmp_path):
    paths, _ = write_files("log", tmp_path)
    scan, orders = ub.scan(paths, batch_bytes=SMALL_BATCH_BYTES), ub.read(paths).column("order")
    columns = scan.map_batches(lambda batch, row: {"copy": batch.column("order"), "row": row + np.arange(len(batch))})
    scan.write_batches(tmp_path / "rows.parquet", columns)
    assert pl.read_parquet(tmp_path / "rows.parquet")["row", "copy"].rows() == list(enumerate(orders))
    head = scan.read_head(500).column("order")
    assert 400 < len(head) < 600
    assert head.to_list() == orders[: len(head)].to_list()
