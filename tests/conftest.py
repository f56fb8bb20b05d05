"""Fixtures for every test."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

# The same examples on every run, and no deadline, because a first call may compile a kernel.
settings.register_profile("unbraid", deadline=None, derandomize=True)
settings.load_profile("unbraid")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real data sets that UNBRAID_DATA names. Without it, the test skips."""
    directory = os.environ.get("UNBRAID_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("UNBRAID_DATA names no directory of real data")
    return Path(directory)


@pytest.fixture
def saved(tmp_path):
    """Save text or bytes under a name, and give the path."""

    def save(content, name="events.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
