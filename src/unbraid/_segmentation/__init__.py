"""`segment`: search for the regimes, or for the parts of annotated regimes, that increase the marginal likelihood."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid._arrays import sample_blocks
from unbraid._events import Symbol
from unbraid._inference.ngrams import NgramIndex
from unbraid._inference.trellis import MAX_STATES
from unbraid._model import Provenance
from unbraid._progress import log_progress
from unbraid._scan import map_threads
from unbraid._segmentation.annotation import MAX_REGIMES, Annotation, parse_annotation
from unbraid._segmentation.model import UNKNOWN, RegimeFinding, Regimes, StateTopology, Submodel
from unbraid._segmentation.training import (
    CONFIG,
    Segmentation,
    SegmentationScorer,
    find_complement_codes,
    run_baum_welch,
)
from unbraid._stats.counts import get_max_order
from unbraid.errors import InputError, create_rng, validate_integer
from unbraid.io import Data, as_events
from unbraid.io.binning import request_bins

CODON_LENGTH = 3
MAX_PERIOD = 32

NGRAM_BITS, ORDER_RANGE = 14, (3, 10)
"""The order is the highest in ORDER_RANGE with under 2**NGRAM_BITS possible n-grams: 6 for DNA."""


def segment(
    data: Data,
    *,
    regimes: int | Literal["auto"] = 2,
    labels: Any = None,
    period: int | None = None,
    by_name: bool = False,
    order: int | None = None,
    bins: int | Iterable[float] | None = None,
    seed: int = 0,
) -> Regimes:
    """Fit a Markov-switching model, in which each regime generates long intervals with a chain of its own.

    Parameters
    ----------
    data
        The events, a path, or anything else that `fit` accepts.
    regimes
        The maximum number of regimes, or `"auto"`. Each must increase the evidence, so one chain gives one regime.
    labels
        An annotation to train from: a label per event (None if unknown), the name of a column, or a BED file.
    period
        The number of chains through which a regime may cycle, on either strand in DNA. The default is 3 for annotated
        DNA, and otherwise 1.
    by_name
        Whether each name in the BED file is a regime. Otherwise its intervals are one regime and the rest another.
    order
        The order of each regime's chain, which is otherwise chosen. With 0, regimes differ only in their frequencies,
        and even a gradual change is divided into regimes.
    bins
        Converts a numeric series to symbols: a number of quantile bins, or their edges. The model keeps the edges.
    seed
        The seed of the random starts.

    Returns
    -------
    Regimes
        Without `labels`, the regimes are numbered from the largest.

    Examples
    --------
    >>> stream = list("ab" * 100 + "cd" * 100 + "ab" * 100)
    >>> segment(stream).intervals(stream)["regime"].to_list()
    [0, 1, 0]
    """
    limit = CONFIG.max_auto_regimes
    if not (isinstance(regimes, str) and regimes == "auto"):
        limit = validate_integer("regimes", regimes, 1, MAX_REGIMES, otherwise="auto")
    rng, events = create_rng(seed), as_events(data) if bins is None else as_events(data, like=request_bins(bins))
    if not events.symbols or not (events.codes >= 0).any():
        raise InputError("there are no events to segment. Give data that holds at least one symbol.")
    annotation = None if labels is None else parse_annotation(labels, events, by_name=by_name)
    complement, symbol_count = find_complement_codes(events.symbols), len(events.symbols)
    if period is None:
        period = CODON_LENGTH if annotation and complement is not None else 1
    period, limit = validate_integer("period", period, 1, MAX_PERIOD), len(annotation.names) if annotation else limit
    if limit * period * (1 + (complement is not None)) > MAX_STATES:
        raise InputError(f"{limit} regimes of period {period} need over {MAX_STATES} states. Reduce regimes or period.")
    labels_name = os.path.basename(labels) if isinstance(labels, str | os.PathLike) else None
    options = {"regimes": limit if annotation else regimes, "labels": labels_name, "period": period, "seed": seed}
    depth = int(np.clip(NGRAM_BITS // np.log2(max(symbol_count, 2)) - 1, *ORDER_RANGE))
    depth = min(depth, get_max_order(symbol_count))
    if order is not None:
        options["order"] = order = validate_integer("order", order, 0, depth)
        depth = max(order, 1)
    counts, origin = events.frequency + 0.5, Provenance.from_events(events, options)
    scorer = SegmentationScorer(events.symbols, counts / counts.sum(), complement, origin, order)
    search = _RegimeSearch(scorer, rng)
    ngrams = NgramIndex.from_codes(events.codes, events.offsets, symbol_count, depth)
    if annotation:
        topology, path = _train_on_annotation(search, ngrams, annotation, period)
        finding = RegimeFinding(
            events=(), bits_saved=0, annotated=True, background=annotation.background, notes=annotation.notes
        )
    else:
        segmentation, is_gradual = _search_regimes(search, ngrams, limit, period)
        topology, path = _sort_regimes(segmentation)
        finding = RegimeFinding(events=(), bits_saved=0, converged=segmentation.converged, gradual=is_gradual)
    log_progress("fitting a chain to each regime")
    names = annotation.names if annotation else None
    return _build_model(scorer.score_path(ngrams, topology, path), scorer, names, finding)


def _search_regimes(
    search: _RegimeSearch, ngrams: NgramIndex, max_regimes: int, period: int
) -> tuple[Segmentation, bool]:
    """Return the best segmentation, and whether regimes were rejected in favour of a gradual change."""
    log_progress("searching for regimes")
    sample, scorer = _sample_event_indices(len(ngrams)), search.scorer
    single = search.fit_single_part(ngrams.select_events(sample), period)
    best = search.split_parts(single, max_regimes, period)
    if is_gradual := scorer.order is None and best.is_gradual():
        best = single
    if len(sample) < len(ngrams):
        log_progress("refining the regimes on all events")
        best = scorer.run_viterbi_training(
            scorer.score_path(ngrams, best.topology, best.build_trellis(ngrams).decode_states())
        )
    return best, is_gradual


def _sort_regimes(segmentation: Segmentation) -> tuple[StateTopology, NDArray[np.int16]]:
    """Make each part a regime, largest first."""
    ranking = np.argsort(-np.bincount(segmentation.topology.part[segmentation.path]), kind="stable")
    parts = [
        msgspec.structs.replace(segmentation.topology.parts[part], regime=rank) for rank, part in enumerate(ranking)
    ]
    old_states = np.concatenate([np.flatnonzero(segmentation.topology.part == part) for part in ranking])
    return StateTopology(parts), np.append(np.argsort(old_states), UNKNOWN).astype(np.int16)[segmentation.path]


def _build_model(
    segmentation: Segmentation, scorer: SegmentationScorer, names: list[Symbol] | None, finding: RegimeFinding
) -> Regimes:
    """Fit the final chains, and complete `finding` with the sizes of the regimes and their gain."""
    ngrams, topology, path = segmentation.ngrams, segmentation.topology, segmentation.path
    single = segmentation
    if len(topology) > 1:
        single = scorer.score_path(ngrams, StateTopology([Submodel(0)]), np.minimum(path, 0))
    state_sizes = np.bincount(path[(path >= 0) & (ngrams.table[:, -1] >= 0)[ngrams.rows]], minlength=len(topology))
    sizes = tuple(np.bincount(topology.regime, state_sizes).astype(int).tolist())
    bits_saved = (segmentation.evidence - single.evidence) / float(np.log(2))
    return Regimes(
        replace(scorer, structure="partition").score_path(ngrams, topology, path).chains,
        topology.estimate_switch(segmentation.transition_counts),
        initial=topology.estimate_initial(segmentation.start_counts),
        names=names,
        parts=topology.parts,
        finding=msgspec.structs.replace(finding, events=sizes, bits_saved=bits_saved),
        origin=scorer.origin,
    )


def _sample_event_indices(event_count: int) -> NDArray[np.intp]:
    """Return the indices of the events to search."""
    if event_count <= CONFIG.sample_size:
        return np.arange(event_count)
    return sample_blocks(event_count, CONFIG.sample_size, CONFIG.sample_block_count)


@dataclass(frozen=True, eq=False)
class _RegimeSearch:
    scorer: SegmentationScorer
    rng: np.random.Generator

    def fit_single_part(self, ngrams: NgramIndex, period: int, strands: NDArray[np.int8] | None = None) -> Segmentation:
        """Model the events as one part, which has the `period` if that increases the evidence."""
        aperiodic = self.scorer.score_path(ngrams, StateTopology([Submodel(0)]), np.zeros(len(ngrams), np.int16))
        if period == 1:
            return aperiodic
        topology, reduced = StateTopology([self._create_part(period)]), ngrams.reduce_order(CONFIG.phase_order)
        blocks = len(ngrams), CONFIG.random_block_size
        starts = [self._draw_random_path(topology, ngrams, block, strands) for block in blocks]
        paths = map_threads(
            lambda path: run_baum_welch(reduced, topology, path, self.scorer.complement, strands), starts
        )
        periodic = max((self.scorer.score_path(ngrams, topology, path) for path in paths), key=attrgetter("evidence"))
        null_evidence = aperiodic.evidence
        if topology.strand.any() and periodic.evidence > null_evidence:
            # Strands alone explain inverted repeats, so the phases must improve on that.
            strands_only, path = StateTopology([Submodel(0, stranded=True)]), periodic.path // np.int16(period)
            null_evidence = max(null_evidence, self.scorer.score_path(ngrams, strands_only, path).evidence)
        return periodic if periodic.evidence > null_evidence + CONFIG.min_gain else aperiodic

    def split_parts(self, best: Segmentation, max_parts: int, period: int) -> Segmentation:
        """Split one part of `best` at a time, up to `max_parts`, while the evidence increases."""
        for part_count in range(1, max_parts):
            if not (splits := [each for part in range(part_count) for each in self._iter_splits(best, part, period)]):
                break
            gain, part, split = max(splits, key=itemgetter(0))
            if gain <= CONFIG.min_gain and (modes := [each for each in splits if each[2].has_disjoint_alphabets()]):
                _, part, split = max(modes, key=itemgetter(0))
            spliced = self.scorer.score_path(best.ngrams, *_splice_parts(best, part, split))
            candidate = self.scorer.run_viterbi_training(spliced)
            has_gain = candidate.evidence > best.evidence + CONFIG.min_gain
            is_persistent = candidate.compute_mean_lengths().min() >= CONFIG.min_mean_length
            is_regime = (has_gain and is_persistent) or candidate.has_disjoint_alphabets()
            if not is_regime or len(candidate.topology.parts) <= part_count:
                break
            best = candidate
        return best

    def _create_part(self, period: int) -> Submodel:
        return Submodel(0, period, period > 1 and self.scorer.complement is not None)

    def _iter_splits(
        self, segmentation: Segmentation, part: int, period: int
    ) -> Iterator[tuple[float, int, Segmentation]]:
        """Yield candidate splits of `part`: the gain in evidence, `part`, and the segmentation of its events."""
        indices = segmentation.find_event_indices(part)
        ngrams = segmentation.ngrams.select_events(indices)
        own_path = (segmentation.path[indices] - segmentation.topology.offsets[part]).astype(np.int16)
        unsplit = self.scorer.score_path(ngrams, StateTopology([segmentation.topology.parts[part]]), own_path)
        unsplit_order = max(chain.order for chain in unsplit.chains)
        aperiodic, periodic = self._create_part(1), self._create_part(period)
        orders = sorted(
            {*range(min(unsplit_order + 1, CONFIG.max_em_order) + 1), min(unsplit_order, 2 * CONFIG.max_em_order)}
        )
        trials = [([aperiodic, aperiodic], order) for order in orders]
        if period > 1:
            # A period in DNA asks for genes, although base composition would often explain more.
            for_genes = periodic.stranded and len(segmentation.topology.parts) == 1
            pairs = [[aperiodic, periodic]] + [[periodic, periodic]] * (not for_genes)
            trials = trials * (not for_genes) + [(pair, order) for pair in pairs for order in (0, CONFIG.phase_order)]
        max_order = ngrams.order if self.scorer.order is None else self.scorer.order
        trials = [(pair, order) for pair, order in trials if order <= max_order]
        reduced = {order: ngrams.reduce_order(order) for order in {order for _, order in trials}}
        runs = []
        for pair, order in trials:
            topology = StateTopology(pair)
            if len(topology) == 2:
                start = _bisect_spectrally(reduced[order])
            else:
                start = self._draw_random_path(topology, ngrams, CONFIG.random_block_size)
            runs.append((reduced[order], topology, start))
        paths = map_threads(lambda run: run_baum_welch(*run, self.scorer.complement), runs)
        distinct = {path.tobytes(): (topology, path) for (_, topology, _), path in zip(runs, paths, strict=True)}
        for topology, path in distinct.values():
            if np.ptp(topology.part[path]):
                split = self.scorer.score_path(ngrams, topology, path)
                yield split.evidence - unsplit.evidence, part, split

    def _draw_random_path(
        self, topology: StateTopology, ngrams: NgramIndex, block: int, strands: NDArray[np.int8] | None = None
    ) -> NDArray[np.int16]:
        """Draw a track for each block. Phases are counted from the start of each sequence."""
        events, first_states = np.arange(len(ngrams)), np.flatnonzero(topology.phase == 0)
        position = events - np.maximum.accumulate(np.where(ngrams.is_start, events, 0))
        blocks = np.cumsum(position % max(min(block, len(ngrams) // 4), 1) == 0) - 1
        first_state = self.rng.choice(first_states, blocks[-1] + 1)[blocks]
        if strands is not None:
            is_wrong_strand = strands * topology.strand[first_state] < 0
            first_state = np.where(is_wrong_strand, topology.mirror[first_state], first_state)
        phase = np.where(topology.strand[first_state] < 0, -position, position) % topology.period[first_state]
        return np.asarray(first_state + phase, np.int16)


def _splice_parts(
    segmentation: Segmentation, part: int, split: Segmentation
) -> tuple[StateTopology, NDArray[np.int16]]:
    """Replace `part` with the parts of `split`."""
    topology = segmentation.topology
    expanded = StateTopology([*topology.parts[:part], *split.topology.parts, *topology.parts[part + 1 :]])
    path = segmentation.path.copy()
    path[path >= topology.offsets[part + 1]] += len(expanded) - len(topology)
    path[segmentation.find_event_indices(part)] = split.path + topology.offsets[part]
    return expanded, path


def _bisect_spectrally(ngrams: NgramIndex) -> NDArray[np.int16]:
    """Assign each block to 0 or 1 by the leading eigenvector of the Gram matrix of its n-gram residuals.

    The diagonal is zeroed. EM cannot exclude that self-similarity, so with many contexts it stays at a random start.
    """
    blocks = np.arange(len(ngrams)) // max(CONFIG.min_block_size, -(-len(ngrams) // CONFIG.max_block_count))
    totals = np.bincount(ngrams.rows, minlength=len(ngrams.table))
    kept = np.argsort(-totals, kind="stable")[: min(CONFIG.max_block_ngrams, np.count_nonzero(totals))]
    contexts, context_indices = np.unique(ngrams.contexts[kept], return_inverse=True)

    def count_by_block(ids: NDArray[np.int32], selected: NDArray[np.integer]) -> NDArray[np.int64]:
        column = np.full(len(ngrams.table), len(selected))
        column[selected] = np.arange(len(selected))
        width = len(selected) + 1
        return np.bincount(blocks * width + column[ids], minlength=(blocks[-1] + 1) * width).reshape(-1, width)[:, :-1]

    context_counts = count_by_block(ngrams.contexts[ngrams.rows], contexts)[:, context_indices]
    expected_counts = context_counts * totals[kept] / context_counts.sum(axis=0)
    residuals = (count_by_block(ngrams.rows, kept) - expected_counts) / np.sqrt(totals[kept])
    similarity = residuals @ residuals.T
    np.fill_diagonal(similarity, 0)
    # Regimes persist, so each block is averaged with its neighbours.
    smoothing = 0.5 ** np.abs(np.subtract.outer(*[np.arange(len(similarity))] * 2))
    axis = smoothing @ np.linalg.eigh(smoothing @ similarity @ smoothing)[1][:, -1]
    return np.asarray(axis * axis[np.abs(axis).argmax()] > 0, np.int16)[blocks]


def _train_on_annotation(
    search: _RegimeSearch, ngrams: NgramIndex, annotation: Annotation, period: int
) -> tuple[StateTopology, NDArray[np.int16]]:
    """Return a path that respects the labels. Phases, strands and kinds of background are inferred."""
    parts: list[Submodel] = []
    path = np.full(len(ngrams), UNKNOWN, np.int16)
    for regime, name in enumerate(annotation.names):
        log_progress(f"learning the regime {name}")
        indices = np.flatnonzero(annotation.regimes == regime)
        regime_ngrams = ngrams.select_events(indices)
        # After a gap the phase is unknown, as at the start of a sequence.
        intervals = replace(regime_ngrams, is_start=regime_ngrams.is_start | (np.diff(indices, prepend=-2) > 1))
        sample = _sample_event_indices(len(indices))
        strands = None if annotation.strands is None else annotation.strands[indices[sample]]
        is_background = annotation.background and not regime and search.scorer.complement is not None
        segmentation = search.fit_single_part(intervals.select_events(sample), 1 if is_background else period, strands)
        if search.scorer.complement is not None and len(segmentation.topology) == 1:
            segmentation = search.split_parts(segmentation, CONFIG.max_background_parts, 1)
        is_complete = len(sample) == len(indices)
        states = segmentation.path if is_complete else segmentation.build_trellis(intervals).decode_states()
        path[indices] = sum(part.state_count for part in parts) + states
        parts += [msgspec.structs.replace(part, regime=regime) for part in segmentation.topology.parts]
    return _select_borders(search.scorer, ngrams, StateTopology(parts), path)


def _select_borders(
    scorer: SegmentationScorer, ngrams: NgramIndex, topology: StateTopology, path: NDArray[np.int16]
) -> tuple[StateTopology, NDArray[np.int16]]:
    """Add borders to each stranded part where they increase the evidence."""
    stranded = [index for index, part in enumerate(topology.parts) if part.stranded]
    if not stranded:
        return topology, path
    log_progress("learning the borders of intervals")
    best = scorer.score_path(ngrams, topology, path)
    for part in stranded:
        topology, path = _add_borders(best.topology, best.path, ngrams.is_start, part)
        if len(topology) <= MAX_STATES:
            candidate = scorer.score_path(ngrams, topology, path)
            best = candidate if candidate.evidence > best.evidence + CONFIG.min_gain else best
    return best.topology, best.path


def _add_borders(
    topology: StateTopology, path: NDArray[np.int16], is_start: NDArray[np.bool_], part: int
) -> tuple[StateTopology, NDArray[np.int16]]:
    """Add states for the flanks of each interval of `part`, where the largest unstranded regime surrounds it."""
    is_unstranded = np.append(topology.strand == 0, False)
    if not is_unstranded.any():
        return topology, path
    background = int(np.bincount(topology.regime[path[is_unstranded[path]]]).argmax())
    is_free = (is_unstranded & np.append(topology.regime == background, False))[path]
    expanded = StateTopology(
        [*topology.parts, *(Submodel(background, width, stranded=True, border=True) for width in CONFIG.border_widths)]
    )
    path, strands = path.copy(), np.append(topology.strand * (topology.part == part), 0).astype(np.int8)[path]
    for strand in 1, -1:
        changes = np.flatnonzero(np.diff(strands == strand, prepend=False, append=False))
        for border, width in enumerate(CONFIG.border_widths):
            is_left = (strand > 0) == (border == 0)
            starts = changes[::2] - width if is_left else changes[1::2]
            indices = np.add.outer(starts[(starts > 0) & (starts + width < len(path))], np.arange(-1, width + 1))
            inner = indices[:, 1:-1]
            outer = indices[:, 0 if is_left else -1]
            inner = inner[is_free[inner].all(axis=1) & is_free[outer] & ~is_start[indices[:, 1:]].any(axis=1)]
            first_state = expanded.offsets[len(topology.parts) + border] + (strand < 0) * width
            path[inner] = first_state + np.arange(width)[::strand]
            is_free[inner] = False
    return expanded, path
