"""Every public name is documented, and the reference page has those docstrings as they are now."""

import importlib
import inspect
import runpy
import types
from pathlib import Path

import pytest

reference = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs/reference.py")))


@pytest.mark.parametrize("module", reference.MODULES)
def test_every_public_name_has_an_example(module):
    """tests/test_docs.py runs them. The members of `ops` and `cells` have a line each, and share one."""
    names = reference.public_names(importlib.import_module(module))
    assert [name for name, thing in names.items() if ">>>" not in reference.docstring(thing)] == []
    for inner in filter(inspect.ismodule, names.values()):
        lines = {name: reference.docstring(thing) for name, thing in reference.public_names(inner).items()}
        assert [name for name, line in lines.items() if not line or "\n\n" in line] == []


def test_the_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make reference`"
