"""Scores a source chunk by chunk, and keeps only the few bytes of each row that an evaluation needs."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ctr._core.rereading import Rereadable
from ctr._core.threads import ordered_map
from ctr.dataset.fingerprint import Matcher
from ctr.dataset.rows import MISSING_KEY, Array, Rows
from ctr.errors import DataError
from ctr.evaluation.inputs import Coded, narrowed
from ctr.evaluation.reading import EvaluationChunk, ExtraColumns, read_chunks
from ctr.model.file_context import needs_whole_file, with_file_context
from ctr.model.model import Model
from ctr.readers import Source
from ctr.readers.values.cells import Cells
from ctr.readers.values.lists import LIST, MAPPING


@dataclass(frozen=True)
class Scores:
    """The scores of consecutive rows, with the other values that are needed to evaluate them.

    Attributes:
        label: Each row's label as a boolean, or its click rate if `are_counts`.
        probabilities: A float64 array for each model, followed by one for each column of scores.
        weight: Each row's weight, if any.
        time: Each row's time in epoch seconds, if there is a time column.
        members: The float32 probabilities of each member of the first model, if it has several.
        by: The values of each column to slice by.
        identities: The 64-bit hashes of each column of groups or clusters, with 0 for a missing value.
        coverage: For each column of the first model, the numbers of unseen and of missing values.
        matchers: The comparison of these rows with the first model's fingerprint, or None if it has none.
            An off-policy evaluation has one for each model.
        are_counts: Whether `weight` holds numbers of impressions.
        shown_at: If labels are times of conversions: each row's time, by the first model's time column.
        converted_at: Then, the times of the conversions that have come.
        delay_curve: Then, the number of each row's curve in the first model's `delay`.
        choices: In an off-policy evaluation, what `ChoiceReader.read` returns.
    """

    label: Array
    probabilities: list[Array]
    weight: Array | None
    time: Array | None
    members: dict[str, Array]
    by: dict[str, pa.DictionaryArray]
    identities: dict[str, Array]
    coverage: dict[str, Array]
    matchers: list[Matcher | None]
    are_counts: bool = False
    shown_at: Array | None = None
    converted_at: Array | None = None
    delay_curve: Array | None = None
    choices: Array | None = None

    @property
    def learned_by(self) -> list[bool]:
        """For each of `matchers`, whether its model has learned enough of the rows to flatter it."""
        return [matcher is not None and matcher.overlap().verdict != "none" for matcher in self.matchers]

    @property
    def are_training_rows(self) -> bool:
        """Whether the first model has learned the rows."""
        return any(self.learned_by[:1])

    @staticmethod
    def concat(parts: Iterable["Scores | None"]) -> "Scores | None":
        """Join parts that have the same models and columns. None, given or returned, means no rows."""
        present = [part for part in parts if part]
        if not present:
            return None
        first, *rest = present
        if not rest:
            return first
        matchers = copy.deepcopy(first.matchers)
        for part in rest:
            for matcher, other in zip(matchers, part.matchers, strict=True):
                if matcher and other:
                    matcher.merge(other)

        def joined(field: str) -> Any:
            """Concatenate a field that holds an array, a dict of arrays, or None."""
            values = [getattr(part, field) for part in present]
            if isinstance(values[0], dict):
                return {name: np.concatenate([arrays[name] for arrays in values]) for name in values[0]}
            return None if values[0] is None else np.concatenate(values)

        by_model = zip(*(part.probabilities for part in present), strict=True)
        return Scores(
            label=joined("label"),
            probabilities=[np.concatenate(arrays) for arrays in by_model],
            weight=joined("weight"),
            time=joined("time"),
            members=joined("members"),
            by={name: pa.concat_arrays([part.by[name] for part in present]) for name in first.by},
            identities=joined("identities"),
            coverage={name: np.sum([part.coverage[name] for part in present], 0) for name in first.coverage},
            matchers=matchers,
            are_counts=first.are_counts,
            shown_at=joined("shown_at"),
            converted_at=joined("converted_at"),
            delay_curve=joined("delay_curve"),
            choices=joined("choices"),
        )

    def slice_column(self, name: str) -> Coded:
        """Return one of the `by` columns in the form that `evaluate` takes."""
        values = self.by[name]
        return Coded(values.indices.fill_null(-1).to_numpy(), _LazyStrings(values.dictionary))

    def id_column(self, name: str) -> Coded:
        """Return one of the `identities` columns in the form that `evaluate` takes."""
        hashes = self.identities[name]
        codes, distinct = pd.factorize(hashes)
        codes[hashes == 0] = -1
        return Coded(narrowed(codes, len(distinct)), range(len(distinct)))


class _LazyStrings(Sequence[str]):
    """An Arrow array whose values become Python strings only when they are read, since few get a slice."""

    def __init__(self, values: pa.Array) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index].as_py()


def score_source(
    source: Source, models: Sequence[Model], columns: ExtraColumns, threads: int = 1
) -> Scores | None:
    """Score every row of a source in one pass. Return None if it has no rows.

    The arguments and the result can be pickled. Joining the results of consecutive shards with
    `Scores.concat` gives the result for the whole source.
    """
    chunks = with_context(read_chunks(source, models, columns, threads), models, columns.live)
    return Scores.concat(ordered_map(partial(score_chunk, models, columns), chunks, threads))


def with_context(
    chunks: Iterable[EvaluationChunk], models: Sequence[Model], live: bool
) -> Iterable[EvaluationChunk]:
    """Return the same chunks, with the features of each model that depend on other chunks."""
    # With `live`, only the first model must have a time column.
    lives = [live and (number == 0 or bool(model.schema.time)) for number, model in enumerate(models)]
    encoders = [model.ensembles[0].encoder for model in models]
    needs = list(map(needs_whole_file, encoders, lives))
    if not any(needs):
        return chunks
    stored = Rereadable(chunks)

    def rows_of(number: int) -> Iterator[Rows]:
        return (chunk.rows[number] for chunk in stored)

    by_model = [
        with_file_context(
            encoders[number], partial(rows_of, number), lives[number], model.settings.memory_bytes
        )
        if needs[number]
        else rows_of(number)
        for number, model in enumerate(models)
    ]
    return (replace(chunk, rows=rows) for chunk, *rows in zip(stored, *by_model, strict=True))


def score_chunk(models: Sequence[Model], columns: ExtraColumns, chunk: EvaluationChunk) -> Scores:
    """Score one chunk with each model. With no models, the scores come only from `columns.scores`."""
    values = chunk.values
    probabilities = []
    members = {}
    coverage = {}
    shown_at = converted_at = delay_curve = None
    if models:
        model = models[0]
        rows = chunk.rows[0]
        *member_probabilities, stacked = model.predict_members(rows).T
        probabilities.append(stacked.copy())  # a view would keep every member's column in memory
        for baseline, baseline_rows in zip(models[1:], chunk.rows[1:], strict=True):
            probabilities.append(baseline.predict_rows(baseline_rows))
        if len(member_probabilities) > 1:
            members = dict(zip(model.stack_weights, np.array(member_probabilities, np.float32), strict=True))
        encoder = model.ensembles[0].encoder
        coverage = {name: np.array(counts) for name, counts in encoder.coverage(rows).items()}
        if model.delay and rows.label_time is not None:
            shown_at = rows.time
            converted_at = rows.label_time[values.label > 0]
            delay_curve = model.delay.curve_of(rows)
    # Only an off-policy verdict asks whether the baseline has learned the rows.
    matched = models if columns.actions else models[:1]
    categories = {name: _categories(name, texts) for name, texts in values.text.items()}
    return Scores(
        label=values.label if columns.impressions else values.label > 0,
        probabilities=[*probabilities, *(values.numbers[name] for name in columns.scores)],
        weight=values.weight,
        time=values.times[columns.time] if columns.time else None,
        members=members,
        by={name: categories[name] for name in columns.by},
        identities={name: _hashes(categories[name]) for name in columns.identities},
        coverage=coverage,
        matchers=list(map(partial(_matcher, label=values.label), matched, chunk.rows)),
        are_counts=bool(columns.impressions),
        shown_at=shown_at,
        converted_at=converted_at,
        delay_curve=delay_curve,
        choices=chunk.choices,
    )


def _matcher(model: Model, rows: Rows, label: Array) -> Matcher | None:
    if not model.fingerprint:
        return None
    matcher = model.fingerprint.matcher()
    matcher.add(replace(rows, label=label))
    return matcher


def _categories(name: str, texts: Array) -> pa.DictionaryArray:
    """Return a column's values normalized as a model does: trimmed, 7.0 as 7, True as true, NA as missing."""
    written = pa.array(texts, pa.large_string()).dictionary_encode()
    distinct = pc.ascii_trim_whitespace(written.dictionary)
    if pc.any(pc.match_substring_regex(written.dictionary, f"^[{LIST}{MAPPING}]")).as_py():
        raise DataError(f"column {name!r}: each row must hold one value, not a list")
    is_missing = Cells.of(distinct.to_pylist()).keys()[:, 0] == MISSING_KEY
    distinct = pc.replace_substring_regex(distinct, r"^(-?\d+)[.]0+$", r"\1")
    lower = pc.ascii_lower(distinct)
    distinct = pc.if_else(pc.match_substring_regex(lower, "^(true|false)$"), lower, distinct)
    return pc.if_else(is_missing, None, distinct).dictionary_encode().take(written.indices)


def _hashes(values: pa.DictionaryArray) -> Array:
    """Return a 64-bit hash of each row's value, or 0 if the value is missing."""
    hashes = pd.util.hash_array(values.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return np.append(hashes, np.uint64(0))[values.indices.fill_null(-1).to_numpy()]
