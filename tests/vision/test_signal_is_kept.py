"""What the defaults do to a picture leaves what tells its class."""

import io
from functools import partial

import numpy as np
import pytest
from harness import CLASSIFIER, call, read, read_csv, train
from PIL import Image, ImageDraw

from common import load_predictor
from common.data.files.listing import File
from common.vision.encoders import ImageEncoder
from common.vision.files import Framing, decode_image
from common.vision.label_preserving import label_changing_views

WHOLE = Framing(32, 36, "crop").fitted("whole")


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_wide_picture_keeps_its_edges_and_proportions():
    image = Image.new("RGB", (128, 32), "white")
    ImageDraw.Draw(image).rectangle((0, 8, 15, 23), "black")
    rows, columns = np.nonzero(decode_image(png(image), WHOLE)[..., 0] < 128)
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1, columns.min()) == (4, 4, 0)


@pytest.mark.parametrize("colour", ["white", "black", "red"])
def test_a_figure_on_transparency_can_be_seen(colour):
    image = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(image).ellipse((8, 8, 24, 24), colour)
    pixels = decode_image(png(image), WHOLE).astype(int)
    assert np.abs(pixels[16, 16] - pixels[0, 0]).max() == 255


class CoarsePixels(ImageEncoder):
    def __init__(self):
        super().__init__(Framing(16, 16), 0.5, 0.5)

    def groups(self, pixels):
        return {"pixels": pixels.float().view(-1, 2, 8, 2, 8, 3).mean((2, 4)).flatten(1)}


def halves(rng, kind, rule):
    pixels = rng.normal(100, 8, (16, 16, 3))
    if rule == "left or right":
        pixels[:, 8 * kind :][:, :8] += 80
    elif rule == "top or bottom":
        pixels[8 * kind :][:8] += 80
    else:
        pixels += 8 * kind
    return png(Image.fromarray(pixels.astype(np.uint8)))


@pytest.mark.parametrize(
    ("rule", "harmful"),
    [("left or right", ["flip"]), ("top or bottom", []), ("dark or light", ["jitter"])],
)
def test_only_views_that_the_label_survives_are_used(rule, harmful):
    rng = np.random.default_rng(0)
    files = [File("", "", "", partial(bytes, halves(rng, at % 2, rule))) for at in range(40)]
    labels = [{"ab"[at % 2]: 1.0} for at in range(40)]
    assert (
        label_changing_views({"flip": 0.5, "jitter": 0.2}, files, labels, CoarsePixels()) == harmful
    )


def shades(folder, levels, dtype, count=4):
    rng = np.random.default_rng(0)
    for name, level in levels.items():
        (folder / name).mkdir(parents=True)
        for take in range(count):
            pixels = level * rng.uniform(0.9, 1.1, (16, 16))
            Image.fromarray(pixels.astype(dtype)).save(folder / name / f"{take}.png")
    return folder


def test_auto_does_not_shift_the_colours_that_are_the_label(tmp_path, run):
    data = shades(tmp_path / "data", {"dim": 100, "dimmer": 92}, np.uint8, 12)
    train(CLASSIFIER, run, "--steps 1 --width 4 --data", data)
    assert read(run, "run.json")["auto"] == {"preset": "small", "jitter": 0}


def test_a_deep_picture_is_judged_by_itself_or_refused(tmp_path, run, capsys):
    data = shades(tmp_path / "data", {"dark": 30, "light": 220}, np.uint8)
    train(CLASSIFIER, run, "--steps 40 --width 4 --batch-size 8 --image-size 16 --data", data)
    new = shades(tmp_path / "new", {"12 bits": 3500, "16 bits": 56_000}, np.uint16, 1)
    output = tmp_path / "p.csv"
    assert call(CLASSIFIER, "predict", run, "--data", new, "--output", output) == 0
    assert [row["label"] for row in read_csv(output)] == ["light", "light"]
    assert load_predictor(run).predict(new / "12 bits/0.png") == ["light"]

    doubtful = shades(tmp_path / "doubtful", {"a": 500}, np.uint16, 1)
    assert call(CLASSIFIER, "predict", run, "--data", doubtful, "--output", output) == 2
    assert "--pixel-bits" in capsys.readouterr().err
    assert (
        call(CLASSIFIER, "predict", run, "--data", doubtful, "--pixel-bits 12 --output", output)
        == 0
    )
    assert read_csv(output)[0]["label"] == "dark"


def test_a_picture_far_outside_a_deep_models_range_is_refused(tmp_path, run):
    data = shades(tmp_path / "data", {"dark": 500, "light": 3500}, np.uint16)
    train(CLASSIFIER, run, "--steps 1 --width 4 --data", data)
    new = shades(tmp_path / "new", {"a": 30_000}, np.uint16, 1)
    with pytest.raises(ValueError, match="far outside the training"):
        load_predictor(run).predict(new / "a/0.png")
