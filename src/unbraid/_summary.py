"""The summary record of a result, and the interface of the writers that render it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Self

from unbraid._text import escape_control_characters

MAX_INLINE_SYMBOL_LENGTH = 24


class SummaryWriter(ABC):
    """A destination for a summary: the terminal or an HTML page. It never interprets text as markup."""

    show_all: bool = False
    """Whether long lists and symbols are written in full."""
    is_truncated: bool = False
    """Whether anything has been omitted so far."""

    @abstractmethod
    def print_paragraph(self, text: str, style: str = "", *, indent: str = "") -> None:
        """Write wrapped `text`. `style` is empty, "bold", "dim" or "yellow" (a warning)."""

    @abstractmethod
    def print_row(self, margin: str, symbol: object, remark: str = "") -> None:
        """Write `symbol` on its own line, between `margin` and `remark`."""

    @abstractmethod
    def print_command(self, line: str) -> None:
        """Write a shell command, which is never wrapped or truncated."""

    @abstractmethod
    def print_blank_line(self) -> None:
        """Separate two sections."""

    def truncate_list[T](self, items: Sequence[T], limit: int) -> tuple[Sequence[T], Sequence[T]]:
        """Split `items` into the shown and the omitted. One item is never omitted, since its count takes a line."""
        if self.show_all or len(items) <= limit + 1:
            return items, []
        self.is_truncated = True
        return items[:limit], items[limit:]

    def print_omitted_count(self, omitted: Sized, indent: str = "  ") -> None:
        """Write how many items `truncate_list` omitted, if any."""
        if len(omitted):
            self.print_paragraph(f"and {len(omitted):,} more", "dim", indent=indent)


class Summary(ABC):
    """The one description of a result, from which its JSON, terminal text and report headline are rendered."""

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Summarize `model` without data. Each summary that `_store.MODEL_KINDS` names implements this."""
        raise NotImplementedError

    @property
    @abstractmethod
    def headline(self) -> str:
        """The result in one or two sentences."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""

    @abstractmethod
    def render(self, writer: SummaryWriter) -> None:
        """Write the summary as text."""


def can_join_inline(symbols: Iterable[object]) -> bool:
    """Return whether `symbols` stay distinguishable in a comma-separated list."""
    texts = map(escape_control_characters, symbols)
    return all(0 < len(text) <= MAX_INLINE_SYMBOL_LENGTH and not {" ", ","} & set(text) for text in texts)
