"""A cyclic chain, the simplest source with memory."""

import numpy as np

from unbraid import Chain


def create_cycle(symbols, noise=0.0):
    """Return a chain that cycles through `symbols`, with probability `noise` on each other transition."""
    size = len(symbols)
    return Chain.from_matrix(noise + (1 - size * noise) * np.roll(np.eye(size), 1, axis=1), symbols)
