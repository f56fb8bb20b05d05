"""The subcommands that separate the chains of one stream: `split`, `unmix`, `sessions` and `segment`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import unbraid
from unbraid._text import format_count
from unbraid.cli import options
from unbraid.cli.options import load_chain_or_mixture, load_model, parse_duration, parse_integer_or_keyword
from unbraid.cli.output import EventsOutput, monitor_work
from unbraid.errors import InputError


def run_sessions(
    files: options.FilesArgument,
    /,
    *,
    key: options.Columns = None,
    no_keys: options.Flag = False,
    known: options.Column = None,
    evidence: options.Columns = None,
    starts: options.Symbols = None,
    ends: options.Symbols = None,
    max_gap: options.Duration = None,
    truth: options.Column = None,
    model: options.SavedModelOption = None,
    seed: options.SeedOption = 0,
    scheduler: options.SchedulerOption = None,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Run `unbraid sessions`.

    Parameters
    ----------
    key
        A field or column that identifies a session, such as ip. Repeatable. Default: found
    no_keys
        Use no field of the messages.
    known
        The ids of some rows. With ids on all, --save keeps a process trained on them.
    evidence
        A column, such as user, that may keep its value along a session. Repeatable.
    starts
        A symbol that begins sessions. Repeat it to name them all.
    ends
        The same for ends.
    max_gap
        The longest pause in a session: 90s, 30m, 12h, 7d.
    truth
        True ids, used only to report accuracy.
    """
    outputs.validate_paths(files, model=model, like=reading.like)
    arguments: dict[str, Any] = {
        "max_gap": None if max_gap is None else parse_duration("--max-gap", max_gap),
        "seed": seed,
    }
    if model is not None and (starts or ends or key or no_keys):
        raise InputError("--key, --no-keys, --starts and --ends are part of a saved process. Omit them, or --model.")
    if key and no_keys:
        raise InputError("--key and --no-keys contradict each other. Omit one of them.")

    from unbraid._sessions import NoKeyError
    from unbraid._sessions.otlp import OTLP_SUFFIX
    from unbraid._sessions.summary import SessionsSummary

    keys, traces_path = () if no_keys else key, None
    if outputs.output is not None and outputs.output.lower().endswith(OTLP_SUFFIX):
        traces_path, outputs = outputs.output, replace(outputs, output=None)
    in_memory = {"--no-keys": no_keys, "--known": known, "--evidence": evidence, "--starts": starts, "--ends": ends}
    in_memory |= {"--truth": truth, "--model": model, "-o in this format": traces_path}
    process = None if model is None else _load_process(model)
    with monitor_work(), reading.open_events(files, outputs.output, scheduler, in_memory, process) as events:
        output = EventsOutput(outputs, files, events)
        if isinstance(events, unbraid.Scan):
            try:
                scan = unbraid.sessions(events, keys=keys, **arguments)
            except NoKeyError:
                if scheduler is not None:
                    raise
                events = reading.read_events(files)
                output = EventsOutput(outputs, files, events)
            else:
                output.save_model(scan.model)
                if outputs.output is not None:
                    output.record_rows(outputs.output, scan.write(outputs.output))
                output.write_report(lambda path: scan.head.report(path), ". Its figures show the first events")
                summary = SessionsSummary.from_scan(scan)
        if isinstance(events, unbraid.Events):
            true_ids = None if truth is None else events.column(truth)
            arguments |= {"known": known, "evidence": evidence}
            if process is None:
                found = unbraid.sessions(events, keys=keys, starts=starts, ends=ends, **arguments)
            else:
                found = process.sessions(events, **arguments)
            summary = replace(
                SessionsSummary.from_model(found),
                accuracy=None if true_ids is None else found.accuracy(true_ids),
                truth_name=truth or "",
                has_unused_cases=events.cases is not None and known is None,
            )
            output.save_model(found.model)
            output.write_rows(lambda _: {"session": found.ids, "confidence": found.confidence.round(3)})
            if traces_path is not None:
                found.write_otlp(traces_path, events)
                output.record_file("output", "a trace for each session", traces_path)
            output.write_model_report(found)
    output.print_result(summary)


def _load_process(path: str) -> unbraid.Process:
    """Load a saved process, or the process of saved sessions."""
    model: Any = load_model(path, (unbraid.Process, unbraid.Sessions), "sessions")
    return model if isinstance(model, unbraid.Process) else model.model


def run_segment(
    files: options.FilesArgument,
    /,
    *,
    regimes: options.IntegerOrAuto = None,
    labels: Annotated[str | None, Parameter(metavar="COLUMN|BED")] = None,
    by_name: options.Flag = False,
    period: options.OptionalInteger = None,
    order: options.OptionalInteger = None,
    bins: options.BinsOption = None,
    model: options.SavedModelOption = None,
    seed: options.SeedOption = 0,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
    intervals: options.OutputFile = None,
) -> None:
    """Run `unbraid segment`.

    Parameters
    ----------
    regimes
        The maximum number of regimes, or auto. Each must increase the evidence. Default: 2
    labels
        Learn from these labels. With --model, measure it against them.
    by_name
        Each name in the BED file is a regime. Otherwise all its intervals are one.
    period
        The phases through which a regime may cycle. Default: 3 for annotated DNA, else 1
    order
        The order of each regime's chain. With 0, only frequencies differ.
    intervals
        Write the intervals as CSV, or as BED to FILE.bed, which -o also takes.
    """
    outputs.validate_paths(files, outputs={"--intervals": intervals}, labels=labels, model=model, like=reading.like)
    if model is not None and {regimes, period, order, bins} != {None}:
        raise InputError("--model labels with the saved regimes. Leave out --regimes, --period, --order and --bins.")

    from unbraid._segmentation.annotation import compute_agreement
    from unbraid._segmentation.summary import RegimesSummary
    from unbraid.io.bed import is_bed
    from unbraid.io.binning import parse_bins

    interval_paths = [] if intervals is None else [intervals]
    if outputs.output is not None and is_bed(outputs.output):
        interval_paths.insert(0, outputs.output)
        outputs = replace(outputs, output=None)
    with monitor_work():
        saved = None if model is None else load_model(model, unbraid.Regimes, "segment")
        events = reading.read_events(files, saved if bins is None else parse_bins(bins))
        output = EventsOutput(outputs, files, events)
        limit = parse_integer_or_keyword("2" if regimes is None else regimes)
        fitted = saved or unbraid.segment(
            events, regimes=limit, labels=labels, period=period, by_name=by_name, order=order, seed=seed
        )
        states = fitted.decode_states(events)
        agreement = None if labels is None else compute_agreement(fitted, states, events, labels, by_name=by_name)
        frame = fitted.build_intervals(states, events)
        summary = RegimesSummary.from_intervals(fitted, events, frame, agreement, is_training_data=saved is None)
        output.save_model(fitted)
        output.write_rows(lambda _: {"regime": fitted.label_states(states, events)})
        output.write_model_report(fitted)
        for path in interval_paths:
            output.record_file("intervals", format_count(fitted.write_intervals(frame, path), "interval"), path)
    output.print_result(summary)


SwitchOption = Annotated[
    Literal["auto", "independent", "markov"], Parameter(help="Whether the next source depends on the last (markov).")
]


def run_split(
    files: options.FilesArgument,
    /,
    *,
    method: Literal["evidence", "tests"] = "evidence",
    switch: SwitchOption = "auto",
    max_order: options.Integer = 1,
    level: Annotated[float | None, Parameter(metavar="P")] = None,
    prior: options.PriorOption = None,
    seed: options.SeedOption = 0,
    scheduler: options.SchedulerOption = None,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
    parts: options.PartsOption = None,
) -> None:
    """Run `unbraid split`.

    Parameters
    ----------
    method
        Search for the best explanation, or merge symbols only on a significant test.
    max_order
        The highest order of a source's chain.
    level
        For --method tests: the probability of any false merge. Default: 0.05
    """
    outputs.validate_paths(files, like=reading.like)

    from unbraid.mixtures.summary import MixtureSummary

    in_memory = {"--method tests": method == "tests", "--parts": parts}
    with monitor_work(), reading.open_events(files, outputs.output, scheduler, in_memory) as events:
        output = EventsOutput(outputs, files, events)
        mixture = unbraid.split(
            events, method=method, switch=switch, seed=seed, max_order=max_order, level=level, prior=prior
        )
        summary = MixtureSummary.from_model(mixture, events)
        output.save_model(mixture)
        output.write_rows(lambda batch: {"source": mixture.label(batch)})
        output.write_model_report(mixture)
        if parts is not None and isinstance(events, unbraid.Events):
            output.write_parts(events, summary.label_parts(events), parts)
    output.print_result(summary)


def run_unmix(
    files: options.FilesArgument,
    /,
    *,
    chains: Annotated[str, Parameter(metavar="N")] = "2",
    fixed: Annotated[tuple[str, ...], Parameter(metavar="MODEL"), options.REPEATED] = (),
    identical: options.Flag = False,
    method: Literal["em", "moments"] = "em",
    switch: SwitchOption = "auto",
    prior: options.PriorOption = None,
    seed: options.SeedOption = 0,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
    parts: options.PartsOption = None,
) -> None:
    """Run `unbraid unmix`.

    Parameters
    ----------
    chains
        The number of sources, fixed ones included, or auto.
    fixed
        A saved chain or mixture to hold while other sources are learned. Repeatable.
    identical
        All sources are copies of one chain.
    method
        Maximum likelihood, or the published formulas.
    """
    outputs.validate_paths([*files, *fixed], like=reading.like)

    from unbraid.mixtures.summary import UnmixSummary

    with monitor_work():
        fixed_models = [load_chain_or_mixture(path) for path in fixed]
        events = reading.read_events(files, next((model for model in fixed_models if model.reading), None))
        output = EventsOutput(outputs, files, events)
        mixture = unbraid.unmix(
            events,
            chains=parse_integer_or_keyword(chains),
            method=method,
            identical=identical,
            fixed=fixed_models,
            switch=switch,
            prior=prior,
            seed=seed,
        )
        summary = UnmixSummary.from_events(mixture, events)
        output.save_model(mixture)
        output.write_rows(lambda _: {"source": summary.labels, "posterior": summary.posterior})
        output.write_model_report(mixture)
        if parts is not None:
            output.write_parts(events, summary.labels, parts)
    output.print_result(summary)
