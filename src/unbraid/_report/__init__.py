"""Reports: one HTML page that works offline, and the same content in a notebook."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from unbraid._events import Events
from unbraid._model import Model
from unbraid._progress import log_progress
from unbraid._redaction import redact_events
from unbraid._report.page import Report
from unbraid._report.plot_data import PlotData
from unbraid._scan import Scan
from unbraid._store import MODEL_KINDS, get_kind, redact_model
from unbraid.errors import InputError

__all__ = ["Report", "ReportPath", "create_report", "save_if_requested", "validate_report_path"]

ReportPath = str | os.PathLike[str] | None


def create_report(model: Model, path: ReportPath = None, events: Events | Scan | None = None) -> Report:
    """Implement `Model.report`, with rare templates redacted. Of a scan, only the first events are plotted."""
    preview, data = model.origin.preview, None
    if isinstance(events, Events):
        data = PlotData.from_events(events)
    elif preview is not None:
        data = PlotData.from_preview(preview)
    elif events is not None:
        data = replace(PlotData.from_preview(events.create_preview()), is_preview=False)
    model = redact_model(model)
    if data is not None:
        data = replace(data, events=redact_events(data.events, model.known, keep_new=model.reports_new_symbols))
    validate_report_path(path, (*(data.paths if data else ()), *(preview.paths if preview else ())))
    log_progress("drawing the report")
    page: Report = resolve_name(MODEL_KINDS[get_kind(model)].page)(model, data)
    if data is not None and not data.is_preview and len(data.events) < data.total_count:
        note = f"The figures show the first {len(data.events):,} of {data.total_count:,} events."
        page = replace(page, notes=[*page.notes, note])
    return save_if_requested(page, path)


@cache
def _get_rendering_pid() -> int:
    return os.getpid()


def validate_report_path(path: ReportPath, inputs: Iterable[Path]) -> None:
    """Raise InputError if `path` is one of `inputs` or is not HTML, or if this process cannot render."""
    # The threads of Polars and vl-convert do not survive a fork, and a call to either would deadlock.
    if _get_rendering_pid() != os.getpid():
        raise InputError(
            "this process was forked from one that had drawn a report, and cannot draw. "
            "Start workers with multiprocessing.get_context('spawn')."
        )
    if path is None:
        return
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path of a report is a {type(path).__name__}. Name a file, and pass events as data=.")
    target = Path(path).expanduser()
    if target.is_file() and any(each.is_file() and target.samefile(each) for each in inputs):
        raise InputError(f"{path} is the input, and would be overwritten. Choose another name for the report.")
    Report.validate_extension(path)


def save_if_requested(page: Report, path: ReportPath) -> Report:
    if path is not None:
        page.save(path)
    return page
