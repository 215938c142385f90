"""The defaults on small sets of photographs, beside plain SigLIP 2 and the Hugging Face Trainer.

python benchmarks/photographs.py few_labels|catalogue|names|other_names
python benchmarks/photographs.py products|student|captions|trainer

`captions` needs UCM-Captions in the folder that UCM_CAPTIONS names: `train/` and `test/`, each with
its pictures and a captions.csv of `file,caption`.
"""

import json
import os
import re
import subprocess
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import patch_environment
from PIL import Image
from running import choose, command, data, print_row, train, zips
from torch import Tensor

from common.core.devices import default_device
from common.core.evaluation import Evaluator
from common.data.cache.features import FrozenFeatures
from common.data.reading import Reading
from common.embedding.examples import ClassReader
from common.methods.classifier.class_names import embed_classes, in_words
from common.vision.modality import ImageModality
from common.vision.settings import ImageSettings
from common.vision.text import text_columns_of

SIGLIP = "google/siglip2-base-patch16-224"
FINNISH = (
    "viljapelto", "metsä", "ruohokasvillisuus", "moottoritie", "teollisuusalue", "laidun",
    "monivuotinen viljelmä", "asuinalue", "joki", "meri tai järvi",
)  # fmt: skip
EVALUATOR = Evaluator(default_device(), 0)


def siglip(source: Path) -> tuple[Tensor, np.ndarray]:
    """Return the pretrained embeddings of pictures, framed as Lockstep frames them, and classes."""
    modality = ImageModality(ImageSettings(backbone=SIGLIP))
    columns = text_columns_of(modality.encoder)
    pictures = ClassReader(modality, Reading()).read_all(str(source))
    features = FrozenFeatures(modality.frozen_encoder(modality.encoder), pictures).gather(EVALUATOR)
    return F.normalize(features[:, columns]), np.array(pictures.labels)


def nearest_neighbour(gallery: Path, queries: Path) -> float:
    (known, labels), (new, truth) = siglip(gallery), siglip(queries)
    return float(np.mean(labels[(new @ known.T).argmax(1)] == truth))


def unpack(part: str, folder: Path, classes: slice = slice(None)) -> Path:
    """Unpack some classes of the groceries."""
    with zipfile.ZipFile(data("groceries", f"{part}.zip")) as archive:
        files = [name for name in archive.namelist() if name.endswith(".jpg")]
        taken = sorted({name.split("/")[0] for name in files})[classes]
        archive.extractall(folder, [name for name in files if name.split("/")[0] in taken])
    return folder


def few_labels() -> None:
    _, results = train("classifier", "eurosat-100", *zips("eurosat"))
    print_row("Test accuracy", "Seconds")
    print_row(results["test/accuracy"], results["seconds"])


def catalogue() -> None:
    """One studio picture of each grocery, tested on photographs from shops."""
    sources = data("groceries", "catalogue.zip"), data("groceries", "test.zip")
    _, results = train("classifier", "catalogue", "--data", sources[0], "--test-data", sources[1])
    print_row("Method", "Accuracy", "Calibration error")
    print_row("The defaults", results["test/accuracy"], results["test/calibration_error"])
    print_row("The nearest neighbour, by SigLIP 2", nearest_neighbour(*sources), "")


def names() -> None:
    """The groceries' names, and their training photographs as a pool without labels."""
    pool = Path("runs/grocery-pool")
    pool.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(sorted(unpack("train", Path("runs/groceries")).glob("*/*"))):
        (pool / f"{number}.jpg").write_bytes(file.read_bytes())
    test = data("groceries", "test.zip")
    embeddings, truth = siglip(test)
    classes = sorted(set(truth.tolist()))
    flags = "--data", pool, "--classes", ",".join(classes), "--test-data", test
    _, results = train("classifier", "names", *flags)
    print_row("Method", "Accuracy", "Calibration error")
    print_row("The defaults", results["test/accuracy"], results["test/calibration_error"])
    guesses = (embeddings @ embed_classes(SIGLIP, classes, {}, EVALUATOR).T).argmax(1)
    print_row("Zero-shot, by SigLIP 2", float(np.mean(np.array(classes)[guesses] == truth)), "")


def other_names() -> None:
    """EuroSAT with two labels of each class, under names that are true, foreign, empty or wrong."""
    folder = Path("runs/eurosat-20")
    with zipfile.ZipFile(data("eurosat", "train.zip")) as archive:
        files = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
        archive.extractall(folder, files[::5])
    classes = sorted(path.name for path in folder.iterdir())
    descriptions = {
        "The folders' names": classes,
        "In Finnish": FINNISH,
        "`c0` to `c9`": [f"c{number}" for number in range(len(classes))],
        "Shuffled": [*classes[3:], *classes[:3]],
    }
    flags = "--data", folder, *zips("eurosat")[2:], "--backbone", SIGLIP, "--views", 0
    print_row("Names", "Test accuracy")
    print_row("None", train("classifier", "unnamed", *flags, "--no-use-names")[1]["test/accuracy"])
    for title, texts in descriptions.items():
        lines = (f"{name}: {in_words(text)}" for name, text in zip(classes, texts, strict=True))
        _, results = train("classifier", "named", *flags, "--classes", ",".join(lines))
        print_row(title, results["test/accuracy"])


def products() -> None:
    """Retrieval learns every second product. The others' test photographs search for theirs."""
    folder = Path("runs/products")
    seen = unpack("train", folder / "seen/train", slice(0, None, 2))
    queries, *galleries = (
        unpack(part, folder / "new" / part, slice(1, None, 2))
        for part in ("test", "train", "catalogue")
    )
    run, _ = train("retrieval", "products", "--data", seen)
    evaluate = "retrieval", "evaluate", run, "--data", queries, "--gallery"
    ours = [json.loads(command(*evaluate, gallery))["recall_at_1"] for gallery in galleries]
    print_row("Model", "Among photographs", "Among studio pictures")
    print_row("Lockstep", *ours)
    print_row("Plain SigLIP 2", *(nearest_neighbour(gallery, queries) for gallery in galleries))


def student() -> None:
    """The groceries' default model teaches MobileNetV3."""
    teacher, taught = train("classifier", "groceries", *zips("groceries"))
    flags = {
        "The student": ("--teacher", teacher),
        "Its backbone's plain probe": ("--backbone", "mobilenet"),
    }
    runs = {
        title: train("classifier", "student", *zips("groceries"), *more)
        for title, more in flags.items()
    }
    print_row("Model", "Accuracy", "Milliseconds")
    for title, (run, results) in ({"The teacher": (teacher, taught)} | runs).items():
        line = ["lockstep", "export", str(run), "--output", f"{run}-onnx"]
        printed = subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout
        print_row(title, results["test/accuracy"], re.findall(r"(\S+) ms for one", printed)[0])


def captions() -> None:
    if "UCM_CAPTIONS" not in os.environ:
        raise SystemExit("Set UCM_CAPTIONS to the folder with train/ and test/.")
    folder = Path(os.environ["UCM_CAPTIONS"])
    flags = "--data", folder / "train", "--test-data", folder / "test"
    _, results = train("retrieval", "captions", *flags)
    print_row("Model", "Mean recall")
    print_row("Lockstep", results["test/mean_recall"])
    print_row("Plain SigLIP 2", results["untrained/test/mean_recall"])


def trainer() -> None:
    """Every fourth grocery. The Trainer fine-tunes SigLIP 2, and keeps its best test accuracy."""
    folders = [unpack(p, Path("runs/race", p), slice(0, None, 4)) for p in ("train", "test")]
    with tempfile.TemporaryDirectory() as cache, patch_environment(lockstep_cache=cache):
        _, results = train("classifier", "race", "--data", folders[0], "--test-data", folders[1])
    print_row("Method", "Test accuracy", "Seconds")
    print_row("Lockstep", results["test/accuracy"], results["seconds"])
    for epoch, (accuracy, seconds) in enumerate(fine_tuned_by_trainer(*folders), start=1):
        print_row(f"Trainer, epoch {epoch}", accuracy, seconds)


def fine_tuned_by_trainer(train_folder: Path, test_folder: Path) -> list[tuple[float, int]]:
    """Return each epoch's accuracy and seconds, which count only its own evaluation.

    The settings are those of transformers' guide to image classification. Its accumulation is left
    out, which would leave so small a set a dozen updates.
    """
    started = time.monotonic()
    import transformers

    classes = sorted(folder.name for folder in train_folder.iterdir())
    processor = transformers.AutoImageProcessor.from_pretrained(SIGLIP, backend="pil")
    transformers.set_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        SIGLIP, num_labels=len(classes)
    )
    rng = np.random.default_rng(0)

    def collate(files: list[Path]) -> dict[str, Tensor]:
        pictures = [Image.open(file).convert("RGB") for file in files]
        if model.training:
            pictures = [random_resized_crop(picture, rng) for picture in pictures]
        labels = torch.tensor([classes.index(file.parent.name) for file in files])
        return {**processor(pictures, return_tensors="pt"), "labels": labels}

    epochs: list[tuple[float, int]] = []
    earlier_evaluations = 0.0

    class Timer(transformers.TrainerCallback):
        def on_evaluate(self, *_: Any, **given: Any) -> None:
            nonlocal earlier_evaluations
            seconds = time.monotonic() - started - earlier_evaluations
            epochs.append((given["metrics"]["eval_accuracy"], round(seconds)))
            earlier_evaluations += given["metrics"]["eval_runtime"]

    arguments = transformers.TrainingArguments(
        "runs/race/trainer", learning_rate=5e-5, num_train_epochs=3, warmup_steps=0.1,
        per_device_train_batch_size=16, per_device_eval_batch_size=16, eval_strategy="epoch",
        save_strategy="no", remove_unused_columns=False, report_to="none",
    )  # fmt: skip
    transformers.Trainer(
        model,
        arguments,
        collate,
        train_dataset=sorted(train_folder.glob("*/*")),
        eval_dataset=sorted(test_folder.glob("*/*")),
        compute_metrics=lambda p: {
            "accuracy": float(np.mean(np.argmax(p.predictions, 1) == p.label_ids))
        },
        callbacks=[Timer()],
    ).train()
    return epochs


def random_resized_crop(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Crop as torchvision's RandomResizedCrop does by default."""
    area = rng.uniform(0.08, 1) * picture.width * picture.height
    aspect = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3)))
    width = min(picture.width, (area * aspect) ** 0.5)
    height = min(picture.height, (area / aspect) ** 0.5)
    left = rng.uniform(0, picture.width - width)
    top = rng.uniform(0, picture.height - height)
    return picture.crop((left, top, left + width, top + height))


if __name__ == "__main__":
    choose(few_labels, catalogue, names, other_names, products, student, captions, trainer)
