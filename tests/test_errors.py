import numpy as np
import pytest

from unbraid.errors import InputError, create_rng, validate_choice, validate_integer, validate_probability


@pytest.mark.parametrize("value", [-1, 11, 2.0, True, "3", None, [3]])
def test_an_integer_is_within_its_bounds(value):
    with pytest.raises(InputError, match="chains must be a whole number from 0 to 10, or 'auto', not"):
        validate_integer("chains", value, 0, 10, otherwise="auto")


@pytest.mark.parametrize("value", [0, 1, float("nan"), "0.5", None])
def test_a_probability_lies_strictly_between_0_and_1(value):
    with pytest.raises(InputError, match="level must lie between 0 and 1"):
        validate_probability("level", value, 0.05)


def test_a_wrong_choice_lists_the_valid_ones():
    with pytest.raises(InputError, match="method must be 'em', 'moments' or 'tests', not 'EM'"):
        validate_choice("method", "EM", ["em", "moments", "tests"])


def test_numpy_numbers_become_plain_ones():
    assert type(validate_integer("n", np.int8(3))) is int
    assert type(validate_probability("level", np.float32(0.5), 0.05)) is float
    assert create_rng(np.int64(7)).random() == np.random.default_rng(7).random()
