"""The signatures in the docs are those of the code, and each public function has one.

A signature starts a line of a ``text`` block. One that starts with a dot is a method of the class
above it, and a bare ``solve`` is the operator, where the function is ``lsops.solve``.
"""

import importlib
import inspect
import re
from inspect import Parameter
from pathlib import Path

import pytest
import torch

from lsops._ops.library import LIBRARY
from optional import require

MODULES = ["lsops", "lsops.optim", "lsops.privacy", "lsops.ntk"]
RESULTS = {"AuditResult", "LinearClassifier", "PrivacyReport", "Statistics", "LeastLoss", "Trained"}
PUBLIC = {
    name: getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
    if callable(getattr(module, name)) and name not in RESULTS
}
NAMES = {*PUBLIC, "PrivateTrainer"}
OPERATORS = {name.replace("lsops::", "ops.") for name in LIBRARY._op_defs}
CALL = re.compile(r"(?:^ *|(?<=, )(?=\.))([\w.]+)\(((?:[^()]|\([^()]*\))*)\)", re.M)
INHERITED = re.compile(r".*<[^>]*'s arguments>,(?: \*,)?", re.S)


def documented():
    """Each signature's name, such as ``Ball.project_`` or ``ops.solve``, and its arguments."""
    for page in sorted((Path(__file__).parent.parent / "docs").glob("*.md")):
        owner = None
        for block in re.findall(r"^```text\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            if geometry := re.search(r"^<geometry> is (.*), with", block, re.M):
                block = block.replace("<geometry>", geometry[1])
            for name, arguments in CALL.findall(block):
                if name.startswith("."):
                    yield f"{owner}{name}", arguments
                elif f"ops.{name}" in OPERATORS:
                    yield f"ops.{name}", arguments
                elif name.startswith("lsops.") or name in NAMES:
                    yield (owner := name.rpartition(".")[2]), arguments


SIGNATURES = list(documented())


def operator_parameters(name):
    return [
        Parameter(
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else Parameter.empty,
        )
        for argument in getattr(torch.ops.lsops, name).default._schema.arguments
    ]


def parameters_in_the_code(name):
    owner, _, member = name.partition(".")
    if owner == "ops":
        return operator_parameters(member)
    if owner == "PrivateTrainer":
        found = require("lsops.integrations.transformers").PrivateTrainer
    else:
        found = PUBLIC[owner]
    parameters = inspect.signature(getattr(found, member) if member else found).parameters
    return [
        parameter.replace(annotation=Parameter.empty)
        for parameter in parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]


@pytest.mark.parametrize(("name", "arguments"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_a_signature_is_the_code_s(name, arguments):
    actual = parameters_in_the_code(name)
    if INHERITED.match(arguments):  # the page names only the keywords that lsops adds
        arguments = INHERITED.sub("*,", arguments)
        actual = [parameter for parameter in actual if parameter.kind is Parameter.KEYWORD_ONLY]
    function = eval(f"lambda {' '.join(arguments.split()).replace('...', '**kwargs')}: None")
    assert list(inspect.signature(function).parameters.values()) == actual


def test_every_public_function_and_operator_has_a_signature():
    assert OPERATORS
    assert (NAMES | OPERATORS) - {name for name, _ in SIGNATURES} == set()
