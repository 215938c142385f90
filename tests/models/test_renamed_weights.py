"""A model that was stored under the names of an earlier transformers."""

import safetensors.torch
from harness import CLASSIFIER, exported, train

from common import load_predictor

AS_IN_5_17 = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
}


def test_it_predicts_the_same(photos, tiny_model, run):
    train(CLASSIFIER, run, "--steps 1 --views 0 --data", photos, "--backbone", tiny_model("dinov2"))
    before, weights = load_predictor(run).predict_proba(photos / "red/0.png"), exported(run)
    for new, old in AS_IN_5_17.items():
        assert any(new in name for name in weights)
        weights = {name.replace(new, old): own.clone() for name, own in weights.items()}
    safetensors.torch.save_file(weights, run / "model/model.safetensors")
    assert (load_predictor(run).predict_proba(photos / "red/0.png") == before).all()
