"""The sessions of an explanation, grouped into paths, with the difference of each rare path from a common one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import Events
from unbraid._sessions import Process, Sessions
from unbraid._sessions.keys import SessionKey, SessionTracker
from unbraid._sessions.model import Rules
from unbraid.errors import InputError
from unbraid.io.logs.secrets import mask_text

EXAMPLE_SEARCH_SIZE = 2_000

MAX_RARE_FRACTION = 0.01
"""A path is rare if it has at most this fraction of the sessions."""

MIN_REFERENCE_RATIO = 10
"""A rare path is compared only with paths that have this many times its sessions."""

MAX_COMPARED_PATHS = 200
"""This many of the most frequent paths, and of the least frequent, are compared."""

MIN_JACCARD_SIMILARITY = 0.3
"""A path that shares less with every common path is a different kind of session, not a variant of one."""


@dataclass(frozen=True, eq=False)
class SessionLabels:
    """The session of each event in input order, from named cases, from `keys`, or from the `inferred` sessions."""

    labels: NDArray[np.integer[Any]]
    keys: tuple[SessionKey, ...] = ()
    is_keyed: NDArray[np.bool_] | None = None
    inferred: Sessions | None = None

    @classmethod
    def from_keys(cls, events: Events, keys: tuple[SessionKey, ...]) -> SessionLabels:
        """Number the sessions in order of their start. An event without a key stands alone."""
        ids = SessionTracker(keys).label_events(events)
        stream_ids, indices = events.to_stream_order(ids), np.arange(len(ids))
        first_indices = np.full(ids.max() + 2, len(ids))
        np.minimum.at(first_indices, stream_ids, indices)
        starts = np.where(stream_ids >= 0, first_indices[stream_ids], indices)
        return cls(events.to_input_order(np.cumsum(starts == indices)[starts] - 1), keys, ids >= 0)

    def find_key_examples(self, events: Events) -> dict[str, str]:
        """Map the main field of each key to one of its values, or to "" if that could be a secret."""
        names = list(dict.fromkeys(key.fields[0].name for key in self.keys))
        fields = events.extract_fields(names, limit=EXAMPLE_SEARCH_SIZE)
        values = {name: fields[name].values[-1] if name in fields else "" for name in names}
        return {name: value if mask_text(value) == value else "" for name, value in values.items()}

    def to_sessions(self, events: Events) -> Sessions | None:
        if self.is_keyed is None:
            return self.inferred
        try:
            fitted = Process.fit(events, case=np.where(self.is_keyed, self.labels, -1))
        except InputError:  # More symbols than a process supports.
            return None
        process = Process(fitted.symbols, fitted.counts, {}, Rules(keys=self.keys), fitted.origin)
        codes, labels = events.to_input_order(events.map_codes(process.symbols)), self.labels.astype(np.int32)
        timestamps = None if events.timestamps is None else events.to_input_order(events.timestamps)
        confidence, known_ids = np.where(self.is_keyed, self.keys[0].confidence, 0.0), [None] * (labels.max() + 1)
        return Sessions(process, process.symbols, codes, timestamps, labels, confidence, known_ids)


def build_path_table(rows: pl.DataFrame, messages: pl.Series) -> pl.DataFrame:
    """Group the sessions of `rows` by their set of codes, which index `messages`.

    Order and repetition are ignored, since concurrent steps and retries would make nearly every session unique.
    """
    position = pl.col("time").dt.epoch("us") if rows["time"].null_count() == 0 else pl.int_range(pl.len())
    events = rows.lazy().with_columns(position=position).filter(pl.col("session").is_not_null(), pl.col("code") >= 0)
    first_events = (
        events.group_by("session", "code", maintain_order=True)
        .agg(start=pl.min("position"), stop=pl.max("position"), line=pl.min("line"))
        .collect()
    )
    sessions = first_events.group_by("session").agg(
        pl.min("start", "line"), pl.max("stop"), key=(pl.col("code").hash() // 2**16).sum()
    )
    first, last = rows.select(first=position.min(), last=position.max()).row(0)
    duration = pl.col("stop") - pl.col("start")
    seconds = duration / 1e6 if rows["time"].null_count() == 0 else duration * pl.lit(None, pl.Float64)
    paths = (
        sessions.sort(duration, "session", descending=[True, False])
        .group_by("key")
        .agg(
            session_count=pl.len(),
            median_seconds=seconds.median(),
            max_seconds=seconds.max(),
            line=pl.min("line"),
            sessions="session",
            long_duration=duration.quantile(0.9),
            start_margin=pl.max("start") - first,
            stop_margin=last - pl.min("stop"),
        )
        .with_columns(session=pl.col("sessions").list.get(pl.col("session_count") // 2))
        .sort("session_count", "line", "session", descending=[True, False, False])
    )
    examples = first_events.join(paths, "session", "semi").sort("start", "line").group_by("session").agg(codes="code")
    paths = paths.join(examples, "session", maintain_order="left")

    def to_messages(codes: pl.Series) -> pl.Series:
        return codes.list.eval(pl.lit(messages).gather(pl.element())) if len(codes) else codes.cast(pl.List(pl.String))

    comparisons = _compare_paths(paths)
    return paths.select(
        "session_count",
        "median_seconds",
        "max_seconds",
        "line",
        messages=to_messages(paths["codes"]),
        is_rare=comparisons["is_rare"].fill_null(False),
        reference=comparisons["reference"],
        added=to_messages(comparisons["added"]),
        missing=to_messages(comparisons["missing"]),
        sessions="sessions",
    )


def _compare_paths(paths: pl.DataFrame) -> pl.DataFrame:
    """Compare each of the most and the least frequent paths with the most similar path that is more frequent."""
    comparisons: list[dict[str, Any]] = [{}] * paths.height
    paths = paths.drop("sessions")
    frequent = [(index, row, set(row["codes"])) for index, row in enumerate(paths.head(MAX_COMPARED_PATHS).to_dicts())]
    max_rare_count = MAX_RARE_FRACTION * int(paths["session_count"].sum())
    for index in {*range(len(frequent)), *range(paths.height)[-MAX_COMPARED_PATHS:]}:
        path = paths.row(index, named=True)
        codes, count = set(path["codes"]), path["session_count"]
        min_count = MIN_REFERENCE_RATIO * count if count <= max_rare_count else count
        candidates = [each for each in frequent[:index] if each[1]["session_count"] >= min_count]
        similarities = [len(codes & other) / len(codes | other) for _, _, other in candidates]
        if max(similarities, default=0) < MIN_JACCARD_SIMILARITY:
            continue
        reference_index, reference, reference_codes = candidates[int(np.argmax(similarities))]
        is_censored = any(codes < other and _is_censored(path, row) for _, row, other in candidates)
        comparisons[index] = {
            "is_rare": count <= max_rare_count and not is_censored,
            "reference": reference_index,
            "added": [code for code in path["codes"] if code not in reference_codes],
            "missing": [code for code in reference["codes"] if code not in codes],
        }
    schema = {
        "is_rare": pl.Boolean(),
        "reference": pl.Int32(),
        "added": pl.List(pl.Int32),
        "missing": pl.List(pl.Int32),
    }
    return pl.DataFrame({name: [each.get(name) for each in comparisons] for name in schema}, schema)


def _is_censored(path: dict[str, Any], superset: dict[str, Any]) -> bool:
    """Whether every session of `path` may be one of `superset` that the start or the end of the log cut off."""
    is_cut_at_start = superset["codes"][0] not in path["codes"] and path["start_margin"] <= superset["long_duration"]
    is_cut_at_end = superset["codes"][-1] not in path["codes"] and path["stop_margin"] <= superset["long_duration"]
    return bool(is_cut_at_start or is_cut_at_end)
