"""Warns when the first rows that a model is given have a column unlike the one it was trained on."""

import logging

import numpy as np

from ctr.dataset.rows import MISSING_KEY, Rows
from ctr.features import Encoder
from ctr.features.items import ItemsBlock
from ctr.features.vocabulary import Ids
from ctr.model.summary import Summary
from ctr.readers.formats.sparse import DEFAULT_NAMESPACE
from ctr.readers.values.cells import Cells

# The check needs at least the first number of rows, and looks at no more than the second.
_LEAST_ROWS = 50
_MOST_ROWS = 2000
# A column is suspect if more than this share of its filled cells hold values that the model has not seen.
_NEARLY_ALL = 0.9
# There is no warning if more than this share of the column was unseen, or empty, in validation too.
_MOST_EXPECTED = 0.3
# So many distinct unseen values must also be less likely than `_CHANCE`. Each is taken to be unseen as often
# as in validation, and at least `_LEAST_EXPECTED` of the time.
_CHANCE = 1e-5
_LEAST_EXPECTED = 0.01

_log = logging.getLogger("ctr")


def warn_of_input_drift(encoder: Encoder, summary: Summary, rows: Rows) -> None:
    """Log a warning for each column that is empty or almost wholly unseen, unlike in the validation rows."""
    if len(rows) < _LEAST_ROWS:
        return
    rows = rows.span(0, _MOST_ROWS)
    coverage = encoder.coverage(rows)
    for usual in summary.coverage:
        name = usual.column
        if name not in coverage or name not in encoder.context.schema.feature_names:
            continue
        unseen, missing = coverage[name]
        filled = len(rows) - missing
        expected = usual.unseen / max(1 - usual.missing, 1e-9)
        if not filled and usual.missing <= _MOST_EXPECTED:
            _log.warning(
                f"Column {name!r} is empty in the first {len(rows):,} rows, "
                f"against {usual.missing:.0%} in training."
            )
        elif (
            unseen > _NEARLY_ALL * filled
            and expected <= _MOST_EXPECTED
            and max(expected, _LEAST_EXPECTED) ** _count_distinct(rows, encoder, name) < _CHANCE
        ):
            _log.warning(
                f"Column {name!r} is new to the model in {unseen / filled:.0%} of the first rows, "
                f"against {expected:.0%} in training. "
                "Either its values have turned over since then, or they are now written differently, "
                "such as 1007 for 01007."
            )
    if _is_numbered_one_apart(encoder, rows):
        _log.warning(
            "Only one of these rows and the training rows has the feature 0, "
            "so they may be numbered one apart. "
            "Give load_svmlight_file zero_based=True, which keeps a file's own numbers."
        )


def _count_distinct(rows: Rows, encoder: Encoder, name: str) -> int:
    schema = encoder.context.schema
    if rows.items and name in schema.item_names:
        return len(np.unique(rows.items.key[rows.items.column == schema.item_names.index(name)]))
    keys = rows.keys[:, schema.key_names.index(name)]
    return len(np.unique(keys[keys != MISSING_KEY]))


def _is_numbered_one_apart(encoder: Encoder, rows: Rows) -> bool:
    """Return whether only one of the training rows and these rows has the libsvm feature 0."""
    block = encoder.blocks.get(ItemsBlock.name)
    if not (isinstance(block, ItemsBlock) and rows.items and block.id_columns == (DEFAULT_NAMESPACE,)):
        return False
    zero = Cells.of(["0"]).keys()
    training_share = block.vocabulary.counts_of(Ids.dense(zero)).item() / block.rows_behind_counts
    if (rows.items.key == zero.item()).any():
        return not training_share
    return training_share * len(rows) > 10  # so many were expected that their absence is no accident
