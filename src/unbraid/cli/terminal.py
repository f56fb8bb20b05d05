"""The `SummaryWriter` for terminals. It escapes control characters, and never interprets text as markup."""

import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from unbraid._summary import SummaryWriter
from unbraid._text import escape_control_characters

MAX_PARAGRAPH_WIDTH = 100
"""Longer lines are hard to read in any terminal."""

MIN_TEXT_WIDTH = 20
"""If the terminal leaves fewer columns than this for a symbol, the line overflows instead."""


def print_warning(message: str) -> None:
    """Print one line on standard error. A failed write must not affect the result or the exit status."""
    with suppress(OSError):
        print(f"unbraid: {escape_control_characters(message)}", file=sys.stderr, flush=True)


class PipeConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which here means a finding.


class Terminal(SummaryWriter):
    """Prints a summary. Long lists and symbols are truncated unless `show_all` is true."""

    def __init__(self, *, stderr: bool = False, show_all: bool = False) -> None:
        self._console = PipeConsole(stderr=stderr, soft_wrap=True)
        self.show_all = show_all

    def print_blank_line(self) -> None:
        self._console.print()

    def print_paragraph(self, text: str, style: str = "", *, indent: str = "") -> None:
        """Print wrapped `text`. Continuation lines are aligned with the end of `indent`."""
        lines = textwrap.wrap(
            escape_control_characters(text),
            max(min(self._console.width, MAX_PARAGRAPH_WIDTH), len(indent) + MIN_TEXT_WIDTH),
            initial_indent=indent,
            subsequent_indent=" " * len(indent),
            break_long_words=False,
            break_on_hyphens=False,
        )
        self._console.print(Text("\n".join(lines), style))

    def print_row(self, margin: str, symbol: object, remark: str = "") -> None:
        """Print `symbol` on one line, or on two if it is long."""
        text = escape_control_characters(symbol)
        width = max(self._console.width - len(margin) - len(remark), MIN_TEXT_WIDTH)
        if cell_len(text) > width and not self.show_all:
            hanging_indent = "  "
            head = Text(text).wrap(self._console, width, overflow="fold")[0].plain
            tail = text[len(head) :].lstrip()
            if cell_len(hanging_indent + tail) > width:  # Templates often differ only near their end.
                end = set_cell_size(tail[::-1], width - len(hanging_indent + "..."))[::-1]
                tail = "..." + end[max(end.find(" ", 0, len(end) // 2), 0) :]  # Prefer a word boundary.
                self.is_truncated = True
            text = f"{head.rstrip()}\n{' ' * len(margin)}{hanging_indent}{tail}"
        self._console.print(Text.assemble((margin, "dim"), text, (remark, "yellow")))

    def print_command(self, line: str) -> None:
        self._console.print(Text(f"    {escape_control_characters(line)}", "cyan"))

    def print_footer(self, messages: Sequence[str]) -> None:
        """Print `messages` about the output files, and a hint if anything was truncated."""
        lines = [*messages, *["Some of this is cut short: --all shows everything."] * self.is_truncated]
        if lines:
            self.print_blank_line()
        for line in lines:
            self.print_paragraph(line)
