"""Lists every public name, parameter and flag."""

import contextlib
import importlib
import inspect
import io
import re

import datapipe
from datapipe.cli import main

MODULES = ["", ".batching", ".beam_jobs", ".dna", ".errors", ".tpu_padding", ".transforms"]
MODULES += [".training", ".training.layers"]
# Users get these, and do not make them.
NOT_CONSTRUCTED = ("Slab", "Run", "Records", "NumpyBatches", "InputFn")


def parameters(function):
    """As they are written, without types: `["path", "split='train'", "*", "batching"]`."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    words = []
    for parameter in bare:
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(re.sub(r" at 0x\w+", "", str(parameter)))
    return words


def _members(name, cls, instance=None):
    """What datapipe defines in a class, as opposed to what it inherits from Keras or Beam."""
    names = set(getattr(instance, "__dict__", ()))
    for base in cls.__mro__:
        if base.__module__.startswith("datapipe"):
            names |= {*vars(base), *getattr(base, "__dataclass_fields__", ())}
    found = {name: None if name.endswith(NOT_CONSTRUCTED) else parameters(cls.__init__)}
    for member in sorted(names):
        value = getattr(cls, member, None)
        if member in ("__len__", "__iter__", "__next__", "__getitem__", "__contains__"):
            found[f"{name}.{member}"] = None
        elif not member.startswith("_"):
            found[f"{name}.{member}"] = parameters(value) if callable(value) else None
    return found


def python_names(scratch):
    """Each public name with its parameters, or None if it has none to promise."""
    dataset = scratch / "dataset"
    datapipe.write({"x": list(range(8))}, dataset, workers=1, quiet=True)
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"datapipe{suffix}")
        for public in module.__all__:
            name, value = f"{module.__name__}.{public}", getattr(module, public)
            if inspect.isclass(value):
                found |= _members(name, value)
            else:
                found[name] = parameters(value) if callable(value) else None
    records = datapipe.open_records(dataset)
    returned = {
        "Records": records,
        "Schema": records.schema,
        "Field": records.schema.fields[0],
        "NumpyBatches": datapipe.numpy_batches(dataset, batching=8),
        "InputFn": datapipe.make_input_fn(dataset),
    }
    for name, instance in returned.items():
        found |= _members(name, type(instance), instance)
    return found


def _help(*words):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return printed.getvalue()


def flags():
    """The flags of each command."""
    found = {}
    for command in re.findall(r"^  (\w+) ", _help(), re.MULTILINE):
        entries = re.findall(r"^  (-.*?)(?:  |$)", _help(command), re.MULTILINE)
        found[command] = sorted(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(entries)))
    return found
