"""A shipped script that was edited in place is the user's own."""

import json
import shutil

import pytest
from harness import ROOT

from common import UserError, load_predictor
from common.cli.catalogue import load_recipe
from common.core.shipped import recipe_files
from common.run.script import RELEASED, Script


@pytest.mark.parametrize("name", recipe_files())
def test_each_script_has_its_digest_on_record(name):
    digest = load_recipe(name)[0].script.digest
    assert RELEASED[name][-1] == digest, (
        f"in common/run/script.py, make {digest} the last of {name}"
    )


def test_the_run_of_an_edited_script_is_refused_by_the_shipped_one(tmp_path, monkeypatch):
    run = shutil.copytree(ROOT / "tests/format_2/finished/network/model", tmp_path / "model")
    about = json.loads((run / "model.json").read_text())
    about["script"]["digest"] = "0123456789abcdef"
    (run / "model.json").write_text(json.dumps(about))
    monkeypatch.chdir(ROOT)
    with pytest.raises(UserError, match=r"another version of classifier\.py"):
        load_predictor(run)


def test_the_run_of_a_shipped_script_is_refused_by_an_edited_one(tmp_path):
    shipped = load_recipe("classifier")[0].script
    edited = Script(shipped.path, "0123456789abcdef", is_shipped=False)
    with pytest.raises(UserError, match="This one is edited"):
        edited.check(tmp_path, {"recipe": "classifier", "script": shipped.entry}, "classifier")
