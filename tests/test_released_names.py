"""Programs written against release 0.2.0 (commit 2c0bee5) keep working.

`release_0_2/names.json` lists its modules, their public names and each function's arguments: `*`
marks one that is keyword-only, and `=` one with a default. `my_recipe.py` is its template. Never
write either again.
"""

import inspect
import json
import pickle
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from harness import ROOT, call, finish, history, read

from common import _moved, load_model

RELEASE = ROOT / "tests/release_0_2"
NAMES = json.loads((RELEASE / "names.json").read_text())


def look_up(module, name):
    """The object, and whether it is a method that is already bound."""
    owner, _, attribute = name.rpartition(".")
    found = getattr(getattr(module, owner) if owner else module, attribute)
    if isinstance(found, property) and found.fget.__module__ == _moved.__name__:
        cls = getattr(module, owner)
        # The table reads the attribute from an instance, for which its class's members stand in.
        members = {n: inspect.getattr_static(cls, n) for n in dir(cls)}
        return found, SimpleNamespace(**members)
    return found, None


@pytest.mark.parametrize("path", NAMES)
def test_every_name_is_there_and_takes_its_arguments(path):
    module = import_module(path)
    for name, arguments in NAMES[path].items():
        found, instance = look_up(module, name)
        if arguments is None:
            continue
        if instance is not None:
            found = found.fget(instance)
            found = getattr(found, "__func__", found)
        signature, released = inspect.signature(found), arguments.split()
        positional = [word.strip("=") for word in released if not word.startswith("*")]
        skip = int(positional[:1] == ["self"])
        assert list(signature.parameters)[skip : len(positional)] == positional[skip:], name
        needed = [word for word in released if not word.endswith("=")]
        for words in (released, needed):
            signature.bind(
                *(None for word in words if not word.startswith("*")),
                **{word.strip("*="): None for word in words if word.startswith("*")},
            )


def test_a_moved_module_is_the_same_object_under_both_names():
    for old, new in _moved.MODULES.items():
        assert import_module(old) is import_module(new)
        assert sys.modules[new].__name__ == sys.modules[new].__spec__.name == new


def test_a_pickle_that_names_an_earlier_path_loads():
    from common.audio.spectrogram import LogMel

    assert pickle.loads(b"ccommon.spectrogram\nLogMel\n.") is LogMel


def test_an_earlier_module_still_runs_as_a_script(tmp_path):
    status, output = finish([sys.executable, "-m", "common.command", "--help"], tmp_path)
    assert status == 0 and "lockstep RECIPE" in output


def test_the_released_template_trains_resumes_and_loads_unchanged(run, capsys):
    recipe = RELEASE / "my_recipe.py"
    assert call(recipe, "--steps 200 --stop-at 60 --output", run) == 0
    assert call(recipe, "--steps 200 --output", run) == 0
    assert "from step 60" in capsys.readouterr().err
    assert read(run, "results.json")["val/loss"] < history(run)[0]["train/loss"] / 2
    assert not load_model(run, recipe).training


def test_our_own_code_uses_no_earlier_path():
    earlier = re.compile(rf"\b({'|'.join(map(re.escape, _moved.MODULES))})\b")
    folders = ("common", "recipes", "templates", "benchmarks")
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        assert file.name == "_moved.py" or not earlier.search(file.read_text()), file


def test_few_modules_lie_directly_in_common():
    assert len(list((ROOT / "common").glob("*.py"))) <= 3
