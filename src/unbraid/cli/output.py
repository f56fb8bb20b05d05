"""Write the output files of a subcommand, and print its progress and its result."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import unbraid
from unbraid._summary import Summary
from unbraid._text import format_count
from unbraid.cli.options import STANDARD_STREAM, OutputOptions
from unbraid.cli.terminal import Terminal

if TYPE_CHECKING:
    from unbraid import Events, Scan
    from unbraid._model import Model

MAX_LISTED_FILES = 8

_FORMAT_NAMES = {"csv": "a table", "lines": "lines of symbols", "log": "a raw log", "jsonl": "JSON Lines"}
_FORMAT_NAMES |= {"parquet": "Parquet", "xlsx": "a workbook", "xes": "XES", "fasta": "FASTA"}


@contextmanager
def monitor_work() -> Iterator[None]:
    """Wrap the work of a subcommand: display progress, and compile on two cores on the first run."""
    from unbraid.cli.precompile import precompile_in_background
    from unbraid.cli.progress import display_progress

    with display_progress(), precompile_in_background():
        yield


class CommandOutput:
    """The outputs of a subcommand that reads no events."""

    def __init__(self, options: OutputOptions) -> None:
        self._options = options
        self._written: dict[str, Any] = {}
        self._messages: list[str] = []

    def record_output(self, message: str, **fields: Any) -> None:
        """Add `message` to the footer of the summary, and `fields` to `written` in `--json`."""
        self._messages.append(message)
        self._written.update(fields)

    def record_file(self, key: str, content: str, path: str, remark: str = "") -> None:
        """Record that `content`, such as "the report", was written to `path`."""
        self.record_output(f"Wrote {content} to {_describe_path(path, 'output')}{remark}.", **{key: path})

    def write_report(self, write: Callable[[str], object], remark: str = "") -> None:
        """Handle `--report`: call `write` with its path."""
        if (path := self._options.report) is not None:
            write(path)
            self.record_file("report", "the report", path, remark)

    def print_summary(self, summary: Summary, title: str = "", **fields: Any) -> None:
        """Print `summary` under `title`, or as JSON with `fields`. Text goes to standard error if an output is "-"."""
        if self._options.json:
            print(json.dumps(fields | summary.to_dict() | self._describe_files(), indent=2))
            return
        terminal = Terminal(stderr=STANDARD_STREAM in self._written.values(), show_all=self._options.all)
        if title:
            terminal.print_paragraph(title, "bold")
            self._print_read_options(terminal)
            terminal.print_blank_line()
        summary.render(terminal)
        terminal.print_footer(self._messages)

    def _describe_files(self) -> dict[str, Any]:
        return {}

    def _print_read_options(self, terminal: Terminal) -> None:
        pass


class EventsOutput(CommandOutput):
    """The outputs of a subcommand on `events`. Create it before the computation, so that an invalid -o fails early."""

    def __init__(self, options: OutputOptions, files: Sequence[str], events: Events | Scan) -> None:
        from unbraid.io import check_output

        if options.output is not None:
            check_output(events, options.output)
        super().__init__(options)
        self._files, self._events = list(files), events

    def save_model(self, model: Model) -> None:
        """Handle `--save`."""
        if (path := self._options.save) is not None:
            model.save(path)
            self.record_output(f"Saved the model to {_describe_path(path, 'output')}.", model=path)

    def write_model_report(self, model: Model) -> None:
        """Handle `--report`: plot `model` with the events."""

        def write(path: str) -> None:
            from unbraid._report import create_report

            create_report(model, path, self._events)

        self.write_report(write, ". Its figures show the first events" * isinstance(self._events, unbraid.Scan))

    def write_rows(self, columns: Callable[[Events], Mapping[str, Any]]) -> None:
        """Handle `-o`, adding the result of `columns` on each batch of the input."""
        if (path := self._options.output) is None:
            return
        events = self._events
        if isinstance(events, unbraid.Scan):
            self.record_rows(path, events.write(path, columns))
        else:
            self.record_rows(path, unbraid.write(events, path, **columns(events)))

    def record_rows(self, path: str, names: Mapping[str, str]) -> None:
        """Record the file of `-o`. `names` maps each result column to its name in that file."""
        added = ", ".join(
            f"'{used}'" + f" (the input has its own '{requested}')" * (used != requested)
            for requested, used in names.items()
        )
        self.record_file("output", "the rows", path, f", adding {added}" * bool(added))
        self._written["columns"] = names

    def write_parts(self, events: Events, labels: Any, output_directory: str) -> None:
        """Handle `--parts`: write a file for each of `labels`."""
        from unbraid.io import write_parts

        paths = write_parts(events, labels, output_directory)
        names = ", ".join(path.name for path in paths[:MAX_LISTED_FILES]) + ", ..." * (len(paths) > MAX_LISTED_FILES)
        message = f"Wrote {format_count(len(paths), 'file')} into {output_directory}: {names}"
        if stale_names := sorted(path.name for path in set(paths[0].parent.glob("source-*")) - set(paths)):
            message += f" (also there, but not from this run: {', '.join(stale_names)})"
        self.record_output(message, parts=[str(path) for path in paths])

    def print_result(self, summary: Summary) -> None:
        """Print `summary` under the size of the input and its read options."""
        events, first_file = self._events, _describe_path(self._files[0], "input")
        more = f" and {format_count(len(self._files) - 1, 'more file')}" * (len(self._files) > 1)
        sequences = f" in {format_count(events.n_sequences, 'sequence')}" * (events.n_sequences > 1)
        size = f"{format_count(len(events), 'event')}{sequences}, {format_count(len(events.symbols), 'symbol')}"
        self.print_summary(summary, f"{first_file}{more}: {size}")

    def _describe_files(self) -> dict[str, Any]:
        events = self._events
        description = {
            "file": self._files[0],
            "files": self._files,
            "events": len(events),
            "symbols": len(events.symbols),
            "sequences": events.n_sequences,
            "timed": events.timed,
            **{name: getattr(events.reading, name, None) for name in ("format", "event", "time", "case")},
            "notes": list(events.notes),
        }
        return {"input": description, "written": self._written}

    def _print_read_options(self, terminal: Terminal) -> None:
        events, details = self._events, []
        if (options := events.reading) is not None:
            if options.format == "log":
                details.append("each line's template is its symbol")
            elif options.event:
                details.append("symbols from " + " and ".join(f"'{column}'" for column in options.event))
            if options.molecule:
                details.append(f"a {options.molecule} sequence for each record")
            elif events.timed:
                details.append(f"times from '{options.time}'" if options.time else "times found")
            else:
                has_times = isinstance(events, unbraid.Events) and events.times is not None
                details.append("times not used" if has_times else "no times")
            if options.case:
                details.append(f"a sequence for each '{options.case}'")
            format_name = _FORMAT_NAMES.get(options.format, options.format)
            terminal.print_paragraph(f"Read as {format_name}: {'; '.join(details)}.")
        for note in events.notes:
            terminal.print_paragraph(note)


def _describe_path(path: str, direction: str) -> str:
    return f"standard {direction}" if path == STANDARD_STREAM else path
