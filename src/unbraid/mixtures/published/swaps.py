"""A test with a proved level under an independent switch, where both orders of two sources are equally likely."""

import numpy as np

from unbraid._model import Option
from unbraid.errors import InputError, validate_probability
from unbraid.io import Data, as_events
from unbraid.mixtures import Mixture, Outcome
from unbraid.mixtures.published.merging import Dependence, MergeResult, apply_merges
from unbraid.mixtures.published.testing import (
    MAX_TESTED_SYMBOLS,
    build_mixture,
    compute_binomial_p_value,
    count_triples,
    insert_breaks,
)


def split_by_swaps(data: Data, *, level: float = 0.05) -> Mixture:
    """Merge i with j if the counts of xij and xji, or of ijx and jix, differ among non-overlapping triples.

    Parameters
    ----------
    data
        Any input that `unbraid.split` accepts.
    level
        The upper bound on the probability that a group contains symbols of two sources.
    """
    events, level = as_events(data), validate_probability("level", level, 0.05)
    symbol_count = len(events.symbols)
    if not 0 < symbol_count <= MAX_TESTED_SYMBOLS:
        raise InputError(
            f"there are {symbol_count:,} different symbols, and the swap test takes from 1 to {MAX_TESTED_SYMBOLS}"
        )
    triples = count_triples(insert_breaks(events)[1:], symbol_count, stride=3)
    dependences = []
    for index, axes in enumerate([(1, 0, 2), (0, 2, 1)]):
        swapped = triples.transpose(axes)
        words = np.argwhere(triples > swapped)
        observed, totals = triples[*words.T], (triples + swapped)[*words.T]
        p = compute_binomial_p_value(observed, totals, 0.5) * symbol_count**2 * (symbol_count - 1)
        for k in np.flatnonzero(p <= level):
            word = words[k].tolist()
            pair = word[index], word[index + 1]
            dependences.append(Dependence(pair, word[0], (word[1],), word[2], observed[k], totals[k] / 2, p[k]))
    result = MergeResult(np.arange(symbol_count), [], dependences)
    apply_merges(result, dependences)
    verdict: Outcome = "noise" if not dependences else "sources" if np.ptp(result.group_of) else "one process"
    options: dict[str, Option] = {"method": "swaps", "level": level}
    return build_mixture(events, np.arange(symbol_count), result.merges, verdict, "independent", level, None, options)
