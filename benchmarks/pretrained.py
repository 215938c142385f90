"""The defaults on photographs and sounds, beside a probe on the same pretrained encoder.

python benchmarks/pretrained.py groceries|cifar10|eurosat|efforts|esc10|short_sounds
"""

import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import patch_environment
from running import choose, data, print_row, train, zips
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from common import load_model
from common.audio.encoders import PooledAudioEncoder
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.embedding.examples import ClassReader
from common.modalities import open_modality
from common.models.pretrained import pooled_layers
from common.vision.modality import ImageModality
from common.vision.settings import ImageSettings

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
ExampleSet = tuple[np.ndarray, np.ndarray]


@torch.no_grad()
def image_features(config: Any, *sources: Path, image_fit: Any = "backbone") -> list[ExampleSet]:
    """The untouched backbone's own output, at the size that the run chose."""
    settings = ImageSettings(
        backbone=config.backbone, image_size=config.image_size, image_fit=image_fit
    )
    modality = ImageModality(settings)
    encoder, found = modality.encoder.eval(), []
    for source in sources:
        images = ClassReader(modality, Reading()).read_all(str(source))
        pixels = modality.plain(images)
        found.append(
            (torch.cat([encoder(b) for b in pixels.split(16)]).numpy(), np.array(images.labels))
        )
    return found


@torch.no_grad()
def sound_features(config: Any, *sources: Path) -> list[ExampleSet]:
    """The mean and spread of every layer."""
    modality, found = open_modality(config), []
    pooled = modality.networks(None)[1].eval()
    assert isinstance(pooled, PooledAudioEncoder)
    for source in sources:
        (items,), rows = modality.read(str(source), ReaderOptions(Reading())).values(), []
        for at in range(len(items)):
            values = modality.batch(items.take([at]), None)["values"]
            states, _ = pooled.encoder.hidden_states(values, torch.ones(values.shape[:2]).bool())
            rows.append(torch.cat(list(pooled_layers(dict(enumerate(states))).values()), dim=1))
        found.append((torch.cat(rows).numpy(), np.array([next(iter(i.label)) for i in items])))
    return found


def classify(name: str, features: Callable[..., list[ExampleSet]]) -> None:
    run, results = train("classifier", name, *zips(name))
    print_row(name, "Test accuracy", "Seconds")
    print_row("Lockstep", results["test/accuracy"], results["seconds"])
    started = time.monotonic()
    known, new = features(load_model(run).exported.config, *zips(name)[1::2])
    seconds = time.monotonic() - started
    probes = {
        "Logistic regression": LogisticRegressionCV(Cs=5, cv=3, max_iter=5000),
        "Discriminant analysis": LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
    }
    for title, probe in probes.items():
        started = time.monotonic()
        score = make_pipeline(StandardScaler(), probe).fit(*known).score(*new)
        print_row(title, float(score), round(seconds + time.monotonic() - started))


def groceries() -> None:
    classify("groceries", image_features)


def cifar10() -> None:
    classify("cifar10", image_features)


def eurosat() -> None:
    _, results = train("classifier", "eurosat", "--data", all_of_eurosat(), *zips("eurosat")[2:])
    print_row("Test accuracy", "Seconds")
    print_row(results["test/accuracy"], results["seconds"])


def all_of_eurosat() -> Path:
    """Sort the pool into the training images' folders, by its withheld labels."""
    folder = Path("runs/eurosat")
    zipfile.ZipFile(data("eurosat", "train.zip")).extractall(folder)
    with zipfile.ZipFile(data("eurosat", "unlabelled.zip")) as archive:
        for line in data("eurosat", "withheld_labels.csv").read_text().splitlines()[1:]:
            name, label = line.split(",")
            archive.extract(name, folder / label)
    return folder


def efforts() -> None:
    """On sets so small that `best` ends on a CPU. EuroSAT is tested on every fifth image."""
    folder = Path("runs/eurosat-test")
    with zipfile.ZipFile(data("eurosat", "test.zip")) as archive:
        archive.extractall(folder, sorted(n for n in archive.namelist() if n.endswith(".jpg"))[::5])
    sources = (
        ["--data", data("eurosat", "train.zip"), "--test-data", folder],
        ["--data", data("ucr", "MedicalImages.zip")],
    )
    print_row(
        "`--effort`", "EuroSAT, 100 labels", "Seconds", "MedicalImages, 381 series", "Seconds"
    )
    for effort in ("quick", "standard", "best"):
        cells = []
        for number, flags in enumerate(sources):
            with tempfile.TemporaryDirectory() as cache, patch_environment(lockstep_cache=cache):
                _, results = train("classifier", f"{effort}-{number}", *flags, "--effort", effort)
            cells += [results["test/accuracy"], results["seconds"]]
        print_row(f"`{effort}`", *cells)


def esc10() -> None:
    classify("esc10", sound_features)


def short_sounds() -> None:
    """Spoken digits: one speaker's first ten of each train, and the others' test split tests."""
    folder = Path("runs/digits")
    for part in ("train", "test"):
        with zipfile.ZipFile(data("fsdd", f"{part}.zip")) as archive:
            rows = ["file,label,caption"]
            for name in (name for name in archive.namelist() if name.endswith(".wav")):
                digit, speaker, take = Path(name).stem.split("_")
                if (
                    (speaker == "george" and int(take) < 15)
                    if part == "train"
                    else speaker != "george"
                ):
                    archive.extract(name, folder / part)
                    rows.append(f"{name},{digit},{DIGITS[int(digit)]}")
        (folder / part / "labels.csv").write_text("\n".join(rows))
    sources = "--data", folder / "train", "--test-data", folder / "test"
    print_row("`--pad-seconds`", "Classifier's accuracy", "Captioner's ROUGE-L")
    for seconds in (0, 3):
        _, classified = train("classifier", "digits", *sources, "--pad-seconds", seconds)
        _, captioned = train("captioning", "spoken", *sources, "--pad-seconds", seconds)
        print_row(seconds, classified["test/accuracy"], captioned["test/rouge_l"])


if __name__ == "__main__":
    choose(groceries, cifar10, eurosat, efforts, esc10, short_sounds)
