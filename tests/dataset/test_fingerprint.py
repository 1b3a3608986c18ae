from dataclasses import replace

import numpy as np
import pytest

from ctr.dataset.fingerprint import Fingerprint, Overlap
from ctr.dataset.rows import Rows
from ctr.errors import ModelFileError
from ctr.readers import open_source
from ctr.schema import ReadOptions, Roles


def of_keys(keys, seed):
    label = (np.random.default_rng((seed, 1)).random(len(keys)) < 0.2).astype("f4")
    return Rows(keys.astype("u4").reshape(-1, 1), np.empty((len(keys), 0), "f4"), label=label)


def make_rows(rows, seed, values=2**32):
    """Return a log in which each row is drawn uniformly from `values` possible rows."""
    return of_keys(np.random.default_rng(seed).integers(values, size=rows), seed)


def shuffled(rows):
    return rows.take(np.random.default_rng(0).permutation(len(rows)))


def unlabelled(rows):
    return replace(rows, label=None)


def fingerprint_of(rows, chunk=50_000):
    fingerprint = Fingerprint()
    for part in rows.chunks(chunk):
        fingerprint.add(part)
    return fingerprint


def overlap(trained, rows, chunk=50_000):
    matcher = fingerprint_of(trained).matcher()
    for part in rows.chunks(chunk):
        matcher.add(part)
    return matcher.overlap()


def assert_same(one, other, prefix=""):
    for name, array in one.state().items():
        assert not name.startswith(prefix) or np.array_equal(array, other.state()[name]), name


TRAIN = make_rows(6000, 0)
NEW = make_rows(20_000, 1)
# For each case: the rows to compare with TRAIN, and the expected share, coverage and verdict.
CASES = {
    "all": (TRAIN, 1, 1, "most"),
    "sorted by label": (TRAIN.take(np.argsort(TRAIN.labels)), 1, 1, "most"),
    "stand-in labels": (replace(shuffled(TRAIN), label=0 * TRAIN.labels), 1, 1, "most"),
    "a few": (shuffled(TRAIN).span(0, 20), 1, 0, "most"),
    "three times": (Rows.concat([TRAIN] * 3), 1, 1, "most"),
    "mostly": (Rows.concat([TRAIN.span(0, 3000), NEW.span(0, 1000)]), 0.75, 0.5, "most"),
    "among many": (Rows.concat([TRAIN, NEW]), 0.23, 1, "some"),
    "a tenth, mixed": (shuffled(Rows.concat([TRAIN.span(0, 300), NEW.span(0, 2700)])), 0.1, 0.05, "some"),
    "a short run": (Rows.concat([TRAIN.span(0, 600), NEW]), 0.03, 0.1, "some"),
    "new": (NEW, 0, 0, "none"),
    "one new": (NEW.span(0, 1), 0, 0, "none"),
    "none at all": (NEW.span(0, 0), 0, 0, "none"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("labelled", [True, False])
def test_distinctive_rows(case, labelled):
    rows, share, coverage, verdict = CASES[case]
    found = overlap(TRAIN, rows if labelled else unlabelled(rows))
    assert (found.share, found.coverage) == pytest.approx((share, coverage), abs=0.02)
    assert found.verdict == verdict


def test_a_large_log_has_a_small_fingerprint():
    trained = make_rows(1_000_000, 2)
    assert sum(array.nbytes for array in fingerprint_of(trained).state().values()) < 270_000
    found = overlap(trained, shuffled(Rows.concat([trained.span(0, 60_000), NEW])))
    assert (found.share, found.coverage) == pytest.approx((0.75, 0.06), rel=0.1)


@pytest.mark.parametrize("values", [2, 30, 1000, 10_000, 30_000, 300_000])
def test_coarse_rows_are_recognised_by_their_runs_and_not_by_chance(values):
    trained, new = (make_rows(30_000, seed, values) for seed in (0, 1))
    assert overlap(trained, unlabelled(new)) == Overlap()
    assert overlap(trained, trained.span(5000, 5200)).verdict == "most"
    assert overlap(trained, Rows.concat([trained.span(0, 10_000), new])).share == pytest.approx(
        0.25, abs=0.04
    )


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(lambda random: np.sort(random.integers(100, size=6000)), id="sorted"),
        pytest.param(lambda random: np.sort(random.integers(1000, size=6000)), id="sorted, small groups"),
        pytest.param(lambda random: np.arange(6000) % 7, id="in turn"),
        pytest.param(lambda random: random.random(6000) < 0.03, id="nearly constant"),
        pytest.param(lambda random: random.zipf(1.2, 6000), id="long tail"),
    ],
)
def test_an_orderly_or_skewed_new_log_is_new(keys):
    for seed in range(0, 20, 2):
        trained, new = (of_keys(keys(np.random.default_rng(n)), n) for n in (seed, seed + 1))
        assert overlap(trained, unlabelled(new)) == Overlap()


def test_returning_users_with_labels_of_their_own_are_new():
    returning = of_keys(TRAIN.keys[:2000], 5)
    assert overlap(TRAIN, shuffled(Rows.concat([returning, NEW.span(0, 3000)]))) == Overlap()


def test_a_row_that_has_become_common_is_no_proof():
    common = TRAIN.take(np.zeros(5000, int))
    assert overlap(TRAIN, shuffled(Rows.concat([common, NEW.span(0, 3000)]))) == Overlap()


def test_a_log_that_was_given_twice_is_recognised():
    twice = Rows.concat([TRAIN, TRAIN])
    assert overlap(twice, shuffled(TRAIN)).verdict == "most"
    assert overlap(twice, NEW).verdict == "none"


def test_an_empty_fingerprint_recognises_nothing():
    fingerprint = Fingerprint()
    fingerprint.add(TRAIN.span(0, 0))
    matcher = Fingerprint.from_state(fingerprint.state()).matcher()
    matcher.add(TRAIN)
    assert matcher.overlap() == Overlap()


@pytest.mark.parametrize(("rows", "chunk"), [(300, 1), (300, 31), (300, 32), (40_000, 777)])
@pytest.mark.parametrize("values", [2, 50_000])
def test_chunks_make_no_difference(rows, chunk, values):
    trained = make_rows(rows, 0, values)
    assert_same(fingerprint_of(trained, chunk), fingerprint_of(trained))
    mixed = Rows.concat([trained.span(0, rows // 2), make_rows(rows, 1, values)])
    assert overlap(trained, mixed, chunk) == overlap(trained, mixed)


def test_merged_shards_lose_only_the_runs_between_them():
    rows = make_rows(60_000, 0, 100_000)
    whole = fingerprint_of(rows)
    merged = fingerprint_of(rows.span(0, 25_000))
    merged.merge(fingerprint_of(rows.span(25_000, 60_000)))
    assert_same(merged, whole, "rows/")
    assert len(np.setdiff1d(whole.state()["runs/hashes"], merged.state()["runs/hashes"])) < 32


def test_a_restored_fingerprint_goes_on_as_if_never_stored():
    restored = Fingerprint.from_state(fingerprint_of(NEW.span(0, 15_000)).state())
    restored.add(NEW.span(15_000, 20_000))
    assert_same(restored, fingerprint_of(NEW))


def test_run_hashes_are_a_stored_format():
    assert fingerprint_of(of_keys(np.arange(32), 0)).state()["runs/hashes"].tolist() == [17031959903746148306]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rows/hashes", np.flip),
        ("rows/counts", np.zeros_like),
        ("runs/counts", lambda array: array[1:]),
        ("runs/hashes", lambda array: array.astype("i8")),
        ("tail", lambda array: np.tile(array, 2)),
    ],
)
def test_damaged_state_is_refused(name, damage):
    state = fingerprint_of(TRAIN).state()
    with pytest.raises(ModelFileError):
        Fingerprint.from_state(state | {name: damage(state[name])})


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("avazu", Roles("click")),
        ("avazu", Roles("click", ignore=("hour",))),
        ("open-bandit", Roles("click")),
        ("open-bandit", Roles("click", ignore=("timestamp",))),
        ("amazon", Roles("ACTION")),
    ],
)
def test_real_logs(datasets, name, roles):
    sources = [open_source(datasets / name / file, ReadOptions()) for file in ("train.csv", "test.csv")]
    schema = sources[0].infer(roles)
    train, test = (Rows.concat(list(source.rows(schema, labelled=True, threads=1))) for source in sources)
    assert overlap(train, unlabelled(test)) == Overlap()
    assert overlap(train, shuffled(train)).verdict == "most"
    assert overlap(train, Rows.concat([train.span(0, 1000), test])).verdict == "some"
