"""Files that are difficult to read in batches."""

import gzip

import numpy as np
import polars as pl

from benchmarks.streams import draw_sparse_rows, generate_mixture

ROW_COUNT = 4000
SMALL_BATCH_BYTES = 20_000
START = np.datetime64("2026-03-01T00:00:00", "ms")


def create_table(row_count=ROW_COUNT, seed=0):
    """Three sources, with tied times, breaks, a symbol that comes only late, and one that stops early."""
    rng = np.random.default_rng(seed)
    events = np.array(
        [f"e{code}" for code in generate_mixture([4, 4, 3], row_count, seed, rows=draw_sparse_rows)[0]], object
    )
    events[rng.integers(row_count, size=8)] = None
    events[[row_count - 40, row_count - 7]], events[[3, 9]] = "a-late", "early"
    times = START + np.cumsum(rng.integers(0, 3, row_count)) * 250
    users = [
        f"u{user}" if user % 50 else None for user in np.arange(row_count) // 25 + rng.integers(30, size=row_count)
    ]
    return pl.DataFrame({"time": times, "event": events.tolist(), "user": users})


def _scale_times(rows, factor):
    return rows["time"][0] + (rows["time"] - rows["time"][0]) * factor


def _format_log(rows, time_format="%Y-%m-%d %H:%M:%S.%f"):
    return "".join(
        f"{time:{time_format}} INFO app: step {'abcdefghijk'[int(event[1:])] * 4} done order={user}\n"
        + "    start Main.run(Main.java:7)\n" * (index % 97 == 0)
        for index, (time, event, user) in enumerate(rows.filter(pl.col("event").str.contains(r"e\d")).iter_rows())
    )


def _write_three_files(rows, directory, *, is_interleaved):
    parts = [
        rows[index::3] if is_interleaved else rows[index * len(rows) // 3 : (index + 1) * len(rows) // 3]
        for index in range(3)
    ]
    for number, part in enumerate(parts):
        part.write_csv(directory / f"part{number}.csv")
    return [directory / f"part{number}.csv" for number in range(3)]


def write_files(scenario, directory, row_count=ROW_COUNT, seed=0):
    """The paths, and the arguments to read them with."""
    rows, rng = create_table(row_count, seed), np.random.default_rng(1)
    words, path = rows["event"].fill_null("").to_list(), directory / "events.csv"
    arguments = {"case": "user"} if "cases" in scenario else {"case": "file"} if scenario == "a file a case" else {}
    if "shuffled" in scenario:
        rows = rows[rng.permutation(row_count)]
    if "jittered" in scenario:
        rows = rows[np.argsort(np.arange(row_count) + rng.normal(0, 20, row_count))]
    if "newest first" in scenario:
        rows = rows.reverse()
    if "clock step" in scenario:
        rows = rows.with_columns(pl.col("time") - pl.duration(seconds=30 * (2 * pl.int_range(pl.len()) // row_count)))
    match scenario:
        case "merged files" | "a file a case" | "files with cases":
            return _write_three_files(rows, directory, is_interleaved=True), arguments
        case "untimed files":
            return _write_three_files(rows.drop("time"), directory, is_interleaved=False), arguments
        case "jittered, with a late missing time":
            rows.with_columns(rows["time"].clone().scatter(row_count - 100, None)).write_csv(path)
        case "hours without dates":
            rows.with_columns(time=_scale_times(rows, 300).dt.time()).write_csv(path, time_format="%H:%M:%S")
        case "log without years":
            text = _format_log(rows.with_columns(time=_scale_times(rows, 30_000)), "%b %d %H:%M:%S")
            (path := directory / "app.log").write_text(text)
        case "files that differ in the case of column names":
            paths = _write_three_files(rows, directory, is_interleaved=True)
            paths[1].write_text(paths[1].read_text().replace("time,event", "Time,Event"))
            return paths, arguments
        case "quoted lines":
            rows.with_columns(note=pl.lit('one, "two"\nthree,four,five,six\n')).write_csv(path)
        case "latin":
            text = rows.write_csv()
            path.write_bytes((text[:-3000] + text[-3000:].replace(",e1,", ",été à côté,")).encode("cp1252"))
        case "compressed":
            (path := directory / "events.csv.gz").write_bytes(gzip.compress(rows.write_csv().encode()))
        case "parquet":
            rows.write_parquet(path := directory / "events.parquet")
        case "jsonl with a late key":
            late = rows[-5:].with_columns(extra=1).write_ndjson()
            (path := directory / "events.jsonl").write_text(rows[:-5].write_ndjson() + late)
        case "log" | "log with cases":
            (path := directory / "app.log").write_text(_format_log(rows))
            arguments = {"case": "order"} if arguments else {}
        case "a symbol a line":
            (path := directory / "events.txt").write_text("\n".join(words * 5) + "\n")
        case "a sequence a line":
            lines = [" ".join(words[start : start + 13]) for start in range(0, row_count, 13)] * 5
            (path := directory / "events.txt").write_text("\n".join(lines) + "\n")
        case "fasta":
            letters = "".join("ACGTN"[len(word) and int(word[1:]) % 4 if word[1:].isdigit() else 4] for word in words)
            lines = "".join(letters[start : start + 60] + "\n" for start in range(0, row_count, 60))
            (path := directory / "genes.fa").write_text(f">one\n{lines * 11}>one\n{lines}>two\nACGT\n")
        case _:
            rows.write_csv(path)
    return [path], arguments


SCENARIOS = [
    "sorted",
    "jittered",
    "shuffled",
    "newest first",
    "newest first, with cases",
    "clock step",
    "cases",
    "shuffled cases",
    "merged files",
    "untimed files",
    "a file a case",
    "files with cases",
    "jittered, with a late missing time",
    "hours without dates",
    "log without years",
    "files that differ in the case of column names",
    "quoted lines",
    "latin",
    "compressed",
    "parquet",
    "jsonl with a late key",
    "log",
    "log with cases",
    "a symbol a line",
    "a sequence a line",
    "fasta",
]
