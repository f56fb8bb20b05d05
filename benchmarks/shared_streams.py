"""Mixtures whose sources share symbols, with the true source of each event."""

import numpy as np

import unbraid as ub
from benchmarks.streams import build_contingency_table

WEIGHTS = {1: [1.0], 2: [0.6, 0.4], 3: [0.4, 0.35, 0.25]}


def sample_case(model, event_count, rng):
    """Return `model`, a simulated stream of its symbols, and the source of each event."""
    codes, sources = model.sample_labelled_codes(event_count, rng)
    return model, np.array(model.symbols)[codes], sources


def generate_shared_mixture(source_count, event_count, seed, *, weights=None, switch=None, identical=False):
    """Sample `source_count` chains on the same 8 symbols, with rows from Dirichlet(0.3)."""
    rng = np.random.default_rng(seed)
    chains = [ub.Chain.from_matrix(rng.dirichlet(np.full(8, 0.3), 8), range(8)) for _ in range(source_count)]
    switching = {"weights": weights or WEIGHTS[source_count]} if switch is None else {"switch": switch}
    return sample_case(ub.Mixture(chains[:1] * source_count if identical else chains, **switching), event_count, rng)


def generate_mostly_disjoint(source_count, own, shared, event_count, seed, *, concentration=1.0, switch=None):
    """Sample equal sources that have `own` private symbols each, and all write the first `shared` symbols."""
    rng, size = np.random.default_rng(seed), own + shared
    alphabets = [[*range(shared), *range(shared + own * source, size + own * source)] for source in range(source_count)]
    chains = [ub.Chain.from_matrix(rng.dirichlet(np.full(size, concentration), size), each) for each in alphabets]
    return sample_case(ub.Mixture(chains, switch=switch), event_count, rng)


def compute_accuracy(truth, labels):
    """Return the fraction of correct labels under the best permutation."""
    from scipy.optimize import linear_sum_assignment

    table = build_contingency_table(truth, labels)
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / len(truth))


def measure_accuracy_loss(case, **options):
    """Return the label accuracy of the true model less that of `unmix`."""
    model, stream, truth = case
    fitted = ub.unmix(stream, **options)
    return compute_accuracy(truth, model.label(stream)) - compute_accuracy(truth, fitted.label(stream))
