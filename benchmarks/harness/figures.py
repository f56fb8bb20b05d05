"""A measured figure and its target."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.harness.trials import run_trials


class Figure(NamedTuple):
    name: str
    measured: str
    target: str = ""
    holds: bool | None = None
    """None for a figure that has no target."""


def _format_value(value: float, unit: str) -> str:
    return f"{f'{value:,.0f}' if abs(value) >= 1000 else f'{value:.3g}'} {unit}".rstrip()


def record_figure(name: str, value: float, unit: str = "") -> Figure:
    return Figure(name, _format_value(value, unit))


def require_minimum(name: str, value: float, target: float, unit: str = "") -> Figure:
    return Figure(name, _format_value(value, unit), f">= {_format_value(target, unit)}", bool(value >= target))


def require_maximum(name: str, value: float, target: float, unit: str = "") -> Figure:
    return Figure(name, _format_value(value, unit), f"<= {_format_value(target, unit)}", bool(value <= target))


def _measure_rate(trial: Callable[[int], bool], trials: int) -> tuple[str, float, float]:
    """Return the fraction of seeds for which `trial` is true, as text, and the bounds of its 95% Wilson interval."""
    from scipy.stats import binomtest

    hits = sum(map(bool, run_trials(trial, trials)))
    lower, upper = binomtest(hits, trials).proportion_ci(method="wilson")
    return f"{hits / trials:.1%} ({100 * lower:.1f}-{100 * upper:.1f})", float(lower), float(upper)


def require_minimum_rate(name: str, trial: Callable[[int], bool], target: float, trials: int = 200) -> Figure:
    """A rate holds when it is within sampling error of its target. Use 1,000 trials for a rate near 0 or 1."""
    measured, _, upper = _measure_rate(trial, trials)
    return Figure(name, measured, f">= {target:.0%}", upper >= target)


def require_maximum_rate(name: str, trial: Callable[[int], bool], target: float, trials: int = 1000) -> Figure:
    measured, lower, _ = _measure_rate(trial, trials)
    return Figure(name, measured, f"<= {target:.0%}", lower <= target)
