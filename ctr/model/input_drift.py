"""Notices, in the first rows that a model is given, a column that is not what training had."""

import logging

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Rows
from ctr.features import Encoder
from ctr.features.items import ItemsBlock
from ctr.features.vocabulary import Ids
from ctr.model.summary import Summary
from ctr.readers.formats.sparse import DEFAULT_NAMESPACE
from ctr.readers.values.cells import Cells

_LEAST_ROWS, _MOST_ROWS = 50, 2000
_NEARLY_ALL, _MOST_EXPECTED = 0.9, 0.3
# The new values must be this unlikely, if each is new as often as in validation, or this often at least.
_CHANCE, _LEAST_EXPECTED = 1e-5, 0.01

_log = logging.getLogger("ctr")


def report_strangers(encoder: Encoder, summary: Summary, rows: Rows) -> None:
    """Warn of each column that is almost wholly unknown or empty, where validation rows were not."""
    if len(rows) < _LEAST_ROWS:
        return
    rows, schema = rows.span(0, _MOST_ROWS), encoder.context.schema
    found = encoder.coverage(rows)
    for usual in summary.coverage:
        name = usual.column
        if name not in found or name not in schema.feature_names:
            continue
        unseen, missing = found[name]
        filled, expected = len(rows) - missing, usual.unseen / max(1 - usual.missing, 1e-9)
        if not filled and usual.missing <= _MOST_EXPECTED:
            _log.warning(
                f"Column {name!r} is empty in the first {len(rows):,} rows, against {usual.missing:.0%} in "
                "training."
            )
        elif (
            unseen > _NEARLY_ALL * filled
            and expected <= _MOST_EXPECTED
            and max(expected, _LEAST_EXPECTED) ** _distinct(rows, encoder, name) < _CHANCE
        ):
            _log.warning(
                f"Column {name!r} is new to the model in {unseen / filled:.0%} of the first rows, "
                "against "
                f"{expected:.0%} in training. Are its values written differently, as when pandas has "
                "turned 01007 into 1007?"
            )
    if _is_numbered_one_apart(encoder, rows):
        _log.warning(
            "Only one of these rows and the training rows has the feature 0, so they may be numbered one "
            "apart. "
            "Give load_svmlight_file zero_based=True, which keeps a file's own numbers."
        )


def _distinct(rows: Rows, encoder: Encoder, name: str) -> int:
    schema = encoder.context.schema
    if rows.items and name in schema.item_names:
        return len(np.unique(rows.items.key[rows.items.column == schema.item_names.index(name)]))
    keys = rows.keys[:, schema.key_names.index(name)]
    return len(np.unique(keys[keys != MISSING_KEY]))


def _is_numbered_one_apart(encoder: Encoder, rows: Rows) -> bool:
    """Whether a libsvm feature 0 is here and was never in training, or should be here and is not."""
    block = encoder.blocks.get(ItemsBlock.name)
    if not (isinstance(block, ItemsBlock) and rows.items and block.id_columns == (DEFAULT_NAMESPACE,)):
        return False
    zero = Cells.of(["0"]).keys()
    share = block.vocabulary.counts_of(Ids.dense(zero)).item() / max(block.rows_counted[1:].sum(), 1)
    return not share if (rows.items.key == zero.item()).any() else share * len(rows) > 10
