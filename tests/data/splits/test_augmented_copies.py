"""What augmenting on disk leaves is a near-copy."""

import numpy as np
import pytest
from generated import blotches, write_blotches
from harness import build
from PIL import Image, ImageOps

from common.data.splits.related import augmented_families

COUNT = 24
OF_PICTURES = {
    "mirrored": ImageOps.mirror,
    "turned upright": lambda picture: picture.rotate(90),
    "turned a little": lambda picture: picture.rotate(12, Image.BILINEAR),
    "cropped": lambda picture: picture.resize(picture.size, Image.BICUBIC, (1, 4, 28, 31)),
    "shifted": lambda picture: picture.transform(picture.size, Image.AFFINE, (1, 0, 3, 0, 1, -2)),
}
OF_SERIES = {
    "reversed": lambda values: values[::-1],
    "shifted": lambda values: np.roll(values, 17),
    "cropped": lambda values: values[30:-10],
}


def families(examples, labels=(), names=None):
    digests = [str(number) for number in range(len(examples))]
    return augmented_families(digests, examples.__getitem__, labels, names or digests).tolist()


@pytest.mark.parametrize("change", OF_PICTURES)
def test_each_changed_picture_joins_its_original_and_no_other(change):
    rng = np.random.default_rng(0)
    pictures = [blotches(rng) for _ in range(COUNT)]
    both = [np.asarray(p) for p in (*pictures, *map(OF_PICTURES[change], pictures))]
    assert families(both) == [*range(COUNT)] * 2


@pytest.mark.parametrize("change", OF_SERIES)
def test_each_changed_series_joins_its_original_and_no_other(change):
    series = np.random.default_rng(0).normal(size=(COUNT, 200, 1))
    assert families([*series, *map(OF_SERIES[change], series)]) == [*range(COUNT)] * 2


def test_a_mirror_image_with_another_label_is_no_copy():
    rng = np.random.default_rng(0)
    pictures = [np.asarray(blotches(rng)) for _ in range(COUNT)]
    both = [*pictures, *(picture[:, ::-1].copy() for picture in pictures)]
    assert families(both, ["left"] * COUNT + ["right"] * COUNT) == [*range(2 * COUNT)]


def test_sines_at_other_phases_are_no_copies():
    rng = np.random.default_rng(0)
    phases = rng.uniform(0, 6, (60, 1))
    series = np.sin(0.3 * np.arange(100) + phases) + rng.normal(0, 0.1, (60, 100))
    assert families(list(series[..., None])) == [*range(60)]


def test_roboflows_names_join_what_no_alignment_could():
    rng = np.random.default_rng(0)
    names = [f"cat/{number // 2}_jpg.rf.{number:032x}.jpg" for number in range(8)]
    pictures = [np.asarray(blotches(rng)) for _ in names]
    assert families(pictures, names=names) == [0, 0, 2, 2, 4, 4, 6, 6]


def test_no_mirror_image_of_a_training_picture_validates(tmp_path):
    for path in list(write_blotches(tmp_path, 30).glob("*/*")):
        ImageOps.mirror(Image.open(path)).save(path.with_stem(f"{path.stem}_flipped"))
    task = build("classifier", "--data", tmp_path, "--preset small --width 2 --val-fraction 0.3")
    names = [item.name.replace("_flipped", "") for item in task.val]
    assert len(names) >= 16 and all(names.count(name) == 2 for name in names)
