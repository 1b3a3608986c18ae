"""Click-through-rate prediction on CPUs: from a raw log to a stacked, calibrated model."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that `ctr --help` and `ctr predict` import only what they need.
# Type checkers read the same list in __init__.pyi.
_HOMES = {
    "Blender": "estimators",
    "CTRClassifier": "estimators",
    "CTRError": "errors",
    "DataError": "errors",
    "Evaluation": "evaluation",
    "FFMClassifier": "estimators",
    "FMClassifier": "estimators",
    "FTRLClassifier": "estimators",
    "LeafEncoder": "estimators",
    "LeakWarning": "training.leaks",
    "Model": "model",
    "ModelFileError": "errors",
    "ProbitClassifier": "estimators",
    "ReadOptions": "schema",
    "SettingError": "errors",
    "Spec": "spec",
    "evaluate": "evaluation",
    "load": "store",
    "mrr": "evaluation.grouped",
    "ndcg": "evaluation.grouped",
    "save": "store",
    "train": "training",
    "train_folds": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ctr' has no attribute {name!r}")
    return getattr(import_module(f"ctr.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
