import numpy as np
import pytest

import unbraid as ub
from unbraid._sessions.boundaries import find_copies, restore_copies
from unbraid._sessions.inputs import SessionConstraints, prepare_input
from unbraid.io import as_events


def generate_batches(lengths):
    """Return a batch of `b` for each length, each at one time, after as many of `a` one by one."""
    symbols, gaps = [], []
    for length in lengths:
        symbols += ["a"] * (length // 3) + ["b"] * length
        gaps += [1] * (length // 3) + [50] + [0] * (length - 1)
    return symbols, np.cumsum(gaps)


SIZES = np.random.default_rng(0).integers(3, 12, 40)


@pytest.mark.parametrize(("lengths", "copy_count"), [(3 * SIZES, 2 * SIZES.sum()), (SIZES + 9, 0), (0 * SIZES + 12, 0)])
def test_copies_are_distinguished_from_batches(lengths, copy_count):
    symbols, times = generate_batches(lengths)
    assert find_copies(prepare_input(as_events(symbols), SessionConstraints(times=times)).data).sum() == copy_count


def test_a_link_leaves_from_the_last_copy():
    copy = np.array([0, 1, 1, 0, 0, 1, 0], bool)
    assert restore_copies(np.array([-1, -1, 0, 2], np.int32), copy).tolist() == [-1, 0, 1, -1, 2, 4, 5]


def test_copies_share_a_session():
    symbols, times = generate_batches(3 * SIZES)
    labels = ub.sessions(symbols, times=times).labels[np.array(symbols) == "b"].reshape(-1, 3)
    assert (labels == labels[:, :1]).all()
