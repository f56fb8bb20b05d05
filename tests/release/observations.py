"""Observe the installed unbraid through its public names, for both `record_snapshots` and the tests."""

import contextlib
import inspect
import io
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

import unbraid as ub

DIRECTORY = Path(__file__).parent
MODELS = DIRECTORY / "models"
EXAMPLES = DIRECTORY.parents[1] / "examples"

# Model name: the command that learned it, and the example file that it scores.
MODEL_CASES = {
    "chain_partition": ("fit {examples}/genes.fa --max-order 3", "genes.fa"),
    "chain_bic": ("fit {examples}/machine.csv --order 2 --structure tree --criterion bic", "machine.csv"),
    "chain_log_cases": ("fit {examples}/orders.log --case order --order 1 --structure full", "orders-today.log"),
    "mixture_log": ("split {examples}/shop.log", "shop.log"),
    "mixture_overlapping": ("unmix {examples}/workers.csv --event event", "workers.csv"),
    "sessions": (None, "clicks.csv"),  # Only the library saves this kind.
    "process_inferred": ("sessions {examples}/clicks.csv --event page --evidence address", "clicks.csv"),
    "process": ("sessions {examples}/clicks.csv --event page --known visit", "clicks.csv"),
    "regimes": ("segment {examples}/machine.csv", "machine.csv"),
    "regimes_dna": ("segment {inputs}/genes.fa --labels {inputs}/genes.bed", "genes.fa"),
    "baseline_log_cases": ("baseline {examples}/orders.log --case order --false-alarms 0.01", "orders-today.log"),
    "baseline_log_stream": ("baseline {examples}/orders.log", "orders-today.log"),
    "baseline_log_sources": ("baseline {examples}/shop.log --false-alarms 0.01", "shop.log"),
}

# `{inputs}` holds the first lines of each example file.
JSON_COMMANDS = [
    "inspect {inputs}/shop.log",
    "inspect {inputs}/clicks.csv --event page",
    "split {inputs}/shop.log -o {inputs}/rows.csv --save {inputs}/model.json --parts {inputs}/parts",
    "split {inputs}/workers.csv --event event --method tests",
    "unmix {inputs}/workers.csv --event event",
    "sessions {inputs}/clicks.csv --event page --evidence address --truth visit",
    "sessions {inputs}/clicks.csv --event page --known visit",
    "segment {inputs}/machine.csv",
    "segment {inputs}/machine.csv --model {models}/regimes.json --labels mode",
    "fit {inputs}/machine.csv --max-order 2 --stability --dendrogram",
    "fit {inputs}/orders.log --case order --order 1",
    "baseline {inputs}/orders.log --case order",
    "baseline {inputs}/orders.log",
    "check {models}/baseline_log_cases.json {examples}/orders-today.log",
    "check {models}/baseline_log_stream.json {examples}/orders-today.log",
    "score {models}/chain_log_cases.json {examples}/orders-today.log",
    "predict {models}/chain_partition.json GATTAC",
    "compare {models}/chain_partition.json {models}/chain_partition.json",
    "compare {models}/chain_partition.json {models}/chain_bic.json",
    *(f"show {{models}}/{name}.json" for name in MODEL_CASES),
]
INPUT_LINE_COUNTS = {"genes.fa": 66, "genes.bed": 5} | dict.fromkeys(
    ["shop.log", "orders.log", "clicks.csv", "workers.csv", "machine.csv"], 400
)

MODEL_ATTRIBUTES = {
    "Chain": "order n_classes n_parameters n_events patterns probabilities counts start_probabilities "
    "end_probabilities stationary class_shares log_likelihood bic order_scores prior",
    "Mixture": "sources weights switch markov groups confidence memoryless shared converged",
    "Sessions": "labels predecessors confidence n_sessions any_found expected_accuracy model",
    "Process": "chain evidence timed",
    "Regimes": "names n_regimes shares mean_lengths switch initial converged",
    "Baseline": "unit threshold timeout false_alarms supported_false_alarms model",
}
RENAMED_ATTRIBUTES = {"stationary": "marginal", "class_shares": "class_marginal"}
"""Where the values of 0.1.0 are now. The old names give the true stationary distribution."""
MAX_LISTED_VALUES = 24


def read_snapshot(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def write_inputs(directory):
    for name, line_count in INPUT_LINE_COUNTS.items():
        lines = (EXAMPLES / name).read_bytes().splitlines(keepends=True)
        (directory / name).write_bytes(b"".join(lines[:line_count]))


def run_command(command, input_directory=None):
    """Run `command` in this process, and return its exit status and standard output."""
    from unbraid.cli import run

    arguments = [word.format(examples=EXAMPLES, models=MODELS, inputs=input_directory) for word in command.split()]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")) as output:
        status = run(arguments)
        output.flush()
        return status, output.buffer.getvalue().decode()


def list_key_paths(value, prefix=""):
    """List the keys of a JSON value as paths such as `sources[].share`, except keys that are templates or numbers."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    children = {f"{prefix}.{key}".lstrip("."): item for key, item in value.items() if key.isidentifier()}
    return set(children).union(*(list_key_paths(item, path) for path, item in children.items()))


def describe_parameters(function):
    """Map each parameter name of `function` to its position (None if keyword-only) and the repr of its default."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return {
        parameter.name: {
            "position": index if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else None,
            "keyword": parameter.kind != parameter.POSITIONAL_ONLY,
            "default": None if parameter.default is parameter.empty else repr(parameter.default),
        }
        for index, parameter in enumerate(parameters)
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


@cache
def load_model(name):
    return ub.load(MODELS / f"{name}.json")


@cache
def get_instance(name):
    """Return an object whose members the user docs list, by the name that `members.json` gives it."""
    factories = {
        "Events": lambda: ub.read(EXAMPLES / "machine.csv"),
        "Scan": lambda: ub.scan(EXAMPLES / "machine.csv"),
        "Chain": lambda: load_model("chain_bic"),
        "Mixture": lambda: load_model("mixture_log"),
        "Sessions": lambda: load_model("sessions"),
        "Process": lambda: load_model("process"),
        "Regimes": lambda: load_model("regimes"),
        "Baseline": lambda: load_model("baseline_log_cases"),
        "Score": lambda: ub.score(get_instance("Chain"), get_instance("Events")),
        "Equivalence": lambda: ub.equivalent(*(ub.Chain.from_shares([p, 1 - p], "ab") for p in (0.5, 0.25))),
        "Dendrogram": lambda: get_instance("Chain").dendrogram(),
        "Findings": lambda: get_instance("Baseline").findings(EXAMPLES / "orders-today.log"),
        "Accuracy": lambda: get_instance("Sessions").accuracy(get_instance("Sessions").labels),
        "MixtureFinding": lambda: get_instance("Mixture").finding,
        "Reading": lambda: get_instance("Events").reading,
    }
    return factories[name]()


def summarize_value(value):
    """Convert `value` to JSON data. A long numeric array becomes its shape, two checksums and a few elements."""
    if type(value).__name__ in MODEL_ATTRIBUTES:
        names = ["symbols", *MODEL_ATTRIBUTES[type(value).__name__].split()]
        renamed = {old: new for old, new in RENAMED_ATTRIBUTES.items() if hasattr(value, new)}
        return {name: summarize_value(getattr(value, renamed.get(name, name))) for name in names}
    if isinstance(value, Mapping):
        return {str(key): summarize_value(item) for key, item in value.items()}
    if isinstance(value, pl.Series):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > MAX_LISTED_VALUES:
        flat = value.astype(float).ravel()
        finite = np.where(np.isfinite(flat), flat, 0)
        return {
            "shape": list(value.shape),
            "nonfinite_count": int((~np.isfinite(flat)).sum()),
            "sum": float(finite.sum()),
            "index_weighted_sum": float(finite @ np.linspace(1, 2, len(finite))),
            "elements": finite[:: len(finite) // 4].tolist(),
        }
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [summarize_value(item) for item in value]
    return repr(value) if isinstance(value, float) and not np.isfinite(value) else value


def describe_contents(model):
    """Describe what `model` holds, without any data."""
    reading = {name: getattr(model.reading, name) for name in ("format", "event", "time", "case")}
    provenance = {"options": model.options, "seed": model.seed, "version": model.version, "reading": reading}
    return {"type": type(model).__name__, **summarize_value(model), **summarize_value(provenance)}


def describe_results(model, path):
    """Describe how `model` scores, labels and checks the file at `path`."""
    score = ub.score(model, path)
    results = {"events": score.events, "bits": score.bits, "unseen_event_count": sum(score.unseen.values())}
    results |= {"surprise": model.surprise(path), "prediction": np.array(list(model.predict().values()))}
    if isinstance(model, ub.Baseline):
        verdicts = model.check(path)
        findings = verdicts.with_row_index("row").filter("anomalous")
        results |= {"scores": verdicts["score"], "findings": findings.select("row", "line", "kind").rows()}
    elif isinstance(model, ub.Regimes):
        results["labels"] = np.array([model.names.index(label) for label in model.label(path).tolist()])
    elif not isinstance(model, ub.Sessions):
        results["labels"] = model.label(path)
    return summarize_value(results)
