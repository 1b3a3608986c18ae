"""`ctr rollback`: serve an earlier version of a stream's model, or list the versions."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument

from ctr.cli.console import print_table
from ctr.cli.help import Section, option
from ctr.errors import CTRError, SettingError


def rollback(
    state: Annotated[Path, Argument(metavar="DIR", help="A stream's state folder.")],
    to: Annotated[
        int | None, option("--to VERSION", Section.MAIN, "The version to serve. Default: the one before.")
    ] = None,
    list_only: Annotated[
        bool, option("--list", Section.MAIN, "List the versions, and change nothing.")
    ] = False,
) -> None:
    """Go back to an earlier version of a stream's model.

    It is served at once, and the stream goes on from it.

    Examples:
        ctr rollback live --list
        ctr rollback live --to 3
    """
    from ctr.streaming.versions import Versions

    versions = Versions(state)
    if not list_only:
        chosen = versions.roll_back(to)
        print(
            f"Serving version {chosen.number}, of {chosen.rows:,} rows. "
            "The rows since then are not learned again."
        )
        return
    if to is not None:
        raise SettingError("choose one of --list and --to")
    current = versions.current()
    if current is None:
        raise CTRError(f"{state}: no stream has published a model there")
    rows = []
    for version in versions.all():
        published = datetime.fromtimestamp(version.time, UTC).strftime("%F %T")
        remark = ""
        if version == current:
            remark = "served"
        elif version.is_undone:
            remark = "rolled back"
        rows.append((str(version.number), published, version.rows, remark))
    print_table(f"Versions in {state}", ("version", "published, UTC", "rows learned", ""), rows)
