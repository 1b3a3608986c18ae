import json
import os
import pickle
import struct
import zlib
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctr
from ctr.errors import CTRError, ModelFileError
from ctr.members.inputs import TokenRules
from ctr.model import store
from ctr.model.container import FORMAT_VERSION
from tests.streaming.running import load_with_attachment

# The longer run: NUMBA_BOUNDSCHECK=1 CTR_FUZZ_EXAMPLES=2000 pytest tests/test_store.py
fuzz = settings(max_examples=int(os.environ.get("CTR_FUZZ_EXAMPLES", 60)))


def unpack(data):
    """Header and arrays, by following docs/model-file.md."""
    assert data[:8] == b"\x89CTR\r\n\x1a\n"
    assert struct.unpack("<I", data[-4:])[0] == zlib.crc32(data[:-4])
    version, size = struct.unpack("<II", data[8:16])
    header, at, arrays = json.loads(data[16 : 16 + size]), 16 + size, {}
    for entry in header["arrays"]:
        at += -at % 64 if version > 1 else 0
        array = np.frombuffer(data, entry["type"], int(np.prod(entry["shape"])), at).reshape(entry["shape"])
        arrays[entry["name"]], at = array, at + array.nbytes
    return header, arrays


def pack(header, arrays, version=FORMAT_VERSION):
    text = json.dumps(header).encode()
    body = b"\x89CTR\r\n\x1a\n" + struct.pack("<II", version, len(text)) + text
    for array in arrays.values():
        body += bytes(-len(body) % 64 if version > 1 else 0) + array.tobytes()
    return body + struct.pack("<I", zlib.crc32(body))


@pytest.fixture(scope="module")
def data(stack_file):
    return stack_file.read_bytes()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "other.ctr"

    def load(data):
        path.write_bytes(data)
        return ctr.load(path)

    return load


def test_saving_again_gives_the_same_bytes(data, load, tmp_path):
    assert pack(*unpack(data)) == data
    ctr.save(load(data), tmp_path / "again.ctr")
    assert (tmp_path / "again.ctr").read_bytes() == data


def test_an_attachment_travels_with_the_model(stack_file, tmp_path):
    store.save(ctr.load(stack_file), tmp_path / "m", store.Attachment({"at": 3}, {"pending": np.arange(4)}))
    _, attachment = load_with_attachment(tmp_path / "m")
    assert (attachment.notes, attachment.arrays["pending"].tolist()) == ({"at": 3}, [0, 1, 2, 3])


@pytest.mark.parametrize("size", [5, 12, 100, 100_000, -1])
def test_truncated(data, load, size):
    with pytest.raises(ModelFileError, match=r"other\.ctr.*truncated"):
        load(data[:size])


@pytest.mark.parametrize("foreign", [b"", b"a,b\n1,2\n", pickle.dumps({}), b"PK\x03\x04" + bytes(99)])
def test_foreign(load, foreign):
    with pytest.raises(ModelFileError, match="not a ctr model"):
        load(foreign)


def test_newer(data, load):
    with pytest.raises(ModelFileError, match=r"version 4.*upgrade"):
        load(pack(*unpack(data), version=4))


@fuzz
@given(st.integers(0, 20_000) | st.integers(0, 10**8), st.integers(1, 255))
def test_any_changed_byte_is_noticed(data, load, position, change):
    damaged = bytearray(data)
    damaged[position % len(data)] ^= change
    with pytest.raises(ModelFileError):
        load(damaged)


def test_absurd_sizes_are_refused_before_allocation(data, load):
    header, arrays = unpack(data)
    header["arrays"][0]["shape"] = [2**30, 2**30]
    with pytest.raises(ModelFileError, match="truncated"):
        load(pack(header, arrays))
    header, arrays = unpack(data)
    header["specs"][0]["leaves"] |= {"trees": 100_000, "leaves": 65_536}
    with pytest.raises(ModelFileError, match="shape"):
        load(pack(header, arrays))


def works_or_is_refused(load, data, rows):
    with suppress(CTRError):
        model = load(data)
        scores = np.append(model.predict(rows), model.learn(rows))
        assert ((scores > 0) & (scores < 1)).all()


@fuzz
@given(st.data())
def test_any_array_under_a_valid_checksum_works_or_is_refused(data, load, ads, draws):
    header, arrays = unpack(data)
    name = draws.draw(st.sampled_from([name for name, array in arrays.items() if array.size]))
    array = arrays[name] = arrays[name].copy()
    if array.dtype.kind == "b":
        value = draws.draw(st.booleans())
    elif array.dtype.kind == "f":
        value = draws.draw(st.sampled_from([np.nan, np.inf, -1, 0, 1e30, -1e30]))
    else:
        limits = np.iinfo(array.dtype)
        value = draws.draw(st.sampled_from([limits.min, limits.max, 0, 1, 200]))
    start = draws.draw(st.integers(0, array.size - 1))
    array.flat[start : start + draws.draw(st.sampled_from([1, array.size]))] = value
    works_or_is_refused(load, pack(header, arrays), ads[1][:20])


@fuzz
@given(st.data())
def test_any_header_under_a_valid_checksum_works_or_is_refused(data, load, ads, draws):
    header, arrays = unpack(data)
    table = header
    while True:
        key = draws.draw(st.sampled_from(list(table) if isinstance(table, dict) else range(len(table))))
        if not isinstance(table[key], dict | list) or not table[key] or draws.draw(st.integers(0, 5)) == 5:
            break
        table = table[key]
    values = [None, [], {}, "", "x", "list", "number", "raw", -1, 0, 1, 3, 10**30, 0.5, True, "delete"]
    table[key] = draws.draw(st.sampled_from(values))
    if table[key] == "delete":
        del table[key]
    works_or_is_refused(load, pack(header, arrays), ads[1][:20])


def test_a_diverged_model_is_never_saved(stack_file, tmp_path):
    model = ctr.load(stack_file)
    model.ensembles[0].members["fm"].slot_weights()[3] = np.nan
    with pytest.raises(CTRError, match="diverged"):
        ctr.save(model, tmp_path / "model.ctr")
    assert not list(tmp_path.iterdir())


def test_scores_depend_on_nothing_outside_the_file(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.integers(20, size=(400, 70))).add_prefix("id_").astype(str)
    model = ctr.train(rows.assign(click=random.integers(2, size=400)), {"search": False}, label="click")
    ctr.save(model, tmp_path / "model.ctr")
    monkeypatch.setattr(TokenRules.__init__, "__defaults__", (7, 1, 5))
    monkeypatch.setattr("ctr.features.columns._RARE_ROWS", 1.0)
    assert TokenRules().usual_tokens == 5
    loaded = ctr.load(tmp_path / "model.ctr")
    (parsed,) = model.read(rows)
    np.testing.assert_array_equal(loaded.predict_members(parsed), model.predict_members(parsed))
