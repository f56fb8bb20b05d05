import gzip

import pytest

import unbraid as ub
from unbraid._segmentation.annotation import parse_annotation
from unbraid.io.bed import read_bed


@pytest.fixture
def events(tmp_path):
    (tmp_path / "two.fa").write_text(">one first\nACGTNNACGT\n>two\nacgtacgtac\n")
    return ub.read(tmp_path / "two.fa")


@pytest.fixture
def bed(tmp_path):
    def bed(content):
        (tmp_path / "a.bed").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "a.bed"

    return bed


CLEAN = "one\t6\t9\tx\t0\t-\ntwo\t0\t4\tx\t0\t+\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\t", "  "),
        CLEAN.replace("one\t6\t9", '"one"\t6.0\t9e+00'),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode(), mtime=0),
        "browser position one:1-9\ntrack name=genes\n# note\n\n" + CLEAN.strip(),
        "chrom\tchromStart\tchromEnd\n" + CLEAN,
    ],
    ids=["clean", "crlf", "spaces", "from R", "utf-16", "gzip", "track lines", "header"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(events, bed, content):
    found = read_bed(bed(content), events)
    assert (found.starts.tolist(), found.ends.tolist(), found.strands.tolist()) == ([6, 10], [9, 14], [-1, 1])
    assert not found.notes


def test_of_twelve_columns_the_coding_blocks_count(events, bed):
    found = read_bed(bed("two\t0\t10\tg\t0\t+\t1\t9\t0\t2\t3,4,\t0,6,\n"), events)
    assert (found.starts.tolist(), found.ends.tolist()) == ([11, 16], [13, 19])


def test_intervals_outside_the_data_are_skipped_with_a_note(events, bed):
    found = read_bed(bed("one\t8\t15\none\t20\t30\nthree\t0\t5\n"), events)
    assert (found.starts.tolist(), found.ends.tolist(), len(found.notes)) == ([8], [10], 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("chr1\t0\t5\n", "annotates 'chr1', but the data holds 'one', 'two'"),
        ("one\t0\t5\none\t7\n", "line 2: fewer than three"),
        ("one\t-1\t5\n", "line 1: .* not both positions"),
        ("one\t5\t2\n", "before the start"),
        ("one\t50\t60\n", "no interval within"),
    ],
)
def test_a_bad_file_names_its_cause(events, bed, content, message):
    with pytest.raises(ub.InputError, match=message):
        read_bed(bed(content), events)


@pytest.mark.parametrize(
    ("content", "by_name", "names"),
    [
        ("one 0 2\n", False, ["background", "feature"]),
        ("one 0 2 exon\ntwo 0 2 exon\n", False, ["background", "exon"]),
        ("one 0 2 HBB\ntwo 0 2 HBD\n", False, ["background", "feature"]),
        ("one 0 2 alu\ntwo 0 2 cpg\n", True, ["background", "alu", "cpg"]),
        ("one 0 10 open\ntwo 0 5 shut\ntwo 5 10 open\n", False, ["open", "shut"]),
    ],
)
def test_names_are_regimes_when_asked_or_when_they_tile_the_data(events, bed, content, by_name, names):
    assert parse_annotation(bed(content), events, by_name=by_name).names == names
