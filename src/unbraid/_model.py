"""The base classes of models, of their provenance and of their saved records."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from os import PathLike
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from unbraid import __version__
from unbraid._events import EventPreview, Events, ReadOptions, Symbol
from unbraid.errors import create_rng, validate_integer

if TYPE_CHECKING:
    from unbraid._report import Report
    from unbraid._scan import Scan
    from unbraid.io import Data


Option = str | bool | int | float | None

MIN_TEMPLATE_COUNT = 3
"""A template with fewer events is rare: saved models and reports hold only its digest."""


class Provenance(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    """The release, options and read options that produced a model."""

    version: str = msgspec.field(default_factory=lambda: __version__)
    options: dict[str, Option] = {}
    reading: ReadOptions | None = None
    added_templates: tuple[str, ...] = ()
    """Symbols that are not rare and that `reading.templates` lacks, such as those of a later update."""
    rare_templates: tuple[str, ...] = ()
    """The templates that `unbraid._redaction` replaces with digests. A saved provenance has none."""

    @classmethod
    def from_events(cls, events: Events | Scan, options: Mapping[str, Option]) -> Provenance:
        """Return the provenance of a model that is fitted to `events` with `options`."""
        scalars = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
        provenance = cls(options=scalars, reading=events.reading).mark_rare_templates(events)
        vars(provenance)["_preview"] = (
            EventPreview.from_events(events) if isinstance(events, Events) else events.create_preview()
        )
        return provenance

    @property
    def has_templates(self) -> bool:
        return self.reading is not None and bool(self.reading.templates)

    def list_frequent_templates(self) -> list[str]:
        """The templates whose text may be saved or drawn, which include those that the user wrote."""
        if self.reading is None:
            return []
        rare = set(self.rare_templates).difference(self.reading.overrides)
        return [template for template in (*self.reading.templates, *self.added_templates) if template not in rare]

    def mark_rare_templates(self, events: Events | Scan, *, is_update: bool = False) -> Provenance:
        """Record which templates are rare in `events`. With `is_update`, a frequent template stays frequent."""
        if self.reading is None or not self.reading.templates:
            return self
        counts = zip(events.symbols, events.frequency.tolist(), strict=True)
        frequent = {str(symbol) for symbol, count in counts if count >= MIN_TEMPLATE_COUNT}
        frequent.update(self.list_frequent_templates() if is_update else ())
        provenance = msgspec.structs.replace(
            self,
            added_templates=tuple(sorted(frequent.difference(self.reading.templates))),
            rare_templates=tuple(template for template in self.reading.templates if template not in frequent),
        )
        vars(provenance).update(vars(self))
        return provenance

    @property
    def preview(self) -> EventPreview | None:
        """The first events of the training data, for reports. It is not a field, so it is never saved."""
        return vars(self).get("_preview")


class Model(ABC):
    """An immutable model of a stream, which can score, predict and simulate events."""

    origin: Provenance
    is_session_model: ClassVar[bool] = False
    """Whether the model is of one session. Scoring a log without ids then needs the full log in memory."""
    reports_new_symbols: ClassVar[bool] = False
    """Whether a symbol that the model lacks is a finding, whose text a report shows however rare it is."""

    @property
    @abstractmethod
    def symbols(self) -> list[Symbol]:
        """The alphabet."""

    @property
    def known(self) -> list[Symbol]:
        """The symbols that are not new to the model."""
        return self.symbols

    @property
    def reading(self) -> ReadOptions | None:
        """How the model's data was read. A path given to any method is read in the same way."""
        return self.origin.reading

    @property
    def options(self) -> Mapping[str, Option]:
        """The options of the call that made the model."""
        return MappingProxyType(self.origin.options)

    @property
    def seed(self) -> int | None:
        """The seed of the call that made the model, if it took one."""
        seed = self.origin.options.get("seed")
        return seed if isinstance(seed, int) else None

    @property
    def version(self) -> str:
        """The release of unbraid that made the model."""
        return self.origin.version

    def surprise(self, data: Data) -> NDArray[np.float64]:
        """Compute each event's surprisal: -log2 of its probability given the preceding events.

        Parameters
        ----------
        data
            Events, or anything that `fit` accepts. A path is read as the training data was.

        Returns
        -------
        numpy.ndarray
            Bits, in input order. A break has 0, and an unseen symbol has more than any possible transition.
        """
        events = self._read_events(data)
        return events.to_input_order(self._compute_surprisal(events))

    def predict(self, history: Data = ()) -> dict[Symbol, float]:
        """Compute the distribution of the next symbol.

        Parameters
        ----------
        history
            The preceding events, oldest first. Only the last sequence is used.
        """
        if isinstance(history, list | tuple | np.ndarray) and len(history) == 0:
            codes = np.empty(0, np.int32)
        else:
            events = self._read_events(history)
            codes = events.map_codes(self.symbols)[events.offsets[:-1].max(initial=0) :]
        return dict(zip(self.symbols, self.predict_codes(codes).tolist(), strict=True))

    def sample(self, n: int, seed: int = 0) -> Events:
        """Simulate one sequence.

        Parameters
        ----------
        n
            The number of events.
        seed
            The seed of the random number generator.
        """
        return Events.from_codes(self.sample_codes(validate_integer("n", n), create_rng(seed)), self.symbols)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as JSON, for `unbraid.load`.

        Parameters
        ----------
        path
            The output file, which is replaced atomically.
        """
        from unbraid._store import save

        save(self, path)

    def report(self, path: str | PathLike[str] | None = None, data: Data | None = None) -> Report:
        """Render the model as an offline HTML page, whose parts are the result's `graphs`, `charts` and `tables`.

        Parameters
        ----------
        path
            The HTML file to write, if any.
        data
            The events to plot. The default is the start of the training data, which a saved model lacks.
        """
        from unbraid._report import create_report

        return create_report(self, path, None if data is None else self._read_events(data))

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    @abstractmethod
    def predict_codes(self, codes: NDArray[np.int32]) -> NDArray[np.float64]:
        """Return the distribution of the symbol after `codes`, which are indices into `symbols`."""

    @abstractmethod
    def sample_codes(self, n: int, rng: np.random.Generator, /) -> NDArray[np.int32]:
        """Return `n` simulated indices into `symbols`."""

    @abstractmethod
    def _compute_surprisal(self, events: Events) -> NDArray[np.float64]:
        """Return each event's surprisal in bits, in stream order."""

    @abstractmethod
    def _describe(self) -> str:
        """Return the text inside the model's `repr`."""

    def _read_events(self, data: Data) -> Events:
        if isinstance(data, Events) and not (self.reading and self.reading.bins):
            return data
        from unbraid.io import as_events

        return as_events(data, like=self.reading)

    def _set_attributes(self, **fields: Any) -> None:
        """Set attributes from a constructor, bypassing the immutability check."""
        vars(self).update(fields)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot be changed: make a new one")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot be changed: make a new one")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._describe()})"


class Record(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The saved form of a model. An unknown field is an error, since ignoring it would load another model."""

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Return the record of `model`."""
        raise NotImplementedError

    def to_model(self, provenance: Provenance, /) -> Model:
        """Return the model, or raise InputError if the record is inconsistent."""
        raise NotImplementedError
