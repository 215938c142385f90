"""Satellite and scientific TIFFs: no band is lost, and a model knows its bands."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from harness import CLASSIFIER, MOCO, RETRIEVAL, call, read, tool, train
from PIL import Image, ImageOps

from common import UserError, load_predictor
from common.data.files.listing import File
from common.vision.files import Framing, decode_image
from common.vision.inputs import measure_range

VALUES = np.random.default_rng(0).integers(4096, size=(8, 8, 3)).astype(np.uint16)


def tiff(values, **how):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **how)
    return file.getvalue()


def chip(rng, kind, bands=4):
    """Generated ground. The class shows only in the last band, whose values are far smaller."""
    values = rng.uniform(500, 3000, (32, 32, bands))
    ramp = np.sin(np.arange(32) / 2 + rng.uniform(0, 6))
    values[..., -1] = 10 + 6 * (ramp[:, None] if kind % 2 else ramp[None]) + 8 * kind
    return values.astype(np.uint16)


def write_chips(folder, seed, count=24, bands=4, classes=2):
    rng = np.random.default_rng(seed)
    for number in range(count):
        path = folder / f"kind{number % classes}/{number}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        values = chip(rng, number % classes, bands)
        path.write_bytes(tiff(values, photometric="minisblack", planarconfig="contig"))
    return folder


@pytest.mark.parametrize(
    ("values", "how"),
    [
        (VALUES.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (VALUES, {"photometric": "minisblack", "planarconfig": "contig"}),
        (VALUES, {"photometric": "rgb", "compression": "lzw", "byteorder": ">"}),
        (VALUES, {"photometric": "rgb", "bigtiff": True, "tile": (16, 16), "compression": "zstd"}),
        (VALUES.astype(np.float64), {"photometric": "rgb"}),
    ],
)
def test_a_tiff_is_the_same_however_it_is_stored(values, how):
    decoded = decode_image(tiff(values, **how), Framing(8, 8), (0, 4095))
    assert (decoded == (VALUES / 4095 * 255).round()).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_upright_as_pillow_turns_a_png(orientation):
    pixels = (VALUES // 16).astype(np.uint8)
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    content = tiff(pixels, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    assert (
        decode_image(content, Framing(8, 8)) == np.asarray(ImageOps.exif_transpose(image))
    ).all()


@pytest.mark.parametrize(("kind", "nodata"), [("f4", -9999), ("f4", -3.4028235e38), ("u2", 65535)])
def test_nodata_is_no_part_of_the_range(kind, nodata):
    values = VALUES[..., 0].astype(kind)
    values[:2] = nodata
    content = tiff(values, extratags=[(42113, "s", 0, str(nodata))])
    low, high = measure_range([File("a.tif", "a.tif", "", lambda: content)])
    assert low == 0 and 3900 < high <= 4095


def test_true_transparency_is_still_white():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[4:, :, 3] = 255
    decoded = decode_image(tiff(pixels, photometric="rgb", extrasamples=[2]), Framing(8, 8))
    assert (decoded[:4] == 255).all() and (decoded[4:] == 0).all()


@pytest.mark.parametrize("flags", ["", "--preset small --width 8 --steps 60"])
def test_a_class_that_lies_only_in_the_fourth_band_is_learned(tmp_path, toys, flags):
    data = "--data", write_chips(tmp_path / "a", 0), "--test-data", write_chips(tmp_path / "b", 1)
    with_all = train(CLASSIFIER, tmp_path / "all", *data, flags)
    without = train(CLASSIFIER, tmp_path / "rgb", *data, flags, "--bands 3,2,1")
    assert read(with_all, "results.json")["test/accuracy"] == 1
    assert read(without, "results.json")["test/accuracy"] < 0.8


def test_a_model_knows_its_bands(tmp_path, run, toys):
    train(CLASSIFIER, run, "--data", write_chips(tmp_path / "a", 0, bands=5), "--bands 5,1")
    predictor = load_predictor(run)
    values = chip(np.random.default_rng(2), 1, bands=5)
    assert predictor.predict([values]) == ["kind1"]
    with pytest.raises(UserError, match="has 4 bands, and the training images have 5"):
        predictor.predict([values[..., :4]])
    with pytest.raises(UserError, match="the bands 1 to 5"):
        train(CLASSIFIER, tmp_path / "more", "--data", tmp_path / "a", "--bands 6")


@pytest.mark.exhaustive
def test_the_export_reads_the_bands_alike(tmp_path, run, toys):
    train(CLASSIFIER, run, "--data", write_chips(tmp_path / "a", 0, bands=7))
    new = sorted(write_chips(tmp_path / "b", 1, count=4, bands=7).glob("*/*"))
    assert call(CLASSIFIER, "explain", run, "--data", new[0], "--output", tmp_path / "why") == 0
    assert tool("export", run, "--output", tmp_path / "onnx") == 0
    command = [sys.executable, tmp_path / "onnx/predict.py", *new]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    found = [list(json.loads(line)["probabilities"].values()) for line in lines]
    assert np.allclose(found, load_predictor(run).predict_proba(new), atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("script", [RETRIEVAL, MOCO])
@pytest.mark.parametrize("preset", ["auto", "small"])
def test_embeddings_hold_the_last_band(tmp_path, run, toys, script, preset):
    data = write_chips(tmp_path / "a", 0, count=48, classes=4)
    train(script, run, "--data", data, "--preset", preset, "--steps 3 --batch-size 8")
    first = chip(np.random.default_rng(0), 0)
    other = np.concatenate([first[..., :3], first[..., 3:] + 20], axis=2)
    embeddings = load_predictor(run).embed([first, other])
    assert not np.allclose(*embeddings, atol=1e-3)
    assert call(script, "index", run, "--data", data, "--output", tmp_path / "index") == 0
