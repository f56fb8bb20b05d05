"""`Explanation`: the results of `explain_log`, and the tables that are derived from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unbraid._events import Events
from unbraid._explain.session_paths import SessionLabels, build_path_table
from unbraid._explain.summary import ExplanationSummary, format_steps
from unbraid._model import MIN_TEMPLATE_COUNT
from unbraid._redaction import redact_events
from unbraid._sessions import Sessions
from unbraid._store import redact_model
from unbraid.mixtures import Mixture

if TYPE_CHECKING:
    from unbraid._report import Report, ReportPath

MAX_NAME_LENGTH = 32
MAX_PATH_LENGTH = 30
START_SAMPLE_SIZE = 50_000
MAX_RARE_MESSAGE_FRACTION = 0.005
FAILURE_PATTERN = (
    r"(?i)\b(?:killed|terminated|crash(?:ed)?|panic|abort(?:ed|ing)|segfault|out of memory|deadlock|corrupt(?:ed)?"
    r"|fail(?:ed|ure)|refused|timed out|exception)\b"
)


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The services, workflows, sessions and incidents of one log, as `explain_log` returns them."""

    events: Events
    sources: Mixture | None
    """The result of `split`. Each of its sources that is not memoryless is a workflow."""
    incidents: pl.DataFrame
    """The frame of `Baseline.find_incidents`, most severe first."""
    has_baseline: bool
    skipped: Mapping[str, str]
    """The reason for each of "workflows", "sessions" and "incidents" that the data does not support."""
    _session_labels: SessionLabels | None
    _rows: pl.DataFrame
    """For each event in input order: `code`, `line`, `file`, `time`, `service`, `source`, `session`, `is_error`."""
    _workflow_codes: Mapping[int, tuple[list[int], list[int]]]
    """For each workflow's source number, the codes along its typical path, and all its codes."""

    @classmethod
    def from_results(
        cls, events: Events, *, sources: Mixture | None, session_labels: SessionLabels | None, **results: Any
    ) -> Explanation:
        """Use `unbraid.explain_log`."""
        memoryless = set(sources.memoryless if sources else ())
        chains = enumerate(sources.sources if sources else ())
        workflow_chains = {number: chain for number, chain in chains if chain.symbols[0] not in memoryless}
        codes, has_files = events.to_input_order(events.codes), events.files and len(events.files.paths) > 1
        rows = pl.DataFrame({"code": codes}).with_columns(
            line=pl.Series(np.arange(1, len(events) + 1) if events.lines is None else events.lines),
            file=events.column("file").cast(pl.String) if has_files else pl.lit(None, pl.String),
            time=pl.Series(events.times) if events.timed else pl.lit(None, pl.Datetime("us")),
            service=_get_services(events, codes),
            source=pl.Series(sources.label(events)) if sources else pl.lit(-1, pl.Int32),
            session=pl.lit(-1, pl.Int32)
            if session_labels is None
            else pl.Series(session_labels.labels, dtype=pl.Int32),
            is_error=pl.Series(events.find_errors()),
        )
        # An inferred session of one event is an event that nothing was linked to.
        is_session = (pl.col("session") >= 0) & ((events.n_sequences > 1) | pl.col("session").is_duplicated())
        rows = rows.with_columns(
            source=pl.when(pl.col("source").is_in(list(workflow_chains))).then("source"),
            session=pl.when(is_session).then("session"),
        )
        code_of, start_ranks = {symbol: code for code, symbol in enumerate(events.symbols)}, _rank_starts(rows)
        workflow_codes = {
            number: (
                _rotate_cycle([code_of[symbol] for symbol in chain.typical_path(MAX_PATH_LENGTH)], start_ranks),
                [code_of[symbol] for symbol in chain.symbols],
            )
            for number, chain in workflow_chains.items()
        }
        return cls(
            events, sources, _session_labels=session_labels, _rows=rows, _workflow_codes=workflow_codes, **results
        )

    @cached_property
    def sessions(self) -> Sessions | None:
        """The sessions and their process, or None if none were found or the input names its cases."""
        return None if self._session_labels is None else self._session_labels.to_sessions(self.events)

    @cached_property
    def services(self) -> pl.DataFrame:
        """`service`, `event_count` and `error_count` of each writer that the log names, largest first."""
        groups = self._rows.drop_nulls("service").group_by("service")
        counts = groups.agg(event_count=pl.len(), error_count=pl.col("is_error").sum()).cast({"service": pl.String})
        return counts.sort("event_count", "service", descending=[True, False])

    @cached_property
    def workflows(self) -> pl.DataFrame:
        """`source` number, `name`, `event_count`, typical `path` and all `messages`, largest first."""
        counts = self._rows.drop_nulls("source").group_by("source").agg(event_count=pl.len())
        counts = counts.sort("event_count", "source", descending=[True, False])
        codes = [self._workflow_codes[source] for source in counts["source"]]
        paths, messages = ([self._messages.gather(each[index]) for each in codes] for index in range(2))
        names = [self._name_workflow(source, path[0]) for source, path in zip(counts["source"], paths, strict=True)]
        return counts.with_columns(
            name=pl.Series(names, dtype=pl.String),
            path=pl.Series(paths, dtype=pl.List(pl.String)),
            messages=pl.Series(messages, dtype=pl.List(pl.String)),
        ).select("source", "name", pl.exclude("source", "name"))

    def _name_workflow(self, source: int, first_message: str) -> str:
        """Name a workflow after its writer if it is that writer's only one, and otherwise after its first message."""
        assert self.sources is not None
        writer = self.sources.writers[source]
        if writer is not None and self.sources.writers.count(writer) == 1:
            return writer
        return format_steps([first_message], MAX_NAME_LENGTH)

    @cached_property
    def dependencies(self) -> pl.DataFrame:
        """The rows of `Mixture.dependencies` that join two workflows, strongest first."""
        if not self._workflow_codes or self.sources is None:
            return pl.DataFrame(schema={"from": pl.Int64, "to": pl.Int64, "lag_seconds": float, "score": float})
        joins_workflows = pl.all_horizontal(pl.col("from", "to").is_in(list(self._workflow_codes)))
        return self.sources.dependencies.filter(joins_workflows)

    @cached_property
    def paths(self) -> pl.DataFrame:
        """The sessions grouped by their set of messages, most frequent first. docs/explain.md lists the columns."""
        return build_path_table(self._rows, self._messages)

    @cached_property
    def errors(self) -> pl.DataFrame:
        """`message`, `event_count`, first `line` and `file`, and HTTP `status` of each error, most frequent first."""
        errors = self._rows.with_row_index().filter("is_error")
        status = pl.lit(None, pl.Int32)
        if errors.height and (field := self.events.extract_fields(["status"]).get("status")):
            codes = field.to_column(len(self.events)).gather(errors["index"]).cast(pl.Int32, strict=False)
            status = pl.when(pl.lit(codes).is_between(500, 599)).then(codes)
        return self._count_messages(errors.with_columns(status=status), "status")

    @cached_property
    def rare_failures(self) -> pl.DataFrame:
        """`message`, `event_count`, `line` and `file` of each rare message below error level that names a failure."""
        counts = pl.Series(self.events.frequency)
        is_rare = (counts < MIN_TEMPLATE_COUNT) & (counts <= MAX_RARE_MESSAGE_FRACTION * len(self.events))
        codes = (is_rare & self._messages.str.contains(FAILURE_PATTERN)).arg_true().cast(pl.Int32)
        return self._count_messages(self._rows.filter(pl.col("code").is_in(codes.implode()), ~pl.col("is_error")))

    def _count_messages(self, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
        groups = rows.filter(pl.col("code") >= 0).group_by("code", maintain_order=True)
        counts = groups.agg(pl.len().alias("event_count"), pl.first("line", "file", *columns))
        counts = counts.sort("event_count", descending=True, maintain_order=True)
        return counts.select(self._messages.gather(counts["code"]), pl.exclude("code"))

    def to_frame(self) -> pl.DataFrame:
        """Return `line`, `file`, `time`, `service`, `source`, `session` and `is_error` per event, in input order."""
        return self._rows.drop("code").cast({"service": pl.String})

    def summarize(self) -> ExplanationSummary:
        """Return the summary that `unbraid explain` prints."""
        labels = self._session_labels
        keys = labels.find_key_examples(self.events) if labels else {}
        return ExplanationSummary(self, keys, labels.inferred.expected_accuracy if labels and labels.inferred else None)

    def report(self, path: ReportPath = None, *, with_lines: bool = False) -> Report:
        """Create the explorable HTML page.

        Parameters
        ----------
        path
            The file to write, or None to write nothing.
        with_lines
            Embed the text of the lines, with e-mail addresses and credentials masked. By default a line appears as its
            template, and a message that occurs fewer than three times is hidden unless an incident blames it.
        """
        from unbraid._report import save_if_requested, validate_report_path
        from unbraid._report.pages.explanation import build_page

        validate_report_path(path, self.events.files.paths if self.events.files else ())
        summary = (self if with_lines else self._redact()).summarize()
        return save_if_requested(build_page(summary, self._rows, with_lines=with_lines), path)

    def _redact(self) -> Explanation:
        """Return a copy with a digest for each rare template that no incident blames."""
        keys = [name for name in ("line", "file") if name in self.incidents.columns]
        blamed_codes = self._rows.join(self.incidents, keys, "semi")["code"].unique()
        blamed = [self.events.symbols[code] for code in blamed_codes if code >= 0]
        events = redact_events(self.events, blamed, keep_new=False)
        redacted = replace(self, events=events, sources=self.sources and redact_model(self.sources))
        # A digest has no words to search, so this table is carried over.
        names = pl.col("message").replace(self._messages, redacted._messages)
        vars(redacted)["rare_failures"] = self.rare_failures.with_columns(names)
        return redacted

    @cached_property
    def _messages(self) -> pl.Series:
        texts = [str(symbol).encode(errors="backslashreplace").decode() for symbol in self.events.symbols]
        return pl.Series("message", texts, pl.String)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def __repr__(self) -> str:
        return f"Explanation({self.summarize().headline!r})"


def _rank_starts(rows: pl.DataFrame) -> dict[int, int]:
    """Rank each code by the sessions that it starts, then by the mean pause of its workflow before it. 0 is first."""
    sample = rows.head(START_SAMPLE_SIZE).sort("time", maintain_order=True)
    statistics = (
        sample.with_columns(
            is_start=pl.col("session").is_first_distinct() & pl.col("session").is_not_null(),
            pause=pl.col("time").diff().over("source"),
        )
        .group_by("code", maintain_order=True)
        .agg(pl.sum("is_start"), pl.mean("pause"))
        .sort("is_start", "pause", descending=True, nulls_last=True, maintain_order=True)
    )
    return {code: rank for rank, code in enumerate(statistics["code"])}


def _rotate_cycle(path: list[int], start_ranks: Mapping[int, int]) -> list[int]:
    """Return the distinct codes of `path` or, if most of it is a final cycle, that cycle from its best-ranked code."""
    cycle = path[path.index(path[-1]) : -1]
    if 2 * len(cycle) < len(path):
        return list(dict.fromkeys(path))
    start = int(np.argmin([start_ranks.get(code, len(start_ranks)) for code in cycle]))
    return cycle[start:] + cycle[:start]


def _get_services(events: Events, codes: NDArray[np.int32]) -> pl.Series:
    """Return the writer of each event in input order, or null where the log names none."""
    if events.writers is not None and None not in events.writers:
        return pl.Series([*events.writers, None], dtype=pl.Categorical).gather(codes)
    services = pl.Series([None], dtype=pl.String).new_from_index(0, len(events))
    field = events.extract_fields(["service"]).get("service")
    if field and 2 * len(field.rows) > len(events):  # On fewer events it is a value within some messages.
        services = services.scatter(field.rows, field.values)
    return services.cast(pl.Categorical)
