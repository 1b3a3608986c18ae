"""Writes docs/reference.md from the commands' help and the library's docstrings. `make reference` runs it."""

import inspect
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import docstring_parser
import typer

import ctr
from ctr.cli import app
from ctr.cli.help import Section
from ctr.members import MEMBERS
from ctr.members.learner import LearnerSettings
from ctr.model.settings import Settings

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

[Commands](#commands), [settings](#settings) and the [Python API](#python-api). `make reference` writes this \
page from the code, so edit that instead."""
# Sections of the help that are the same for many commands, and are shown once.
SHARED_SECTIONS = (Section.READING, Section.RESOURCES)
# The tables of a spec, each with an object whose docstring describes its settings.
TABLES = {
    "[features]": Settings().features,
    "[gbdt], [forest], [adaboost], [leaves]": MEMBERS["gbdt"].defaults,
    "Every learner": LearnerSettings("ftrl"),
    "[ftrl]": MEMBERS["ftrl"].defaults,
    "[fm], [ffm]": MEMBERS["fm"].defaults,
    "[net]": MEMBERS["net"].defaults,
    "[probit]": MEMBERS["probit"].defaults,
}
# Each module's or class's public names. The rest of `ctr.__all__` is added to the first.
API = {
    "ctr": "train train_folds blend evaluate save load compact",
    "ctr.Model": "predict predict_one rank choose learn explain uncertainty copy spec stack_weights version",
    "ctr.Spec": "read updated with_epochs to_toml to_dict",
    "ctr.CTRClassifier": "fit partial_fit save",
    "ctr.evaluation": "evaluate_model evaluate_scores replay recalibrate write_report grouped_auc "
    "fit_recalibration apply_recalibration",
    "ctr.streaming": "stream rollback StreamSettings",
    "ctr.cluster": "connect train predict evaluate",
    "ctr.export": "export",
    "ctr.simulate": "Simulation frame write write_events offers",
}
# What those return, and the attributes of each that are shown.
RESULTS = {
    "ctr.model.summary.Summary": "rows positives copies validation held_out_rows scores beats_base_rate plan "
    "curves conversions",
    "ctr.model.choosing.Choice": "probabilities order propensities model_version",
    "ctr.training.folds.FoldResult": "model fold probability echoed",
    "ctr.training.blending.Blend": "ids probability summary",
    "ctr.Evaluation": "metrics comparison policy slices windows members importance shift training_rows",
    "ctr.evaluation.Replay": "verdict gain difference decay online frozen",
}


def commands() -> Iterator[str]:
    yield "## Commands"
    yield (
        "`COLS` is one column, or several separated by commas. A `DURATION` is a number with `s`, `m`, `h`, "
        "`d` or `w`. Results go to standard output, and messages to standard error. The exit status is 1 if "
        "`--require` is not met, 2 for a mistake, 3 if a stream's guard is holding, and 4 if the disk is "
        "full or failing. None of these harms an existing file."
    )
    shared: dict[str, dict[str, str]] = {section: {} for section in SHARED_SECTIONS}
    shown: set[tuple[str, str]] = set()
    for name, command in typer.main.get_command(app).commands.items():
        yield f"### ctr {name}"
        yield f"`ctr {name} {' '.join(command.usage)}`"
        yield command.description.splitlines()[0]
        elsewhere = []
        for heading, entries in command.sections.items():
            if heading in shared:
                shared[heading] |= entries
                shown.update(entries)
            if heading in ("Arguments", Section.READING):
                continue
            elsewhere += [spelling for spelling, meaning in entries if (spelling, meaning) in shown]
            if new := [entry for entry in entries if entry not in shown]:
                yield bullets(new) if heading == Section.MAIN else f"{heading}:\n\n{bullets(new)}"
            shown.update(entries)
        if elsewhere:
            flags = ", ".join(f"`{spelling.split()[0].rstrip(',')}`" for spelling in elsewhere)
            yield f"As for other commands: {flags}."
    for heading, entries in shared.items():
        yield f"### {heading}"
        yield bullets(list(entries.items()))


def settings() -> Iterator[str]:
    yield "## Settings"
    yield (
        "Give these in a [spec](training.md#settings), or as `--set table.name=value`. Training chooses many "
        "of those that you leave out; `ctr inspect MODEL --toml` shows what it chose. `[leaves]` is the "
        "small ensemble whose leaves feed the learners, and its `kind` is `gbdt`, `forest` or `adaboost`."
    )
    yield "### Top level"
    yield bullets(documented(Settings(), skipped={"features", "leaves", "member_tables"}))
    for title, table in TABLES.items():
        yield f"### {title}"
        yield bullets(documented(table, skipped={"kind"}))


def documented(table: Any, skipped: set[str]) -> list[tuple[str, str]]:
    """Return the entries of a dataclass's docstring for the fields, all of which it must describe."""
    entries = docstring_parser.parse(inspect.getdoc(table) or "").params
    described = {name for entry in entries for name in entry.arg_name.split(", ")}
    if missing := {field.name for field in fields(table)} - described - skipped:
        raise ValueError(f"{type(table).__name__} does not document {missing}")
    return [
        (entry.arg_name, entry.description or "")
        for entry in entries
        if not skipped.intersection(entry.arg_name.split(", "))
    ]


def python_api() -> Iterator[str]:
    yield "## Python API"
    yield (
        "`data` is a path, a list of paths, a frame or a list of dicts, and `reading` is a `ReadOptions`. A "
        "parameter with the name of a command's option means the same. `help()` describes every parameter, "
        "attribute and error."
    )
    for owner, listed in API.items():
        names = listed.split()
        if owner == "ctr":
            names += [name for name in ctr.__all__ if name not in names]
        yield f"### {owner}"
        yield bullets([api_entry(name, getattr(resolve_name(owner), name)) for name in names])
    for path, listed in RESULTS.items():
        result = resolve_name(path)
        meanings = {
            entry.arg_name: entry.description for entry in docstring_parser.parse(result.__doc__).params
        }
        yield f"### {result.__name__}"
        yield bullets([(name, meanings[name]) for name in listed.split()])


def api_entry(name: str, target: Any) -> tuple[str, str]:
    """Return how a name is called, and what it does and returns."""
    doc = docstring_parser.parse(inspect.getdoc(target) or "")
    summary = (inspect.getdoc(target) or "").partition("\n\n")[0]
    if doc.returns and not summary.startswith("Return"):
        returned = (doc.returns.description or "").partition("\n>>>")[0].strip()
        summary += f" Returns {returned[0].lower()}{returned[1:]}"
    is_result = target in (ctr.Model, ctr.Evaluation)
    if not callable(target) or is_result or (inspect.isclass(target) and issubclass(target, Exception)):
        return name, summary
    signature = inspect.signature(target)
    parameters = [
        each.replace(annotation=each.empty, default=... if inspect.isfunction(each.default) else each.default)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return name + text.replace("Ellipsis", "..."), summary


def bullets(entries: list[tuple[str, str]]) -> str:
    return "\n".join(f"- `{term}`: {' '.join(meaning.split())}" for term, meaning in entries)


def page() -> str:
    return "\n\n".join([INTRODUCTION, *commands(), *settings(), *python_api()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
