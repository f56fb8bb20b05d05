"""The subcommands that find incidents: `explain`, `baseline`, `check` and `diff`."""

from typing import Annotated, Any

from cyclopts import Parameter

import unbraid
from unbraid.cli import options
from unbraid.cli.options import load_model, parse_duration, validate_argument_order
from unbraid.cli.output import EventsOutput, monitor_work
from unbraid.cli.terminal import print_warning
from unbraid.errors import InputError


def run_explain(
    files: options.FilesArgument,
    /,
    *,
    baseline: Annotated[str | None, Parameter(metavar="FILE")] = None,
    seed: options.SeedOption = 0,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    output: options.RowsOption = None,
    report: options.ReportOption = None,
    with_lines: options.OutputFlag = False,
    json: options.JsonOption = False,
    all: options.AllOption = False,
) -> None:
    """Run `unbraid explain`.

    Parameters
    ----------
    baseline
        A saved baseline, or a normal log. Default: the rest of the log
    with_lines
        Embed the lines' text in the report, with e-mail addresses and credentials masked.
    """
    outputs = options.OutputOptions(output=output, report=report, json=json, all=all)
    outputs.validate_paths(files, baseline=baseline, like=reading.like)
    if with_lines and report is None:
        raise InputError("--with-lines applies to the report. Add --report FILE.")

    from unbraid._explain import resolve_baseline

    with monitor_work():
        reference = None if baseline is None else resolve_baseline(baseline, seed, **reading.to_read_arguments())
        events = reading.read_events(files, reference)
        result = EventsOutput(outputs, files, events)
        explanation = unbraid.explain_log(events, baseline=reference, seed=seed)
        result.write_rows(lambda _: explanation.to_frame().select("source", "session").to_dict())
        result.write_report(lambda path: explanation.report(path, with_lines=with_lines))
    result.print_result(explanation.summarize())


def run_baseline(
    files: options.FilesArgument,
    /,
    *,
    false_alarms: options.Probability = 0.001,
    seed: options.SeedOption = 0,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Run `unbraid baseline`.

    Parameters
    ----------
    false_alarms
        The highest fraction of normal events, or with --case of normal sessions, to flag.
    """
    outputs.validate_paths(files, like=reading.like)

    from unbraid.anomalies.summary import BaselineSummary

    with monitor_work():
        events = reading.read_events(files)
        output = EventsOutput(outputs, files, events)
        baseline = unbraid.baseline(events, false_alarms=false_alarms, seed=seed)
        output.save_model(baseline)
        output.write_rows(lambda batch: baseline.label(batch).to_dict())
        output.write_report(baseline.report)
    if outputs.save is None:
        output.record_output("Add --save normal.json to keep it for 'unbraid check'.")
    output.print_result(BaselineSummary.from_model(baseline))


def run_check(
    model: str,
    files: options.FilesArgument,
    /,
    *,
    follow: Annotated[options.Flag, Parameter(alias="-f")] = False,
    from_end: options.Flag = False,
    timeout: options.Duration = None,
    accept: Annotated[tuple[str, ...], Parameter(metavar="LINE"), options.REPEATED] = (),
    scheduler: options.SchedulerOption = None,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
) -> int:
    """Run `unbraid check`, and return 1 if there is an incident.

    Parameters
    ----------
    model
        A saved baseline.
    follow
        Keep reading growing files or a pipe. Print each incident as it opens and closes, or with --all every final
        row. --json prints JSON Lines.
    from_end
        With --follow, skip the existing lines.
    timeout
        A session ends after this much log time without an event: 30 (seconds), 5m, 2h, 1d or never.
    accept
        Accept the finding on this line, or 'all', as normal, and --save the new baseline. Repeatable.
    """
    outputs.validate_paths(files, MODEL=model, like=reading.like)
    seconds = None if timeout is None else float("inf") if timeout == "never" else parse_duration("--timeout", timeout)
    accepted_lines = _parse_lines(accept)
    if follow and (accept or outputs.output or outputs.save or outputs.report or scheduler):
        raise InputError("--follow only prints. Omit -o, --report, --save, --accept and --scheduler.")
    if from_end and not follow:
        raise InputError("--from-end needs --follow.")
    if bool(accept) != (outputs.save is not None):
        raise InputError("--accept and --save need each other: one changes the baseline, and the other gives its path.")

    from unbraid.anomalies.checking import write_labels
    from unbraid.anomalies.summary import CheckSummary

    validate_argument_order(model, files)
    baseline = load_model(model, unbraid.Baseline, "baseline")
    if follow:
        arguments = reading.to_read_arguments(baseline)
        return _follow_files(baseline, files, outputs, timeout=seconds, from_end=from_end, **arguments)
    in_memory = {"--accept": accept, "--report": outputs.report}
    with monitor_work(), reading.open_events(files, outputs.output, scheduler, in_memory, baseline) as events:
        output = EventsOutput(outputs, files, events)
        if accept and isinstance(events, unbraid.Events):
            baseline = baseline.accept(events, lines=accepted_lines, timeout=seconds)
        result = baseline.findings(events, timeout=seconds, every=outputs.all or outputs.report is not None)
        output.save_model(baseline)
        if outputs.output is not None and isinstance(events, unbraid.Scan):
            output.record_rows(outputs.output, write_labels(baseline, events, seconds, outputs.output))
        else:
            output.write_rows(lambda batch: baseline.label(batch, timeout=seconds).to_dict())
        if outputs.report is not None and isinstance(events, unbraid.Events):
            from unbraid._report.pages.baseline import create_check_report

            output.write_report(create_check_report(baseline, result, events).save)
    output.print_result(CheckSummary(baseline, result, outputs.all))
    return int(len(result.incidents) > 0)


def _follow_files(
    baseline: unbraid.Baseline, files: list[str], outputs: options.OutputOptions, **arguments: Any
) -> int:
    from unbraid.anomalies.summary import format_live_output

    if outputs.all:
        frames = baseline.follow(files, every=True, note=print_warning, **arguments)
    else:
        frames = baseline.follow_incidents(files, note=print_warning, **arguments)
    has_finding = False
    for frame in frames:
        has_finding |= not outputs.all or frame["anomalous"].any()
        print(format_live_output(frame, as_json=outputs.json), end="", flush=True)
    return int(has_finding)


def _parse_lines(values: tuple[str, ...]) -> list[int] | None:
    if "all" in values:
        return None
    if invalid := [value for value in values if not value.isdecimal()]:
        raise InputError(f"--accept must be the line of a finding, or 'all', not {invalid[0]!r}.")
    return list(map(int, values))


def run_diff(
    files: Annotated[list[str], Parameter(name="GOOD... BAD", help="The logs of good runs, then that of the bad run.")],
    /,
    *,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    report: options.ReportOption = None,
    json: options.JsonOption = False,
    all: options.AllOption = False,
) -> int:
    """Run `unbraid diff`, and return 1 if there is an incident."""
    if len(files) < 2:
        raise InputError("diff needs the log of a good run and then that of the bad run: unbraid diff GOOD BAD")
    outputs = options.OutputOptions(report=report, json=json, all=all)
    outputs.validate_paths(files, like=reading.like)

    from unbraid.anomalies.summary import DiffSummary

    with monitor_work():
        good = reading.read_events(files[:-1])
        bad = reading.read_events(files[-1:], good)
        output, incidents = EventsOutput(outputs, files[-1:], bad), unbraid.diff_logs(good, bad)
        if report is not None:
            from unbraid._report.pages.baseline import create_diff_report

            output.write_report(create_diff_report(incidents, bad).save)
    output.print_result(DiffSummary(incidents))
    return int(len(incidents) > 0)
