"""A small model of each kind, over symbols that would break a page if they were taken for markup."""

from functools import cache

import numpy as np
import polars as pl

import unbraid as ub
from tests.cycles import create_cycle

SCRIPT = "<script>alert(1)</script>"
MARKUP = [SCRIPT, "<img src=x>", '"&amp;\\N', "</svg>{{7*7}}", "__proto__"]
KINDS = ["mixture", "chain", "sessions", "regimes", "check"]


def sample_interleaved(n=900):
    return ub.Mixture([create_cycle(MARKUP[:3]), create_cycle(MARKUP[3:])]).sample(n)


def build_long_template_mixture():
    """300 long templates that differ only in their middle: one busy cycle of 8, and a detour through the rest."""
    names = [f"{'com.example.billing.Worker: ' * 3}step {i} of <*> {'finished on <*> ' * 4}" for i in range(300)]
    matrix = np.roll(np.eye(300), 1, axis=1)
    matrix[7, [0, 8]] = 0.99, 0.01
    return ub.Mixture([ub.Chain.from_matrix(matrix, names), create_cycle(["ping", "pong"])]), names


@cache
def build_model_and_data(kind):
    if kind == "mixture":
        return ub.split(sample_interleaved()), None
    if kind == "chain":
        return ub.fit(sample_interleaved(), max_order=2), None
    if kind == "sessions":
        seconds = (np.arange(60)[:, None] * 7 + [0, 2, 11]).ravel()
        frame = pl.DataFrame({"time": (seconds * 1000).astype("datetime64[ms]"), "event": MARKUP[:3] * 60})
        frame = frame.with_columns(id=np.arange(180) // 3)
        return ub.sessions(ub.read(frame.sort("time"), event="event", time="time"), known="id"), None
    if kind == "regimes":
        labels = ([SCRIPT] * 100 + ["<b>"] * 100) * 3
        return ub.segment((MARKUP[:2] * 50 + MARKUP[2:4] * 50) * 3, labels=labels), None
    return ub.baseline([MARKUP[1:4]] * 100), [MARKUP[1:4]] * 9 + [[MARKUP[1], SCRIPT]]


@cache
def build_report(kind):
    if kind == "templates":
        return build_long_template_mixture()[0].report()
    model, data = build_model_and_data(kind)
    return model.report(data=data)
