"""Separate an interleaved stream of events into the processes that wrote it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0.dev0"

if TYPE_CHECKING:
    from unbraid._chain import Chain as Chain
    from unbraid._chain.fitting import fit as fit
    from unbraid._chain.hypothesis_tests import compare_chains as compare_chains
    from unbraid._chain.hypothesis_tests import compare_groups as compare_groups
    from unbraid._chain.hypothesis_tests import run_goodness_of_fit_test as run_goodness_of_fit_test
    from unbraid._chain.hypothesis_tests import run_homogeneity_test as run_homogeneity_test
    from unbraid._chain.hypothesis_tests import run_order_test as run_order_test
    from unbraid._clustering import cluster_sequences as cluster_sequences
    from unbraid._clustering.model import Clusters as Clusters
    from unbraid._events import Events as Events
    from unbraid._explain import Explanation as Explanation
    from unbraid._explain import explain_log as explain_log
    from unbraid._scan import Scan as Scan
    from unbraid._scan import scan as scan
    from unbraid._scoring import score as score
    from unbraid._segmentation import segment as segment
    from unbraid._segmentation.model import Regimes as Regimes
    from unbraid._sessions import Process as Process
    from unbraid._sessions import Sessions as Sessions
    from unbraid._sessions import sessions as sessions
    from unbraid._store import load as load
    from unbraid.anomalies import Baseline as Baseline
    from unbraid.anomalies import baseline as baseline
    from unbraid.anomalies import diff_logs as diff_logs
    from unbraid.errors import InputError as InputError
    from unbraid.io import read as read
    from unbraid.io import read_batches as read_batches
    from unbraid.io import write as write
    from unbraid.mixtures import Mixture as Mixture
    from unbraid.mixtures.disjoint.split import split as split
    from unbraid.mixtures.equivalence import equivalent as equivalent
    from unbraid.mixtures.overlapping.fit import unmix as unmix

# Each name is imported on first use, so that `unbraid --help` loads neither Numba nor Polars.
_MODULE_BY_NAME = {
    "Baseline": "anomalies",
    "Chain": "_chain",
    "Clusters": "_clustering.model",
    "Events": "_events",
    "Explanation": "_explain",
    "InputError": "errors",
    "Mixture": "mixtures",
    "Process": "_sessions",
    "Regimes": "_segmentation.model",
    "Scan": "_scan",
    "Sessions": "_sessions",
    "baseline": "anomalies",
    "cluster_sequences": "_clustering",
    "compare_chains": "_chain.hypothesis_tests",
    "compare_groups": "_chain.hypothesis_tests",
    "diff_logs": "anomalies",
    "equivalent": "mixtures.equivalence",
    "explain_log": "_explain",
    "fit": "_chain.fitting",
    "load": "_store",
    "read": "io",
    "read_batches": "io",
    "run_goodness_of_fit_test": "_chain.hypothesis_tests",
    "run_homogeneity_test": "_chain.hypothesis_tests",
    "run_order_test": "_chain.hypothesis_tests",
    "scan": "_scan",
    "score": "_scoring",
    "segment": "_segmentation",
    "sessions": "_sessions",
    "split": "mixtures.disjoint.split",
    "unmix": "mixtures.overlapping.fit",
    "write": "io",
}

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'unbraid' has no attribute {name!r}")
    return getattr(import_module(f"unbraid.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
