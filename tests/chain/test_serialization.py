from pathlib import Path

import pytest

from unbraid import InputError, load

SAMPLE = Path(__file__).parents[1] / "store" / "samples" / "chain-partition-1.json"


def test_a_saved_partition_chain_loads_completely():
    chain = load(SAMPLE)
    assert (chain.order, chain.patterns, chain.counts.tolist()) == (2, [["*b", "ba"], ["aa"]], [[38, 0], [0, 20]])
    assert list(chain.order_scores) == [0, 1, 2]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"parents":[-1,0,0,1,1]', '"parents":[-1,0,0,4,1]'),
        ('"parents":[-1,0,0,1,1]', '"parents":[-1,0,0,1]'),
        ('"codes":[-1,0,1,0,1]', '"codes":[-1,0,1,0,2]'),
        ('"codes":[-1,0,1,0,1]', '"codes":[-1,0,1,1,0]'),
        ('"labels":[', '"labels":[9,'),
        ('"order":2', '"order":1'),
    ],
)
def test_a_damaged_tree_raises_an_error(old, new, tmp_path):
    (tmp_path / "chain.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path / "chain.json")
