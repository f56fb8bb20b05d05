"""The expectation-maximisation loop and its convergence rule, for every model with hidden variables."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EMConfig:
    """When EM stops.

    It has converged when two consecutive iterations each change the objective by less than
    `max(tolerance, tolerance_per_event * event_count)`. With both tolerances 0 it runs `max_iterations` iterations.
    """

    max_iterations: int
    min_iterations: int = 0
    """A random initialisation lies near a saddle point, where the first iterations gain little."""
    tolerance: float = 0.0
    tolerance_per_event: float = 0.0


@dataclass(frozen=True)
class EMResult[State]:
    state: State
    objective: float | None
    """As the last iteration returned it."""
    iteration_count: int
    converged: bool


def run_em[State](
    iterate: Callable[[State, int], tuple[State, float | None]],
    state: State,
    config: EMConfig,
    *,
    event_count: int = 0,
    objective: float | None = None,
    should_abort: Callable[[State], bool] | None = None,
) -> EMResult[State]:
    """Apply `iterate` to `state` until the objective converges.

    Parameters
    ----------
    iterate
        Performs one E step and one M step. It takes the state and the index of the iteration, and returns the new
        state and the objective, usually the log-likelihood in nats. An objective of None, as during annealing, does
        not count towards convergence.
    state
        The initial parameters or sufficient statistics.
    config
        The tolerances and the limits on iterations.
    event_count
        The size of the data, for `config.tolerance_per_event`.
    objective
        The objective of `state`, if it is known.
    should_abort
        Called with each new state. If it returns True, EM stops there and has not converged.
    """
    tolerance, stable_count = max(config.tolerance, config.tolerance_per_event * event_count), 0
    for iteration in range(config.max_iterations):
        previous = objective
        state, objective = iterate(state, iteration)
        if should_abort is not None and should_abort(state):
            return EMResult(state, objective, iteration + 1, converged=False)
        is_stable = previous is not None and objective is not None and abs(objective - previous) < tolerance
        stable_count = stable_count + 1 if is_stable else 0
        if stable_count >= 2 and iteration + 1 >= config.min_iterations:
            return EMResult(state, objective, iteration + 1, converged=True)
    return EMResult(state, objective, config.max_iterations, converged=False)
