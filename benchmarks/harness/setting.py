"""The machine and the data that a run has."""

import os
import platform
from pathlib import Path

from unbraid import __version__
from unbraid._scan import get_thread_count


def describe_machine() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"unbraid {__version__}, Python {platform.python_version()}, {system}, {get_thread_count()} threads"


def get_data_directory() -> Path | None:
    """The directory that UNBRAID_DATA names, if there is one."""
    directory = os.environ.get("UNBRAID_DATA")
    return Path(directory) if directory and Path(directory).is_dir() else None
