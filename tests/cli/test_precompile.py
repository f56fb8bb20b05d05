from types import SimpleNamespace

import pytest
from numba.core import event

import unbraid as ub
from unbraid._stats.counting import _encode_batch
from unbraid.cli import precompile
from unbraid.mixtures.disjoint import order_score, time_score
from unbraid.mixtures.overlapping.forward_backward import run_factored_backward, run_factored_forward


def test_what_is_compiled_ahead_is_what_a_split_uses():
    kernels = time_score.sweep, _encode_batch, run_factored_forward, run_factored_backward
    assert ub.split("examples/site.log").finding.used_times
    ub.unmix(list("abcadb" * 40))
    used = [list(kernel.signatures) for kernel in kernels]
    precompile.compile_later_kernels()
    assert all(used)
    assert [kernel.signatures for kernel in kernels] == used


@pytest.mark.parametrize(("compiled", "cores", "expected"), [("order", 2, 1), ("order", 1, 0), ("timed", 2, 0)])
def test_one_process_starts_when_the_search_compiles_and_ends_with_the_work(monkeypatch, compiled, cores, expected):
    started, ended = [], []
    process = SimpleNamespace(kill=lambda: ended.append(True), wait=lambda: None)
    monkeypatch.setattr("subprocess.Popen", lambda command, **_: started.append(command) or process)
    monkeypatch.setattr("unbraid._scan.get_thread_count", lambda: cores)
    with precompile.precompile_in_background():
        for _ in range(2):
            kernel = {"order": order_score, "timed": time_score}[compiled].sweep
            with event.trigger_event("numba:compile", {"dispatcher": kernel}):
                assert not ended
    assert len(started) == len(ended) == expected
