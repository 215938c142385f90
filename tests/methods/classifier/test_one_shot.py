"""One picture of each class, as a catalogue has them."""

import numpy as np
import pytest
from generated import blotches, write_blotches
from harness import read, train, write_table
from PIL import ImageOps

from common import load_predictor


@pytest.mark.parametrize("names", ["product {}", "40{}"])
def test_thirty_folders_of_one_picture_train_and_give_no_validation(
    tmp_path, run, tiny_model, names
):
    classes = [names.format(3 * number**2) for number in range(30)]
    folder = write_blotches(tmp_path / "catalogue", 30, classes)
    train("classifier", run, "--data", folder, "--backbone", tiny_model("dinov2"))
    assert not [name for name in read(run, "results.json") if name.startswith("val/")]
    files, predictor = sorted(folder.glob("*/*")), load_predictor(run)
    assert predictor.exported.config.views == 8 and predictor.exported.config.flip == 0.5
    is_right = np.array(predictor.predict(files)) == [file.parent.name for file in files]
    assert is_right.mean() > 0.8
    assert predictor.predict_proba(files).max(1).mean() > 0.5


def test_a_table_may_name_each_picture(tmp_path, run, tiny_model):
    folder = write_blotches(tmp_path / "catalogue", 24, ".")
    rows = ((f"{number}.png", f"tea {number}") for number in range(24))
    write_table(folder / "labels.csv", ("file", "label"), *rows)
    train("classifier", run, "--data", folder, "--views 1 --backbone", tiny_model("dinov2"))
    assert len(load_predictor(run).classes) == 24


def test_mirroring_is_off_where_it_gives_another_class(tmp_path, run, tiny_model):
    rng = np.random.default_rng(0)
    for number in range(3):
        left = blotches(rng)
        for side, picture in (("left", left), ("right", ImageOps.mirror(left))):
            (folder := tmp_path / "signs" / f"{side} {number}").mkdir(parents=True)
            picture.save(folder / "0.png")
    train("classifier", run, "--data", tmp_path / "signs", "--backbone", tiny_model("dinov2"))
    assert load_predictor(run).exported.config.flip == 0


@pytest.mark.parametrize(("size", "image_fit"), [((96, 96), "backbone"), ((96, 160), "whole")])
def test_only_square_pictures_are_cropped(tmp_path, run, tiny_model, size, image_fit):
    rng = np.random.default_rng(0)
    for number in range(4):
        (folder := tmp_path / "catalogue" / f"tea {number}").mkdir(parents=True)
        blotches(rng).resize(size).save(folder / "0.png")
    flags = "--views 1 --steps 2 --backbone", tiny_model("dinov2")
    train("classifier", run, "--data", tmp_path / "catalogue", *flags)
    assert load_predictor(run).exported.config.image_fit == image_fit
