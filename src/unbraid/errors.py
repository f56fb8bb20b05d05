"""Invalid input: its exception, and the validation of scalar arguments that many public functions share."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


class InputError(ValueError):
    """Invalid input. The one-line message names the file, line or column, the cause and the fix."""


def validate_integer(
    name: str, value: object, minimum: int = 0, maximum: int | None = None, *, otherwise: str = ""
) -> int:
    """Return the argument `name` as an int. The error offers the keyword `otherwise` as an alternative."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        integer = int(value)
        if minimum <= integer and (maximum is None or integer <= maximum):
            return integer
    bounds = f", {minimum} or more" if maximum is None else f" from {minimum} to {maximum:,}"
    alternative = f", or {otherwise!r}" if otherwise else ""
    raise InputError(f"{name} must be a whole number{bounds}{alternative}, not {value!r}")


def validate_probability(name: str, value: object, example: float) -> float:
    """Return the argument `name` as a float in the open interval (0, 1)."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must lie between 0 and 1, such as {example}, not {value!r}")
    return float(value)


def validate_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}")


def create_rng(seed: object) -> np.random.Generator:
    import numpy as np  # `unbraid --help` imports this module, and must not load NumPy.

    return np.random.default_rng(validate_integer("seed", seed))
