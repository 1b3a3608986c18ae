"""A migrated model keeps the reading rules of version 1, under the header key that release 0.2.0 wrote."""

from dataclasses import replace
from pathlib import Path

import pytest

import ctr
from ctr.errors import ModelFileError
from ctr.model import container, store
from ctr.model.migration import schema_to_header

VERSION_1_MODEL = Path(__file__).with_name("v1") / "no-trees.ctr"
# The keys of a stored schema, in format version 3.
STORED_KEYS = [
    "columns", "label", "weight", "time", "positions", "group", "positive", "negatives", "impressions",
    "position", "gaps", "matches", "slate", "request_ids", "dates", "decisions", "converted_at", "horizon",
    "as_of", "propensity", "monotone", "reads_as_version_1",
]  # fmt: skip


def rules_of(model):
    return model.schema.reads_raw_durations, model.schema.drops_missing_words


def saved_contents(model, path):
    ctr.save(model, path)
    with open(path, "rb") as file:
        return container.read(file)


def test_the_migration_sets_the_reading_rules():
    assert rules_of(ctr.load(VERSION_1_MODEL)) == (True, True)


@pytest.mark.parametrize("was_migrated", [False, True])
def test_the_stored_key_stands_for_both_rules(was_migrated, tmp_path):
    contents = saved_contents(ctr.load(VERSION_1_MODEL), tmp_path / "first.ctr")
    contents.header["schema"]["reads_as_version_1"] = was_migrated
    model, _ = store.from_contents(contents, scoring_only=False)
    assert rules_of(model) == (was_migrated, was_migrated)

    saved = saved_contents(model, tmp_path / "second.ctr")
    assert saved.version == 3
    assert list(saved.header["schema"]) == STORED_KEYS
    assert saved.header["schema"]["reads_as_version_1"] is was_migrated


def test_one_rule_alone_is_refused_rather_than_lost():
    schema = replace(ctr.load(VERSION_1_MODEL).schema, drops_missing_words=False)
    with pytest.raises(ModelFileError, match="all or none"):
        schema_to_header(schema)
