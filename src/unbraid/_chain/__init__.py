"""Markov chains: the component of every model."""

from unbraid._chain.model import Chain

__all__ = ["Chain"]
