"""What a newcomer finds in `help()` and in docs/api.md."""

import ast
import doctest
import inspect
import re
import textwrap

import pytest

from datapipe import dna
from datapipe.format import schema
from tools import api_reference


@pytest.fixture
def public(tf):
    return {name: value for _, name, value in api_reference.public_objects()}


def written_docstring(value):
    """Not the one that a dataclass makes up, nor one that a class inherits."""
    if inspect.isclass(value):
        return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]) or ""
    return inspect.getdoc(value) or ""


def with_members(public):
    for name, value in public.items():
        yield name, value
        if inspect.isclass(value):
            for key, member in api_reference.public_members(value):
                yield f"{name}.{key}", member


def test_every_public_name_explains_each_parameter(public):
    missing = []
    for name, value in with_members(public):
        text = written_docstring(value)
        if not text:
            missing.append(name)
        explained = re.findall(r"\w+", " ".join(re.findall(r"^ {4}([\w*, ]+):", text, re.MULTILINE)))
        parameters = api_reference.parameters(value) or []
        missing += [f"{name}({p.name})" for p in parameters if p.name not in explained]
    assert not missing, " ".join(missing)


def test_every_public_function_and_class_shows_a_use(public):
    missing = []
    for name, value in public.items():
        example = re.search(
            r"^Examples?:\n((?:(?: {4}.*)?\n)+)", written_docstring(value) + "\n", re.MULTILINE
        )
        if example and ">>>" not in example[1]:
            ast.parse(textwrap.dedent(example[1]), f"the example of {name}")
        elif not example and api_reference.parameters(value) is not None:
            missing.append(name)
    assert not missing, " ".join(missing)


@pytest.mark.parametrize("module", [dna, schema])
def test_examples_that_show_a_result_give_it(module):
    failed, tried = doctest.testmod(module)
    assert tried > failed == 0


def test_the_reference_is_up_to_date(tf):
    assert api_reference.PAGE.read_text() == api_reference.reference(), "Run: make docs"
