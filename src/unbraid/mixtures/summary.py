"""The summaries of a mixture, and of a comparison of two models."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array, Int64Array
from unbraid._chain import Chain
from unbraid._chain.summary import describe_test, format_test
from unbraid._events import Events, Symbol
from unbraid._progress import log_progress
from unbraid._scan import Scan
from unbraid._stats.contingency import HypothesisTest
from unbraid._summary import Summary, SummaryWriter, can_join_inline
from unbraid._text import format_count, format_duration, format_percent
from unbraid.errors import InputError, validate_probability
from unbraid.mixtures import HIGH_CONFIDENCE, Mixture
from unbraid.mixtures.equivalence import Comparison, equivalent, run_difference_test

# A summary of hundreds of templates should fit a few screens.
_MAX_SECTIONS, _MAX_PATH_LENGTH, _MAX_ROWS, _MAX_INLINE_SYMBOLS = 10, 7, 4, 30
_MIN_MESSAGE_SOURCE_FRACTION = 0.05

_SOURCE_DEFINITION = (
    "A source is a program, or a workflow within one: messages that follow one another in an order of their own, "
    "whatever falls between them."
)
_SESSIONS_HINT = (
    "If these are the stages of one workflow that runs many times at once, 'unbraid sessions' recovers its runs."
)


@dataclass(frozen=True)
class MixtureSummary(Summary):
    model: Mixture
    counts: Mapping[Symbol, int] | None = None
    """The events of each symbol in the data that was split. With them, `sources` omits the memoryless symbols."""

    @classmethod
    def from_model(cls, model: Mixture, events: Events | Scan | None = None) -> Self:
        return cls(model, None if events is None else dict(zip(events.symbols, events.frequency.tolist(), strict=True)))

    @property
    def headline(self) -> str:
        model, finding = self.model, self.model.finding
        if finding is not None and finding.verdict == "noise":
            return "No sources found: this looks like noise."
        if finding is not None and not self._source_indices:
            return "No test links any two symbols."
        if finding is not None and finding.verdict == "one process":
            return "This looks like one process."
        noun = "identical source" if model.options.get("identical") else "source"
        text = format_count(len(self._source_indices), noun)
        text += f" that share {format_count(len(model.shared), 'symbol')}" if model.shared else ""
        text += f" and {format_count(len(self._memoryless), 'memoryless symbol')}" if self._memoryless else ""
        return f"A mixture of {text}." if finding is None else f"Found {text}."

    def list_warnings(self) -> list[str]:
        """Return the reasons to distrust the sources."""
        finding, warnings = self.model.finding, []
        if finding is not None and finding.verdict != "sources" and len(self._source_indices) > 1:
            warnings.append(
                f"The {len(self._source_indices)} sources below explain the events no better than one does, so their "
                "labels may mean nothing. Either there is only one, or there are too few events to separate them."
            )
        if not self.model.converged:
            warnings.append("EM reached its iteration limit and did not converge. Try fewer chains, or another seed.")
        if finding is not None and finding.sharing is not None:
            warnings.append(
                "Several sources seem to write the same symbols. Sharing these would explain the log better, by "
                f"{finding.sharing.bits_saved:.2g} bits an event. Run 'unbraid unmix' on it with '--chains auto'."
            )
        return warnings

    def to_dict(self) -> dict[str, Any]:
        model = self.model
        indices = range(len(self._sources)) if self.counts is None else self._source_indices
        return {
            **({} if model.finding is None else msgspec.to_builtins(model.finding)),
            **({"converged": model.converged} if self.counts is None else {"counts": self.counts}),
            "sources": [self._describe_source(index) for index in indices],
            "dependencies": msgspec.to_builtins(list(model.dependency_records)),
            "groups": model.groups,
            "weights": model.weights.tolist(),
            "switch": "markov" if model.markov else "independent",
            "memoryless": self._sort_by_count(model.memoryless),
            "confidence": model.confidence,
            "shared": [
                {"symbol": symbol, "sources": list(proportions), "shares": list(proportions.values())}
                for symbol, proportions in model.shared.items()
            ],
        }

    def label_parts(self, events: Events) -> NDArray[Any]:
        """Return the output part of each event: its source, "memoryless" for all such symbols, or None."""
        sources = set(self._source_indices)
        names = [str(index) if index in sources else "memoryless" for index in range(len(self._sources))]
        return np.array([*names, None])[self.model.label(events)]

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        writer.print_paragraph(" ".join(self._explain_outcome()))
        indices = self._source_indices
        if self.counts is not None:
            indices = sorted(indices, key=lambda index: -self._fractions[index])
        shown, omitted = writer.truncate_list(indices, _MAX_SECTIONS)
        for index in shown:
            self._render_source(writer, self._describe_source(index))
        if omitted:
            fraction = format_percent(self._fractions[list(omitted)].sum())
            _print_heading(writer, f"{len(omitted):,} smaller sources: {fraction} of events", "bold")
        if self._memoryless:
            size = _format_size(max(1 - self._fractions[self._source_indices].sum(), 0), self._memoryless)
            _print_heading(writer, f"Memoryless (independent of all other symbols): {size}")
            self._render_symbols(writer, self._memoryless)
        self._render_dependencies(writer)
        self._render_shared_symbols(writer)
        self._render_merge_tests(writer)
        self._render_notes(writer)

    @cached_property
    def _sources(self) -> list[list[Symbol]]:
        """The symbols of each source, most frequent first."""
        if self.counts is not None:
            return [self._sort_by_count(chain.symbols) for chain in self.model.sources]
        orders = ((chain.symbols, np.argsort(-chain.marginal, kind="stable")) for chain in self.model.sources)
        return [[symbols[code] for code in order] for symbols, order in orders]

    @cached_property
    def _memoryless(self) -> list[Symbol]:
        """The memoryless symbols that are not listed as sources.

        Each chain of `unmix` is a source, and so is a frequent message of a raw log, such as a daemon's only line.
        """
        model, finding = self.model, self.model.finding
        if finding is not None and finding.verdict == "sources" and "chains" in model.options:
            return []
        is_large = (self._fractions >= _MIN_MESSAGE_SOURCE_FRACTION) & (finding is not None and finding.used_wording)
        large = {self._sources[index][0] for index in np.flatnonzero(is_large)}
        return self._sort_by_count([symbol for symbol in model.memoryless if symbol not in large])

    @cached_property
    def _source_indices(self) -> list[int]:
        memoryless = set(self._memoryless)
        return [index for index, symbols in enumerate(self._sources) if not memoryless.issuperset(symbols)]

    @cached_property
    def _fractions(self) -> NDArray[np.float64]:
        if (counts := self.counts) is None:
            return self.model.weights
        totals = [sum(counts[symbol] for symbol in symbols) for symbols in self._sources]
        return np.array(totals, np.float64) / sum(totals)

    @cached_property
    def _uncertain(self) -> dict[Symbol, float]:
        """The confidence of the symbols that may be in the wrong group."""
        is_marked = bool(self._source_indices) and not self.model.shared
        return {symbol: each for symbol, each in self.model.confidence.items() if is_marked and each < HIGH_CONFIDENCE}

    @cached_property
    def _count_width(self) -> int:
        return len(f"{max(self.counts.values()):,}") if self.counts else 0

    def _sort_by_count(self, symbols: list[Symbol]) -> list[Symbol]:
        return symbols if self.counts is None else sorted(symbols, key=self.counts.__getitem__, reverse=True)

    def _describe_source(self, index: int) -> dict[str, Any]:
        model, symbols, fixed_count = self.model, self._sources[index], self.model.options.get("fixed")
        return {
            "source": index,
            "name": model.names[index],
            "writer": model.writers[index],
            **({} if self.counts is None else {"events": sum(self.counts[symbol] for symbol in symbols)}),
            "share": float(self._fractions[index]),
            "order": model.sources[index].order,
            "fixed": isinstance(fixed_count, int) and index < fixed_count,
            "symbols": symbols,
            "typical_path": model.sources[index].typical_path(),
        }

    def _explain_outcome(self) -> Iterator[str]:
        model, finding = self.model, self.model.finding
        if finding is not None and finding.verdict == "noise":
            yield "No symbol helps to predict another, beyond repeats and changes of frequency. Either the events come"
            yield "in no order, or there are too few of them to show one."
        elif finding is not None and not self._source_indices:
            yield "The events follow an order, but the tests need a longer log. The default method does not."
        elif finding is not None and finding.verdict == "one process":
            yield "Its events follow an order, but no split into independent sources explains them better."
        else:
            if len(set(model.writers) - {None}) > 1:
                yield "The lines name their writers, and no source mixes two."
            if finding is not None and finding.used_layouts:
                yield "The lines come in several layouts, and no source mixes two."
            if finding is not None and finding.level is not None:
                yield f"The probability of any false merge is at most {finding.level:g}."
                yield "A short log leaves sources in pieces."
            elif finding is not None and finding.bits_saved > 0:
                yield (
                    f"They explain the events better than one process does, by {finding.bits_saved:.2g} bits an event "
                    f"({finding.bits_saved * finding.n_events:,.0f} bits in all), judging by the order of events"
                    f"{' and the gaps between them' if finding.used_times else ''}."
                )
            if finding is not None and finding.used_wording:
                yield "Messages are also grouped by their words and identifiers."
            yield "Who writes next depends on who wrote last." if model.markov else "They are interleaved at random."

    def _render_source(self, writer: SummaryWriter, source: dict[str, Any]) -> None:
        symbols, path = source["symbols"], source["typical_path"]
        is_inline, details = can_join_inline(symbols), [_format_size(source["share"], symbols)]
        details += [f"order {source['order']}"] * (source["order"] != 1) + ["held fixed"] * source["fixed"]
        name = "" if is_inline and not source["writer"] else f" ({source['name']})"
        _print_heading(writer, f"Source {source['source']}{name}: {', '.join(details)}")
        if is_inline and len(symbols) > 1:
            writer.print_paragraph(" -> ".join(map(str, path)), indent="  typical path: ")
        if is_inline or len(symbols) == 1:
            self._render_symbols(writer, symbols)
            return
        shown, omitted = writer.truncate_list(list(dict.fromkeys(path)), _MAX_PATH_LENGTH)
        title = "start of the typical path" if omitted else "typical path"
        if path[-1] in path[:-1] and not omitted:
            title += f" (then back to {shown.index(path[-1]) + 1})"
        writer.print_paragraph(f"{title}:", indent="  ")
        for number, symbol in enumerate(shown, 1):
            self._render_row(writer, symbol, f"{number}.")
        if others := [symbol for symbol in symbols if symbol not in shown]:
            writer.print_paragraph("also:", indent="  ")
            self._render_symbols(writer, others, allow_inline=False)

    def _render_symbols(self, writer: SummaryWriter, symbols: Sequence[Symbol], *, allow_inline: bool = True) -> None:
        if allow_inline and can_join_inline(symbols):
            shown, omitted = writer.truncate_list(symbols, _MAX_INLINE_SYMBOLS)
            text = ", ".join(f"{symbol}{self._format_confidence(symbol).lstrip()}" for symbol in shown)
            writer.print_paragraph(text + (f" and {len(omitted):,} more" if omitted else ""), indent="  symbols: ")
            return
        shown, omitted = writer.truncate_list(symbols, _MAX_ROWS)
        for symbol in shown:
            self._render_row(writer, symbol)
        writer.print_omitted_count(omitted, " " * 6)

    def _render_row(self, writer: SummaryWriter, symbol: Symbol, number: str = "") -> None:
        count = "" if self.counts is None else f"{self.counts[symbol]:>{self._count_width},}x  "
        writer.print_row(f"  {number:>3} {count}", symbol, self._format_confidence(symbol))

    def _format_confidence(self, symbol: Symbol) -> str:
        return f" ({int(100 * self._uncertain[symbol])}%?)" if symbol in self._uncertain else ""

    def _render_dependencies(self, writer: SummaryWriter) -> None:
        if not self.model.dependency_records:
            return
        _print_heading(writer, "Dependencies (the second source follows the first, at this median lag)")
        shown, omitted = writer.truncate_list(self.model.dependency_records, _MAX_SECTIONS)
        for each in shown:
            pair = " -> ".join(f"{index} ({self.model.names[index]})" for index in (each.source, each.target))
            writer.print_row("  ", pair, f"  {format_duration(each.lag_seconds)}")
        writer.print_omitted_count(omitted)

    def _render_shared_symbols(self, writer: SummaryWriter) -> None:
        if not (shared := self.model.shared):
            return
        _print_heading(writer, "Shared symbols, and how much of each a source writes")
        shown, omitted = writer.truncate_list(list(shared), _MAX_SECTIONS)
        for symbol in shown:
            proportions = ", ".join(f"{proportion:.0%} by {source}" for source, proportion in shared[symbol].items())
            writer.print_row("  ", symbol, f"  {proportions}")
        writer.print_omitted_count(omitted)

    def _render_merge_tests(self, writer: SummaryWriter) -> None:
        if self.model.finding is None or not self.model.finding.witnesses:
            return
        from unbraid.mixtures.published.testing import explain

        _print_heading(writer, "Why symbols were merged")
        shown, omitted = writer.truncate_list(self.model.finding.witnesses, _MAX_ROWS)
        for test in shown:
            writer.print_paragraph(explain(test), indent="  - ")
        writer.print_omitted_count(omitted, " " * 4)

    def _render_notes(self, writer: SummaryWriter) -> None:
        finding, counts = self.model.finding, self.counts
        if self._uncertain:
            size = format_count(len(self._uncertain), "symbol")
            if counts is not None:
                fraction = sum(counts[symbol] for symbol in self._uncertain) / sum(counts.values())
                size += f" ({format_percent(fraction)} of events)"
            text = f"The source of {size} is uncertain: a mark such as (60%?) gives the confidence."
            _print_heading(writer, f"{text} A longer log may resolve it.", "")
        for warning in self.list_warnings():
            _print_heading(writer, warning, "yellow")
        if finding is not None and finding.sharing is not None:
            self._render_symbols(writer, finding.sharing.symbols)
            writer.print_paragraph(_SESSIONS_HINT)
        elif counts is not None and finding is not None and finding.verdict == "sources":
            _print_heading(writer, f"{_SOURCE_DEFINITION} {_SESSIONS_HINT}", "dim")


def _print_heading(writer: SummaryWriter, text: str, style: str = "bold cyan") -> None:
    writer.print_blank_line()
    writer.print_paragraph(text, style)


def _format_size(fraction: float, symbols: Sequence[Symbol]) -> str:
    return f"{format_percent(fraction)} of events, {format_count(len(symbols), 'symbol')}"


POSTERIOR_DECIMALS = 4


@dataclass(frozen=True, eq=False)
class UnmixSummary(Summary):
    """The summary of `unmix`: the mixture, with the source of each event and its posterior."""

    mixture: MixtureSummary
    labels: Int64Array
    """The most probable source of each event, or -1 at a break."""
    posterior: Float64Array
    """The probability of each label, or NaN at a break."""

    @classmethod
    def from_events(cls, model: Mixture, events: Events) -> Self:
        log_progress("labelling the events")
        posterior = model.posterior(events)
        best = posterior.max(axis=1)
        return cls(
            MixtureSummary.from_model(model),
            np.where(best > 0, posterior.argmax(axis=1), -1),
            np.where(best > 0, best.round(POSTERIOR_DECIMALS), np.nan),
        )

    @property
    def headline(self) -> str:
        return self.mixture.headline

    def to_dict(self) -> dict[str, Any]:
        result = self.mixture.to_dict()
        sources = [{**source, "events": int((self.labels == source["source"]).sum())} for source in result["sources"]]
        return {**result, "sources": sources, "mean_posterior": float(np.nanmean(self.posterior))}

    def render(self, writer: SummaryWriter) -> None:
        self.mixture.render(writer)
        model = self.mixture.model
        if model.shared and model.finding is not None and model.finding.verdict == "sources":
            posterior = self.posterior[self.labels >= 0]
            writer.print_blank_line()
            writer.print_paragraph(
                f"If the model is right, so are about {format_percent(posterior.mean())} of the labels; "
                f"{format_percent((posterior >= HIGH_CONFIDENCE).mean())} of events have a posterior of "
                f"{HIGH_CONFIDENCE} or more."
            )


MIN_SHOWN_DISTANCE = 1e-9


@dataclass(frozen=True)
class ComparisonSummary(Summary):
    comparison: Comparison | None
    """None if the models are too large for the exact comparison."""
    test: HypothesisTest | None = None
    level: float = 0.05
    names: tuple[str, str] = ("the first", "the second")
    has_fitted_model: bool = False

    @classmethod
    def from_models(
        cls, models: tuple[Chain | Mixture, Chain | Mixture], names: tuple[str, str], level: float | None
    ) -> Self:
        """A `level` of None asks for exact equivalence, with no test."""
        if level is None:
            return cls(equivalent(*models), names=names)
        level, test = validate_probability("level", level, 0.05), run_difference_test(*models)
        try:
            comparison = equivalent(*models)
        except InputError:
            if test is None:
                raise
            comparison = None
        chains = (chain for model in models for chain in (model.sources if isinstance(model, Mixture) else [model]))
        return cls(comparison, test, level, names, any(chain.ngram_counts is not None for chain in chains))

    @property
    def is_different(self) -> bool:
        return not self.comparison and (self.test is None or self.test.p_value <= self.level)

    @property
    def headline(self) -> str:
        if self.comparison:
            return "Equivalent: no stream can tell these models apart."
        if self.test is not None:
            outcome = "Different: beyond" if self.is_different else "No significant difference: within"
            return f"{outcome} sampling error at level {self.level:g}. {format_test(self.test)}"
        word = " → ".join(map(str, (self.comparison is not None and self.comparison.word) or []))
        if not self.has_fitted_model:
            return f"Different: these models give different probabilities to {word}."
        return f"Not equivalent, as on {word}. That may be sampling error, which cannot be tested for these models."

    def to_dict(self) -> dict[str, Any]:
        exact = asdict(Comparison() if self.comparison is None else self.comparison)
        test = self.test and describe_test(self.test)
        return {"different": self.is_different, "equivalent": bool(self.comparison), **exact, "test": test}

    def render(self, writer: SummaryWriter) -> None:
        comparison = self.comparison
        writer.print_paragraph(self.headline, "bold")
        if comparison is None or comparison.word is None or comparison.probabilities is None:
            return
        if self.test is None:
            writer.print_paragraph(_format_word(comparison.word), indent="  word: ")
            for name, probability in zip(self.names, _format_distinctly(comparison.probabilities), strict=True):
                writer.print_paragraph(f"{probability} in {name}", indent="  ")
        writer.print_blank_line()
        writer.print_paragraph("Total variation distance (the fraction of words that would have to change):")
        for gap in comparison.gaps:
            probabilities = " against ".join(_format_distinctly(gap.probabilities))
            text = f"{format_percent(gap.distance)}, most on {_format_word(gap.word)} ({probabilities})"
            indent = f"  {format_count(gap.length, 'symbol')}: "
            writer.print_paragraph(text if gap.distance > MIN_SHOWN_DISTANCE else "none", indent=indent)


def _format_word(word: list[Symbol]) -> str:
    return " -> ".join(map(repr, word))


def _format_distinctly(pair: tuple[float, float]) -> list[str]:
    """Format two numbers with enough digits to show that they differ."""
    digits = next((digits for digits in range(3, 17) if f"{pair[0]:.{digits}g}" != f"{pair[1]:.{digits}g}"), 3)
    return [f"{value:.{digits}g}" for value in pair]
