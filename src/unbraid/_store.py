"""Saved models: the versioned JSON envelope (docs/model-format.md), and the table of model kinds."""

import codecs
from contextlib import suppress
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, cast

import msgspec
import numpy as np

from unbraid import __version__
from unbraid._model import Model, Provenance, Record
from unbraid._redaction import redact_record
from unbraid._summary import Summary
from unbraid.errors import InputError
from unbraid.io import atomic_write

FORMAT = "unbraid model"

FORMAT_VERSION = 2
"""Increment this when an earlier release would misread a file, or lacks one of its fields."""

PREFIX_BYTES = 4096
"""A file is rejected unread unless a JSON object starts within this prefix, since it may be a large log."""


class ModelKind(NamedTuple):
    """The parts of one kind of model, as `module:name` paths, so that loading one kind imports no other."""

    model: str
    record: str
    summary: str
    page: str


MODEL_KINDS = {
    "chain": ModelKind(
        "unbraid._chain.model:Chain",
        "unbraid._chain.serialization:ChainRecord",
        "unbraid._chain.summary:ChainSummary",
        "unbraid._report.pages.chain:build_page",
    ),
    "mixture": ModelKind(
        "unbraid.mixtures:Mixture",
        "unbraid.mixtures:MixtureRecord",
        "unbraid.mixtures.summary:MixtureSummary",
        "unbraid._report.pages.mixture:build_page",
    ),
    "process": ModelKind(
        "unbraid._sessions.model:Process",
        "unbraid._sessions.serialization:ProcessRecord",
        "unbraid._sessions.summary:ProcessSummary",
        "unbraid._report.pages.sessions:build_page",
    ),
    "sessions": ModelKind(
        "unbraid._sessions.model:Sessions",
        "unbraid._sessions.serialization:SessionsRecord",
        "unbraid._sessions.summary:SessionsSummary",
        "unbraid._report.pages.sessions:build_page",
    ),
    "regimes": ModelKind(
        "unbraid._segmentation.model:Regimes",
        "unbraid._segmentation.model:RegimesRecord",
        "unbraid._segmentation.summary:RegimesSummary",
        "unbraid._report.pages.hidden_states:build_regimes_page",
    ),
    "clusters": ModelKind(
        "unbraid._clustering.model:Clusters",
        "unbraid._clustering.model:ClustersRecord",
        "unbraid._clustering.summary:ClustersSummary",
        "unbraid._report.pages.hidden_states:build_clusters_page",
    ),
    "baseline": ModelKind(
        "unbraid.anomalies.model:Baseline",
        "unbraid.anomalies.serialization:BaselineRecord",
        "unbraid.anomalies.summary:BaselineSummary",
        "unbraid._report.pages.baseline:build_page",
    ),
}
"""The keys are the `kind` values of saved files, and never change."""


class FileHeader(msgspec.Struct):
    """The two fields that every format version has."""

    format: object = None
    format_version: object = None


class FileEnvelope(msgspec.Struct, forbid_unknown_fields=True):
    format: str
    format_version: int
    kind: str
    origin: Provenance
    model: msgspec.Raw


def get_kind(model: Model) -> str:
    """Return the key of `model` in `MODEL_KINDS`."""
    kind_by_class = {parts.model.partition(":")[2]: kind for kind, parts in MODEL_KINDS.items()}
    return next(kind_by_class[base.__name__] for base in type(model).__mro__ if base.__name__ in kind_by_class)


def get_record_type(kind: str) -> type[Record]:
    return cast(type[Record], resolve_name(MODEL_KINDS[kind].record))


def summarize_model(model: Model) -> Summary:
    return cast(type[Summary], resolve_name(MODEL_KINDS[get_kind(model)].summary)).from_model(model)


def save(model: Model, path: str | PathLike[str]) -> None:
    """Write `model` to `path` atomically."""
    kind = get_kind(model)
    record, provenance = redact_record(get_record_type(kind).from_model(model), model.origin)
    encode = msgspec.json.Encoder(enc_hook=_convert_numpy_scalar).encode
    try:
        content = encode(FileEnvelope(FORMAT, FORMAT_VERSION, kind, provenance, msgspec.Raw(encode(record))))
    except UnicodeEncodeError as error:
        raise InputError(f"{path}: {error.object!r} is not valid Unicode, so it cannot be saved. Rename it.") from None
    with atomic_write(path) as file:
        file.write(content + b"\n")


def redact_model[M: Model](model: M) -> M:
    """Return `model` as it would be after saving and loading, with a digest for each rare template."""
    if not model.origin.has_templates:
        return model
    record = get_record_type(get_kind(model)).from_model(model)
    redacted, provenance = redact_record(record, model.origin)
    if redacted is record:
        return model
    vars(provenance).update(vars(model.origin))
    return cast(M, redacted.to_model(provenance))


def load(path: str | PathLike[str]) -> Model:
    """Load a saved model. The file is validated, and nothing in it is executed.

    Parameters
    ----------
    path
        A file that `Model.save` or `--save` wrote, in this release or an earlier one.

    Raises
    ------
    InputError
        If `path` is unreadable, is not a saved model, is damaged, or comes from a newer release.
    """
    content = _read_content(path)
    try:
        header = msgspec.json.decode(content, type=FileHeader)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if FORMAT.encode() in content[:PREFIX_BYTES]:
            raise _create_damage_error(path, error) from None
        raise _create_format_error(path) from None
    if header.format != FORMAT:
        raise _create_format_error(path)
    if isinstance(header.format_version, int) and header.format_version > FORMAT_VERSION:
        raise _create_version_error(path, f"format version {header.format_version}")
    try:
        envelope = msgspec.json.decode(content, type=FileEnvelope)
        if envelope.format_version < 1:
            raise InputError(f"there is no format version {envelope.format_version}")
        if envelope.kind in MODEL_KINDS:
            return msgspec.json.decode(envelope.model, type=get_record_type(envelope.kind)).to_model(envelope.origin)
    except (msgspec.DecodeError, ValueError, LookupError, OverflowError, RecursionError) as error:
        raise _create_damage_error(path, error) from None
    raise _create_version_error(path, f"a model of the kind {envelope.kind!r}")


def is_saved_model(path: str) -> bool:
    """Return whether `path` starts like a saved model. A pipe is not read."""
    expanded_path = Path(path).expanduser()
    with suppress(OSError):
        if expanded_path.is_file():
            with expanded_path.open("rb") as file:
                return f'"{FORMAT}"'.encode() in file.read(PREFIX_BYTES)
    return False


def _convert_numpy_scalar(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be saved in a model")


def _read_content(path: str | PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            prefix = file.read(PREFIX_BYTES).removeprefix(codecs.BOM_UTF8)
            if not prefix.lstrip().startswith(b"{"):
                raise _create_format_error(path)
            return prefix + file.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from None


def _create_format_error(path: str | PathLike[str]) -> InputError:
    return InputError(f"{path}: not a saved model. Give the UTF-8 JSON file that --save or .save() wrote.")


def _create_damage_error(path: str | PathLike[str], cause: Exception) -> InputError:
    return InputError(f"{path}: the saved model is damaged ({' '.join(str(cause).split())}). Restore or refit it.")


def _create_version_error(path: str | PathLike[str], content: str) -> InputError:
    return InputError(f"{path}: holds {content}, which is newer than unbraid {__version__} can read. Upgrade unbraid.")
