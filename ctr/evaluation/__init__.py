"""Offline evaluation of click probabilities, from this library's models or any other tool."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctr.evaluation.assess import evaluate as evaluate
    from ctr.evaluation.summary import Evaluation as Evaluation

# Resolved on first use, so that training can import the point metrics without scipy or pandas.
_HOMES = {
    "Coded": "inputs",
    "Estimate": "summary",
    "Evaluation": "summary",
    "Shift": "summary",
    "apply_recalibration": "recalibration",
    "check_report_extra": "report",
    "evaluate": "assess",
    "fit_recalibration": "recalibration",
    "grouped_auc": "grouped",
    "mrr": "grouped",
    "ndcg": "grouped",
    "render_html": "report",
    "render_terminal": "terminal",
    "write_report": "report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
