"""The summary records of a chain, of its analysis, and of tests on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from unbraid._chain import Chain, hypothesis_tests
from unbraid._chain.merging import Dendrogram
from unbraid._events import Events, Symbol
from unbraid._stats.contingency import HypothesisTest
from unbraid._summary import Summary, SummaryWriter, can_join_inline
from unbraid._text import format_count, format_percent
from unbraid.errors import validate_probability

MAX_CLASSES = MAX_PATTERNS = MAX_MERGES = MAX_SYMBOLS = 12
MAX_LONG_PATTERNS = 3
MAX_NEXT_SYMBOLS = 4

MAX_DENSE_SYMBOLS = 32
"""Up to this alphabet size a class lists every symbol. Above it, a class lists only its observed symbols."""


@dataclass(frozen=True, eq=False)
class ChainSummary(Summary):
    chain: Chain
    stability: Sequence[float] | None = None
    dendrogram: Dendrogram | None = None

    @classmethod
    def from_model(cls, model: Chain) -> Self:
        return cls(model)

    @property
    def headline(self) -> str:
        chain = self.chain
        size = f"{format_count(chain.n_classes, 'class')}, {format_count(chain.n_parameters, 'parameter')}"
        if self._is_fitted and (chain.selection is None or chain.selection.order_given):
            return f"A chain of order {chain.order}: {size}. The order was given, not selected from the data."
        history = "the last one" if chain.order == 1 else f"up to {chain.order} symbols before it"
        memory = f"The next symbol depends on {history}." if chain.order else "It has no memory."
        return f"A chain of order {chain.order}: {size}. {memory}"

    @property
    def description(self) -> str:
        """How the order was selected, and how well the chain fits."""
        chain, scores, sentences = self.chain, self.chain.order_scores, []
        if chain.selection is not None and len(scores) > 1:
            criterion = "BIC" if chain.selection.criterion == "bic" else "evidence"
            sentences.append(f"Orders 0 to {max(scores)} were compared by {criterion}.")
            if not chain.order:
                sentences.append("Earlier symbols do not help to predict the next one.")
            elif chain.order == max(scores):
                sentences.append("The highest scored best, so the true order may be higher: try a higher --max-order.")
        marginal = chain.marginal[chain.marginal > 0]
        memoryless = f", against {-marginal @ np.log2(marginal):.3f} without memory" if chain.order else ""
        if not self._is_fitted:
            return f"Entropy rate: {chain.entropy_rate:.3f} bits per event{memoryless}."
        entropy = abs(chain.log_likelihood) / np.log(2) / (chain.class_counts.counts.sum() or 1)
        sentences.append(f"Conditional entropy in the data: {entropy:.3f} bits per event{memoryless}.")
        sentences.append(f"Log-likelihood {chain.log_likelihood:,.1f}, BIC {chain.bic:,.1f}.")
        return " ".join(sentences)

    def to_dict(self) -> dict[str, Any]:
        chain, selection = self.chain, self.chain.selection
        fields = {
            "order": chain.order,
            "symbols": chain.symbols,
            "structure": selection and selection.structure,
            "criterion": selection and selection.criterion,
            "n_classes": chain.n_classes,
            "n_parameters": chain.n_parameters,
            "n_events": chain.n_events,
            "log_likelihood": chain.log_likelihood if self._is_fitted else None,
            "bic": chain.bic if self._is_fitted else None,
            "entropy_rate": chain.entropy_rate,
            "stationary": chain.stationary.tolist(),
            "marginal": chain.marginal.tolist(),
            "terminal_symbols": chain.terminal_symbols,
            "order_given": bool(selection and selection.order_given),
            "order_scores": chain.order_scores,
            "classes": list(self._describe_classes(range(chain.n_classes))),
        }
        if self.dendrogram is not None:
            fields["dendrogram"] = {**vars(self.dendrogram), "linkage": self.dendrogram.linkage.tolist()}
        return fields

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        writer.print_paragraph(self.description)
        fractions = self.chain.class_marginal
        shown, omitted = writer.truncate_list(np.argsort(-fractions, kind="stable").tolist(), MAX_CLASSES)
        for fields in self._describe_classes([label for label in shown if fractions[label] or not self._is_fitted]):
            self._render_class(writer, fields)
        if omitted:
            writer.print_blank_line()
            fraction = format_percent(fractions[list(omitted)].sum())
            writer.print_paragraph(f"{len(omitted):,} smaller classes: {fraction} of transitions", "bold")
        if terminal_symbols := self.chain.terminal_symbols:
            _render_symbols(writer, "Terminal symbols, which always end a sequence", terminal_symbols)
        if self.chain.order:
            writer.print_blank_line()
            legend = "A context is the symbols just before an event, oldest first; * is anything."
            intervals = " Ranges are 95% intervals, conditional on the classes." if self._is_fitted else ""
            writer.print_paragraph(legend + intervals, "dim")
        if self.dendrogram is not None:
            self._render_dendrogram(writer, self.dendrogram)

    @property
    def _is_fitted(self) -> bool:
        return self.chain.ngram_counts is not None

    def _describe_classes(self, labels: Sequence[int]) -> Iterator[dict[str, Any]]:
        chain = self.chain
        symbols, suffixes, patterns = chain.symbols, chain.suffixes, chain.patterns
        for label in labels:
            counts = chain.class_counts.to_dense(label, label + 1, len(symbols))[0]
            probabilities = chain.predictor.get_row_probabilities(label, label + 1)[0]
            lower, upper = chain.compute_class_intervals(label, label + 1)[:, 0]
            is_observed = (counts if self._is_fitted else probabilities) > 0
            codes = np.flatnonzero(is_observed | (len(symbols) <= MAX_DENSE_SYMBOLS))
            columns = (column[codes].tolist() for column in (probabilities, lower, upper, counts))
            yield {
                "class": label,
                "share": float(chain.class_marginal[label]),
                "patterns": patterns[label],
                "suffixes": suffixes[label],
                **({} if self.stability is None else {"stability": self.stability[label]}),
                "next": [
                    dict(zip(("symbol", "probability", "low", "high", "count"), row, strict=True))
                    for row in zip((symbols[code] for code in codes), *columns, strict=True)
                ],
            }

    def _render_class(self, writer: SummaryWriter, fields: dict[str, Any]) -> None:
        writer.print_blank_line()
        stability = f", stability {fields['stability']:.2f}" if "stability" in fields else ""
        title = f"Class {fields['class']}: {format_percent(fields['share'])} of transitions{stability}"
        writer.print_paragraph(title, "bold cyan")
        if self.chain.order and can_join_inline(self.chain.symbols):
            patterns, omitted = writer.truncate_list(fields["patterns"], MAX_PATTERNS)
            remainder = f" and {len(omitted):,} more" if omitted else ""
            writer.print_paragraph(", ".join(patterns) + remainder, indent="  after: ")
        elif self.chain.order:
            suffixes, omitted = writer.truncate_list(fields["suffixes"], MAX_LONG_PATTERNS)
            for suffix in suffixes:
                for index, symbol in enumerate(suffix or ["*"]):
                    writer.print_row("   then: " if index else "  after: ", symbol)
            if omitted:
                writer.print_paragraph(f"and {format_count(len(omitted), 'other context')}", "dim", indent="  ")
        possible = [row for row in fields["next"] if row["count" if self._is_fitted else "probability"]]
        rows, omitted = writer.truncate_list(sorted(possible, key=lambda row: -row["probability"]), MAX_NEXT_SYMBOLS)
        for row in rows:
            interval = f"({row['low']:.1%} to {row['high']:.1%})".ljust(19) if self._is_fitted else ""
            writer.print_row(f"  {format_percent(row['probability']):>6} {interval}", row["symbol"])
        writer.print_omitted_count(omitted)

    def _render_dendrogram(self, writer: SummaryWriter, dendrogram: Dendrogram) -> None:
        """Write the merges on either side of the cut."""
        clusters, rows = [(name, 1) for name in dendrogram.leaves], []
        for first, second, height, size in dendrogram.linkage.tolist():
            pair = clusters[int(first)], clusters[int(second)]
            names = (name if count == 1 else f"{name} (+{count - 1})" for name, count in pair)
            rows.append((f"  d = {height:8.3f}  ", "  with  ".join(names)))
            clusters.append((pair[0][0], int(size)))
        writer.print_blank_line()
        title = f"Merges, closest first. A merge raises BIC when d is under {dendrogram.threshold:g}."
        writer.print_paragraph(title, "bold")
        within, closer = writer.truncate_list(rows[: dendrogram.cut][::-1], MAX_MERGES)
        between, farther = writer.truncate_list(rows[dendrogram.cut :], MAX_MERGES)
        if closer:
            writer.print_paragraph(f"{len(closer):,} closer merges", "dim", indent="  ")
        for row in reversed(within):
            writer.print_row(*row)
        writer.print_paragraph(f"-- the cut: {format_count(self.chain.n_classes, 'class')} --", "cyan", indent="  ")
        for row in between:
            writer.print_row(*row)
        writer.print_omitted_count(farther)


@dataclass(frozen=True, eq=False)
class AnalysisSummary(Summary):
    """The long-run behavior of a chain. Passage times are to `targets`, or else to all symbols if they are few."""

    chain: Chain
    period: int
    classes: list[list[Symbol]]
    closed_classes: list[list[Symbol]]
    absorption: dict[Symbol, list[float]]
    """For each recurrent symbol, by starting symbol. Empty unless there is a choice of closed classes."""
    passage_times: list[tuple[list[Symbol], list[float]]]

    @classmethod
    def from_model(cls, model: Chain, targets: Sequence[Symbol] = ()) -> Self:
        symbols, classes = model.symbols, model.find_communicating_classes()
        closed_classes, absorption = model.find_communicating_classes(closed_only=True), {}
        if len(classes) > len(closed_classes) > 1:
            columns = zip(symbols, model.compute_absorption_probabilities().T, strict=True)
            absorption = {symbol: column.tolist() for symbol, column in columns if np.count_nonzero(column) > 1}
        target_sets = [[symbol] for symbol in symbols] if len(symbols) <= MAX_DENSE_SYMBOLS else []
        if len(classes) > len(closed_classes):
            target_sets = [[symbol for members in closed_classes for symbol in members]]
        target_sets = [list(targets)] if targets else target_sets
        times = [(each, model.compute_first_passage_times(each).tolist()) for each in target_sets]
        return cls(model, model.period, classes, closed_classes, absorption, times)

    @property
    def headline(self) -> str:
        structure = f"{len(self.classes):,} communicating classes, {len(self.closed_classes):,} of them closed"
        period = "aperiodic" if self.period == 1 else f"period {self.period:,}"
        structure = "irreducible" if len(self.classes) == 1 else structure
        return f"A chain of order {self.chain.order}: {structure}, {period}."

    def to_dict(self) -> dict[str, Any]:
        return {
            "symbols": self.chain.symbols,
            "stationary": self.chain.stationary.tolist(),
            "entropy_rate": self.chain.entropy_rate,
            "period": self.period,
            "communicating_classes": self.classes,
            "closed_classes": self.closed_classes,
            "terminal_symbols": self.chain.terminal_symbols,
            "end_probabilities": None if (ends := self.chain.end_probabilities) is None else ends.tolist(),
            "absorption": [{"symbol": symbol, "probabilities": column} for symbol, column in self.absorption.items()],
            "first_passage_times": [
                {"targets": targets, "times": [time if time < np.inf else None for time in times]}
                for targets, times in self.passage_times
            ],
        }

    def render(self, writer: SummaryWriter) -> None:
        chain = self.chain
        writer.print_paragraph(self.headline, "bold")
        if chain.prior:
            text = "Smoothing makes every transition possible. For the observed ones, fit with --prior 0."
            writer.print_paragraph(text)
        if chain.end_probabilities is not None:
            text = "The data had many sequences. Except after a terminal symbol, the values below treat an end as "
            writer.print_paragraph(text + "censoring: they describe a sequence that continues.")
            self._render_column(writer, "Probability that a sequence ends after", chain.end_probabilities.tolist())
        if chain.terminal_symbols:
            _render_symbols(writer, "Terminal symbols, which count as absorbing", chain.terminal_symbols)
        else:
            for members in writer.truncate_list(self.closed_classes if len(self.classes) > 1 else [], MAX_CLASSES)[0]:
                _render_symbols(writer, "Closed class" if len(members) > 1 else "Absorbing symbol", members)
            title = f"Stationary distribution (entropy rate {chain.entropy_rate:.3f} bits per event)"
            title += ", one of many" * (len(self.closed_classes) > 1)
            self._render_column(writer, title, chain.stationary.tolist())
        for symbol, column in writer.truncate_list(list(self.absorption.items()), MAX_CLASSES)[0]:
            self._render_column(writer, f"Probability of absorption in {symbol}, from", column, [symbol])
        for targets, times in writer.truncate_list(self.passage_times, MAX_NEXT_SYMBOLS)[0]:
            is_short = len(targets) <= MAX_NEXT_SYMBOLS
            name = " or ".join(map(str, targets)) if is_short else f"any of {len(targets):,} symbols"
            self._render_column(writer, f"Mean first passage time to {name}, from", times, targets, "9.5g")

    def _render_column(
        self, writer: SummaryWriter, title: str, values: list[float], skipped: Sequence[Symbol] = (), spec: str = "9.5f"
    ) -> None:
        """Write the positive `values`. If they must be truncated, the largest come first."""
        rows = [row for row in zip(values, self.chain.symbols, strict=True) if row[0] and row[1] not in skipped]
        rows = sorted(rows, key=lambda row: -row[0]) if len(rows) > MAX_SYMBOLS else rows
        writer.print_blank_line()
        writer.print_paragraph(title, "bold cyan")
        shown, omitted = writer.truncate_list(rows, MAX_SYMBOLS)
        for value, symbol in shown:
            writer.print_row(f"  {value:{spec}}  ", symbol)
        writer.print_omitted_count(omitted)


@dataclass(frozen=True)
class HypothesisSummary(Summary):
    tests: Mapping[str, tuple[str, HypothesisTest]]
    """By JSON key: the null hypothesis, and the result."""
    level: float

    @classmethod
    def from_events(
        cls,
        events: Events,
        *,
        order: int,
        blocks: int,
        groups: str | None,
        expected: Chain | None,
        expected_name: str | None,
        level: float,
        seed: int,
    ) -> Self:
        """Test the order and the homogeneity in time, and also the column `groups` and the fit to `expected`."""
        level = validate_probability("level", level, 0.05)
        by_order = hypothesis_tests.run_order_test(events, order, seed=seed)
        by_time = hypothesis_tests.run_homogeneity_test(events, blocks, order=order, seed=seed)
        tests = {
            "order": (f"the order is {order}, against {order + 1}", by_order),
            "homogeneity": (f"the probabilities are the same in {blocks:,} blocks of time", by_time),
        }
        if groups is not None:
            by_group = hypothesis_tests.compare_groups(events, groups, order=order, seed=seed)
            tests["groups"] = f"the probabilities are the same for each value of '{groups}'", by_group
        if expected is not None:
            by_fit = hypothesis_tests.run_goodness_of_fit_test(events, expected, seed=seed)
            tests["goodness_of_fit"] = f"the probabilities are those of {expected_name}", by_fit
        return cls(tests, level)

    @property
    def headline(self) -> str:
        rejected_count = sum(test.p_value <= self.level for _, test in self.tests.values())
        return f"Null hypotheses rejected at level {self.level:g}: {rejected_count} of {len(self.tests)}."

    def to_dict(self) -> dict[str, Any]:
        tests = {key: {"null_hypothesis": null, **describe_test(test)} for key, (null, test) in self.tests.items()}
        return {"level": self.level, "tests": tests}

    def render(self, writer: SummaryWriter) -> None:
        writer.print_paragraph(self.headline, "bold")
        for null_hypothesis, test in self.tests.values():
            writer.print_blank_line()
            outcome = "Rejected" if test.p_value <= self.level else "Not rejected"
            writer.print_paragraph(f"{outcome}: {null_hypothesis}", "bold cyan")
            writer.print_paragraph(format_test(test), indent="  ")


def describe_test(test: HypothesisTest) -> dict[str, Any]:
    """Return `test` as JSON data, in which an infinite statistic is null."""
    return asdict(test) | ({} if test.statistic < np.inf else {"statistic": None})


def format_test(test: HypothesisTest) -> str:
    if test.statistic == np.inf:
        return "The data has a transition of probability 0."
    if not test.degrees_of_freedom:
        return "The counts have 0 degrees of freedom, so the test has no power."
    p_value = f"p = {test.p_value:.3g}" if test.p_value >= 1e-16 else "p < 1e-16"
    return f"Statistic {test.statistic:,.2f}, df {test.degrees_of_freedom:,}, {p_value} ({test.method})."


def _render_symbols(writer: SummaryWriter, title: str, symbols: Sequence[Symbol]) -> None:
    writer.print_blank_line()
    writer.print_paragraph(title, "bold cyan")
    shown, omitted = writer.truncate_list(symbols, MAX_SYMBOLS)
    for symbol in shown:
        writer.print_row("  ", symbol)
    writer.print_omitted_count(omitted)
