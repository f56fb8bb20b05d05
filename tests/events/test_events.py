import numpy as np

from unbraid._events import BREAK, UNSEEN, Events
from unbraid._events.alphabet import sort_alphabet


def test_times_sort_each_sequence_and_results_return_to_input_order():
    events = Events(np.arange(4, dtype=np.int32), list("abcd"), np.array([0, 2, 4])).with_timestamps(
        np.array([9, 5, 1, 1])
    )
    assert events.sequences() == [["b", "a"], ["c", "d"]]
    assert events.times.view(np.int64).tolist() == [9, 5, 1, 1]
    assert events.to_frame()["event"].to_list() == list("abcd")


def test_codes_in_another_alphabet_keep_breaks_and_mark_the_unseen():
    events = Events.from_codes(np.array([0, BREAK, 1]), ["a", "z"])
    assert events.map_codes(["b", "a"]).tolist() == [1, BREAK, UNSEEN]
    assert events.to_frame()["event"].to_list() == ["a", None, "z"]


def test_the_alphabet_sorts_digits_as_numbers():
    codes, symbols = sort_alphabet(np.array([0, 1, 2, 3, -1]), ["E10", None, "E2", "E10"])
    assert (codes.tolist(), symbols) == ([1, BREAK, 0, 1, BREAK], ["E2", "E10"])
