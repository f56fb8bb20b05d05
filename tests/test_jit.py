import os
import subprocess
import sys

import pytest

KERNELS = """
import numpy as np
from unbraid._jit import jit_kernel

@jit_kernel
def compute_squares(n):
    squares = np.empty(n)
    for index in range(n):
        squares[index] = index**2
    return squares

@jit_kernel
def get_last(values):
    return values[len(values) - 1]
"""


@pytest.fixture
def run_script(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)

    def run(script):
        command = [sys.executable, "-c", f"import sys; from kernels import *; {script}"]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_CACHE_LOCATOR_CLASSES": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)

    return run


def test_cached_code_runs_without_the_compiler_which_still_works_afterwards(run_script):
    script = "print(compute_squares(4).sum(), 'numba.np.linalg' in sys.modules)"
    assert run_script(script).stdout == "14.0 True\n"
    assert run_script(f"{script}; print(get_last(compute_squares(4)))").stdout == "14.0 False\n9.0\n"


def test_a_failed_cache_write_names_the_directory_and_does_not_stop_the_call(run_script, tmp_path):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    result = run_script(f"{limit_file_size}; print(get_last(compute_squares(4)))")
    assert result.stdout == "9.0\n"
    assert result.stderr.count(str(tmp_path / "cache")) == 1
