"""`diff_logs`: the differences of a log from good runs.

In a job's log most messages occur only once or twice, and statistics cannot tell them from their values. So a line is
new if no good line has similar words.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from math import log2
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from unbraid._arrays import Float64Array, Int64Array
from unbraid._events import Events
from unbraid._events.alphabet import WILDCARD
from unbraid._model import Provenance
from unbraid._progress import log_progress
from unbraid._sessions.key_search import find_keys
from unbraid._text import format_count, format_duration
from unbraid.anomalies.batch import Batch
from unbraid.anomalies.checker import Checker
from unbraid.anomalies.comparison import (
    FALSE_ALARM_RATE,
    SEQUENTIAL_TYPES,
    fit_chain,
    group_findings,
    is_steady,
    list_votes,
    select_agreed,
)
from unbraid.anomalies.detectors.arrival import FAILURE_WORDS
from unbraid.anomalies.detectors.base import quote_symbol
from unbraid.anomalies.incidents import INCIDENT_SCHEMA, MAX_RELATED_COUNT, score_failure
from unbraid.anomalies.learning import create_training_batch, find_structure, fit_detectors
from unbraid.anomalies.model import Baseline
from unbraid.errors import InputError
from unbraid.io import Data, as_events
from unbraid.io.logs.secrets import mask_text

MIN_DISTANCE = 0.3
"""A line is new at this weighted Jaccard distance from every good line."""
MAX_BLOCK_GAP = 3
"""New lines that are at most this many lines apart are one incident."""
MIN_COUNT_RATIO, MIN_EXCESS_COUNT = 5, 10
MIN_SLOWDOWN_RATIO, MIN_SLOWDOWN_SECONDS = 4, 10.0
MIN_MISSING_COUNT = 12
"""In a steady log a message is missing only if this many were expected."""
MAX_MISSING_BLOCK_COUNT = 3
MAX_LINE_LENGTH = 2000
MAX_COMPARED_PAIRS = 2 * 10**8
NEW_SCORE, SLOW_SCORE, BURST_SCORE, MISSING_SCORE = 25.0, 20.0, 15.0, 10.0

_OUTCOME = r"""(?i)(\b(?:\w*status|\w*code|exit|exited|errno|signal|rc)\b["' :=(]{1,4}|HTTP/[\d.]+" )(-?\d{1,3})\b"""
_TOKEN = r"""[^\s"'`()\[\]{}<>=,;:|]"""
_CLASS_NAME = r"\b(?:\w+\.)+([A-Z][a-z]\w+)"
_VALUE = rf"{_TOKEN}*(?:[/\\@]|\w\.\w|\d{{3}}|\d[^\W\d]*\d|\b[0-9a-f]{{6,}}\b){_TOKEN}*"
_CALENDAR = r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b"
_WORD = r"\p{L}{2,}"
_LEADING_TIME = re.compile(r"^\[?(?:[A-Z][a-z]{2} +)?[\d/T -]*\d\d:\d\d:\d\d[\d.,:+Z-]*\]?[ |]*")
_DECISIVE_WORD = re.compile(rf"{FAILURE_WORDS.pattern}|^-?\d")


def diff_logs(good: Data, bad: Data) -> pl.DataFrame:
    """List the new, missing, slower and more frequent messages of a log, against a run that succeeded.

    Parameters
    ----------
    good
        The log of a good run, or a list of paths or `Events` with one run each. A difference must hold against all.
    bad
        The log to examine. A path is read as `good` was.

    Returns
    -------
    polars.DataFrame
        The columns of `Baseline.find_incidents`, most likely cause first. Lines are those of `bad`.
    """
    runs = _read_runs(good)
    events = as_events(bad, like=runs[0].reading)
    log_progress("comparing the messages")
    are_steady = all(map(is_steady, runs)) and events.timestamps is not None and len(events) > 0
    good_lines, bad_lines = [_list_lines(run) for run in runs], _list_lines(events)
    normal_lines = _summarize_signatures(good_lines)
    index = SignatureIndex(normal_lines["signature"], bad_lines["signature"])
    new_lines = _select_new_lines(bad_lines, normal_lines, index, runs, is_steady=are_steady)
    min_count = MIN_MISSING_COUNT * len(good_lines[0]) / max(len(bad_lines), 1) if are_steady else 1
    regular_lines = normal_lines.filter(pl.col("min_count") >= min_count)
    rows = _group_missing_lines(index.select_distant(regular_lines, bad_lines))
    if are_steady:
        log_progress("comparing rates, durations and values")
        rows += _run_detectors(runs, events, new_lines).to_dicts()
    else:
        shared = bad_lines.join(normal_lines.drop("message"), on="signature", maintain_order="left")
        rows += [*_group_new_lines(new_lines), *_find_slow_lines(shared), *_find_frequent_lines(shared)]
    incidents = pl.DataFrame(
        rows, schema=INCIDENT_SCHEMA | ({"file": pl.String} if "file" in bad_lines.columns else {})
    )
    return incidents.sort("score", descending=True, maintain_order=True)


def _read_runs(good: Data) -> list[Events]:
    if isinstance(good, list | tuple) and good and all(isinstance(each, Events) for each in good):
        runs = list(good)
    else:
        runs = [as_events(good)]
        if runs[0].files is not None and len(runs[0].files.paths) > 1:
            runs = [as_events(path, like=runs[0].reading) for path in runs[0].files.paths]
    if not all(map(len, runs)):
        raise InputError("good has a run without events. Pass the log of a run that succeeded.")
    return runs


def _run_detectors(runs: Sequence[Events], events: Events, new_lines: pl.DataFrame) -> pl.DataFrame:
    """Group `new_lines` by time with the findings in `events` that hold against each of the steady `runs`."""
    keys, voters = find_keys(runs[0]).keys if runs[0].n_sequences == 1 else (), []
    for run in runs:
        batch, timing = create_training_batch(run, run.symbols, keys)
        structure = find_structure(batch.inputs[0], run.symbols)
        fit = fit_detectors(batch, structure, timing, FALSE_ALARM_RATE, SEQUENTIAL_TYPES)
        voters.append(Baseline(fit_chain(run), *fit, timing, keys, origin=Provenance()))
    checkers = list(map(Checker, voters))
    batches = [checker.create_batch(events) for checker in checkers]
    votes = pl.concat(list_votes(voters, index, batch) for index, batch in enumerate(batches))
    findings = pl.concat([select_agreed(votes, len(runs)), _convert_new_lines(new_lines, batches[0])], how="diagonal")
    return group_findings(findings, voters, batches[0], checkers[0].file_names)


def _convert_new_lines(lines: pl.DataFrame, batch: Batch) -> pl.DataFrame:
    """Convert `lines` to findings. A reason quotes the template, or else the first line with the same signature."""
    assert batch.timestamps is not None
    indices = batch.inputs[0].to_input_order(np.arange(len(batch)))[lines["row"].to_numpy()]
    locations, times = pl.Series(batch.locations[indices]) + lines["offset"], pl.Series(batch.timestamps[indices])
    quoted = pl.coalesce("template", pl.col("message").first().over("signature"))
    lines = lines.select("kind", "new_words", location=locations, start=times, end=times, event=quoted)
    causes = lines.select("kind", "event", "new_words").unique()
    causes = causes.with_columns(reason=pl.Series([_explain_new_line(*row) for row in causes.rows()], dtype=pl.String))
    return lines.join(causes, on=["kind", "event", "new_words"], maintain_order="left").drop("new_words")


def _summarize_signatures(runs: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """For each signature of the lines of `runs`: its first line, its longest gap, and the range of its counts."""
    statistics = {"count": pl.len(), "gap": pl.col("gap").max(), "position": pl.col("line").first()}
    per_run = [run.group_by("signature", maintain_order=True).agg(pl.first("message"), **statistics) for run in runs]
    groups = pl.concat(per_run).group_by("signature", maintain_order=True)
    return groups.agg(
        pl.first("message", "position"),
        normal_gap=pl.col("gap").max(),
        min_count=pl.when(pl.len() == len(runs)).then(pl.col("count").min()).otherwise(0),
        max_count=pl.col("count").max(),
    )


def _select_new_lines(
    lines: pl.DataFrame, normal_lines: pl.DataFrame, index: SignatureIndex, runs: Sequence[Events], *, is_steady: bool
) -> pl.DataFrame:
    """Those of `lines` that are unlike all `normal_lines`, with their `kind`."""
    is_known = pl.col("template").is_in([str(symbol) for run in runs for symbol in run.symbols]).fill_null(False)
    # In a steady log every known template has fields that vary, and the detectors of values test those.
    is_variant = is_known & (pl.col("template").str.contains(WILDCARD) | is_steady)
    is_decisive = pl.col("new_words") != ""
    kind = pl.when(is_known, is_decisive).then(pl.lit("unusual value")).otherwise(pl.lit("new message"))
    return index.select_distant(lines, normal_lines).filter(~is_variant | is_decisive).with_columns(kind=kind)


def _list_lines(events: Events) -> pl.DataFrame:
    """A row for each physical line that has words. Its `signature` is its sorted set of words, without values."""
    rows, times = np.arange(len(events)), events.times
    entries = pl.DataFrame(
        {
            "row": rows,
            "offset": 0,
            "line": rows + 1 if events.lines is None else events.lines,
            "text": events.get_texts(rows, whole=True),
            "message": events.get_texts(rows),
            "template": events.to_frame()["event"].cast(pl.String),
            "is_error": events.find_errors(),
            "time": pl.Series([None] * len(rows) if times is None else times, dtype=pl.Datetime("us")),
        }
    ).with_columns(gap=pl.col("time").diff().dt.total_microseconds() / 1e6)
    if events.files is not None and len(events.files.paths) > 1:
        entries = entries.with_columns(events.column("file").cast(pl.String))
    if events.field_source is None:
        return entries.with_columns(signature=pl.col("template").str.replace_all(" ", "_")).drop_nulls("signature")
    lines = entries.with_columns(pl.col("text").str.split("\n")).with_columns(
        offset=pl.int_ranges(pl.col("text").list.len())
    )
    is_first = pl.col("offset") == 0
    lines = lines.explode("text", "offset").with_columns(
        pl.col("line") + pl.col("offset"),
        pl.when(is_first).then("message").otherwise("text").alias("message"),
        pl.when(is_first).then(pl.col("template", "gap")),
    )
    is_log = events.reading is not None and events.reading.format == "log"
    if not is_log:  # The message of a JSON line or table row lacks its level and status.
        lines = lines.with_columns(message=pl.coalesce("text", "message"))
    text = pl.col("message").str.head(MAX_LINE_LENGTH)
    outcomes = text.str.extract_all(_OUTCOME).list.eval(pl.element().str.extract(r"(-?\d+)$"))
    lines = lines.with_columns(shape=text.str.replace_all(r"\d", "0"), outcomes=outcomes)
    words = pl.col("shape").str.replace_all(_CLASS_NAME, "$1").str.replace_all(f"{_VALUE}|{_CALENDAR}", " ")
    shapes = lines.select(pl.col("shape").unique()).with_columns(words=words.str.to_lowercase().str.extract_all(_WORD))
    signature = pl.concat_list("words", "outcomes").list.unique().list.sort().list.join(" ")
    lines = lines.join(shapes, on="shape", maintain_order="left").with_columns(signature=signature)
    return lines.filter(pl.col("signature") != "").select(*entries.columns, "signature")


class SignatureIndex:
    """Weighs each word by its inverse document frequency, so that a prefix that all lines share counts for little."""

    def __init__(self, *corpora: pl.Series) -> None:
        signatures = {signature for corpus in corpora for signature in corpus.unique()}
        words, counts = np.unique([word for signature in signatures for word in signature.split()], return_counts=True)
        self._column_of = {word: column for column, word in enumerate(words.tolist())}
        self._weights = np.log2((len(signatures) + 1) / counts)

    def select_distant(self, lines: pl.DataFrame, reference_lines: pl.DataFrame) -> pl.DataFrame:
        """Those of `lines` that are unlike all `reference_lines`, with the decisive `new_words` that each adds."""
        signatures, known = (each["signature"].unique(maintain_order=True) for each in (lines, reference_lines))
        queries, references = signatures.filter(~signatures.is_in(known.implode())).to_list(), known.to_list()
        distances, nearest = self._find_nearest(queries, references)
        rows = []
        for query, distance, neighbour in zip(queries, distances.tolist(), nearest.tolist(), strict=True):
            added = sorted(set(query.split()).difference(references[neighbour].split() if neighbour >= 0 else ()))
            decisive = list(filter(_DECISIVE_WORD.search, added))
            if decisive or distance >= MIN_DISTANCE:
                rows.append((query, " ".join(decisive)))
        distant = pl.DataFrame(rows, schema={"signature": pl.String, "new_words": pl.String}, orient="row")
        return lines.join(distant, on="signature", maintain_order="left")

    def _find_nearest(self, queries: list[str], references: list[str]) -> tuple[Float64Array, Int64Array]:
        """Queries beyond MAX_COMPARED_PAIRS are not compared, and count as distant."""
        distances, nearest = np.ones(len(queries)), np.full(len(queries), -1)
        if not queries or not references:
            return distances, nearest
        left, right = self._build_matrix(queries), self._build_matrix(references)
        left_sizes, right_sizes, step = left @ self._weights, right @ self._weights, 10**6 // len(references) + 1
        weighted = right.multiply(self._weights).T.tocsr()
        for start in range(0, min(len(queries), MAX_COMPARED_PAIRS // len(references)), step):
            rows = slice(start, start + step)
            shared = (left[rows] @ weighted).toarray()
            similarities = shared / (left_sizes[rows, None] + right_sizes - shared)
            distances[rows], nearest[rows] = 1 - similarities.max(axis=1), similarities.argmax(axis=1)
        return distances, nearest

    def _build_matrix(self, signatures: list[str]) -> csr_array:
        columns = [[self._column_of[word] for word in signature.split()] for signature in signatures]
        indices, offsets = np.concatenate(columns), np.cumsum([0, *map(len, columns)])
        return csr_array((np.ones(len(indices)), indices, offsets), shape=(len(signatures), len(self._weights)))


def _group_new_lines(lines: pl.DataFrame) -> Iterator[dict[str, Any]]:
    """Messages that first occur together are one incident. Of two failures, the earlier is more likely the cause."""
    firsts = lines.unique("signature", keep="first", maintain_order=True)
    firsts = firsts.with_columns(block=(pl.col("line").diff().abs() > MAX_BLOCK_GAP).fill_null(False).cum_sum())
    blocks = lines.join(firsts.select("signature", "block"), on="signature", maintain_order="left").partition_by(
        "block"
    )
    for rank, (block, distinct) in enumerate(zip(blocks, firsts.partition_by("block"), strict=True)):
        rows = distinct.rows(named=True)
        rows.sort(key=lambda row: -score_failure(row["signature"], row["is_error"]))
        reasons = [
            _explain_new_line(row["kind"], row["message"], row["new_words"]) for row in rows[: MAX_RELATED_COUNT + 1]
        ]
        bonus = score_failure(rows[0]["signature"], rows[0]["is_error"])
        yield _build_incident(
            rows[0]["kind"], reasons, NEW_SCORE + 2 * bonus + log2(len(rows)) / 4 - rank / len(blocks), block, rows[0]
        )


def _group_missing_lines(lines: pl.DataFrame) -> list[dict[str, Any]]:
    """Consecutive messages of the good log are one incident. Beyond the first few blocks, the rest are one too."""
    block = (pl.col("position").diff().abs() > 10 * MAX_BLOCK_GAP).fill_null(False).cum_sum()
    incidents = []
    for part in lines.with_columns(block=block.clip(upper_bound=MAX_MISSING_BLOCK_COUNT - 1)).partition_by("block"):
        reasons = [
            f"missing message: {_quote_line(message)} is on line {position:,} of the good log only"
            for message, position in part["message", "position"].head(MAX_RELATED_COUNT + 1).rows()
        ]
        reasons[0] += f", like {format_count(len(part) - 1, 'message')} after it" * (len(part) > 1)
        incident = {"kinds": ["missing message"], "reason": reasons[0], "related": reasons[1:], "lines": []}
        score = MISSING_SCORE + min(log2(len(part)), 4)
        incidents.append(incident | {"score": score, "event_count": 0, "text": mask_text(part["message"][0])})
    return incidents


def _find_slow_lines(lines: pl.DataFrame) -> Iterator[dict[str, Any]]:
    gap, normal = pl.col("gap"), pl.col("normal_gap")
    slow = lines.filter(gap > MIN_SLOWDOWN_RATIO * normal, gap > normal + MIN_SLOWDOWN_SECONDS)
    for part in slow.partition_by("signature"):
        row = part.sort("gap").row(-1, named=True)
        observed, expected = format_duration(row["gap"]), format_duration(max(row["normal_gap"], 0))
        reason = f"slow step: {_quote_line(row['message'])} comes {observed} after the line above"
        reason += f", in the good log at most {expected}"
        yield _build_incident("slow step", [reason], SLOW_SCORE + min(log2(row["gap"]) / 4, 4), part, row)


def _find_frequent_lines(lines: pl.DataFrame) -> Iterator[dict[str, Any]]:
    """Counts are compared after scaling by the median ratio, so that a longer run is no difference."""
    lines = lines.with_columns(count=pl.len().over("signature"))
    ratios = lines.unique("signature").select(pl.col("count") / pl.col("max_count")).to_series()
    expected = pl.col("max_count") * max(float(np.quantile(ratios, 0.5, method="lower")) if len(ratios) else 1.0, 1.0)
    frequent = lines.filter(
        pl.col("count") >= MIN_COUNT_RATIO * expected, pl.col("count") >= expected + MIN_EXCESS_COUNT
    )
    for part in frequent.partition_by("signature"):
        row = part.row(0, named=True)
        reason = (
            f"burst: {_quote_line(row['message'])} occurs {row['count']:,} times, in the good log {row['max_count']:,}"
        )
        yield _build_incident(
            "burst", [reason], BURST_SCORE + 2 * score_failure(row["signature"], row["is_error"]), part, row
        )


def _build_incident(
    kind: str, reasons: list[str], score: float, lines: pl.DataFrame, blamed: dict[str, Any]
) -> dict[str, Any]:
    return {
        "start": lines["time"].min(),
        "end": lines["time"].max(),
        "kinds": [kind],
        "reason": reasons[0],
        "score": score,
        "event_count": len(lines),
        "lines": (lines.filter(file=blamed["file"]) if "file" in blamed else lines)["line"].sort().to_list(),
        "text": mask_text(blamed["text"]),
        "line": blamed["line"],
        "related": reasons[1:],
        "file": blamed.get("file"),
    }


def _explain_new_line(kind: str, message: str, new_words: str) -> str:
    """`new_words` are the failure words and outcome codes that the line adds to the most similar good one."""
    if kind == "unusual value":
        return f"{kind}: {_quote_line(message)} has {quote_symbol(mask_text(new_words))}, unlike in the good log"
    return f"{kind}: {_quote_line(message)} never occurs in the good log"


def _quote_line(message: str) -> str:
    return quote_symbol(_LEADING_TIME.sub("", mask_text(message)).strip())
