"""The hand-written MobileNetV3 against timm's."""

import pytest
import safetensors.torch
import torch

from common.vision.mobilenet import MobileNet


def test_it_computes_timms_features_from_timms_weights(tmp_path, monkeypatch):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    torch.manual_seed(0)
    reference = timm.create_model("mobilenetv3_large_100")
    pixels = torch.randint(256, (4, 96, 96, 3), dtype=torch.uint8)
    normalised = MobileNet(96).normalised(pixels)
    with torch.no_grad():
        for _ in range(30):  # so that each BatchNorm has statistics of its own
            reference(normalised)
        safetensors.torch.save_file(reference.state_dict(), tmp_path / "weights")
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: tmp_path / "weights")
        expected = reference.eval().forward_features(normalised).flatten(2).transpose(1, 2)
        assert expected.std() > 0.01
        torch.testing.assert_close(
            MobileNet.load(96).eval().unpooled(pixels), expected, atol=1e-4, rtol=1e-3
        )
