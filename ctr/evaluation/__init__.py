"""Offline evaluation of click probabilities, from this library's models or any other tool."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctr.evaluation.assess import evaluate as evaluate
    from ctr.evaluation.models import evaluate_model as evaluate_model
    from ctr.evaluation.models import evaluate_scores as evaluate_scores
    from ctr.evaluation.models import recalibrate as recalibrate
    from ctr.evaluation.progressive import replay as replay
    from ctr.evaluation.summary import Evaluation as Evaluation

# Resolved on first use, so that training can import the point metrics without scipy or pandas.
_HOMES = {
    "Coded": "inputs",
    "Estimate": "summary",
    "Evaluation": "summary",
    "Replay": "summary",
    "Shift": "summary",
    "apply_recalibration": "recalibration",
    "check_report_extra": "report",
    "evaluate": "assess",
    "evaluate_model": "models",
    "evaluate_scores": "models",
    "fit_recalibration": "recalibration",
    "grouped_auc": "grouped",
    "mrr": "grouped",
    "ndcg": "grouped",
    "recalibrate": "models",
    "render_html": "report",
    "render_terminal": "terminal",
    "replay": "progressive",
    "write_report": "report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
