"""Files, frames, lists and arrays to `Events`, and back. Polars is imported on the first file or frame."""

from unbraid.io.batches import read_batches
from unbraid.io.formats import FORMATS
from unbraid.io.reader import Data, as_events, read
from unbraid.io.writer import atomic_write, check_output, write, write_parts, write_table

__all__ = [
    "FORMATS",
    "Data",
    "as_events",
    "atomic_write",
    "check_output",
    "read",
    "read_batches",
    "write",
    "write_parts",
    "write_table",
]
