"""Reading, framing and augmenting images."""

import csv
import io
import zipfile

import numpy as np
import pytest
import torch
from harness import image_reader
from PIL import Image

from common.core.randomness import generator
from common.data.cache.decoded import Texts
from common.data.files.listing import Unreadable
from common.run.migrations import earlier_defaults
from common.vision.augmentation import Augmentation
from common.vision.backbones import make_image_encoder
from common.vision.encoders import ResNet
from common.vision.files import Framing, decode_image, open_image
from common.vision.hub_encoder import HubImageEncoder
from common.vision.settings import ImageSettings

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 20, 20, 3), dtype=np.uint8)


def augmented(rows=range(9), **settings):
    generators = [generator(0, "test", row) for row in rows]
    return Augmentation(20, **settings)(PIXELS[list(rows)], generators).numpy()


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def test_a_view_does_not_depend_on_the_batch():
    everything = dict(min_crop=0.3, flip=0.5, warp=1, jitter=0.4, greyscale=0.3, blur=0.5)
    alone = np.concatenate([augmented([row], **everything) for row in range(9)])
    assert np.array_equal(augmented(**everything), alone)


def test_each_change_is_what_its_name_says():
    assert np.array_equal(augmented(), PIXELS)
    assert np.array_equal(augmented(flip=1), PIXELS[:, :, ::-1])
    greys = np.array([Image.fromarray(pixels).convert("L") for pixels in PIXELS], int)
    assert np.abs(augmented(greyscale=1) - greys[..., None]).max() <= 1
    big = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), dtype=np.uint8)
    blurred = Augmentation(224, blur=1)(big, [generator(0, "blur")]).numpy()
    assert blurred.std() < 0.9 * big.std()
    assert blurred.mean() == pytest.approx(big.mean(), abs=0.5)


def test_crops_stay_inside_and_keep_the_asked_area():
    ramp = np.zeros((200, 64, 64, 3), np.uint8)
    ramp[..., 0], ramp[..., 1] = 4 * np.arange(64), 4 * np.arange(64)[:, None]
    views = Augmentation(64, min_crop=0.25)(ramp, [generator(0, "crop", n) for n in range(200)])
    spans = (views[:, -1, -1, :2].float() - views[:, 0, 0, :2]) / 252
    assert 0.23 < spans.prod(1).min() < 0.3
    assert 0.95 < spans.prod(1).max() <= 1


def test_transparent_and_16_bit_images_keep_their_look():
    assert open_image(png(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((2, 2), 257 * 100, np.uint16))
    assert (decode_image(png(deep), Framing(2, 2)) == 100).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"<html>", "HTML"), (b"", "empty"), (png(Image.fromarray(PIXELS[0]))[:200], "cut short")],
)
def test_a_bad_file_is_diagnosed(content, message):
    with pytest.raises(Unreadable, match=message):
        open_image(content)


def test_real_images_open_upright(real_data):
    with zipfile.ZipFile(real_data / "decoding/images.zip") as archive:
        rows = list(csv.DictReader(io.StringIO(archive.read("images.csv").decode())))
        sizes = [open_image(archive.read(next(iter(row.values())))).size for row in rows]
    assert sizes == [(int(row["width"]), int(row["height"])) for row in rows]
    assert len(sizes) == 39


def test_every_exif_orientation_arrives_upright():
    upright = Image.fromarray(PIXELS[0, :12])
    turns = Image.Transpose
    stored = (turns.FLIP_LEFT_RIGHT, turns.ROTATE_180, turns.FLIP_TOP_BOTTOM, turns.TRANSPOSE)
    for tag, turn in enumerate((*stored, turns.ROTATE_90, turns.TRANSVERSE, turns.ROTATE_270), 2):
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x0112] = tag
        upright.transpose(turn).save(file, "PNG", exif=exif)
        assert np.array_equal(open_image(file.getvalue()), upright)


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("P", "GIF"), ("RGBA", "WEBP")])
def test_other_modes_keep_their_colour(mode, kind):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), (204, 51, 102)).convert(mode).save(file, kind)
    assert open_image(file.getvalue()).getpixel((4, 4)) == pytest.approx((204, 51, 102), abs=4)


def test_names_come_back_as_they_are_even_where_they_are_not_unicode():
    names = ["a.png", "Zoé.png", "caf\udce9.png"]
    assert Texts.of(names) == names
    assert Texts.of(names)[1:] == names[1:]


def test_real_parquet_has_its_class_names(real_data):
    images = image_reader().read(str(real_data / "fashion_mnist"))
    assert (len(images), len(images.classes)) == (200, 10)
    assert not any(name.isdecimal() for name in images.classes)


def test_a_hub_backbone_gets_its_own_crop_and_statistics(tiny_model):
    encoder = HubImageEncoder.load(str(tiny_model("resnet")), None).eval()
    assert encoder.framing == Framing(32, 36, "crop", Image.Resampling.BICUBIC)
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    x = (pixels / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.2, 0.3, 0.4])
    theirs = encoder.network(x.permute(0, 3, 1, 2)).pooler_output.flatten(1)
    torch.testing.assert_close(encoder(pixels), theirs)


@pytest.mark.parametrize(("depth", "count"), [(18, 11_176_512), (50, 23_508_032)])
def test_resnets_have_the_published_number_of_weights(depth, count):
    assert sum(parameter.numel() for parameter in ResNet(96, depth).parameters()) == count


def test_a_tall_frame_keeps_proportions_and_its_views_have_one_grey_box():
    framing = Framing(40, 40).fitted("whole", width=20)
    picture = Image.new("RGB", (30, 90), "red")
    picture.paste("blue", (10, 0, 20, 90))
    stored = np.stack([framing.store(picture)] * 50)
    assert framing.middle(stored).shape == (50, 40, 20, 3)
    assert (stored[0, 20, :, 2] > 127).sum() in (4, 5)  # a third of 40 / 3 pixels
    generators = [np.random.default_rng(seed) for seed in range(50)]
    views = Augmentation(40, erase=0.5, width=20)(stored, generators).numpy()
    is_grey = (views == 128).all(3)
    assert np.array_equal(views[~is_grey], stored[~is_grey])
    assert 15 < is_grey.any((1, 2)).sum() < 35
    assert np.array_equal(is_grey, is_grey.any(2)[:, :, None] & is_grey.any(1)[:, None])


def test_a_large_jpeg_is_decoded_small_and_looks_the_same():
    blotches = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(blotches).resize((1600, 1200)).save(file := io.BytesIO(), "JPEG", quality=95)
    fast, stored = (
        decode_image(file.getvalue(), make_image_encoder(settings).framing).astype(int)
        for settings in (ImageSettings(image_size=224, fast_jpeg=f) for f in (True, False))
    )
    assert 0 < np.abs(fast - stored).mean() < 2
    assert earlier_defaults(ImageSettings, [])["fast_jpeg"] is False
