"""What `ctr` exports is documented, and each class name means one thing."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest

import ctr


def public_callables():
    """Each export, and the methods that it has from this package."""
    for name in ctr.__all__:
        export = getattr(ctr, name)
        if inspect.isclass(export) and issubclass(export, Exception):
            continue
        yield pytest.param(export, id=name)
        for method_name, method in inspect.getmembers(export, inspect.isfunction):
            is_generated = method_name.startswith("set_") and method_name.endswith("_request")
            if method.__module__.startswith("ctr.") and not method_name.startswith("_") and not is_generated:
                yield pytest.param(method, id=f"{name}.{method_name}")


@pytest.mark.parametrize("target", list(public_callables()))
def test_every_parameter_is_documented(target):
    docstring = inspect.getdoc(target)
    assert docstring
    # A parameter has an entry in a section, perhaps shared with others, or is named in backticks.
    entries = re.findall(r"^ +([\w*, ]+):", docstring, re.MULTILINE) + re.findall(r"`(\w+)`", docstring)
    documented = set(re.findall(r"\w+", " ".join(entries)))
    assert set(inspect.signature(target).parameters) - documented <= {"self"}


def test_no_two_public_classes_share_a_name():
    modules = (ast.parse(path.read_text()) for path in Path(ctr.__file__).parent.rglob("*.py"))
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
