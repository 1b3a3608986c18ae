"""The settings from which the members that a plan adds start."""

from typing import Any

from ctr.members.factors import FFM, FM
from ctr.members.net import Net
from ctr.members.trees.members import BoostedTrees
from ctr.members.tuning import Density
from ctr.model.plan import Plan
from ctr.model.settings import Settings

# A sparse log's embeddings must decay quickly: by this much in a pass, but at most by this much for each row.
_SPARSE_L2_OF_A_PASS = 100.0
_MOST_SPARSE_L2 = 3e-3


def with_further_members(settings: Settings, plan: Plan) -> Settings:
    """Return the settings with the plan's added members."""
    tables = _tables(plan, has_co_occurrence=bool(settings.features.co_occurrence))
    members = (*settings.members, *plan.added_members)
    return settings.changed({"members": members} | {name: tables[name] for name in plan.added_members})


def _usual_net_epochs(rows: int) -> int:
    """On splits of MovieLens-1M, early stopping chose 14 to 18 passes of 58,000 rows, and 8 of 530,000."""
    return max(round(15 * (58_000 / rows) ** (1 / 3)), 1)


def _tables(plan: Plan, has_co_occurrence: bool) -> dict[str, dict[str, Any]]:
    """Return each member's table. They come from trials on splits of real logs' training rows.

    Trees and epochs stop early. Only a quick run makes the passes that are given here.
    """
    density = Density(plan.dense_ids, has_numbers=False)
    trees = {"kind": "gbdt", "trees": BoostedTrees.tuning.most_rounds(BoostedTrees.defaults)}
    net = {"kind": "net"} | Net.tuning.for_size(plan.rows, 1)
    sparse_l2 = min(_SPARSE_L2_OF_A_PASS / plan.rows, _MOST_SPARSE_L2)
    short_steps = {"kind": "net", "numbers": True, "step": 0.3, "linear_step": 0.005, "l2": sparse_l2}
    return {
        "shallow_trees": trees | {"leaves": 4, "learning_rate": 0.1},
        "deep_trees": trees | {"leaves": 64, "min_rows": 10, "l2": 10, "random_splits": True},
        "probit": {"inputs": "raw"},
        "net_short_steps": short_steps,
        "net_encodings": short_steps | {"encodings": True},
        "fm_ids": {"kind": "fm"} | FM.tuning.dense_starts(density)[-1] | {"epochs": 14},
        "ffm_long": {"kind": "ffm"} | FFM.tuning.dense_starts(density)[0] | {"factors": 48, "spread": 0.005},
        "net": net | {"encodings": has_co_occurrence, "epochs": _usual_net_epochs(plan.rows)},
        "net_wide": net | {"encodings": True, "hidden": 128, "blocks": 2},
        "net_long_steps": net | {"encodings": True, "factors": 32, "step": 2.5},
        "net_ids": net | {"factors": 32, "step": 3.0},
    }
