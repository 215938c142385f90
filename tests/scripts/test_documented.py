"""Every name and attribute that a script uses is in the manual."""

import ast
import re
from importlib import import_module

import pytest
from harness import ROOT
from torch import Tensor, nn

import common
from common.cli.catalogue import load_recipe
from common.core.shipped import recipe_files

PAGE = (ROOT / "docs/api.md").read_text()
LIBRARIES = {"torch", "nn", "F"}
OF_PYTHON_AND_TORCH = {
    *dir(Tensor),
    *dir(nn.Module()),
    *dir(dict),
    *dir(list),
    *dir(str),
    "indices",
}
NO_TENSORS = {"config", "self", "data", "train", "parts", "saved", "probe", *recipe_files()}
"""The attributes of these names are Lockstep's, even where torch has one that is spelled alike."""


def documented(name):
    """The words in code type of a recipe's section, and of the sections for all recipes."""
    shared, _, sections = PAGE.partition("### `classifier`")
    section = f"### `classifier`{sections}".split(f"### `{name}`")[1].split("\n#")[0]
    code = re.findall(r"`([^`]+)`", shared.split("## The recipes' own names")[1] + section)
    return set(re.findall(r"\w+", " ".join(code)))


def used_attributes(source):
    """Follow each chain such as `data.modality.encoder`, and yield the attributes that are ours."""
    tree = ast.parse(source)
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr not in defined:
            owner = getattr(node.value, "id", None)
            if owner in NO_TENSORS or not (owner in LIBRARIES or node.attr in OF_PYTHON_AND_TORCH):
                yield node.attr


@pytest.mark.parametrize("name", recipe_files())
def test_a_script_imports_only_public_names(name):
    package = import_module(f"common.methods.{name}")
    for node in ast.walk(ast.parse(recipe_files()[name].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("common"):
            allowed = {"common": common.__all__, "common.methods": [name]}[node.module]
            assert {alias.name for alias in node.names} <= set(allowed)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == name:
            assert node.attr in package.__all__
    assert set(package.__all__) - documented(name) == set()


@pytest.mark.parametrize("name", recipe_files())
def test_every_attribute_that_a_script_uses_is_documented(name):
    settings = load_recipe(name)[0].settings.model_fields  # which have a page of their own
    used = set(used_attributes(recipe_files()[name].read_text()))
    assert used - settings.keys() - documented(name) == set()


def test_an_undocumented_attribute_is_found_at_any_depth():
    source = "x = data.modality.secret(torch.cat(y).sum(), model.hidden, data.size)"
    assert set(used_attributes(source)) == {"modality", "secret", "hidden", "size"}
