"""The reduction from probabilistic automata to mixtures, on which the paper bases its hardness result."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbraid._chain.validation import validate_probabilities, validate_symbols
from unbraid._events import Symbol
from unbraid.errors import InputError
from unbraid.mixtures import Mixture
from unbraid.mixtures.published import build_singleton_chain


def from_automaton(moves: ArrayLike, labels: Iterable[Symbol], start: ArrayLike) -> tuple[Mixture, NDArray[np.float64]]:
    """Build a mixture that emits the same stream as an automaton, with a one-symbol source per (state, label).

    Parameters
    ----------
    moves
        `moves[i][j][b]` is the probability that state `i` emits `labels[b]` and moves to state `j`.
    labels
        The alphabet.
    start
        The distribution of the initial state. The paper has two states, and any number is supported.

    Returns
    -------
    tuple
        The mixture, and the distribution of its first source, which `published.probability` takes as `first`.
    """
    symbols = validate_symbols(labels)
    try:
        table = np.array(moves, np.float64)
    except TypeError, ValueError:
        table = np.empty(0)
    if table.ndim != 3 or table.shape[1:] != (len(table), len(symbols)):
        raise InputError(f"moves must be numbers indexed [state][next state][label], with {len(symbols)} labels")
    state_count = len(table)
    rows = validate_probabilities(
        table.reshape(state_count, -1), (state_count, state_count * len(symbols)), "the moves", "state and label"
    )
    first = validate_probabilities(start, (state_count,), "start", "state") @ rows
    sources = [build_singleton_chain(symbol) for symbol in symbols * state_count]
    return Mixture(sources, switch=np.repeat(rows, len(symbols), axis=0)), first
