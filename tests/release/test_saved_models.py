"""Models saved by release 0.1.0 load completely, and give the results that they gave in that release."""

import pytest

import unbraid as ub
from tests.release import observations

EXPECTED = observations.read_snapshot("model_values")


def flatten_values(value, path=""):
    """Map the path of each scalar or empty container in a JSON value to that item."""
    if not value or not isinstance(value, dict | list):
        return {path: repr(value) if isinstance(value, dict | list) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf: scalar for key, item in items for leaf, scalar in flatten_values(item, f"{path}/{key}").items()}


def assert_matches_snapshot(observed, key):
    assert flatten_values(observed) == {
        path: pytest.approx(value, rel=1e-6, abs=1e-9) if isinstance(value, float) else value
        for path, value in flatten_values(EXPECTED[key]).items()
    }


@pytest.mark.parametrize("name", observations.MODEL_CASES)
def test_model_loads_with_all_its_contents(name):
    assert_matches_snapshot(observations.describe_contents(observations.load_model(name)), f"{name}.contents")


@pytest.mark.parametrize("name", observations.MODEL_CASES)
def test_model_scores_and_labels_its_example_as_before(name):
    example = observations.EXAMPLES / observations.MODEL_CASES[name][1]
    assert_matches_snapshot(observations.describe_results(observations.load_model(name), example), f"{name}.results")


@pytest.mark.parametrize("name", observations.MODEL_CASES)
def test_model_scores_as_before_after_saving_in_the_current_format(name, tmp_path):
    observations.load_model(name).save(tmp_path / "model.json")
    score = ub.score(ub.load(tmp_path / "model.json"), observations.EXAMPLES / observations.MODEL_CASES[name][1])
    assert score.bits == pytest.approx(EXPECTED[f"{name}.results"]["bits"], rel=1e-6)
