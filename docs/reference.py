"""Writes reference.md from the public names' docstrings: `make reference`. It needs every extra."""

import doctest
import enum
import functools
import importlib
import inspect
import os
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_suffix(".md")
MODULES = ("recurra", "recurra.torch", "recurra.onnx", "recurra.keras", "recurra.jax")
HEADER = """# Reference

Every public name, with its arguments, its errors and an example. The examples assume that the module's names
have been imported. `make reference` writes this page from the docstrings, so edit those.
"""
# Methods that the front ends call on one another.
INTERNAL = {
    "built_in", "equations", "first_values", "from_stored", "kind", "largest_scale", "layer_shapes",
    "pack_transformed", "reserve", "reserve_masks", "runs_in_reverse", "time_in_our_nodes",
    "transformed",
}  # fmt: skip


def public_names(module):
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


def docstring(thing):
    return inspect.cleandoc(thing.__doc__ or "")


def members(kind):
    """The documented methods and properties of a class. A PyTorch module's only one is `forward`."""
    found = {}
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("recurra") else ():
            is_public = name == "__call__" or not (name.startswith("_") or name in INTERNAL)
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            if is_public and (is_method or isinstance(member, property | functools.cached_property)):
                found.setdefault(name, getattr(kind, name))
    if hasattr(kind, "state_dict"):
        found = {"forward": found["forward"]} if kind.__name__ == "Recurrent" else {}
    return {name: member for name, member in found.items() if member.__doc__}


def call_form(name, thing):
    """Its name and parameters, without annotations."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)):
        return name
    if inspect.isclass(thing) and (issubclass(thing, Exception | enum.Enum) or name.endswith("Stream")):
        return name
    parameters = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare))


def markdown(text):
    """Examples become code, and the entries of Args and Raises become a list."""
    blocks = []
    for piece in doctest.DocTestParser().parse(text):
        if isinstance(piece, doctest.Example):
            source = ">>> " + piece.source.rstrip().replace("\n", "\n... ")
            blocks.append(f"```pycon\n{source}\n{piece.want}```")
        elif piece.strip():
            blocks += [_paragraph(each) for each in piece.strip("\n").split("\n\n")]
    return "\n\n".join(blocks).replace("```\n\n```pycon\n", "")


def _paragraph(text):
    title, _, entries = text.partition("\n")
    if title not in ("Args:", "Returns:", "Raises:"):
        return text
    entries = re.sub(r"^([\w*, ]+): ", r"- `\1`: ", textwrap.dedent(entries), flags=re.MULTILINE)
    return f"{title.replace('Args', 'Arguments')}\n\n{entries.replace('    ', '  ')}"


def entry(level, title, name, thing):
    form = textwrap.fill(call_form(name, thing), 110, subsequent_indent="    ")
    return [
        f"{'#' * level} `{title}`",
        *[f"```text\n{form}\n```"] * (form != name),
        markdown(docstring(thing)),
    ]


def page():
    parts, described = [HEADER.rstrip()], {}
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## `{module.__name__}`")
        for name, thing in public_names(module).items():
            parts += entry(3, f"{module.__name__}.{name}", name, thing)
            if inspect.ismodule(thing):
                rows = [
                    f"| `{call_form(*each)}` | {' '.join(docstring(each[1]).split())} |"
                    for each in public_names(thing).items()
                ]
                parts.append("\n".join(["| name | what it is |", "|---|---|", *rows]))
            inherited = []
            for member, value in members(thing).items() if inspect.isclass(thing) else ():
                title = f"{name}.{member}"
                if (first := described.setdefault((member, value.__doc__), title)) == title:
                    parts += entry(4, title, member, value)
                else:
                    inherited.append(f"`{first}`")
            parts += [textwrap.fill(f"It also has the same as {', '.join(inherited)}.", 110)] * bool(
                inherited
            )
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "torch")
    PAGE.write_text(page(), encoding="utf-8")
