"""`split`: find the sources of a stream in which each source has its own symbols."""

from dataclasses import dataclass, replace
from math import log
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import Float64Array
from unbraid._chain.validation import validate_prior
from unbraid._events import Events
from unbraid._events.alphabet import validate_alphabet_size
from unbraid._model import Option
from unbraid._progress import log_progress
from unbraid._scan import Scan, as_events_or_scan
from unbraid.errors import InputError, validate_choice, validate_integer
from unbraid.io import Data, as_events
from unbraid.mixtures import Dependency, FitDiagnostics, Mixture, Outcome, SharedSymbols
from unbraid.mixtures.disjoint import (
    MIN_LOG_BAYES_FACTOR,
    RARE_COUNT,
    Mask,
    Partition,
    merge_greedily,
    relabel_partition,
    sort_groups,
)
from unbraid.mixtures.disjoint.dependence import (
    find_dependencies,
    merge_by_times,
    select_direct_dependencies,
    select_largest_groups,
)
from unbraid.mixtures.disjoint.order_score import SparseScorer
from unbraid.mixtures.disjoint.sample import draw_sample
from unbraid.mixtures.disjoint.selection import PartitionResult, SearchOptions, partition_stream
from unbraid.mixtures.estimation import estimate_mixture

if TYPE_CHECKING:
    from unbraid.mixtures.disjoint.messages import MessageFeatures

Method = Literal["evidence", "tests"]
Switch = Literal["auto", "independent", "markov"]

MAX_SYMBOLS = 20_000
MAX_SYMBOLS_FOR_TESTS = 5_000
"""`method="tests"` keeps tables of symbols by symbols."""

MAX_ORDER = 12
DEFAULT_LEVEL = 0.05


@dataclass(frozen=True)
class GroupingConfig:
    sample_size: int = 30_000
    """Events from which the switch and the dependencies are estimated."""
    min_layout: tuple[int, float] = (20, 0.001)
    """A layout with fewer lines, or a smaller fraction of them, is a banner, and goes with the most frequent one."""
    dominant_layout_fraction: float = 0.7
    """A layout with this fraction of the lines may be a collector's, which says nothing about the program."""
    min_writer_workflow: tuple[int, float] = (2, 0.1)
    """The symbols and the fraction of a named writer's events that make a group a source of its own."""
    min_layout_workflow: tuple[int, float] = (3, 0.15)
    min_shared_identifiers: float = 0.3
    min_rare_run: int = 8
    """This many messages seen once, with at most one other line between two of them, are a one-off sequence."""


CONFIG = GroupingConfig()


def split(
    data: Data | Scan,
    *,
    method: Method = "evidence",
    switch: Switch = "auto",
    seed: int = 0,
    max_order: int = 1,
    level: float | None = None,
    prior: float | None = None,
) -> Mixture:
    """Separate the programs and workflows that wrote one stream, each with its own symbols.

    The number of sources is found from the data. Times are used if they help, and so are the writers, layouts, wording
    and identifiers of a raw log.

    Parameters
    ----------
    data
        The events, or a path to read them from.
    method
        "evidence" searches for the partition of highest marginal likelihood. "tests" is the algorithm of Batu, Guha and
        Kannan, which needs far more events.
    switch
        Whether the next source is independent of the last one, or depends on it ("markov"). "auto" chooses.
    seed
        The seed of the search. The result does not depend on the thread count.
    max_order
        The highest order of a source.
    level
        For "tests": the probability of any false merge, 0.05 by default.
    prior
        The pseudocount that smooths the probabilities of the result. It does not affect the search.

    Returns
    -------
    Mixture
        Its sources are numbered by descending event count, with memoryless symbols last.
    """
    validate_choice("method", method, get_args(Method))
    validate_choice("switch", switch, get_args(Switch))
    validate_integer("seed", seed)
    validate_integer("max_order", max_order, 1, MAX_ORDER)
    validate_prior(prior)
    if method == "tests" and max_order > 1:
        raise InputError("the method 'tests' supports only sources of order 1; omit max_order, or the method")
    if method != "tests" and level is not None:
        raise InputError("level belongs to the method 'tests'; choose that method, or omit level")
    if method == "tests" and isinstance(data, Scan):
        raise InputError("the method 'tests' needs all events in memory; read the files instead of scanning them")
    events = as_events(data) if method == "tests" and not isinstance(data, Scan) else as_events_or_scan(data)
    validate_alphabet_size(len(events.symbols), MAX_SYMBOLS_FOR_TESTS if method == "tests" else MAX_SYMBOLS, "split")
    if not events.frequency.any():
        raise InputError("there are no events to split; check that the event column is not empty")
    options: dict[str, Option] = {"method": method, "switch": switch, "seed": seed, "max_order": max_order}
    if method == "tests":
        from unbraid.mixtures.published.testing import split_by_tests

        assert not isinstance(events, Scan)
        level = DEFAULT_LEVEL if level is None else level
        return split_by_tests(events, switch, level, prior, options | {"level": level})
    grouping = _group_symbols(events, np.random.default_rng(seed), SearchOptions(switch != "independent", max_order))
    log_progress("counting the transitions of each source")
    return estimate_mixture(
        events,
        grouping.source_of,
        markov=grouping.markov if switch == "auto" else switch == "markov",
        max_order=max_order,
        confidence=grouping.confidence,
        finding=grouping.finding,
        writers=grouping.writers,
        dependencies=grouping.dependencies,
        options=options,
        prior=prior,
    )


class Grouping(NamedTuple):
    source_of: Partition
    confidence: Float64Array
    markov: bool
    finding: FitDiagnostics
    writers: list[str | None]
    dependencies: list[Dependency]


def _group_symbols(events: Events | Scan, rng: np.random.Generator, options: SearchOptions) -> Grouping:
    """Partition the alphabet of `events` into sources, none of which mixes two named writers or two layouts."""
    log_progress("searching for sources")
    size, frequency, stream = len(events.symbols), events.frequency, Scan.from_events(events)
    sample, features = draw_sample(stream, frequency, CONFIG.sample_size), None
    if events.reading is not None and events.reading.templates:
        from unbraid.mixtures.disjoint.messages import MessageFeatures

        features = MessageFeatures.from_events(events)
    writers = events.writers or [None] * size
    is_named = np.array([writer is not None for writer in writers])
    program_of = _assign_programs(writers, events.layouts, frequency)
    has_several, labels, confidence, results = bool(program_of.any()), np.arange(size), np.zeros(size), []
    for program in np.unique(program_of[frequency > 0]):
        is_member = program_of == program
        is_writer, counts = is_named[is_member.argmax()], frequency * is_member
        is_program = is_writer or counts.sum() < CONFIG.dominant_layout_fraction * frequency.sum()
        if has_several and is_program and np.count_nonzero(counts > RARE_COUNT) < 4:  # Two workflows need four symbols.
            labels[is_member], confidence[is_member] = size * (program + 1), 1.0
            continue
        program_stream = stream.filter_symbols(is_member) if has_several else stream
        result = partition_stream(program_stream, counts, rng, options, features)
        if is_program and (has_several or result.outcome != "noise"):
            min_workflow = CONFIG.min_writer_workflow if is_writer else CONFIG.min_layout_workflow
            result = _merge_program(result, features, *min_workflow)
        elif result.outcome == "sources":
            result = _merge_rare_messages(result)
        alphabet = result.sample.alphabet
        labels[alphabet], confidence[alphabet] = size * (program + 1) + result.groups, result.confidence
        results.append(result)

    source_of, scorer = sort_groups(relabel_partition(labels), frequency, is_named), SparseScorer(sample, markov=True)
    partition = source_of[sample.alphabet]
    if has_several:
        verdict: Outcome = "sources"
        bits_saved = (scorer.score(partition) - scorer.score(partition * 0)) / sample.event_count / log(2)
    else:
        verdict, bits_saved = results[0].outcome, results[0].bits_saved
    finding = FitDiagnostics(
        verdict=verdict,
        n_events=int(frequency.sum()),
        bits_saved=bits_saved,
        used_times=any(result.used_times for result in results),
        used_layouts=len(np.unique(program_of[~is_named])) > 1,
        used_wording=any(result.used_wording for result in results),
        sharing=None if has_several else _detect_sharing(events, results[0]),
    )
    writer_of = dict(zip(source_of.tolist(), writers, strict=True))
    counts = np.bincount(source_of, frequency)
    names = [writer_of[source] if count > RARE_COUNT else None for source, count in enumerate(counts)]
    dependencies = []
    if verdict == "sources" and sample.timestamps is not None:
        found = find_dependencies(sample, partition) + (features.find_handoffs(source_of) if features else [])
        dependencies = select_direct_dependencies(sample, partition, found)
    markov = verdict == "sources" and scorer.compute_switch_gain(partition) > MIN_LOG_BAYES_FACTOR
    return Grouping(source_of, confidence, markov, finding, names, dependencies)


def _assign_programs(
    writers: list[str | None], layouts: NDArray[np.int32] | None, frequency: NDArray[np.int64]
) -> Partition:
    """Number the named writers, and the layouts of the symbols that have none."""
    codes = {writer: code for code, writer in enumerate(dict.fromkeys([None, *writers]))}
    labels = -np.array([codes[writer] for writer in writers])
    if layouts is not None:
        counts = np.bincount(layouts, frequency * (labels == 0))
        is_frequent = counts >= max(CONFIG.min_layout[0], CONFIG.min_layout[1] * counts.sum())
        labels = np.where(labels < 0, labels, np.where(is_frequent[layouts], layouts, counts.argmax()))
    return relabel_partition(np.where(frequency > 0, labels, labels[frequency.argmax()]))


def _merge_program(
    result: PartitionResult, features: MessageFeatures | None, min_symbols: int, min_fraction: float
) -> PartitionResult:
    """Keep one program's groups apart only if they are large workflows that share no identifiers and no triggers."""
    sample, groups = result.sample, result.groups
    if result.outcome == "sources":
        triggers = [(groups == each.source, groups == each.target) for each in find_dependencies(sample, groups)]

        def test_link(a: Mask, b: Mask) -> float:
            is_triggered = any(
                (a | b)[source | target].all() and a[source].any() != a[target].any() for source, target in triggers
            )
            return 1.0 if is_triggered else features.compute_shared_fraction(sample, a, b) if features else 0.0

        largest = select_largest_groups(groups, sample.frequency)
        groups = merge_greedily(groups, largest, test_link, CONFIG.min_shared_identifiers)
        groups = merge_by_times(sample, groups) if result.used_times else groups
    counts = np.bincount(groups, sample.frequency)
    is_workflow = (counts >= min_fraction * counts.sum()) & (np.bincount(groups) >= min_symbols)
    if is_workflow.sum() < 2:
        return PartitionResult("one process", sample, groups * 0, np.ones(sample.symbol_count))
    groups, is_kept = np.where(is_workflow[groups], groups, (counts * is_workflow).argmax()), is_workflow[groups]
    return replace(result, groups=relabel_partition(groups), confidence=np.where(is_kept, result.confidence, 0.5))


def _merge_rare_messages(result: PartitionResult) -> PartitionResult:
    """Put one-off sequences, such as a boot, in one group, with every group of messages that are all seen once."""
    sample, groups = result.sample, result.groups
    indices = np.flatnonzero(sample.frequency[sample.events] == 1)
    run_of = np.cumsum(np.diff(sample.indices[indices], prepend=-3) > 2)
    is_pooled = (np.bincount(groups, sample.frequency > 1) == 0)[groups]
    is_pooled[sample.events[indices[np.bincount(run_of)[run_of] >= CONFIG.min_rare_run]]] = True
    if np.count_nonzero(is_pooled & (sample.frequency == 1)) < CONFIG.min_rare_run:
        return result
    confidence = np.where(is_pooled, 0.5, result.confidence)
    return replace(result, groups=relabel_partition(np.where(is_pooled, -1, groups)), confidence=confidence)


def _detect_sharing(events: Events | Scan, result: PartitionResult) -> SharedSymbols | None:
    """Use the groups as they were before any merge, since sources that share symbols seem dependent."""
    if result.unmerged is None:
        return None
    from unbraid.mixtures.overlapping.sharing import detect_shared_symbols

    labels = len(events.symbols) + np.arange(len(events.symbols))
    labels[result.sample.alphabet] = result.unmerged
    return detect_shared_symbols(events.head_events if isinstance(events, Scan) else events, relabel_partition(labels))
