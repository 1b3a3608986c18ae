from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ctr.dataset.rows import KEY, NUMBER
from ctr.dataset.stored import StoredDataset
from ctr.features import Encoded
from ctr.features.bins import find_bins, fit_edges
from ctr.features.cross_search import choose_crosses
from ctr.model.settings import Settings
from ctr.readers import from_records
from ctr.schema import Column, Schema
from ctr.training import encoding
from ctr.training.data.profile import Profile
from ctr.training.schedule import EncodingSchedule, encode_all

SCHEMA = Schema(
    (
        Column("user", "category"),
        Column("site", "integer"),
        Column("price", "number"),
        Column("tags", "list"),
    ),
    label="click",
    weight="weight",
)
SETTINGS = Settings().changed({"features.crosses": [["user", "site"], ["site", "price"]]})
seeds = st.integers(0, 2**31 - 1)


def records(seed, size=120):
    random = np.random.default_rng(seed)
    return [
        {
            "user": f"u{random.zipf(1.5)}" if random.random() < 0.9 else None,
            "site": int(random.integers(6)),
            "price": float(random.normal()),
            "tags": [f"t{tag}" for tag in random.integers(8, size=random.integers(4))],
            "click": int(random.random() < 0.3),
            "weight": float(random.integers(1, 4)),
        }
        for _ in range(size)
    ]


def rows_of(log):
    return from_records(log, SCHEMA, labelled=True)


def fit_encoder(rows):
    """One that has counted the rows, and holds none of their labels."""
    encoder = encoding.fit_encoder(Profile.of(SCHEMA, rows, 0.3, ()), SETTINGS, rows)
    encoder.reset(counted=True)
    return encoder


def out_of_fold(encoder, rows):
    return encode_all(
        encoder, EncodingSchedule(StoredDataset.of(rows), Profile.of(SCHEMA, rows, 0.3, ()), None, 0)
    )


def feature(encoder, encoded, *name):
    return encoded.matrix[:, encoder.features.index(name)]


@given(seeds)
def test_a_rate_is_that_of_the_earlier_rows(seed):
    log = records(seed)
    encoder = fit_encoder(rows_of(log))
    encoded, prior = encoder.transform_then_update(rows_of(log), counted=True), SETTINGS.features.prior
    for name, key in (("user", lambda r: r["user"]), ("user x site", lambda r: (r["user"], r["site"]))):
        total, seen, clicks, rates = Counter(map(key, log)), Counter(), Counter(), []
        for row in log:
            rates.append((clicks[key(row)] + prior * encoder.context.base_rate) / (seen[key(row)] + prior))
            seen[key(row)] += row["weight"]
            clicks[key(row)] += row["weight"] * row["click"]
        np.testing.assert_allclose(feature(encoder, encoded, name, "rate"), rates, rtol=1e-5)
        assert feature(encoder, encoded, name, "count").tolist() == [total[key(row)] - 1 for row in log]


@pytest.mark.parametrize("how", ["counted", "live", "out of fold"])
@given(seed=seeds, row=st.integers(0, 119))
def test_no_row_sees_its_own_label(how, seed, row):
    rows = rows_of(records(seed))

    def encoded(label):
        encoder, changed = fit_encoder(rows), replace(rows, label=label)
        if how == "out of fold":
            return out_of_fold(encoder, changed).matrix
        return encoder.transform_then_update(changed, counted=how == "counted").matrix

    flipped = rows.label.copy()
    flipped[row] = 1 - flipped[row]
    assert np.array_equal(encoded(rows.label)[row], encoded(flipped)[row])


def test_out_of_fold_encoding_leaves_every_label_in_the_encoder():
    rows = rows_of(records(0))
    running, folded = fit_encoder(rows), fit_encoder(rows)
    running.update(rows, counted=True)
    out_of_fold(folded, rows)
    assert np.array_equal(running.transform(rows).matrix, folded.transform(rows).matrix)


def test_rare_and_unseen_values_share_a_token_until_a_stream_learns_them():
    base = records(0)[0]
    users = ["common", "common", "once", "also once"]
    encoder = fit_encoder(rows_of([base | {"user": user} for user in users]))

    def tokens(users, encode=encoder.transform):
        return encode(rows_of([base | {"user": u} for u in users])).tokens["columns"].slot[:, 0]

    common, once, also_once, new = tokens(["common", "once", "also once", "new"])
    assert once == also_once == new != common
    first, second, third = tokens(["new"] * 3, encoder.transform_then_update)
    assert first == second == new
    assert third not in (new, common)


def test_counts_stay_in_the_range_that_training_saw():
    rows = rows_of(records(0, 500))
    encoder = fit_encoder(rows)
    trained = feature(encoder, encoder.transform(rows, counted=True), "site", "count")
    for _ in range(30):
        streamed = feature(encoder, encoder.transform_then_update(rows), "site", "count")
    np.testing.assert_allclose(streamed, trained, rtol=0.03)


@given(seeds)
def test_transforming_and_updating_at_once_is_both_for_each_row_in_turn(seed):
    quick, slow = (fit_encoder(rows_of(records(seed))) for _ in range(2))
    rows, parts = rows_of(records(seed + 1, 40)), []
    for row in rows.chunks(1):
        parts.append(slow.transform(row))
        slow.update(row)
    found, expected = quick.transform_then_update(rows), Encoded.concat(parts)
    np.testing.assert_array_equal(found.matrix, expected.matrix)
    assert all(np.array_equal(found.tokens[name].slot, own.slot) for name, own in expected.tokens.items())


def test_coverage_counts_unseen_and_missing_values():
    log = records(0)
    encoder = fit_encoder(rows_of(log))
    known = next(row for row in log if row["user"] and row["tags"])
    changes = [
        {},
        {"user": "new"},
        {"user": None, "price": None, "tags": []},
        {"tags": ["t1", "new", "newer"]},
    ]
    found = encoder.coverage(rows_of([known | change for change in changes]))
    assert found == {"user": (1, 1), "site": (0, 0), "price": (0, 1), "tags": (1, 1)}


@given(arrays(NUMBER, (300, 2), elements=st.floats(width=32)), st.integers(2, 40))
def test_bins_agree_with_a_binary_search(numbers, bins):
    edges = fit_edges(numbers[:200], bins)
    for column, found in enumerate(find_bins(numbers, edges).T):
        values = numbers[:, column]
        assert np.array_equal(
            found, np.where(np.isnan(values), 0, np.searchsorted(edges[column], values) + 1)
        )


def test_bins_hold_equal_shares_beside_a_common_value():
    numbers = np.append(np.zeros(9000), np.arange(1, 1001)).astype(NUMBER)[:, None]
    sizes = np.bincount(find_bins(numbers, fit_edges(numbers, 16))[:, 0])[1:]
    assert sizes[0] == 9000
    assert len(sizes) > 8
    assert sizes[1:].max() < 150


def test_planted_crosses_are_found_and_noise_gives_none():
    random = np.random.default_rng(0)
    codes = random.integers(1, 7, (20_000, 8)).astype(KEY)
    effects = random.normal(size=(2, 7, 7, 7))
    logits = effects[0, codes[:, 1], codes[:, 4], 0] + effects[1, codes[:, 2], codes[:, 5], codes[:, 6]]
    label = (random.random(len(codes)) < 1 / (1 + np.exp(-logits))).astype(NUMBER)
    ones, flat = np.ones_like(label), np.full(len(label), np.log(label.mean() / (1 - label.mean())))
    assert {(1, 4), (2, 5, 6)} <= set(choose_crosses(codes, label, ones, flat, 6))
    assert choose_crosses(codes, random.permutation(label), ones, flat, 6) == []
