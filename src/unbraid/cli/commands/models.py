"""The subcommands that use a saved model of any kind: `show`, `score`, `predict`, `simulate` and `compare`."""

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import unbraid
from unbraid._summary import Summary, SummaryWriter
from unbraid._text import format_count, format_percent
from unbraid.cli import options
from unbraid.cli.options import STANDARD_STREAM, load_chain_or_mixture, validate_argument_order
from unbraid.cli.output import CommandOutput, EventsOutput, monitor_work
from unbraid.errors import InputError

if TYPE_CHECKING:
    from unbraid._model import Model
    from unbraid.io import Data

MAX_PREDICTED_SYMBOLS = 10
DEFAULT_EVENT_COUNT, MAX_EVENT_COUNT = 1000, 10**9


def run_show(
    model: options.ModelArgument,
    /,
    *,
    report: options.ReportOption = None,
    json: options.JsonOption = False,
    all: options.AllOption = False,
) -> None:
    """Run `unbraid show`."""
    outputs = options.OutputOptions(report=report, json=json, all=all)
    outputs.validate_paths([model])

    from unbraid._store import get_kind, summarize_model

    saved, output = unbraid.load(model), CommandOutput(outputs)
    output.write_report(saved.report)
    kind = get_kind(saved)
    title = f"{model}: {kind}, {format_count(len(saved.symbols), 'symbol')}, made by unbraid {saved.version}"
    output.print_summary(summarize_model(saved), title, kind=kind, version=saved.version, options=dict(saved.options))


def run_score(
    model: options.ModelArgument,
    files: options.FilesArgument,
    /,
    *,
    scheduler: options.SchedulerOption = None,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    output: options.RowsOption = None,
    report: options.ReportOption = None,
    json: options.JsonOption = False,
    all: options.AllOption = False,
) -> None:
    """Run `unbraid score`."""
    outputs = options.OutputOptions(output=output, report=report, json=json, all=all)
    outputs.validate_paths([model, *files], like=reading.like)

    import numpy as np

    from unbraid._scoring import ScoreSummary, score_events

    validate_argument_order(model, files)
    saved = unbraid.load(model)
    with monitor_work(), reading.open_events(files, output, scheduler, {}, saved) as events:
        result = EventsOutput(outputs, files, events)
        surprisal = cache(saved.surprise) if output and isinstance(events, unbraid.Events) else saved.surprise
        total = score_events(saved, events, surprisal)
        result.write_rows(
            lambda batch: {"surprise": np.where(batch.to_input_order(batch.codes) < 0, np.nan, surprisal(batch))}
        )
        result.write_model_report(saved)
    result.print_result(ScoreSummary(total, saved.is_session_model and events.n_sequences == 1))


def run_predict(
    model: options.ModelArgument,
    history: Annotated[tuple[str, ...], options.REPEATED] = (),
    /,
    *,
    steps: options.Integer = 1,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    report: options.ReportOption = None,
    json: options.JsonOption = False,
    all: options.AllOption = False,
) -> None:
    """Run `unbraid predict`.

    Parameters
    ----------
    history
        The symbols so far, oldest first, or a file whose last sequence they are. Default: the start of a sequence
    steps
        For a chain: how many events ahead.
    """
    outputs = options.OutputOptions(report=report, json=json, all=all)
    outputs.validate_paths([model, *filter(os.path.isfile, history)], like=reading.like)
    saved, output = unbraid.load(model), CommandOutput(outputs)
    data = _parse_history(history, saved, reading)
    if isinstance(saved, unbraid.Chain):
        summary = PredictionSummary(saved.predict(data, steps), saved.predict_end(data) if steps == 1 else None)
    elif steps == 1:
        summary = PredictionSummary(saved.predict(data), None)
    else:
        raise InputError(f"--steps needs a chain, and {model} holds a {type(saved).__name__}")
    output.write_report(saved.report)
    output.print_summary(summary)


def _parse_history(words: tuple[str, ...], model: Model, reading: options.InputOptions) -> Data:
    """Interpret each word as a symbol, else a file, else comma-separated or single-character symbols."""
    alphabet = set(map(str, model.symbols))
    if len(words) == 1 and words[0] not in alphabet and (words[0] == STANDARD_STREAM or os.path.exists(words[0])):
        return reading.read_events(words, model)
    symbols: list[str] = []
    for word in words:
        candidates = [word], word.replace(",", " ").split(), list(word)
        if (tokens := next(filter(alphabet.issuperset, candidates), None)) is None:
            raise InputError(
                f"{word!r} is neither a symbol of the model nor a file. 'unbraid show' describes the model."
            )
        symbols += tokens
    return symbols


@dataclass(frozen=True)
class PredictionSummary(Summary):
    probabilities: dict[Any, float]
    """The result of `Model.predict`. The symbol None means that the sequence has ended."""
    end_probability: float | None

    @property
    def headline(self) -> str:
        if self.end_probability is None or None in self.probabilities:
            return ""
        return f"The sequence ends here with probability {format_percent(self.end_probability)}. If it continues:"

    def to_dict(self) -> dict[str, Any]:
        ranked = sorted(self.probabilities.items(), key=lambda item: -item[1])
        rows = [{"symbol": symbol, "probability": probability} for symbol, probability in ranked]
        return {"next": rows, "end_probability": self.end_probability}

    def render(self, writer: SummaryWriter) -> None:
        if self.headline:
            writer.print_paragraph(self.headline)
        shown, omitted = writer.truncate_list(self.to_dict()["next"], MAX_PREDICTED_SYMBOLS)
        for row in shown:
            symbol = "(the sequence has ended)" if row["symbol"] is None else row["symbol"]
            writer.print_row(f"{format_percent(row['probability']):>6}  ", symbol)
        if omitted:
            remainder = format_percent(sum(row["probability"] for row in omitted))
            writer.print_paragraph(f"{remainder} for {len(omitted):,} more", "dim")


def run_simulate(
    model: options.ModelArgument,
    /,
    n: Annotated[options.OptionalInteger, Parameter(alias="-n")] = None,
    *,
    sequences: options.OptionalInteger = None,
    seed: options.SeedOption = 0,
    output: Annotated[options.OutputFile, Parameter(alias="-o")] = None,
    report: options.ReportOption = None,
) -> None:
    """Run `unbraid simulate`.

    Parameters
    ----------
    n
        The number of events (default 1000), or with --sequences the length of each (default random).
    sequences
        For a chain: the number of complete sequences.
    output
        A .csv, .jsonl, .parquet, .xlsx, .xes or .fa file. Default: CSV on standard output
    """
    output = STANDARD_STREAM if output is None else output
    options.OutputOptions(output=output, report=report).validate_paths([model])
    if n is not None and n > MAX_EVENT_COUNT:
        raise InputError(
            f"at most {MAX_EVENT_COUNT:,} events are made at once. Run again with another --seed for more."
        )
    with monitor_work():
        saved = unbraid.load(model)
        if sequences is None:
            events = saved.sample(DEFAULT_EVENT_COUNT if n is None else n, seed)
        elif isinstance(saved, unbraid.Chain):
            events = saved.sample_sequences(sequences, seed, length=n)
        else:
            raise InputError(f"--sequences needs a chain, and {model} holds a {type(saved).__name__}")
        if report is not None:
            saved.report(report, events)
        if output.lower().endswith((".fa", ".fasta", ".fna", ".faa")):
            numbers = range(1, events.n_sequences + 1)
            events = replace(events, cases=["simulated" + f"-{number}" * (len(numbers) > 1) for number in numbers])
        unbraid.write(events, output)


def run_compare(
    first: str,
    second: str,
    /,
    *,
    level: options.Probability = 0.05,
    exact: options.Flag = False,
    report: options.ReportOption = None,
    json: options.JsonOption = False,
) -> int:
    """Run `unbraid compare`, and return 1 if the models differ.

    Parameters
    ----------
    first
        A saved chain or mixture, or a CSV matrix of transition counts or probabilities.
    second
        Another.
    level
        The significance level of the test on fitted models.
    exact
        Skip the test, and decide whether any stream can tell the models apart.
    """
    outputs = options.OutputOptions(report=report, json=json)
    outputs.validate_paths([first, second])

    from unbraid.mixtures.summary import ComparisonSummary

    output = CommandOutput(outputs)
    with monitor_work():
        models = load_chain_or_mixture(first), load_chain_or_mixture(second)
        summary = ComparisonSummary.from_models(models, (first, second), None if exact else level)
        if report is not None:
            from unbraid._report.pages.mixture import create_comparison_report

            output.write_report(create_comparison_report(models, summary).save)
    output.print_summary(summary)
    return int(summary.is_different)
