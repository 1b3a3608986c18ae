"""The model file: a JSON header and raw arrays, with a version and a checksum. See docs/model-file.md."""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO, Literal, get_args

import msgspec
import numpy as np

from ctr import __version__
from ctr._core.output import StrPath, atomic_write
from ctr._core.state import State, checked, ensure, is_finite, nest, part
from ctr.dataset.fingerprint import Fingerprint
from ctr.errors import CTRError, ModelFileError
from ctr.model.ensemble import Ensemble
from ctr.model.migration import from_version_1
from ctr.model.model import Model
from ctr.model.spec import Spec
from ctr.model.summary import Summary
from ctr.schema import Schema

FORMAT_VERSION = 2
_MAGIC = b"\x89CTR\r\n\x1a\n"
_PREFIX = struct.Struct("<8sII")  # magic, format version, header bytes
_CHECKSUM = struct.Struct("<I")
_MOST_HEADER_BYTES = 64 << 20

_Type = Literal["|b1", "|u1", "<i4", "<u4", "<i8", "<u8", "<f4", "<f8"]


@dataclass(frozen=True)
class _Entry:
    name: str
    type: _Type
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Attachment:
    """What a stream saves beside its model, so that both change in one atomic step."""

    notes: dict[str, Any]
    arrays: State


def save(model: Model, path: StrPath, attachment: Attachment | None = None) -> None:
    """Write a model. If anything goes wrong, a file that was already there is untouched."""
    for ensemble in model.ensembles:
        for name in ensemble.spec.online_members:
            if not all(map(is_finite, ensemble.members[name].state().values())):
                raise CTRError(f"{name} has diverged, so the model is not saved; lower its step size")
    arrays = nest({str(at): ensemble.state() for at, ensemble in enumerate(model.ensembles)})
    if model.calibration is not None:
        arrays["calibration"] = model.calibration
    if model.fingerprint:
        arrays |= nest({"fingerprint": model.fingerprint.state()})
    if attachment:
        arrays |= nest({"attachment": attachment.arrays})
    arrays = dict(sorted(arrays.items()))
    header = {
        "written_by": f"ctr-stack {__version__}",
        "schema": asdict(model.schema),
        "specs": [ensemble.spec.to_dict() for ensemble in model.ensembles],
        "summary": asdict(model.summary),
        "attachment": attachment and attachment.notes,
        "arrays": [{"name": name, "type": a.dtype.str, "shape": a.shape} for name, a in arrays.items()],
    }
    assert all(array.dtype.str in get_args(_Type) for array in arrays.values())
    text = json.dumps(header, allow_nan=False).encode()
    with atomic_write(path) as file:
        checksum = 0
        piece: Any
        for piece in (
            _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(text)),
            text,
            *map(_bytes_of, arrays.values()),
        ):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_CHECKSUM.pack(checksum))


def load(path: StrPath) -> Model:
    """The model in a file. Loading runs no code from it."""
    return load_with_attachment(path)[0]


def load_with_attachment(path: StrPath) -> tuple[Model, Attachment | None]:
    try:
        with open(path, "rb") as file:
            version, header, arrays = _read(file)
        try:
            if version == 1:
                header, arrays = from_version_1(header, arrays)
            notes = header["attachment"]
            return _model(header, arrays), notes and Attachment(notes, part(arrays, "attachment"))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ModelFileError(f"the model is inconsistent: {error}") from error
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from error
    except ModelFileError as error:
        raise ModelFileError(f"{path}: {error}") from error


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _read(file: BinaryIO) -> tuple[int, dict[str, Any], State]:
    prefix = file.read(_PREFIX.size)
    ensure(prefix and _MAGIC.startswith(prefix[: len(_MAGIC)]), "this is not a ctr model file")
    ensure(len(prefix) == _PREFIX.size, "the model file is truncated")
    _, version, header_bytes = _PREFIX.unpack(prefix)
    ensure(
        1 <= version <= FORMAT_VERSION,
        f"the model has format version {version}, and this release reads versions 1 to {FORMAT_VERSION}; "
        "if the file is newer, upgrade ctr-stack",
    )
    ensure(header_bytes <= _MOST_HEADER_BYTES, "the model file's header is damaged")
    text = file.read(header_bytes)
    ensure(len(text) == header_bytes, "the model file is truncated")
    try:
        header = json.loads(text)
        entries = msgspec.convert(header["arrays"], list[_Entry])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelFileError("the model file's header is damaged") from error
    size = os.fstat(file.fileno()).st_size
    shapes_fit = all(len(e.shape) <= 4 and all(0 <= n < 2**31 for n in e.shape) for e in entries)
    ensure(shapes_fit, "the model file's header is damaged")
    declared = (
        file.tell() + sum(math.prod(e.shape) * np.dtype(e.type).itemsize for e in entries) + _CHECKSUM.size
    )
    ensure(size >= declared, f"the model file is truncated: it has {size:,} of {declared:,} bytes")
    ensure(size == declared, "the model file is damaged: it is longer than its header says")
    checksum, arrays = zlib.crc32(prefix + text), {}
    for name, array in _allocate(entries):
        file.readinto(_bytes_of(array))  # type: ignore[attr-defined]
        checksum, arrays[name] = zlib.crc32(_bytes_of(array), checksum), array
    ensure(file.read() == _CHECKSUM.pack(checksum), "the model file is damaged: its checksum does not match")
    return version, header, arrays


def _allocate(entries: list[_Entry]) -> Iterator[tuple[str, np.ndarray]]:
    for entry in entries:
        try:
            yield entry.name, np.empty(entry.shape, entry.type)
        except ValueError as error:  # no elements, but too many along the other axes
            raise ModelFileError("the model file's header is damaged") from error


def _model(header: dict[str, Any], arrays: State) -> Model:
    schema = msgspec.convert(header["schema"], Schema)
    names = [column.name for column in schema.columns]
    ensure(len(set(names)) == len(names), "two columns share a name")
    specs = [Spec(is_final=True).resolved(tables) for tables in header["specs"]]
    ensure(specs, "the model has no spec")
    ensembles = [Ensemble.from_state(schema, spec, part(arrays, str(at))) for at, spec in enumerate(specs)]
    calibration = checked(arrays, "calibration", np.float64, 2, None) if "calibration" in arrays else None
    ensure(
        calibration is None or (calibration.size and (np.diff(calibration[0]) > 0).all()),
        "the calibration is out of order",
    )
    fingerprint = Fingerprint.from_state(stored) if (stored := part(arrays, "fingerprint")) else None
    return Model(schema, ensembles, msgspec.convert(header["summary"], Summary), calibration, fingerprint)
