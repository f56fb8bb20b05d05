"""N-gram counts, which add across batches, and the statistics of count tables."""

from unbraid._stats.counting import count_ngrams, count_packed
from unbraid._stats.counts import END, START, NgramCounts, PackedCounts

__all__ = ["END", "START", "NgramCounts", "PackedCounts", "count_ngrams", "count_packed"]
