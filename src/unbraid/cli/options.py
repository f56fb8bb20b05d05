"""The arguments and options that subcommands share, and their validation before any long computation."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

import unbraid
from unbraid.cli.terminal import print_warning
from unbraid.errors import InputError

if TYPE_CHECKING:
    from unbraid import Events, Scan

STANDARD_STREAM = "-"
"""The path that means standard input or standard output."""


def validate_output_paths(
    files: Sequence[str], outputs: Mapping[str, str | None], inputs: Mapping[str, str | None], *, json: bool
) -> None:
    """Raise InputError if an output cannot be created, or would overwrite one of `files`, `inputs` or `outputs`.

    `outputs` and `inputs` map each option to its path, or to None.
    """
    requested = {option: path for option, path in outputs.items() if path is not None}
    if list(requested.values()).count(STANDARD_STREAM) + json > 1:
        *others, last = outputs
        raise InputError(
            f"only one of --json, {', '.join(others)} and {last} can use standard output. Name a file instead."
        )
    for role, path in [*(("the input", file) for file in files), *requested.items()]:
        if not path:  # Usually from an unset shell variable.
            raise InputError(f"the name of {role} is empty. Name a file.")
    used_paths = {
        _resolve_path(path): option for option, path in inputs.items() if path and os.path.isfile(_resolve_path(path))
    }
    used_paths |= dict.fromkeys(map(_resolve_path, _expand_patterns(files)), "the input")
    for option, path in requested.items():
        if path == STANDARD_STREAM:
            continue
        target = _resolve_path(path)
        if (other := used_paths.setdefault(target, option)) != option:
            raise InputError(f"{path}: {option} names the same file as {other}. Choose another name.")
        if os.path.isdir(target):
            raise InputError(f"{path}: {option} needs a file, but this is a directory. Add a file name.")
        if not os.path.isdir(os.path.dirname(target)):
            raise InputError(f"{path}: its directory does not exist. Create it, or choose another path.")


def _expand_patterns(files: Sequence[str]) -> Iterator[str]:
    for file in files:
        is_pattern = "*" in file and not os.path.lexists(file)
        matches = glob.glob(os.path.expanduser(file)) if is_pattern else []
        yield from matches or ["/dev/stdin" if file == STANDARD_STREAM else file]


def _resolve_path(path: str) -> str:
    """Return the canonical path, with `~` and symbolic links resolved."""
    return os.path.realpath(os.path.expanduser(path))


_SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_duration(option: str, text: str) -> float:
    """Convert `text`, such as `90` or `5m`, to seconds. The error message names `option`."""
    parts = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) *([a-z]*)", text.strip().lower())
    if parts is None or parts[2] not in _SECONDS_PER_UNIT:
        raise InputError(f"{option} is {text!r}. Pass a duration, such as 90s, 30m, 12h or 7d.")
    return float(parts[1]) * _SECONDS_PER_UNIT[parts[2]]


def parse_integer_or_keyword(text: str) -> Any:
    """Parse an option that takes an integer or `auto`. The library rejects other keywords."""
    return int(text) if text.isdecimal() else text


def validate_argument_order(model: str, files: Sequence[str]) -> None:
    """Raise InputError if `model` and `files` were passed in the opposite order."""
    from unbraid._store import is_saved_model

    if len(files) == 1 and is_saved_model(files[0]) and not is_saved_model(model):
        raise InputError(f"{model} is not a saved model, but {files[0]} is. Pass the model first, and then the data.")


def load_model[ModelType](
    path: str, model_types: type[ModelType] | tuple[type[ModelType], ...], verbs: str
) -> ModelType:
    """Load the model at `path`, which must be of one of the `model_types` that `verbs` save."""
    model = unbraid.load(path)
    if not isinstance(model, model_types):
        raise InputError(f"{path} holds a {type(model).__name__}. Pass a model that {verbs} wrote with --save.")
    return model


def load_chain(path: str) -> unbraid.Chain:
    """Load a saved chain, or a CSV matrix."""
    from unbraid._chain.serialization import read_matrix

    return read_matrix(path) if path.lower().endswith(".csv") else load_model(path, unbraid.Chain, "fit")


def load_chain_or_mixture(path: str) -> unbraid.Chain | unbraid.Mixture:
    """Load a saved chain or mixture, or a CSV matrix."""
    if path.lower().endswith(".csv"):
        return load_chain(path)
    return load_model(path, (unbraid.Chain, unbraid.Mixture), "fit, split or unmix")  # type: ignore[return-value]


def _validate_output_directory(_: type, path: str | None) -> None:
    if path is not None and (path in ("", STANDARD_STREAM) or os.path.isfile(path)):
        raise ValueError("Name a directory.")


_OUTPUT_GROUP = Group("Output", sort_key=2)
REPEATED = Parameter(json_list=False, show_default=False)

# Kinds of value. The docstring of the subcommand gives the help text.
Flag = Annotated[bool, Parameter(show_default=False)]
Integer = Annotated[int, Parameter(metavar="N")]
OptionalInteger = Annotated[int | None, Parameter(metavar="N")]
IntegerOrAuto = Annotated[str | None, Parameter(metavar="N")]
Probability = Annotated[float, Parameter(metavar="P")]
Duration = Annotated[str | None, Parameter(metavar="TIME")]
Column = Annotated[str | None, Parameter(metavar="COLUMN")]
Columns = Annotated[tuple[str, ...] | None, Parameter(metavar="COLUMN"), REPEATED]
Symbols = Annotated[tuple[str, ...] | None, Parameter(metavar="SYMBOL"), REPEATED]
ModelFile = Annotated[str | None, Parameter(metavar="MODEL")]
OutputFlag = Annotated[Flag, Parameter(group=_OUTPUT_GROUP)]
OutputFile = Annotated[str | None, Parameter(group=_OUTPUT_GROUP, metavar="FILE")]

# Arguments and options that have one help text in every subcommand.
FilesArgument = Annotated[
    list[str],
    Parameter(
        help="Raw logs, tables (CSV, JSON Lines, Parquet, workbook), XES, FASTA or symbols, plain or compressed; "
        "- is standard input. Files with times are merged by them.",
        json_list=False,
        allow_leading_hyphen=False,
    ),
]
ModelArgument = Annotated[str, Parameter(help="A saved model of any kind.")]
SeedOption = Annotated[Integer, Parameter(help="The same seed gives the same result.")]
PriorOption = Annotated[
    float | None, Parameter(metavar="EVENTS", help="The pseudocount that smooths each class. Default: selected")
]
BinsOption = Annotated[
    str | None,
    Parameter(metavar="N|EDGES", help="Bin a numeric column into N quantiles, or at edges such as 0.5,2,10."),
]
SchedulerOption = Annotated[
    str | None, Parameter(metavar="ADDRESS", help="Run on this Dask cluster, whose workers see the same files.")
]
SavedModelOption = Annotated[ModelFile, Parameter(help="Label with this saved model, and learn nothing.")]
RowsOption = Annotated[
    OutputFile,
    Parameter(
        alias="-o", help="Write the input's rows with any result columns: .csv, .jsonl, .parquet, .xlsx, .xes or -."
    ),
]
PartsOption = Annotated[
    OutputFile,
    Parameter(metavar="DIRECTORY", validator=_validate_output_directory, help="Write a file for each source here."),
]
ReportOption = Annotated[OutputFile, Parameter(help="Write the result as one offline HTML page.")]
JsonOption = Annotated[OutputFlag, Parameter(help="Print JSON instead of the summary.")]
AllOption = Annotated[OutputFlag, Parameter(help="Do not truncate the summary.")]


@Parameter(name="*", group=Group("Reading (each is detected when omitted)", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class InputOptions:
    event: Columns = None
    """The column that names each event. Repeat it to join columns."""
    time: Column = None
    """The column of times."""
    case: Column = None
    """The column that groups rows into sequences. For a raw log, a field such as pid, or a regular expression."""
    format: Annotated[str | None, Parameter(metavar="NAME")] = None
    """csv, jsonl, parquet, xlsx, xes, fasta, log (raw text), lines (of symbols), wide or characters."""
    time_format: Annotated[str | None, Parameter(metavar="PATTERN")] = None
    """How times are written, such as '%d/%m/%Y %H:%M', day-first or month-first."""
    like: ModelFile = None
    """Read as this saved model's data was read."""
    template: Annotated[tuple[str, ...] | None, Parameter(metavar="TEXT"), REPEATED] = None
    """A template for a raw log, with <*> for any text. Repeatable."""
    sheet: Annotated[str | None, Parameter(metavar="NAME")] = None
    """The sheet of a workbook."""
    encoding: Annotated[str | None, Parameter(metavar="NAME")] = None
    """The encoding of non-Unicode text, such as cp1250."""

    def to_read_arguments(self, like: object = None) -> dict[str, Any]:
        """Return the keyword arguments of `read` and `scan`. `like` is the subcommand's, which --like overrides."""
        return {**asdict(self), "like": like if self.like is None else unbraid.load(self.like)}

    def read_events(self, files: Sequence[str], like: object = None) -> Events:
        return unbraid.read(files, **self.to_read_arguments(like))

    @contextmanager
    def open_events(
        self,
        files: list[str],
        output: str | None,
        scheduler: str | None,
        in_memory_options: Mapping[str, object],
        like: object = None,
    ) -> Iterator[Events | Scan]:
        """Scan `files` if they are large or there is a `scheduler`, and otherwise read them.

        `in_memory_options` maps the options that need all events in memory to their values, as `output` may.
        """
        from unbraid._scan import is_large_input
        from unbraid.io.writer import requires_full_table

        conflicts = [name for name, value in in_memory_options.items() if value]
        if output is not None and requires_full_table(output):
            conflicts.append("-o in this format")
        if scheduler is not None:
            if conflicts:
                raise InputError(f"{conflicts[0]} needs all events in one process. Remove it or --scheduler.")
            from unbraid._scan.executors import connect_client

            with connect_client(scheduler) as client:
                yield unbraid.scan(files, client=client, **self.to_read_arguments(like))
        elif (is_large := is_large_input(files)) and not conflicts:
            yield unbraid.scan(files, **self.to_read_arguments(like))
        else:
            if is_large:
                print_warning(f"{conflicts[0]} needs all events in memory, so this large input is loaded.")
            yield self.read_events(files, like)


@Parameter(name="*", group=_OUTPUT_GROUP)
@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    output: RowsOption = None
    save: OutputFile = None
    """Save the model as JSON."""
    report: ReportOption = None
    json: JsonOption = False
    all: AllOption = False

    def validate_paths(
        self, files: Sequence[str], *, outputs: Mapping[str, str | None] | None = None, **inputs: str | None
    ) -> None:
        """Raise InputError if an output cannot be written, or names one of `files`, `inputs` or the other outputs.

        `outputs` and `inputs` are the paths in the subcommand's other arguments. --save may replace a saved model.
        """
        from unbraid._store import is_saved_model

        paths = {"-o": self.output, "--save": self.save, "--report": self.report, **(outputs or {})}
        named_inputs = {name if name.isupper() else f"--{name}": path for name, path in inputs.items() if path}
        protected = {option: path for option, path in named_inputs.items() if not is_saved_model(path)}
        validate_output_paths(files, paths, protected, json=self.json)
        validate_output_paths([], paths | {"--save": None}, named_inputs, json=self.json)
        if self.report is not None:
            from unbraid._report import Report

            Report.validate_extension(self.report)


DEFAULT_INPUT_OPTIONS = InputOptions()
DEFAULT_OUTPUT_OPTIONS = OutputOptions()
