import pytest

from unbraid._inference.em import EMConfig, run_em


def replay_objectives(objectives, config, **options):
    return run_em(lambda state, iteration: (state + 1, objectives[iteration]), 0, config, **options)


@pytest.mark.parametrize(
    ("objectives", "limits", "expected"),
    [
        ([0, 5, 5.1, 5.2, 9, 9], {"tolerance": 1}, (4, True)),
        ([0, 0.1, 5, 5.1, 0, 0.1], {"tolerance": 1}, (6, False)),
        ([0] * 6, {"tolerance": 1, "min_iterations": 5}, (5, True)),
        ([0, 5, 10, 15, 20, 25], {"tolerance_per_event": 0.1}, (3, True)),
        ([None, None, 0, 0, 0, 0], {"tolerance": 1}, (5, True)),
        ([0] * 6, {}, (6, False)),
    ],
)
def test_convergence_requires_two_consecutive_small_changes(objectives, limits, expected):
    result = replay_objectives(objectives, EMConfig(max_iterations=6, **limits), event_count=100)
    assert (result.iteration_count, result.converged) == expected
    assert result.state == result.iteration_count


def test_aborted_run_has_not_converged():
    config = EMConfig(max_iterations=6, tolerance=1)
    result = replay_objectives([0] * 6, config, should_abort=lambda state: state == 3)
    assert (result.state, result.converged) == (3, False)
