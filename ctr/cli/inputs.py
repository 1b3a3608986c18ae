"""Opens a command's data, and lists the files that its output must not replace."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ctr._core.output import StrPath

if TYPE_CHECKING:
    from ctr.model.spec import Spec
    from ctr.readers import Source
    from ctr.schema import ReadOptions


def open_data(
    data: object, reading: "ReadOptions", threads: int | None, memory: int | None = None
) -> "Source":
    """Open data. A query in it keeps within `threads` and `memory` bytes, if those are given."""
    from ctr.readers import open_source
    from ctr.readers.formats.query import limit_queries

    source = open_source(data, reading)
    limit_queries(source.parts, threads, memory)
    return source


def given_memory(spec: "Spec") -> int | None:
    """Return the memory budget in bytes if the user gave one. The default is too small for many queries."""
    return spec.settings.memory_bytes if "memory" in spec.overrides else None


def input_paths(*inputs: "Source | StrPath | None") -> Iterator[StrPath]:
    """Yield the paths of these files and sources, and last those that the sources' queries open.

    Only running a query shows what it opens. `check_output` reads on that far only if the output exists.
    """
    from ctr.readers import Source
    from ctr.readers.formats.query import opened_by_queries

    parts = []
    for given in inputs:
        if isinstance(given, Source):
            yield from given.paths
            parts += given.parts
        elif given:
            yield given
    yield from opened_by_queries(parts)
