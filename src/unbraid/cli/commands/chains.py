"""The subcommands for Markov chains: `fit`, `analyze`, `test` and `cluster-sequences`."""

from typing import Annotated, Any, Literal

from cyclopts import Parameter

import unbraid
from unbraid.cli import options
from unbraid.cli.options import STANDARD_STREAM, load_chain, load_model, parse_integer_or_keyword
from unbraid.cli.output import CommandOutput, EventsOutput, monitor_work
from unbraid.errors import InputError


def run_fit(
    files: options.FilesArgument,
    /,
    *,
    order: options.OptionalInteger = None,
    max_order: options.OptionalInteger = None,
    structure: Literal["partition", "tree", "full"] = "partition",
    criterion: Literal["evidence", "bic"] = "evidence",
    alphabet: Annotated[str | None, Parameter(metavar="SYMBOLS")] = None,
    prior: options.PriorOption = None,
    classes: Annotated[str | None, Parameter(metavar="CLASSES")] = None,
    start: Annotated[str, Parameter(metavar="FROM")] = "contexts",
    exact: options.Flag = False,
    weights: options.Column = None,
    bins: options.BinsOption = None,
    update: options.ModelFile = None,
    seed: options.SeedOption = 0,
    scheduler: options.SchedulerOption = None,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
    transitions: options.OutputFile = None,
    stability: options.OutputFlag = False,
    dendrogram: options.OutputFlag = False,
) -> None:
    """Run `unbraid fit`.

    Parameters
    ----------
    order
        How many symbols the next one depends on. Default: selected
    max_order
        The highest order to try.
    structure
        Which contexts may share probabilities: any, those with a common suffix, or none.
    criterion
        How models are compared. bic is the published method.
    alphabet
        The symbols, seen or not, between commas or spaces. Single letters may run on: ACGT.
    classes
        Keep these classes, and learn only their probabilities: '*0,11;01'.
    start
        Where merging by BIC starts: contexts, tree, or classes as in --classes.
    exact
        With bic, search all partitions of a few contexts.
    weights
        The weight of each sequence.
    update
        Add the data to this saved chain, and refit with its options.
    transitions
        Write each transition's count, probability and interval.
    stability
        Refit 30 resamples, and say how much of each class recurs.
    dendrogram
        Show the merges that make the classes, and the later ones.
    """
    outputs.validate_paths(files, outputs={"--transitions": transitions}, update=update, like=reading.like)
    if transitions == STANDARD_STREAM:
        raise InputError("--transitions needs the name of a file, not -")
    arguments: dict[str, Any] = {
        "order": order,
        "max_order": max_order,
        "structure": structure,
        "criterion": criterion,
        "alphabet": None if alphabet is None else _parse_alphabet(alphabet),
        "prior": prior,
        "classes": None if classes is None else _parse_classes(classes),
        "start": _parse_classes(start) if set(start) & set(";,*") else start,
        "exact": exact,
        "weights": weights,
    }

    from unbraid._chain.summary import ChainSummary
    from unbraid.io import write_table
    from unbraid.io.binning import parse_bins

    previous = None if update is None else _load_for_update(update, arguments | {"bins": bins})
    like, in_memory = previous if bins is None else parse_bins(bins), {"--weights": weights, "--bins": bins}
    with monitor_work(), reading.open_events(files, outputs.output, scheduler, in_memory, like) as events:
        output = EventsOutput(outputs, files, events)
        chain = unbraid.fit(events, **arguments) if previous is None else previous.update(events)
        summary = ChainSummary(
            chain,
            chain.stability(seed=seed).tolist() if stability else None,
            chain.dendrogram() if dendrogram else None,
        )
        output.save_model(chain)
        output.write_rows(lambda batch: {"class": chain.label(batch), "surprise": chain.surprise(batch)})
        output.write_model_report(chain)
        if transitions is not None:
            write_table(chain.to_frame(), transitions)
            output.record_file("transitions", "the transitions", transitions)
    output.print_result(summary)


def _parse_alphabet(text: str) -> list[str]:
    if "," in text:
        return [symbol.strip() for symbol in text.split(",") if symbol.strip()]
    return text.split() if " " in text.strip() else list(text.strip())


def _parse_classes(text: str) -> list[list[str]]:
    return [[context.strip() for context in members.split(",")] for members in text.split(";") if members.strip()]


def _load_for_update(path: str, arguments: dict[str, Any]) -> unbraid.Chain:
    if changed := [name for name, value in arguments.items() if value != (unbraid.fit.__kwdefaults__ or {})[name]]:
        raise InputError(f"--update uses the options of the saved chain. Leave out --{changed[0].replace('_', '-')}.")
    return load_model(path, unbraid.Chain, "fit")


def run_analyze(
    model: str, /, *, target: options.Symbols = None, json: options.JsonOption = False, all: options.AllOption = False
) -> None:
    """Run `unbraid analyze`.

    Parameters
    ----------
    model
        A saved chain, or a CSV matrix of transition counts or probabilities.
    target
        Give mean first passage times to this symbol. Repeat it for the first of several.
    """
    from unbraid._chain.summary import AnalysisSummary

    with monitor_work():
        summary = AnalysisSummary.from_model(load_chain(model), target or ())
    CommandOutput(options.OutputOptions(json=json, all=all)).print_summary(summary)


def run_test(
    files: options.FilesArgument,
    /,
    *,
    order: options.Integer = 1,
    blocks: options.Integer = 10,
    groups: options.Column = None,
    against: options.ModelFile = None,
    level: options.Probability = 0.05,
    seed: options.SeedOption = 0,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    json: options.JsonOption = False,
) -> None:
    """Run `unbraid test`.

    Parameters
    ----------
    order
        The order under the null hypothesis.
    blocks
        The time blocks of the homogeneity test.
    groups
        Also test homogeneity across this column's values.
    against
        Also test the fit to this saved chain, or CSV matrix of probabilities.
    level
        The significance level.
    """
    from unbraid._chain.summary import HypothesisSummary

    with monitor_work():
        expected = None if against is None else load_chain(against)
        events = reading.read_events(files, expected if expected and expected.reading else None)
        summary = HypothesisSummary.from_events(
            events,
            order=order,
            blocks=blocks,
            groups=groups,
            expected=expected,
            expected_name=against,
            level=level,
            seed=seed,
        )
    EventsOutput(options.OutputOptions(json=json), files, events).print_result(summary)


def run_cluster_sequences(
    files: options.FilesArgument,
    /,
    *,
    clusters: Annotated[options.IntegerOrAuto, Parameter(alias="--n-clusters")] = None,
    order: options.OptionalInteger = None,
    model: options.SavedModelOption = None,
    seed: options.SeedOption = 0,
    reading: options.InputOptions = options.DEFAULT_INPUT_OPTIONS,
    outputs: options.OutputOptions = options.DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Run `unbraid cluster-sequences`.

    Parameters
    ----------
    clusters
        The number of clusters. Default: auto
    order
        The order of each cluster's chain. Default: 1
    """
    outputs.validate_paths(files, model=model, like=reading.like)
    if model is not None and (clusters, order) != (None, None):
        raise InputError("--model labels with the clusters that were saved. Leave out --clusters and --order.")

    from unbraid._clustering.summary import ClustersSummary

    with monitor_work():
        fitted = None if model is None else load_model(model, unbraid.Clusters, "cluster-sequences")
        events = reading.read_events(files, fitted)
        output = EventsOutput(outputs, files, events)
        if fitted is None:
            count = parse_integer_or_keyword("auto" if clusters is None else clusters)
            fitted = unbraid.cluster_sequences(events, n_clusters=count, order=1 if order is None else order, seed=seed)
            summary = ClustersSummary.from_model(fitted)
        else:
            summary = ClustersSummary.from_events(fitted, events)
        output.save_model(fitted)
        output.write_rows(fitted.build_event_columns)
        output.write_model_report(fitted)
    output.print_result(summary)
