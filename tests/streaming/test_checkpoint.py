"""Checkpoints of other versions: an older one is migrated, and one that cannot be read is left alone."""

import shutil
from pathlib import Path

import pytest

from ctr.errors import ModelFileError
from ctr.model import container, store
from ctr.model.store import Attachment
from ctr.streaming import StreamSettings
from ctr.streaming.bookmarks import KafkaBookmark, PipeBookmark, RedisBookmark
from ctr.streaming.checkpoint import VERSION, JoinSettings, read_checkpoint, write_checkpoint
from tests.streaming.running import load_with_attachment

RELEASED = Path(__file__).parents[1] / "released"
JOINING = {"window": 900.03125, "refresh_rows": 0, "new_source": True}


def unpack(name, state):
    """Copy a released folder, and return the path of its checkpoint."""
    if name.startswith("v1/"):
        shutil.copytree(RELEASED / name, state)
    else:
        shutil.unpack_archive(RELEASED / f"{name}.tar.xz", state, filter="data")
    return state / "checkpoint.ctr"


def rewrite(path, change):
    """Change a checkpoint's notes and arrays, and save it under a valid checksum."""
    model, saved = load_with_attachment(path)
    change(saved.notes, saved.arrays)
    store.save(model, path, Attachment(saved.notes, saved.arrays))


def contents(state):
    return {path: path.read_bytes() for path in state.rglob("*") if path.is_file()}


@pytest.fixture
def resume(stream):
    """Runs the released stream that joins clicks, on the test's own state folder."""
    return lambda: stream(RELEASED / "v2/events.jsonl", model=RELEASED / "v2/first.ctr", **JOINING)


@pytest.fixture
def checkpoint(resume, tmp_path):
    """A checkpoint of the present version with open windows, beside a sound checkpoint before it."""
    path = unpack("v2/joining", tmp_path / "state")
    resume()
    return path


@pytest.mark.parametrize(
    "name",
    [
        *(f"v1/{name}" for name in ("joining", "parquet", "refreshing")),
        *(f"v2/{name}" for name in ("holding", "joining", "published", "rolled-back", "trial")),
    ],
)
def test_a_migrated_checkpoint_is_saved_whole_in_the_present_version(name, tmp_path):
    path = unpack(name, tmp_path / "state")
    migrated = read_checkpoint(path, StreamSettings())
    write_checkpoint(migrated, path)
    assert load_with_attachment(path)[1].notes["version"] == VERSION
    assert read_checkpoint(path, StreamSettings()).notes == migrated.notes


def test_the_text_of_a_join_becomes_its_settings(tmp_path):
    path = unpack("v2/joining", tmp_path / "state")
    text = "1.2096e+06s, --id request, ad, --time shown at"
    rewrite(path, lambda notes, _: notes["origin"].update(window=text))
    join = read_checkpoint(path, StreamSettings()).notes.origin.join
    assert join == JoinSettings.of(StreamSettings(window="14d", id="request, ad"), "shown at")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"kind": "Pipe", "position": {"used": True}, "notes": {}}, PipeBookmark("name", was_read=True)),
        (
            {"kind": "Redis", "position": {"key ads": ["17-0", 5], "head": "{}\n"}, "notes": {}},
            RedisBookmark("name", head="{}\n", positions={"key ads": ("17-0", 5)}),
        ),
        (
            {
                "kind": "Kafka",
                "position": {"ads, partition 0": 9, "head": "{}\n"},
                "notes": {"marks": {"ads, partition 0": [[0, 11], [8, 22]]}},
            },
            KafkaBookmark(
                "name",
                head="{}\n",
                offsets={"ads, partition 0": 9},
                checksums={"ads, partition 0": [(0, 11), (8, 22)]},
            ),
        ),
        ({"kind": "Kafka", "position": {}, "notes": {}}, KafkaBookmark("name")),
    ],
)
def test_the_position_of_every_kind_of_source_is_migrated(stored, expected, tmp_path):
    path = unpack("v2/joining", tmp_path / "state")
    rewrite(path, lambda notes, _: notes.update(source=stored | {"name": "name"}))
    assert read_checkpoint(path, StreamSettings()).notes.source == expected


UNREADABLE = {
    "newer": (
        lambda notes, _: notes.update(version=VERSION + 1),
        f"version {VERSION + 1}.*upgrade ctr-stack",
    ),
    "no version": (lambda notes, _: notes.pop("version"), "not a checkpoint"),
    "no notes": (lambda notes, _: notes.clear(), "not a checkpoint"),
    "a missing field": (lambda notes, _: notes.pop("counts"), "malformed.*counts"),
    "a wrong type": (
        lambda notes, _: notes["origin"]["join"].update(window="1h"),
        r"malformed.*join\.window",
    ),
    "an unknown source": (lambda notes, _: notes["source"].update(kind="post"), r"malformed.*source\.kind"),
    "the wrong version": (lambda notes, _: notes.update(version=2), "malformed: it lacks 'model'"),
    "a missing array": (lambda _, arrays: arrays.pop("joiner/time"), "malformed: it lacks 'time'"),
    "a short array": (
        lambda _, arrays: arrays.update({"joiner/kind": arrays["joiner/kind"][:1]}),
        "malformed.*'kind' has the wrong type or shape",
    ),
    "a mark out of range": (
        lambda _, arrays: arrays["joiner/tally"].put(-1, 10**6),
        "malformed.*out of order",
    ),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_newer_or_malformed_checkpoint_is_refused_and_kept(name, checkpoint, resume):
    change, message = UNREADABLE[name]
    rewrite(checkpoint, change)
    before = contents(checkpoint.parent)
    with pytest.raises(ModelFileError, match=rf"checkpoint\.ctr: .*{message}"):
        resume()
    assert contents(checkpoint.parent) == before


def test_a_checkpoint_in_a_newer_model_format_is_refused_and_kept(checkpoint, resume, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        rewrite(checkpoint, lambda notes, arrays: None)
    before = contents(checkpoint.parent)
    with pytest.raises(ModelFileError, match="upgrade ctr-stack"):
        resume()
    assert contents(checkpoint.parent) == before


def test_moving_a_malformed_checkpoint_away_falls_back_to_the_one_before(checkpoint, resume):
    rows = resume().summary["rows"]
    rewrite(checkpoint, UNREADABLE["a missing field"][0])
    with pytest.raises(ModelFileError, match="move it away"):
        resume()
    checkpoint.unlink()
    assert resume().summary["rows"] == rows


def test_a_model_with_no_fingerprint_gets_a_warning(stream, trained, log, tmp_path, caplog):
    model = store.load(trained)
    model.fingerprint = None
    store.save(model, tmp_path / "model.ctr")
    log[:10].to_csv(tmp_path / "log.csv", index=False)
    stream(tmp_path / "log.csv", model=tmp_path / "model.ctr")
    assert "has no fingerprint of its training rows" in caplog.text
