"""The chains of the worked examples, and random mixtures."""

import numpy as np

from unbraid import Chain, Mixture

N = np.array([[3, 1, 2], [1, 3, 2], [2, 2, 2]]) / 6
R = np.array([[3, 2, 1], [1, 3, 2], [2, 1, 3]]) / 6
K = np.array([[3, 1], [1, 3]]) / 4
LUMPED = np.array([[1, 1, 6], [1, 1, 6], [2, 2, 4]]) / 8
ONE = [[1]]
CYCLE = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]]) / 2


def build_chain(matrix, symbols=None):
    return Chain.from_matrix(matrix, range(len(matrix)) if symbols is None else symbols)


def build_disjoint_mixture(*matrices, **switch_options):
    """Symbols are numbered on from one source to the next."""
    ends = np.cumsum([len(matrix) for matrix in matrices])
    return Mixture(
        [build_chain(m, range(end - len(m), end)) for m, end in zip(matrices, ends, strict=True)], **switch_options
    )


def build_pairwise_chain(mixture):
    symbols = sorted(mixture.symbols)
    return build_chain(
        [[mixture.probability([i, j]) / mixture.probability([i]) for j in symbols] for i in symbols], symbols
    )


def get_sorted_groups(mixture):
    return sorted(sorted(group) for group in mixture.groups)


def draw_irreducible_matrix(size, rng, *, diagonal=True):
    """Small integers, so that zeros and coincidences are common."""
    rows = rng.integers(0, 3, (size, size)) * (rng.random((size, size)) < rng.choice([0.3, 1]))
    rows = rows * (diagonal | ~np.eye(size, dtype=bool)) + np.roll(np.eye(size), 1, axis=1)
    return rows / rows.sum(axis=1, keepdims=True)


def draw_disjoint_mixture(seed, *, markov):
    rng = np.random.default_rng(seed)
    matrices = []
    for size in rng.integers(1, 4, rng.integers(2, 5)):
        memoryless = np.tile(rng.dirichlet(np.ones(size)), (size, 1))
        matrices.append(
            [N, R, memoryless, draw_irreducible_matrix(size, rng), draw_irreducible_matrix(size, rng)][rng.integers(5)]
        )
    names = iter(rng.permutation(sum(map(len, matrices))).tolist())
    sources = [build_chain(matrix, [next(names) for _ in matrix]) for matrix in matrices]
    if markov:
        return Mixture(sources, switch=draw_irreducible_matrix(len(sources), rng, diagonal=bool(seed % 2)))
    return Mixture(sources, rng.dirichlet(np.full(len(sources), 3)))


def draw_overlapping_mixture(seed):
    """Only the first source has the symbol 0."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(3, 7))
    size = int(rng.integers(2, n + 1))
    alphabets = range(size), range(int(rng.integers(1, size)), n)
    matrices = [
        (
            draw_irreducible_matrix(len(alphabet), rng)
            + rng.dirichlet(np.ones(len(alphabet)), len(alphabet)) * (seed % 2)
        )
        for alphabet in alphabets
    ]
    sources = [
        build_chain(m / m.sum(axis=1, keepdims=True), alphabet) for m, alphabet in zip(matrices, alphabets, strict=True)
    ]
    return Mixture(sources, rng.dirichlet([5, 5]))
