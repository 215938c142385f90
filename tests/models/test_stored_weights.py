"""A stored model under the names of an earlier transformers, of a later format, or damaged."""

import json
import shutil

import pytest
import safetensors.torch
from harness import CLASSIFIER, build, distance, exported, read, train

from common import UserError, load_model, load_predictor
from common.models.exported import FORMAT
from common.run.earlier_run import initialise_from
from common.vision.backbones import load_pretrained

AS_IN_5_17 = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
}


@pytest.fixture(scope="module")
def original(photos, tiny_model, tmp_path_factory):
    flags = "--steps 1 --views 0 --data", photos, "--backbone", tiny_model("dinov2")
    return train(CLASSIFIER, tmp_path_factory.mktemp("original") / "run", *flags)


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def save(run, weights):
    safetensors.torch.save_file(weights, run / "model/model.safetensors")


def test_earlier_names_predict_and_start_other_runs_as_todays_do(original, run, photos):
    weights = exported(run)
    for new, old in AS_IN_5_17.items():
        assert any(new in name for name in weights)
        weights = {name.replace(new, old): own.clone() for name, own in weights.items()}
    save(run, weights)
    both = original, run
    before, after = (load_predictor(own).predict_proba(photos / "red/0.png") for own in both)
    assert (before == after).all()
    assert distance(*(load_pretrained(str(own), None).state_dict() for own in both)) == 0
    model = load_model(original)
    for parameter in model.parameters():
        parameter.data.zero_()
    initialise_from(str(run), model)
    assert distance(model.state_dict(), exported(original)) == 0


def test_a_backbone_with_nan_or_of_a_newer_format_is_refused(run, photos):
    flags = "--data", photos, "--backbone", run, "--head ridge --freeze-backbone"
    save(run, {n: own * float("nan") for n, own in exported(run).items()})
    with pytest.raises(UserError, match="not numbers"):
        build(CLASSIFIER, *flags)
    described = read(run, "model/model.json") | {"format": FORMAT + 1}
    (run / "model/model.json").write_text(json.dumps(described))
    with pytest.raises(UserError, match="newer than this Lockstep reads"):
        build(CLASSIFIER, *flags)
