from unbraid._events.reading import Location, ReadWarning, merge_warnings

TEMPLATE = "{count:,} rows lack {column!r}, the first in {location}."


def create_warning(count, line, column="{case} 1,000"):
    return ReadWarning("missing", TEMPLATE, count, Location("a.csv", line), details={"column": column})


def test_merging_sums_counts_and_keeps_the_first_location_whatever_the_text_holds():
    (merged,) = merge_warnings([create_warning(900, 3).shift_lines(2000), create_warning(200, 1)])
    assert merged.format_message() == "1,100 rows lack '{case} 1,000', the first in a.csv, line 2,003."


def test_warnings_about_different_subjects_are_not_merged():
    warnings = [ReadWarning("encoding", "{subject}", subject=name) for name in ("a.csv", "b.csv", "a.csv")]
    assert [warning.format_message() for warning in merge_warnings(warnings)] == ["a.csv", "b.csv"]


def test_row_numbers_are_not_shifted():
    warning = ReadWarning("missing", "{location}", location=Location("a.parquet", 5, "row"))
    assert warning.shift_lines(100).format_message() == "a.parquet, row 5"
