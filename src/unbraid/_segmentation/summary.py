"""The summary of `Regimes`, alone or with the intervals that they assign to some events."""

from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl

from unbraid._events import UNSEEN, Events
from unbraid._inference.ngrams import find_enriched_ngrams, print_enriched_ngrams
from unbraid._segmentation.annotation import Agreement
from unbraid._segmentation.model import RegimeFinding, Regimes
from unbraid._summary import Summary, SummaryWriter
from unbraid._text import format_count, format_percent
from unbraid.errors import InputError

MAX_LISTED_INTERVALS = 8


@dataclass(frozen=True, eq=False)
class RegimesSummary(Summary):
    regimes: list[dict[str, Any]]
    """The JSON object of each regime."""
    finding: RegimeFinding | None
    requested_count: int | None
    intervals: pl.DataFrame | None = None
    agreement: Agreement | None = None
    unseen_event_count: int = 0
    has_several_sequences: bool = False
    is_training_data: bool = True

    @classmethod
    def from_model(cls, model: Regimes) -> Self:
        requested = model.options.get("regimes")
        regimes = [_describe_regime(model, regime) for regime in range(model.n_regimes)]
        return cls(regimes, model.finding, requested if isinstance(requested, int) else None)

    @classmethod
    def from_intervals(
        cls,
        model: Regimes,
        events: Events,
        intervals: pl.DataFrame,
        agreement: Agreement | None,
        *,
        is_training_data: bool,
    ) -> Self:
        """Summarize `model` with the fractions and lengths of its `intervals` in `events`."""
        summary, lengths = cls.from_model(model), (intervals["end"] - intervals["start"]).to_numpy()
        names, total = intervals["regime"].cast(pl.String), max(int(lengths.sum()), 1)
        for regime in summary.regimes:
            selected = lengths[(names == str(regime["regime"])).to_numpy()]
            regime.update(events=int(selected.sum()), share=int(selected.sum()) / total, stretches=len(selected))
            regime.update(mean_length=float(selected.mean()) if len(selected) else None)
        unseen_count = int(np.count_nonzero(events.map_codes(model.symbols) == UNSEEN))
        if unseen_count == total:
            raise InputError("the model knows none of the symbols of this file. Give data like its training data.")
        return replace(
            summary,
            intervals=intervals,
            agreement=agreement,
            unseen_event_count=unseen_count,
            has_several_sequences=events.n_sequences > 1,
            is_training_data=is_training_data,
        )

    @property
    def headline(self) -> str:
        finding, count = self.finding, format_count(len(self.regimes), "regime")
        if not self.is_training_data:
            return f"Labelled by a saved model of {count}."
        if finding is None:
            return f"A model of {count}."
        if finding.gradual:
            return "One regime: the events change gradually, with no boundary. Set the order to divide them anyway."
        if len(self.regimes) == 1:
            return "One regime: no segmentation explains the events better than one chain does."
        result = f"Learned {count} from the labels." if finding.annotated else f"Found {count}."
        if finding.bits_saved >= 1:
            return result
        if finding.annotated:
            return f"{result} They explain the events no better than one chain does, so their labels may say little."
        return f"{result} One chain explains the events about as well, but each regime has symbols of its own."

    @property
    def description(self) -> str:
        """The evidence for the regimes, if they have any."""
        if not self.is_training_data or self.finding is None or self.finding.bits_saved < 1:
            return ""
        return f"They save {self.finding.bits_saved:,.0f} bits against one chain, net of the switches."

    @property
    def warnings(self) -> list[str]:
        if not self.is_training_data or self.finding is None or self.finding.converged:
            return []
        return ["Training did not converge: the boundaries were still changing. Try another seed."]

    def to_dict(self) -> dict[str, Any]:
        result = {} if self.finding is None else msgspec.structs.asdict(self.finding)
        result.pop("events", None)
        result |= {"n_regimes": len(self.regimes), "regimes": self.regimes}
        if self.intervals is not None:
            result |= {"n_intervals": len(self.intervals), "unseen_events": self.unseen_event_count}
        return result | ({} if self.agreement is None else msgspec.structs.asdict(self.agreement))

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(f"{self.headline} {self.description}".rstrip(), "bold")
        if self.is_training_data and (self.requested_count or 0) > len(self.regimes) > 1:
            writer.print_paragraph(
                f"Up to {self.requested_count} were allowed, but more did not increase the evidence."
            )
        for warning in self.warnings:
            writer.print_paragraph(warning, "yellow")
        if self.unseen_event_count:
            count = format_count(self.unseen_event_count, "event")
            writer.print_paragraph(f"Symbols new to the model take the regime around them: {count}.")
        for regime in self.regimes:
            _print_regime(regime, writer)
        if self.intervals is not None and len(self.regimes) > 1:
            self._print_intervals(self.intervals, writer)
        if (agreement := self.agreement) is not None:
            writer.print_blank_line()
            writer.print_paragraph(
                f"The model agrees with the {'training' if self.is_training_data else 'given'} labels on "
                f"{format_percent(agreement.accuracy)} of events (Matthews correlation {agreement.matthews:.2f})."
            )
            for note in agreement.notes:
                writer.print_paragraph(note, "yellow")

    def _print_intervals(self, intervals: pl.DataFrame, writer: SummaryWriter) -> None:
        writer.print_blank_line()
        writer.print_paragraph("Intervals (counted from 0, end not included)", "bold")
        shown, omitted = writer.truncate_list(range(len(intervals)), MAX_LISTED_INTERVALS)
        for row in intervals.head(len(shown)).iter_rows(named=True):
            location = f"{row['sequence']}: " * self.has_several_sequences + f"{row['start']:,} to {row['end']:,}"
            strand = f" ({row['strand']})" if row.get("strand") else ""
            start_time = f", from {row['first_time']:%Y-%m-%d %H:%M:%S}" if "first_time" in row else ""
            writer.print_row("  ", f"{location:<24} regime {row['regime']}{strand}{start_time}")
        if omitted:
            writer.print_paragraph(f"and {len(omitted):,} more: --intervals FILE writes them all", "dim", indent="  ")


def _describe_regime(model: Regimes, regime: int) -> dict[str, Any]:
    parts = [part for part in model.parts if part.regime == regime and not part.border]
    inside, outside = (
        [model.chains[state] for state in np.flatnonzero((model.topology.regime == regime) == is_inside)]
        for is_inside in (True, False)
    )
    length = float(model.mean_lengths[regime])
    return {
        "regime": model.names[regime],
        "share": float(model.shares[regime]),
        "mean_length": length if np.isfinite(length) else None,
        "order": max(chain.order for chain in inside),
        "parameters": sum(chain.n_parameters for chain in inside),
        "parts": len(parts),
        "period": max(part.period for part in parts),
        "stranded": any(part.stranded for part in parts),
        "traits": find_enriched_ngrams(inside, outside),
    }


def _print_regime(regime: dict[str, Any], writer: SummaryWriter) -> None:
    count, length = regime.get("stretches"), regime["mean_length"]
    if count is None:
        extent = "" if length is None else f", about {length:,.0f} per interval"
    else:
        extent = f", in {count:,} intervals of {length:,.0f} on average" if count > 1 else ", in one interval" * count
    writer.print_blank_line()
    writer.print_paragraph(f"Regime {regime['regime']}: {format_percent(regime['share'])} of events{extent}", "bold")
    details = [f"order {regime['order']}", format_count(regime["parameters"], "parameter")]
    details += [f"{regime['parts']} submodels"] * (regime["parts"] > 1)
    details += [f"period {regime['period']}"] * (regime["period"] > 1) + ["either strand"] * regime["stranded"]
    writer.print_paragraph(", ".join(details), indent="  ")
    print_enriched_ngrams(regime["traits"], writer)
