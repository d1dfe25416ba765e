"""Writes docs/api.md from the docstrings of the public names: `make docs`."""

import importlib
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
MODULES = [
    "datapipe",
    "datapipe.batching",
    "datapipe.transforms",
    "datapipe.dna",
    "datapipe.genomics",
    "datapipe.tpu_padding",
    "datapipe.beam_jobs",
    "datapipe.training",
    "datapipe.training.layers",
]
# Users get these from a function, and do not make them.
RETURNED = {"Records", "NumpyBatches", "Slab", "Run", "Schema", "Field"}
INTRODUCTION = """\
# API reference

Every public name. This page is made from the docstrings by `make docs`; `help()` shows the same text with the
types. For the commands, run `datapipe COMMAND --help`.
"""
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE
)


def public_objects():
    """Each public function and class once, as `(module, name, object)`."""
    seen = set()
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if callable(value) and value not in seen:
                seen.add(value)
                yield module_name, name, value


def public_members(cls):
    """The methods and properties that datapipe adds to a class, without those that Keras or Beam ask for."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("datapipe")]
    theirs = [base for base in cls.__mro__ if base not in ours]
    names = dict.fromkeys(name for base in ours for name in vars(base) if not name.startswith("_"))
    for name in names:
        member = getattr(cls, name)
        is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if is_code and not any(hasattr(base, name) for base in theirs):
            yield name, member


def parameters(value):
    """Those that a user passes."""
    if inspect.isclass(value):
        if value.__name__ in RETURNED or issubclass(value, BaseException):
            return None
        value = value.__init__
    if isinstance(value, property | cached_property):
        return None
    signature = inspect.signature(value)
    return [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]


def _section_as_markdown(match):
    title, body = match[1], textwrap.dedent(match[2]).strip("\n")
    if title.startswith("Example"):
        return f"```py\n{body}\n```\n\n"
    if title in ("Returns", "Yields"):
        return f"{title}: {' '.join(body.split())}\n\n"
    items = [" ".join(item.split()) for item in re.split(r"\n(?=\S)", body)]
    bullets = [re.sub(r"^([\w*, .]+):", r"`\1`:", item) for item in items]
    heading = "Raises:\n\n" if title == "Raises" else ""
    return heading + "".join(f"- {bullet}\n" for bullet in bullets) + "\n"


def _entry(level, name, value):
    text = f"{'#' * level} {name}\n\n"
    passed = parameters(value)
    if passed is not None:
        call = f"{name.rpartition('.')[2]}{inspect.Signature(passed)}"
        text += "```py\n" + textwrap.fill(call, 110, subsequent_indent="    ") + "\n```\n\n"
    return text + _SECTION.sub(_section_as_markdown, inspect.getdoc(value) + "\n").rstrip() + "\n"


def reference():
    parts = [INTRODUCTION]
    current = None
    for module_name, name, value in public_objects():
        if module_name != current:
            parts.append(f"## {module_name}\n")
            current = module_name
        parts.append(_entry(3, name, value))
        if inspect.isclass(value):
            parts += [_entry(4, f"{name}.{key}", member) for key, member in public_members(value)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference())
