"""The saved form of a `Baseline`, and the migration from format version 1."""

from typing import Annotated, Any, Self

import msgspec
import numpy as np

from unbraid._chain import Chain
from unbraid._chain.serialization import ChainRecord
from unbraid._events import Symbol
from unbraid._model import Provenance, Record
from unbraid._sessions.keys import SessionKey
from unbraid._stats import END
from unbraid.anomalies.calibration import Calibration
from unbraid.anomalies.detectors import AnyDetector
from unbraid.anomalies.detectors.base import Count, Detector, Index, Positive
from unbraid.anomalies.detectors.count import CountDetector, find_bins
from unbraid.anomalies.detectors.transition import (
    NewMessageDetector,
    SessionTransitionDetector,
    SourceTransitionDetector,
    TransitionDetector,
)
from unbraid.anomalies.model import Baseline, get_sources
from unbraid.anomalies.sessions import Timing
from unbraid.errors import InputError
from unbraid.mixtures import Mixture, MixtureRecord

type Ngrams = list[list[Annotated[int, msgspec.Meta(ge=END, lt=2**31)]]]


class AcceptedRecord(msgspec.Struct, forbid_unknown_fields=True):
    symbols: list[Symbol] = []
    steps: Ngrams = []
    amounts: list[tuple[Index, Index]] = []


class BaselineRecord(Record, kw_only=True):
    chain: ChainRecord | None = None
    mixture: MixtureRecord | None = None
    detectors: tuple[AnyDetector, ...] = ()
    calibration: Calibration
    timing: Timing
    session_keys: tuple[SessionKey, ...] = ()

    # Format version 1 has these in place of `detectors`.
    steps: Ngrams | None = None
    numbers: list[Count] | None = None
    priors: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1, max_length=2)] | None = None
    amounts: list[tuple[Index, Count, Count]] | None = None
    conditions: list[tuple[Index, Index, Count]] | None = None
    accepted: AcceptedRecord | None = None

    @classmethod
    def from_model(cls, model: Baseline) -> Self:
        inner, detectors = model.model, model.detectors
        return cls(
            chain=ChainRecord.from_model(inner, within=model.origin) if isinstance(inner, Chain) else None,
            mixture=None if isinstance(inner, Chain) else MixtureRecord.from_model(inner),
            detectors=detectors,  # type: ignore[arg-type]
            calibration=model.calibration,
            timing=model.timing,
            session_keys=model.session_keys,
        )

    def to_model(self, origin: Provenance) -> Baseline:
        inner = self.chain or self.mixture
        if inner is None or (self.chain and self.mixture):
            raise InputError("a baseline must have either a chain or a mixture")
        model = inner.to_model(origin)
        if not self.detectors:
            return Baseline(model, *self._migrate_version_1(model), self.timing, origin=origin)
        if (self.steps, self.numbers, self.priors, self.amounts, self.conditions, self.accepted) != (None,) * 6:
            raise InputError("a baseline with detectors must not have the fields of format version 1")
        for detector in self.detectors:
            _validate_detector(detector, len(model.symbols))
        return Baseline(model, self.detectors, self.calibration, self.timing, self.session_keys, origin=origin)

    def _migrate_version_1(self, model: Chain | Mixture) -> tuple[list[Detector], Calibration]:
        calibration, accepted, symbol_count = self.calibration, self.accepted, len(model.symbols)
        if self.steps is None or self.numbers is None or self.priors is None or accepted is None:
            raise InputError("a baseline must have either detectors, or steps, numbers, priors and accepted")
        fields: dict[str, Any] = {"symbol_count": symbol_count, "counts": self.numbers, "priors": self.priors}
        transitions: TransitionDetector = SessionTransitionDetector(ngrams=self.steps, **fields)
        if isinstance(model, Mixture):
            transitions = SourceTransitionDetector(ngrams=self.steps, sources=get_sources(model), **fields)
        _validate_detector(transitions, symbol_count)
        ngrams = accepted.steps
        _validate_detector(msgspec.structs.replace(transitions, ngrams=ngrams, counts=[1] * len(ngrams)), symbol_count)
        keys = transitions.encode_ngrams(ngrams)
        transitions = transitions.accept(
            keys, (transitions.compute_surprisals(keys) - calibration.order_bits).clip(0), ()
        )
        detectors: list[Detector] = [NewMessageDetector(symbols=tuple(accepted.symbols)), transitions]
        thresholds = {transitions.name: calibration.order_bits}
        if {self.amounts is None, calibration.amount_bits is None} != {isinstance(model, Mixture)}:
            raise InputError("a baseline must have amounts and amount_bits if, and only if, it has a chain")
        if self.amounts is not None and calibration.amount_bits is not None:
            counts = CountDetector(symbol_count=symbol_count, cells=self.amounts, conditions=self.conditions or [])
            rows, amounts = np.array(accepted.amounts, np.int64).reshape(-1, 2).T
            causes = amounts << 32 | rows
            _validate_detector(counts.accept(causes, np.zeros(len(causes)), ()), symbol_count)
            excesses = counts.compute_surprisals()[rows, find_bins(amounts)] - calibration.amount_bits
            detectors.append(counts.accept(causes, excesses.clip(0), ()))
            thresholds[counts.name] = calibration.amount_bits
        return detectors, msgspec.structs.replace(calibration, thresholds=thresholds, amount_bits=None)


def _validate_detector(detector: Detector, symbol_count: int) -> None:
    if not detector.is_consistent(symbol_count):
        raise InputError(f"the fields of the {detector.name} detector contradict each other or the baseline's symbols")
