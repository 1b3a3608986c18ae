"""From a source to the few bytes a row that evaluation keeps."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ctr._core.threads import ordered_map
from ctr.dataset.fingerprint import Matcher
from ctr.dataset.rows import MISSING_KEY, Array
from ctr.errors import DataError
from ctr.evaluation.inputs import Coded
from ctr.evaluation.reading import Chunk, ExtraColumns, read_chunks
from ctr.model.model import Model
from ctr.readers import Source
from ctr.readers.values.cells import Cells
from ctr.readers.values.lists import LIST, MAPPING


@dataclass(frozen=True)
class Scores:
    """Consecutive rows, scored. Members and coverage are those of the first model."""

    label: Array  # bool; or with `are_counts`, each row's click rate
    probabilities: list[Array]  # float64, for each model and then each column of scores
    weight: Array | None
    time: Array | None
    members: dict[str, Array]  # float32
    by: dict[str, pa.DictionaryArray]
    identities: dict[str, Array]  # 64-bit hashes; 0 where missing
    coverage: dict[str, Array]  # the numbers of rows whose value is unseen, and missing
    matcher: Matcher | None
    """Has compared the rows with the first model's fingerprint."""
    are_counts: bool = False
    """Whether `weight` holds numbers of impressions."""

    @property
    def are_training_rows(self) -> bool:
        """Whether enough of them are to flatter the model."""
        return self.matcher is not None and self.matcher.overlap().verdict != "none"

    @staticmethod
    def concat(parts: Iterable["Scores | None"]) -> "Scores | None":
        """Parts that were scored alike, end to end. `None` stands for no rows."""
        filled = [part for part in parts if part]
        if len(filled) < 2:
            return next(iter(filled), None)
        first, matcher = filled[0], copy.deepcopy(filled[0].matcher)
        for part in filled[1:]:
            if matcher and part.matcher:
                matcher.merge(part.matcher)

        def joined(field: str) -> Any:
            arrays = [getattr(part, field) for part in filled]
            if isinstance(arrays[0], dict):
                return {name: np.concatenate([each[name] for each in arrays]) for name in arrays[0]}
            return None if arrays[0] is None else np.concatenate(arrays)

        return Scores(
            matcher=matcher,
            are_counts=first.are_counts,
            probabilities=list(
                map(np.concatenate, zip(*(part.probabilities for part in filled), strict=True))
            ),
            by={name: pa.concat_arrays([part.by[name] for part in filled]) for name in first.by},
            coverage={name: np.sum([part.coverage[name] for part in filled], 0) for name in first.coverage},
            **{field: joined(field) for field in ("label", "weight", "time", "members", "identities")},
        )

    def slicing(self, name: str) -> Coded:
        values = self.by[name]
        return Coded(values.indices.fill_null(-1).to_numpy(), _Names(values.dictionary))

    def identity(self, name: str) -> Coded:
        hashes = self.identities[name]
        codes, distinct = pd.factorize(hashes)
        codes[hashes == 0] = -1
        return Coded(codes.astype(np.min_scalar_type(-len(distinct) - 1)), range(len(distinct)))


class _Names(Sequence[str]):
    """Makes Python text only of the few values that get a slice."""

    def __init__(self, values: pa.Array) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, at: Any) -> Any:
        return self.values[at].as_py()


def score_source(
    source: Source, models: Sequence[Model], columns: ExtraColumns, threads: int = 1
) -> Scores | None:
    """Score every row, in one pass. Arguments and result can be pickled, and the results for
    consecutive shards of a source, joined by `Scores.concat`, are the result for the whole.
    """
    chunks = read_chunks(source, [model.schema for model in models], columns, threads)
    return Scores.concat(ordered_map(partial(score_chunk, models, columns), chunks, threads))


def score_chunk(models: Sequence[Model], columns: ExtraColumns, chunk: Chunk) -> Scores:
    values, probabilities, members, coverage, matcher = chunk.values, [], {}, {}, None
    if models:
        model, rows = models[0], chunk.rows[0]
        *alone, stack = model.predict_members(rows).T
        rivals = zip(models[1:], chunk.rows[1:], strict=True)
        probabilities = [stack.copy(), *(rival.predict_rows(own) for rival, own in rivals)]
        if len(alone) > 1:
            members = dict(zip(model.stack_weights, np.array(alone, np.float32), strict=True))
        coverage = {name: np.array(n) for name, n in model.ensembles[0].encoder.coverage(rows).items()}
        if model.fingerprint:
            matcher = model.fingerprint.matcher()
            matcher.add(replace(rows, label=values.label))
    categories = {name: _categories(name, texts) for name, texts in values.text.items()}
    return Scores(
        values.label if columns.impressions else values.label > 0,
        [*probabilities, *(values.numbers[name] for name in columns.scores)],
        values.weight,
        values.times[columns.time] if columns.time else None,
        members,
        {name: categories[name] for name in columns.by},
        {name: _hashes(categories[name]) for name in columns.identities},
        coverage,
        matcher,
        bool(columns.impressions),
    )


def _categories(name: str, texts: Array) -> pa.DictionaryArray:
    """Values as a model tells them apart: trimmed, with 7.0 as 7, True as true and NA as missing."""
    written = pa.array(texts, pa.large_string()).dictionary_encode()
    distinct = pc.ascii_trim_whitespace(written.dictionary)
    if pc.any(pc.match_substring_regex(written.dictionary, f"^[{LIST}{MAPPING}]")).as_py():
        raise DataError(f"column {name!r}: each row must hold one value, not a list")
    missing = Cells.of(distinct.to_pylist()).keys()[:, 0] == MISSING_KEY
    distinct = pc.replace_substring_regex(distinct, r"^(-?\d+)[.]0+$", r"\1")
    lower = pc.ascii_lower(distinct)
    distinct = pc.if_else(pc.match_substring_regex(lower, "^(true|false)$"), lower, distinct)
    return pc.if_else(missing, None, distinct).dictionary_encode().take(written.indices)


def _hashes(values: pa.DictionaryArray) -> Array:
    hashes = pd.util.hash_array(values.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return np.append(hashes, np.uint64(0))[values.indices.fill_null(-1).to_numpy()]
