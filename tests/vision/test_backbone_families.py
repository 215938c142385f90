"""Each family of backbones, on a tiny random copy, against its own processor and output."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import LAYERS

from common import UserError
from common.vision.hub_encoder import HubImageEncoder

VIT = dict(image_size=32, patch_size=8, initializer_range=0.2, **LAYERS)
SQUARE = {"height": 32, "width": 32}
CROPPED = dict(size={"shortest_edge": 32}, crop_size=SQUARE)
STAGES = dict(hidden_sizes=[8, 16], depths=[1, 1])
TOWERS = dict(text_config=dict(vocab_size=30, **LAYERS), vision_config=VIT)
MOBILE = dict(image_size=64, hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 6 + [16])
NARROW = dict(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128, initializer_range=0.3)
# The model, its settings, its processor, that one's settings, and the tokens before the patches.
FAMILIES = {
    "vit": ("ViT", VIT, "ViT", dict(size=SQUARE), 1),
    "mae": ("ViTMAE", VIT, "ViT", dict(size=SQUARE), 1),
    "deit": ("DeiT", VIT, "DeiT", dict(size=SQUARE, crop_size=SQUARE), 2),
    "beit": ("Beit", VIT, "Beit", dict(size=SQUARE, crop_size=SQUARE), 1),
    "dinov2": ("Dinov2", VIT, "Bit", CROPPED, 1),
    "registers": ("Dinov2WithRegisters", VIT, "Bit", CROPPED, 5),
    "clip": ("CLIP", TOWERS, "CLIP", CROPPED, 1),
    "siglip": ("Siglip", TOWERS, "Siglip", dict(size=SQUARE), 0),
    "swin": (
        "Swin",
        dict(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=2),
        "ViT",
        dict(size=SQUARE),
        0,
    ),
    "convnext": (
        "ConvNext",
        STAGES | {"num_stages": 2},
        "ConvNext",
        dict(size={"shortest_edge": 32}, crop_pct=1.0),
        0,
    ),
    "resnet": (
        "ResNet",
        STAGES | {"embedding_size": 8},
        "ConvNext",
        dict(size={"shortest_edge": 32}, crop_pct=1.0),
        0,
    ),
    "efficientnet": ("EfficientNet", NARROW, "EfficientNet", dict(size=SQUARE), 0),
    "mobilevit": (
        "MobileViT",
        MOBILE,
        "MobileViT",
        dict(size={"shortest_edge": 64}, crop_size={"height": 64, "width": 64}),
        0,
    ),
}


def saved(family, folder):
    name, settings, processor, sizes, _ = FAMILIES[family]
    torch.manual_seed(0)
    getattr(hf, f"{name}Model")(getattr(hf, f"{name}Config")(**settings)).save_pretrained(folder)
    processor = getattr(hf, f"{processor}ImageProcessorPil")(**sizes)
    processor.save_pretrained(folder)
    return processor


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_pixels_and_features_are_the_makers(family, tmp_path):
    processor = saved(family, tmp_path)
    encoder = HubImageEncoder.load(str(tmp_path), None).eval()
    side = encoder.framing.size
    image = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    pixels = torch.tensor(encoder.framing.fitted("whole").store(Image.fromarray(image)))[None]
    theirs = processor(Image.fromarray(image), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(encoder.normalised(pixels), theirs, atol=1e-3, rtol=1e-3)

    model = hf.AutoModel.from_pretrained(tmp_path, **{"mask_ratio": 0.0} if family == "mae" else {})
    outputs = getattr(model, "vision_model", model).eval()(pixel_values=theirs)
    is_token = family in ("vit", "mae", "deit")  # whose pooler is absent, or untrained
    wanted = outputs.last_hidden_state[:, 0] if is_token else outputs.pooler_output.flatten(1)
    scale = float(wanted.abs().max())
    torch.testing.assert_close(encoder(pixels), wanted, atol=2e-3 * scale, rtol=0)
    assert encoder.features == wanted.shape[1] and encoder.tokens.leading == FAMILIES[family][-1]

    again = HubImageEncoder.remake(json.loads(json.dumps(encoder.assets)), None).eval()
    again.load_state_dict(encoder.state_dict())
    torch.testing.assert_close(again.groups(pixels), encoder.groups(pixels))


def test_a_backbone_with_weights_missing_is_refused(tmp_path):
    saved("vit", tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file({name: own for name, own in weights.items() if ".1." not in name}, file)
    with pytest.raises(UserError, match="which would be random"):
        HubImageEncoder.load(str(tmp_path), None)


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "mambaout_femto", "test_vit"])
@torch.no_grad()
def test_timms_layouts(name, tmp_path):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    model = timm.create_model(name).eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("model_args", None)  # as in timm's published files; transformers refuses these
    (tmp_path / "config.json").write_text(json.dumps(config))
    encoder = HubImageEncoder.load(str(tmp_path), None).eval()
    pixels = torch.randint(256, (1, encoder.framing.size, encoder.framing.size, 3)).byte()
    hidden = model.forward_features(encoder.normalised(pixels))
    wanted = hidden.mean((1, 2)) if hidden.ndim == 4 else hidden[:, 0]
    torch.testing.assert_close(encoder(pixels), wanted, atol=1e-4, rtol=1e-3)
    assert encoder.features == model.num_features and encoder.group_features() > encoder.features
