"""Saving and loading models. See docs/model-file.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import numpy as np

from ctr import __version__
from ctr._core.output import StrPath, atomic_write
from ctr._core.state import State, checked, ensure, is_finite, nest, part
from ctr.dataset.fingerprint import Fingerprint
from ctr.errors import CTRError, ModelFileError
from ctr.model import container
from ctr.model.conversions.delay import ConversionDelay
from ctr.model.ensemble import Ensemble
from ctr.model.migration import from_version_1, schema_from_header, schema_to_header
from ctr.model.model import Model
from ctr.model.settings import Settings
from ctr.model.summary import Summary


@dataclass(frozen=True)
class Attachment:
    """What a stream saves beside its model, so that both change in one atomic step."""

    notes: dict[str, Any]
    arrays: State


def save(model: Model, path: StrPath, attachment: Attachment | None = None) -> None:
    """Write a model to a file. If anything goes wrong, a file that was already there is untouched.

    Args:
        model: The model, with all that it has learned so far.
        path: The file to write, by convention with the suffix `.ctr`.
        attachment: A stream's state, which `ctr stream` stores in its checkpoints.

    Raises:
        CTRError: If the file cannot be written, or a member's weights are no longer finite.
    """
    for ensemble in model.ensembles:
        for name in ensemble.settings.online_members:
            if not all(map(is_finite, ensemble.members[name].state().values())):
                raise CTRError(f"{name} has diverged, so the model is not saved; lower its step size")
    arrays = nest({str(fold): ensemble.state() for fold, ensemble in enumerate(model.ensembles)})
    if model.calibration is not None:
        arrays["calibration"] = model.calibration
    if model.fingerprint:
        arrays |= nest({"fingerprint": model.fingerprint.state()})
    if model.delay:
        arrays |= nest({"delay": model.delay.state()})
    if attachment:
        arrays |= nest({"attachment": attachment.arrays})
    header = {
        "written_by": f"ctr-stack {__version__}",
        "schema": schema_to_header(model.schema),
        "specs": [ensemble.settings.to_dict() for ensemble in model.ensembles],
        "summary": asdict(model.summary),
        "attachment": attachment and attachment.notes,
    }
    with atomic_write(path) as file:
        container.write(file, header, arrays)


def load(path: StrPath, scoring_only: bool = False) -> Model:
    """Read a model that this or an earlier release has saved. Loading runs no code from the file.

    Args:
        path: A model file, or a stream's checkpoint.
        scoring_only: Leave out the state that only learning needs, which saves memory.

    Returns:
        The model.

    Raises:
        ModelFileError: If the file is missing, damaged, not a model, or of a newer format.
    """
    with blaming_file(path), open(path, "rb") as file:
        return from_contents(container.read(file), scoring_only)[0]


@contextmanager
def blaming_file(path: StrPath) -> Iterator[None]:
    """Put a model file's name before the message of any error about it."""
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from error
    except ModelFileError as error:
        raise type(error)(f"{path}: {error}") from error


def from_contents(contents: container.Contents, scoring_only: bool) -> tuple[Model, Attachment | None]:
    """Check the contents of a file, and return its model and attachment. The arrays are not copied."""
    header, arrays = contents.header, contents.arrays
    try:
        if contents.version == 1:
            header, arrays = from_version_1(header, arrays)
        notes = header["attachment"]
        return _model(header, arrays, scoring_only), notes and Attachment(notes, part(arrays, "attachment"))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ModelFileError(f"the model is inconsistent: {error}") from error


def _model(header: dict[str, Any], arrays: State, scoring_only: bool) -> Model:
    schema = schema_from_header(header["schema"])
    names = [column.name for column in schema.columns]
    ensure(len(set(names)) == len(names), "two columns share a name")
    ensure(header["specs"], "the model has no spec")
    ensembles = [
        Ensemble.from_state(schema, Settings().changed(tables), part(arrays, str(fold)), scoring_only)
        for fold, tables in enumerate(header["specs"])
    ]
    calibration = checked(arrays, "calibration", np.float64, 2, None) if "calibration" in arrays else None
    ensure(
        calibration is None or (calibration.size and (np.diff(calibration[0]) > 0).all()),
        "the calibration is out of order",
    )
    fingerprint = Fingerprint.from_state(stored) if (stored := part(arrays, "fingerprint")) else None
    delay = ConversionDelay.from_state(part(arrays, "delay"), schema) if schema.converted_at else None
    summary = msgspec.convert(header["summary"], Summary)
    return Model(schema, ensembles, summary, calibration, fingerprint, delay)
