"""Write the snapshots and saved models of this directory. Run it with release 0.1.0 (commit 43a45e1) installed.

python -m tests.release.record_snapshots RELEASE_CHECKOUT
"""

import inspect
import json
import pkgutil
import re
import sys
import tempfile
from pathlib import Path

import unbraid as ub
from tests.release import observations

IMPORT_PATHS = [
    "anomalies.Checker",
    "anomalies.Checker.feed",
    "anomalies.Checker.close",
    "io.write_parts",
    "io.write_table",
    "io.logs.entries.match_lines",
    "mixtures.published.automata.from_automaton",
    "mixtures.published.exact.recover_disjoint",
    "mixtures.published.identical.recover_copied_chain",
    "mixtures.published.identical.recover_identical",
    "mixtures.published.merging.merge",
    "mixtures.published.overlapping.recover_overlapping",
    "mixtures.published.swaps.split_by_swaps",
    "mixtures.published.testing.explain",
    "Mixture",
    "Regimes",
]
# The docs name these without their parameters.
UNSPECIFIED_SIGNATURES = ("Checker", "merge", "from_automaton", "split_by_swaps", "explain", "recover_")
MODEL_CLASSES = ["Chain", "Mixture", "Sessions", "Process", "Regimes", "Baseline"]
RESULT_MEMBERS = {
    "Score": "events bits bits_per_event bits_per_event_without_memory impossible_events unseen most_surprising",
    "Equivalence": "word probabilities gaps",
    "Dendrogram": "linkage leaves cut threshold",
    "Findings": "rows checked",
    "Accuracy": "links flow sure sure_right sessions true_sessions previous_row alone",
    "MixtureFinding": "verdict witnesses",
    "Reading": "format event time case",
}


def list_documented_members(api_page):
    """Map each class to the members in the first column of its table in docs/api.md."""
    sections = {}
    for section in api_page.split("\n## ")[1:]:
        cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        sections[section.partition("\n")[0]] = re.findall(r"`[A-Za-z]*\.(\w+)", cells)
    members = {name: sections[name] for name in ("Events", "Scan")}
    members |= {name: sections["Every model"] + sections[name] for name in MODEL_CLASSES}
    return members | {name: names.split() for name, names in RESULT_MEMBERS.items()}


def record_interface(release_directory):
    members = list_documented_members((release_directory / "docs/api.md").read_text())
    paths = {}
    for path in [*ub.__all__, *IMPORT_PATHS]:
        target = pkgutil.resolve_name(f"unbraid.{path}")
        is_specified = path in IMPORT_PATHS or inspect.isfunction(target)
        is_specified &= not path.rpartition(".")[2].startswith(UNSPECIFIED_SIGNATURES)
        paths[f"unbraid.{path}"] = observations.describe_parameters(target) if is_specified else None
    signatures = {}
    for owner, names in members.items():
        for name in names:
            member = getattr(type(observations.get_instance(owner)), name, None)
            signatures[f"{owner}.{name}"] = observations.describe_parameters(member) if callable(member) else None
    options = {}
    for section in (release_directory / "docs/command.md").read_text().split("\n### ")[1:]:
        cells = re.findall(r"^\| `(--[a-z-]+)", section, re.MULTILINE)
        shared = re.findall(r"`(--[a-z-]+)`", section.partition("\nShared:")[2])
        options[section.partition("\n")[0]] = sorted({*cells, *shared})
    return {"paths": paths, "members": signatures, "options": options}


def record_models(input_directory):
    snapshot = {}
    for name, (command, example) in observations.MODEL_CASES.items():
        if command is None:
            events = ub.read(observations.EXAMPLES / example, event="page")
            ub.sessions(events).save(observations.MODELS / f"{name}.json")
        else:
            status, _ = observations.run_command(f"{command} --save {{models}}/{name}.json", input_directory)
            assert status == 0, command
        model = observations.load_model(name)
        snapshot[f"{name}.contents"] = observations.describe_contents(model)
        snapshot[f"{name}.results"] = observations.describe_results(model, observations.EXAMPLES / example)
    return snapshot


def record_json_keys(input_directory):
    snapshot = {}
    for command in observations.JSON_COMMANDS:
        status, output = observations.run_command(f"{command} --json", input_directory)
        assert status in (0, 1), command
        snapshot[command] = sorted(observations.list_key_paths(json.loads(output)))
    return snapshot


def write_snapshot(name, snapshot):
    """Write one line for each entry, so that a diff shows which entry changed."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in snapshot.items())
    (observations.DIRECTORY / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    release_directory = Path(sys.argv[1]).resolve()
    assert Path(ub.__file__).is_relative_to(release_directory), f"unbraid is imported from {ub.__file__}"
    with tempfile.TemporaryDirectory() as input_directory:
        observations.write_inputs(Path(input_directory))
        write_snapshot("model_values", record_models(input_directory))
        write_snapshot("json_keys", record_json_keys(input_directory))
    for name, snapshot in record_interface(release_directory).items():
        write_snapshot(name, snapshot)
