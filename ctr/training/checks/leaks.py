"""Finds a column that was recorded after the click, and so gives labels away.

Three kinds are found:

- A column that alone predicts nearly every label, such as the time of the click.
- A one-sided column, which is set on rows of one class only, however few: a conversion, a dwell time.
- An id whose rows share their label, such as that of a person who is listed again only after a click.

The last two pick out rows without looking at their labels, and `_Purity` tests whether those rows are of one
class. A column's "defaults" are the few values that it keeps to on the other class, such as 0 or "none".
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ctr._core.tails import binomial_tail
from ctr.dataset.hashing import row_hashes
from ctr.dataset.rows import KEY, MISSING_KEY, NUMBER, Array, Rows
from ctr.errors import DataError
from ctr.features.bins import find_bins, fit_edges
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.ranking import Ranking
from ctr.schema import Roles, Schema

_GIVES_AWAY = 0.99  # AUC; the best honest columns of real click logs reach about 0.8
_LEAST_OF_A_CLASS = 10
_MOST_OF_A_CLASS = 2000  # in the small sample of the quick checks

# Rows are of one class if that class is picked this many times as often as the other, and the other is at
# most this share of them. The exceptions leave room for conversions without a click.
_LIKELIHOOD_RATIO = 100
_MOST_EXCEPTIONS = 0.05
# The null hypothesis is an honest feature that leaves this part of the other class's usual share: a click
# rate of 60% if clicks are rare, 97.6% if 94% click. Several defaults fit more columns, so there it is 80%.
_HONEST_REMAINDER = 0.4
_HONEST_REMAINDER_OF_SEVERAL = 0.2
_MOST_DEFAULTS = 16  # room for the states of a status; a column with more names ads, sites or users
_SIGNIFICANCE = 1e-3
# A column that is set only on some non-clicks may mark bots, which the values cannot tell from a leak. Set on
# more than this share of them, it is likelier a leak, and would raise the other rows' scores by a third.
_MOST_BOTS = 0.25
# One value among several that is on less than this share of a class is likelier a small placement than a
# status. A video feed has a tab whose 79 rows are all clicks.
_LEAST_STATUS = 0.01

_MOST_ID_ROWS = 30_000
_CLASSES = ("without a click", "with a click")
_SIGN = KEY(1 << 31)
_ZERO = _SIGN  # the code of the number 0


class LeakError(DataError):
    """A column predicts the label too well to have been known before it."""


class LeakWarning(UserWarning):
    """A column seems to give the label away. Estimators warn of that, and go on training."""


def check_leaks(schema: Schema, roles: Roles, rows: Rows) -> None:
    """Raise `LeakError` for the first leaking column whose type the user has not declared.

    Where non-clicks were down-sampled, the rows' weights should restore the true click rate.
    """
    classes = [np.flatnonzero(rows.labels == label) for label in (0, 1)]
    if min(map(len, classes)) < _LEAST_OF_A_CLASS:
        return
    few = rows.take(np.concatenate([each[:: len(each) // _MOST_OF_A_CLASS + 1] for each in classes]))
    for column, evidence in _leaks(_LabelledColumns(schema, rows), _LabelledColumns(schema, few)):
        if not is_declared(column, roles):
            hint = ""
            if schema.converted_at:
                hint = "If some of its values convert too slowly for this log to show, add older rows. "
            elif column in schema.names("time"):
                hint = f"If it is the time of the conversion, give `columns.converted_at={column!r}`. "
            raise LeakError(
                f"the column {column!r} {evidence}, so it was probably recorded after the click. "
                f"{hint}Leave it out with `columns.ignore={[column]!r}`; if it is known in time, declare it "
                "with `columns.categorical`, `columns.numeric`, `columns.lists` or `columns.time`"
            )


def is_declared(column: str, roles: Roles) -> bool:
    """Return whether the user has given this column's type, which says that it is known in time."""
    kinds = (*roles.categorical, *roles.numeric, *roles.lists, *roles.text, *roles.vectors)
    return column.casefold() in {
        name.strip().casefold() for name in (*kinds, roles.time or "", roles.group or "")
    }


@dataclass(frozen=True)
class _LabelledColumns:
    """Labelled rows, read a column at a time."""

    schema: Schema
    rows: Rows
    _codes: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def names(self) -> tuple[str, ...]:
        # The only namespace of a sparse format is the whole row, which may well predict the label.
        sparse = self.schema.names("sparse") if len(self.schema.columns) > 1 else ()
        return (
            *self.schema.names("category", "integer", "number", "time", "list", "text", "vector"),
            *sparse,
        )

    @cached_property
    def clicked(self) -> Array:
        return self.rows.labels > 0

    @cached_property
    def hashes(self) -> Array:
        # Training may have put each row's rank in place of its time, which would tell copies apart.
        return row_hashes(replace(self.rows, time=None))

    def codes(self, name: str) -> Array:
        """A KEY for each row's value: MISSING_KEY if there is none, and `_ZERO` for the number 0."""
        if name not in self._codes:
            self._codes[name] = self._read_codes(name)
        return self._codes[name]

    def _read_codes(self, name: str) -> Array:
        schema = self.schema
        rows = self.rows
        if name in schema.item_names:
            return self.item_codes(name, with_values=True)
        if name in schema.names("category"):
            return self.keys(name)
        position = [schema.sources(own) for own in schema.number_names].index((name,))
        numbers = rows.numbers[:, position] + NUMBER(0)  # which turns -0.0 into 0.0
        if name in schema.names("integer"):  # its key is exact where a float32 is not
            return np.where(numbers == 0, _ZERO, self.keys(name))
        return (numbers.view(KEY) ^ _SIGN) * ~np.isnan(numbers)

    def keys(self, name: str) -> Array:
        return np.ascontiguousarray(self.rows.keys[:, self.schema.key_names.index(name)])

    def item_codes(self, name: str, with_values: bool) -> Array:
        """A KEY for each row's set of items."""
        items = self.rows.items
        assert items
        terms = items.key * (items.column == self.schema.item_names.index(name))
        if with_values:
            terms *= items.value.view(KEY) | KEY(1)
        filled = np.diff(items.offsets) > 0
        codes = np.zeros(len(self.rows), KEY)
        codes[filled] = np.add.reduceat(terms, items.offsets[:-1][filled], dtype=KEY)
        return codes


class _Purity:
    """Tests whether some rows are more purely of the class `label` than an honest feature's would be."""

    def __init__(self, log: _LabelledColumns, label: bool) -> None:
        self.label = label
        self.inside = log.clicked == label
        self.members = int(np.count_nonzero(self.inside))
        self.others = len(self.inside) - self.members
        # How many rows one of the other class stands for, if that class was down-sampled.
        weights = log.rows.weights
        inner = float((weights * self.inside).sum(dtype=np.float64))
        outer = float(weights.sum(dtype=np.float64)) - inner
        self.scale = max(outer / self.others / (inner / self.members), 1.0) if inner else 1.0

    def holds(self, inside: Array, remainder: float = _HONEST_REMAINDER) -> bool:
        """Return whether picked rows are that pure. `inside` says of each whether it is of the class."""
        members = int(np.count_nonzero(inside))
        others = len(inside) - members
        honest = remainder * self.scale * self.others / (self.scale * self.others + self.members)
        honest_rate = (1 - honest) / (1 - honest + honest / self.scale)
        return (
            members / self.members >= _LIKELIHOOD_RATIO * others / self.others
            and self.scale * others <= _MOST_EXCEPTIONS * (members + self.scale * others)
            and binomial_tail(members, len(inside), honest_rate) < _SIGNIFICANCE
        )


def _leaks(log: _LabelledColumns, few: _LabelledColumns) -> Iterator[tuple[str, str]]:
    """Each leaking column with the evidence. `few` is a small sample with both classes, for quick checks."""
    for name, codes in _coarse_codes(few):
        auc = Ranking(Outcomes(few.clicked), _held_out_rates(codes, few.rows.labels)).auc().value
        if auc >= _GIVES_AWAY:
            yield name, f"alone gives the label away (AUC {auc:.3f} on held-out rows)"
    clicks, others = _Purity(log, True), _Purity(log, False)
    yield from _one_sided(log, few, clicks)
    yield from _one_sided(log, few, others)
    # Ids that recur without a click are crawlers, unless it is clicks that are usual.
    yield from _telling_ids(log, few, [clicks, others] if others.members < clicks.members else [clicks])


def _coarse_codes(few: _LabelledColumns) -> Iterator[tuple[str, Array]]:
    """Each way to read each column as a category."""
    schema = few.schema
    rows = few.rows
    bins = find_bins(rows.numbers, fit_edges(rows.numbers, 32))
    for name, codes in zip((*schema.key_names, *schema.number_names), (*rows.keys.T, *bins.T), strict=True):
        yield schema.sources(name)[-1], codes
    for name in few.names:
        if name in schema.item_names:
            codes = few.item_codes(name, with_values=False)
            yield from ((name, codes != MISSING_KEY), (name, codes))


def _held_out_rates(codes: Array, label: Array) -> Array:
    """Each row's score: the click rate of its code among the other half of the rows."""
    distinct, code = np.unique(codes, return_inverse=True)
    half = np.arange(len(code)) % 2
    seen, clicks = (
        np.bincount(2 * code + half, w, 2 * len(distinct))[2 * code + 1 - half] for w in (None, label)
    )
    return (clicks + label.mean()) / (seen + 1)


def _one_sided(log: _LabelledColumns, few: _LabelledColumns, purity: _Purity) -> Iterator[tuple[str, str]]:
    """Columns that keep to a few defaults on the other class, and leave them on this one."""
    # Rows that are never clicked are common and honest, such as those of a dead placement.
    may_be_dead = not purity.label and purity.members > purity.others
    found: dict[str, tuple[str, Array]] = {}
    for name in log.names:
        if departure := next(_departures(log, few, name, purity, may_be_dead), None):
            found[name] = departure
    honest = [name for name in log.names if name not in found]
    for name, (how, picked) in found.items():
        if may_be_dead and any(_is_dead(log, other, picked) for other in honest):
            continue
        share = f"{np.count_nonzero(purity.inside[picked]):,} of {np.count_nonzero(picked):,}"
        yield name, f"is {how} almost only on rows {_CLASSES[purity.label]} ({share})"


def _departures(
    log: _LabelledColumns, few: _LabelledColumns, name: str, purity: _Purity, may_be_dead: bool
) -> Iterator[tuple[str, Array]]:
    """Yield each way in which rows of one class leave the other's defaults: in words, and as a mask."""
    usual = few.codes(name)[few.clicked != purity.label]
    suspect = few.codes(name)[few.clicked == purity.label]
    present, counts = np.unique(usual[usual != MISSING_KEY], return_counts=True)
    common = np.argsort(-counts, kind="stable")[: 1 if may_be_dead else _MOST_DEFAULTS]
    # Loose, since `few` is a sample: this only proposes defaults, and spares reading whole columns.
    rare = 3 / _LIKELIHOOD_RATIO
    # A value that is far more usual on this class is no default, though some exceptions have it.
    several = common[counts[common] / len(usual) > rare * (suspect == present[common, None]).mean(axis=1)]
    for defaults in (common[:0], common[:1], several)[: 1 + min(len(common), 2)]:
        if counts.sum() - counts[defaults].sum() > rare * len(usual):
            continue
        codes = log.codes(name)
        picked = np.logical_and.reduce([codes != code for code in (MISSING_KEY, *present[defaults])])
        remainder = _HONEST_REMAINDER_OF_SEVERAL if len(defaults) > 1 else _HONEST_REMAINDER
        is_slice = _may_be_slice(codes[picked], present[defaults], purity.members, may_be_dead)
        if not is_slice and purity.holds(purity.inside[picked], remainder):
            yield "set" if len(defaults) < 2 else "set to certain values", picked
    is_filled = not may_be_dead and np.mean(usual == MISSING_KEY) <= rare
    if is_filled and purity.holds(purity.inside[empty := log.codes(name) == MISSING_KEY]):
        yield "empty", empty


def _may_be_slice(picked: Array, defaults: Array, class_rows: int, may_be_dead: bool) -> bool:
    """Return whether rows with the `picked` codes may be a kind of traffic that is of one class by nature."""
    if len(defaults) > 1 and len(picked) < _LEAST_STATUS * class_rows:
        return True
    # Dead traffic is a minority, or else has a value or two, whereas a measurement varies.
    values = 1 if np.all(defaults == _ZERO) else 2
    return may_be_dead and (len(picked) <= _MOST_BOTS * class_rows or len(np.unique(picked)) <= values)


def _is_dead(log: _LabelledColumns, name: str, picked: Array) -> bool:
    """Return whether the picked rows are dead traffic: most have values of this column with no clicks."""
    codes = log.codes(name)
    values, counts = np.unique(codes[picked], return_counts=True)
    # A rarer value may have no clicks by chance.
    common = counts * log.clicked.mean() > 3
    dead = common & ~np.isin(values, codes[log.clicked])
    return bool(counts[dead].sum() > counts.sum() / 2)


def _telling_ids(
    log: _LabelledColumns, few: _LabelledColumns, purities: list[_Purity]
) -> Iterator[tuple[str, str]]:
    """Yield the columns in which two rows with the same id almost always share one of these classes."""
    for name in log.schema.names("category", "integer"):
        keys = few.keys(name)
        ids = np.unique(keys[few.clicked]), np.unique(keys[~few.clicked])
        mixed = len(np.intersect1d(*ids, assume_unique=True))
        if 2 * mixed > max(map(len, ids)):  # most ids have both labels
            continue
        first, second = _labels_of_pairs(log, name)
        for purity in purities:
            if purity.holds(agree := second[first == purity.label] == purity.label):
                share = f"{np.count_nonzero(agree):,} of {len(agree):,} ids"
                yield name, f"gives the label away: an id {_CLASSES[purity.label]} keeps its label ({share})"


def _labels_of_pairs(log: _LabelledColumns, name: str) -> tuple[Array, Array]:
    """The labels of two rows, drawn at random, of each id that has two different rows."""
    keys = log.keys(name)
    # Keys are hashes, so the low ones are a sample of the ids, with all their rows.
    limit = int(np.iinfo(KEY).max * min(_MOST_ID_ROWS / len(keys), 1))
    chosen = np.flatnonzero((keys <= limit) & (keys != MISSING_KEY))
    # An id, then 31 bits that order its rows at random and are equal for copies, then the label.
    one = np.uint64(1)
    order = log.hashes[chosen] >> np.uint64(33) << one
    packed = np.sort(keys[chosen].astype(np.uint64) << np.uint64(32) | order | log.clicked[chosen])
    packed = packed[np.diff(packed, prepend=np.uint64(0)) != 0]
    opens = np.diff(packed >> np.uint64(32), prepend=np.uint64(MISSING_KEY)) != 0
    first = np.flatnonzero(opens[:-1] & ~opens[1:])
    return packed[first] & one > 0, packed[first + 1] & one > 0
