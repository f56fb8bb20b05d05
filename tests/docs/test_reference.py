"""The API and command references say what the code does, and leave nothing out."""

import inspect
import re
from pathlib import Path

import pytest

import unbraid as ub
from tests.docs import options
from unbraid._model import Model

API = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.+)\n((?s:.*?))(?=^## |\Z)", API, re.MULTILINE))
PUBLIC = {name: getattr(ub, name) for name in ub.__all__}
TYPES = {name: each for name, each in PUBLIC.items() if inspect.isclass(each)} | {"Every model": Model}

# Members without an underscore that only unbraid's own packages use. A new member goes here or in docs/api.md.
INTERNAL_MEMBERS = {
    "Baseline": "calibration detector_thresholds detectors known_symbols score_shifts session_keys source_of "
    "timing with_detectors",
    "Chain": "build_dendrogram class_counts compute_class_intervals fitted_parameters fixed_probabilities fold_counts "
    "from_ngram_counts from_selected is_full ngram_counts predictor prior_is_learned selection tree with_folds",
    "Clusters": "build_event_columns classify_sequences",
    "Events": "drop_leading_rows field_source files get_sequence_indices map_codes message_counts rows "
    "timestamps unordered_timestamps warnings with_alphabet with_timestamps",
    "Explanation": "from_results",
    "Mixture": "dependency_records sample_labelled_codes switch_chain",
    "Process": "counts",
    "Regimes": "build_intervals decode_states label_states sample_labelled_codes topology",
    "Sessions": "clock codes from_search rank_paths",
    "Every model": "is_session_model known origin predict_codes reports_new_symbols sample_codes",
}
OPAQUE = {"Scan"}
"""Types that users only pass on: any member that is not listed is inner."""


def parse_entries(section):
    """Each name in the first column of a section's table, with its arguments if it has any."""
    cells = re.findall(r"^\| (`.*?`) \|", SECTIONS[section], re.MULTILINE)
    return dict(attribute for cell in cells for attribute in re.findall(r"`(?:\w*\.)?(\w+)(\(.*?\))?`", cell))


def format_signature(function):
    parameters = [each for name, each in inspect.signature(function).parameters.items() if name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def list_members(kind):
    names = {*vars(kind), *inspect.get_annotations(kind)}
    return {name for name in names if not name.startswith("_")}


def test_every_function_is_listed_with_its_arguments():
    reading = format_signature(ub.read).removeprefix("(source, *, ").removesuffix(")")
    listed = {name: signature.replace("...", reading) for name, signature in parse_entries("Functions").items()}
    assert listed == {name: format_signature(each) for name, each in PUBLIC.items() if name not in TYPES}


@pytest.mark.parametrize("name", TYPES)
def test_every_member_is_listed_with_its_arguments(name):
    kind, listed = TYPES[name], parse_entries(name)
    if name in listed:
        assert listed.pop(name) == format_signature(kind)
    assert set(listed) <= list_members(kind)
    for member, signature in listed.items():
        attribute = getattr(kind, member, None)
        assert signature == (
            format_signature(attribute) if inspect.isfunction(attribute) or inspect.ismethod(attribute) else ""
        ), member
    if name not in OPAQUE:
        inherited = list_members(Model) if kind is not Model and issubclass(kind, Model) else set()
        assert set(INTERNAL_MEMBERS.get(name, "").split()) <= list_members(kind)
        assert list_members(kind) - inherited - set(INTERNAL_MEMBERS.get(name, "").split()) <= set(listed)


def test_the_options_are_those_of_the_command():
    assert options.PAGE.read_text(encoding="utf-8") == options.render_page(), "Run: python -m tests.docs.options"
