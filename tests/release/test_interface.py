"""Each name, member, parameter, option and JSON key of release 0.1.0 still exists. More may be added."""

import json
import pkgutil
import re

import pytest

import unbraid as ub
from tests.release import observations

PATHS, MEMBERS, OPTIONS, JSON_KEYS = map(observations.read_snapshot, ["paths", "members", "options", "json_keys"])


def assert_accepts_same_calls(function, expected_parameters):
    parameters = observations.describe_parameters(function)
    names = list(parameters)
    for name, expected in expected_parameters.items():
        if not expected["keyword"]:
            name = names[expected["position"]]
        assert name in parameters
        assert expected["position"] in (None, parameters[name]["position"]), name
        assert expected["default"] in (None, parameters[name]["default"]), name
        assert parameters.pop(name)["keyword"] or not expected["keyword"], name
    assert [name for name, added in parameters.items() if added["default"] is None] == []


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    observations.write_inputs(directory)
    return directory


def test_top_level_names_are_exported():
    assert {path.split(".")[1] for path in PATHS if path.count(".") == 1} <= set(ub.__all__)
    assert issubclass(ub.InputError, ValueError)


@pytest.mark.parametrize("path", PATHS)
def test_import_path_resolves_and_accepts_the_same_calls(path):
    target = pkgutil.resolve_name(path)
    assert callable(target)
    if PATHS[path] is not None:
        assert_accepts_same_calls(target, PATHS[path])


@pytest.mark.parametrize("qualified_name", MEMBERS)
def test_member_exists_and_accepts_the_same_calls(qualified_name):
    owner, name = qualified_name.split(".")
    instance = observations.get_instance(owner)
    assert name in dir(instance)
    if MEMBERS[qualified_name] is not None:
        assert_accepts_same_calls(getattr(instance, name), MEMBERS[qualified_name])


@pytest.mark.parametrize("command", OPTIONS)
def test_command_has_its_options(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    status, output = observations.run_command(f"{command} --help")
    assert status == 0
    assert set(OPTIONS[command]) - set(re.findall(r"--[a-z-]+", output)) == set()


@pytest.mark.parametrize("command", JSON_KEYS)
def test_json_output_has_its_keys(command, input_directory):
    status, output = observations.run_command(f"{command} --json", input_directory)
    assert status in (0, 1)
    assert set(JSON_KEYS[command]) - observations.list_key_paths(json.loads(output)) == set()
