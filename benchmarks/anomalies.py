"""`--labels normal` beside the usual baselines, and how often `predict` reports drift.

python benchmarks/anomalies.py surfaces|sounds|series|pump|drift

`surfaces` needs KolektorSDD in the folder that KOLEKTOR_SDD names, and `pump` needs SKAB's data in
the one that SKAB names. KolektorSDD's commutators 11 to 25, ESC-10's training folds, and UCR sets
other than those of `series` influenced the design.
"""

import io
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageEnhance, ImageFilter
from running import call_here, choose, data, new_folder, print_row, train_here, unpacked
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

from common import load_predictor
from common.core.console import quietly
from common.data.cache.features import FrozenFeatures
from common.data.reading import Reading
from common.methods.classifier.drift import has_drifted, share_above
from recipes.classifier import recipe

UCR_SETS = "Adiac", "CricketX", "Earthquakes", "MedicalImages", "WordSynonyms"
MIN_NORMAL = 10
TRAINING_ROWS = 400
"""Of each of SKAB's files, by its own protocol."""
DRAWS = 200


def fit(*flags: object) -> Any:
    """Train in this process, and return the predictor."""
    return load_predictor(train_here(recipe, *flags)[0])


def surfaces() -> None:
    """The good pictures of commutators 1 to 10 train, and all of 26 to 50 test."""
    root = Path(os.environ["KOLEKTOR_SDD"])

    def pictures(numbers: range) -> dict[Path, bool]:
        files = (file for n in numbers for file in sorted(root.glob(f"kos{n:02}/*.jpg")))
        masks = {file: Image.open(file.with_name(f"{file.stem}_label.bmp")) for file in files}
        return {file: bool(np.asarray(mask).any()) for file, mask in masks.items()}

    learned = pictures(range(1, 11))
    good = [file for file, is_cracked in learned.items() if not is_cracked]
    cracked = [file for file, is_cracked in learned.items() if is_cracked]
    tested = pictures(range(26, 51))
    truth = np.array(list(tested.values()))
    print_row("Model", "AUROC", "Cracks found", "False alarms", "Seconds for a picture")
    for title, files in (("Lockstep", good), ("With four cracks among them", good + cracked[:4])):
        folder = new_folder()
        for file in files:
            shutil.copy(file, folder / f"{file.parent.name}-{file.name}")
        predictor = fit("--data", folder, "--labels", "normal", "--pattern", "{group}-*.jpg")
        started = time.monotonic()
        scores = predictor.anomaly_score(list(tested))
        seconds = (time.monotonic() - started) / len(tested)
        rates = [float((scores[rows] > 0).mean()) for rows in (truth, ~truth)]
        print_row(title, float(roc_auc_score(truth, scores)), *rates, seconds)
    scores, seconds = by_nearest_patch(good, list(tested))
    print_row("AnomalyDINO", float(roc_auc_score(truth, scores)), "", "", seconds)


@torch.no_grad()
def by_nearest_patch(normal: list[Path], tested: list[Path]) -> tuple[list[float], float]:
    """AnomalyDINO (Damm et al. 2025): DINOv2-small at a shorter edge of 448, and the worst 1 %."""
    from transformers import AutoImageProcessor, AutoModel

    network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    processor = AutoImageProcessor.from_pretrained(
        "facebook/dinov2-small", size={"shortest_edge": 448}, do_center_crop=False, backend="pil"
    )

    def patches(file: Path) -> torch.Tensor:
        pixels = processor(Image.open(file).convert("RGB"), return_tensors="pt").pixel_values
        return F.normalize(network(pixels).last_hidden_state[0, 1:])

    memory = torch.cat(list(map(patches, normal)))
    started = time.monotonic()
    scores = []
    for found in map(patches, tested):
        similarities = torch.stack([(found @ part.T).amax(1) for part in memory.split(8192)])
        scores.append(float((1 - similarities.amax(0)).topk(len(found) // 100).values.mean()))
    return scores, (time.monotonic() - started) / len(tested)


def baselines(normal: np.ndarray, tested: np.ndarray, truth: np.ndarray) -> list[float]:
    """Return the AUROC of the nearest neighbour, plain and standardised, and of a forest."""
    scaler = StandardScaler().fit(normal)
    scores = [
        NearestNeighbors(n_neighbors=1).fit(first).kneighbors(second)[0][:, 0]
        for first, second in ((normal, tested), map(scaler.transform, (normal, tested)))
    ]
    scores.append(
        -IsolationForest(n_estimators=300, random_state=0).fit(normal).score_samples(tested)
    )
    return [float(roc_auc_score(truth, score)) for score in scores]


def features_of(predictor: Any, inputs: Any) -> np.ndarray:
    """Return the frozen features that the model's prototypes are made of."""
    modality = predictor.modality
    parts = modality.read_inputs(inputs, predictor.reader_options(Reading()))
    encoder = modality.frozen_encoder(predictor.model.encoder, predictor.model.features, "plain")
    with quietly():
        found = [FrozenFeatures(encoder, part).gather(predictor.evaluator) for part in parts]
    return torch.cat(found).numpy()


HEADER = "Lockstep", "Its false alarms", "Nearest neighbour", "Standardised", "Isolation forest"


def sounds() -> None:
    """Each class of ESC-10 is the normal one in turn. The baselines get the same features."""
    learned = unpacked(data("esc10", "train.zip"))
    tested = sorted(unpacked(data("esc10", "test.zip")).glob("*/*"))
    rows = []
    for folder in sorted(path for path in learned.iterdir() if path.is_dir()):
        predictor = fit("--data", folder, "--labels", "normal")
        truth = np.array([file.parent.name != folder.name for file in tested])
        features = [features_of(predictor, files) for files in (sorted(folder.iterdir()), tested)]
        with torch.no_grad():
            scores = predictor.model.scores(torch.from_numpy(features[1])).numpy()
        own = roc_auc_score(truth, scores), (scores[~truth] > 0).mean()
        rows.append([*own, *baselines(features[0], features[1], truth)])
    print_row("Data", *HEADER)
    print_row("ESC-10", *np.mean(rows, axis=0).tolist())


def ucr(name: str) -> list[np.ndarray]:
    folder = unpacked(data("ucr", f"{name}.zip"))
    return [np.loadtxt(next(folder.rglob(f"*_{split}.tsv"))) for split in ("TRAIN", "TEST")]


def series() -> None:
    """Each class with ten series or more is the normal one in turn.

    Each baseline gets the raw series or the same features, whichever serves it better on the set.
    """
    print_row("Data", *HEADER)
    means = []
    for name in UCR_SETS:
        learned, tested = ucr(name)
        tested = tested[:: 1 + len(tested) // 400]
        classes, counts = np.unique(learned[:, 0], return_counts=True)
        rows = []
        for label in classes[counts >= MIN_NORMAL]:
            normal = learned[learned[:, 0] == label, 1:]
            truth = tested[:, 0] != label
            np.savez(file := new_folder() / "normal.npz", x=normal)
            predictor = fit("--data", file, "--labels", "normal")
            features = [features_of(predictor, values) for values in (normal, tested[:, 1:])]
            with torch.no_grad():
                scores = predictor.model.scores(torch.from_numpy(features[1])).numpy()
            own = roc_auc_score(truth, scores), (scores[~truth] > 0).mean()
            others = baselines(features[0], features[1], truth) + baselines(
                normal, tested[:, 1:], truth
            )
            rows.append([*own, *others])
        mean = np.mean(rows, axis=0)
        means.append([*mean[:2], *np.maximum(mean[2:5], mean[5:])])
        print_row(name, *map(float, means[-1]))
    print_row("Mean", *np.mean(means, axis=0).tolist())


def pump() -> None:
    """SKAB: each file's first 400 rows train, and every later row is judged by `detect`."""
    found = []
    for file in sorted(Path(os.environ["SKAB"]).glob("*/[0-9]*.csv")):
        table = pd.read_csv(file, sep=";")
        sensors = table.drop(columns=["anomaly", "changepoint"])
        folder = new_folder()
        sensors[:TRAINING_ROWS].to_csv(folder / "normal.csv", index=False)
        sensors[TRAINING_ROWS:].to_csv(folder / "later.csv", index=False)
        run, _ = train_here(recipe, "--data", folder / "normal.csv", "--labels", "normal")
        flags = "--data", folder / "later.csv", "--output", folder / "events.csv"
        call_here(recipe, "detect", run, *flags)
        times = pd.to_datetime(table.datetime[TRAINING_ROWS:])
        is_flagged = np.zeros(len(times), bool)
        for event in pd.read_csv(folder / "events.csv").itertuples():
            is_flagged |= times.between(event.start, event.end).to_numpy()
        found.append(np.stack([table.anomaly[TRAINING_ROWS:].to_numpy() > 0, is_flagged]))
    truth, is_flagged = np.concatenate(found, axis=1)
    f1 = 2 * (truth & is_flagged).sum() / (truth.sum() + is_flagged.sum())
    print_row("Model", "F1", "False alarms", "Missed")
    print_row("Lockstep", f1, is_flagged[~truth].mean(), 1 - is_flagged[truth].mean())
    print_row("Always an alarm", 2 * truth.sum() / (truth.sum() + len(truth)), 1.0, 0.0)


def blurred_and_dark(file: Path) -> bytes:
    picture = Image.open(file).convert("RGB")
    picture = picture.filter(ImageFilter.GaussianBlur(min(picture.size) / 64))
    ImageEnhance.Brightness(picture).enhance(0.5).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def report_drift(title: str, predictor: Any, inputs: Any, labels: list[str]) -> None:
    """Print whether all inputs raise the warning, and how often 50 of them do."""
    examples = predictor.modality.read_inputs(inputs, predictor.reader_options(Reading()))
    with quietly():
        outputs, scores = map(
            np.concatenate, zip(*map(predictor.answers_of, examples), strict=True)
        )
    accuracy = np.mean(np.array(predictor.classes)[outputs.argmax(1)] == labels)
    usual = predictor.usual_scores
    rng = np.random.default_rng(0)
    draws = [rng.permutation(scores)[:50] for _ in range(DRAWS)]
    often = np.mean([has_drifted(drawn, usual) for drawn in draws])
    verdict = "yes" if has_drifted(scores, usual) else "no"
    print_row(title, float(accuracy), share_above(scores, usual), verdict, float(often))


def drift() -> None:
    """Ordinary test sets, and the same with blurred and darkened pictures or noisy series."""
    print_row("Test set", "Accuracy", "Above a held-out score", "Warned", "Of 50 inputs")
    for name, step in (("eurosat", 4), ("cifar10", 10), ("esc10", 1), ("fsdd", 1)):
        folder = unpacked(data(name, "train.zip"))
        (folder / "metadata.csv").unlink(missing_ok=True)
        files = sorted(folder.glob("*/*"))
        for file in set(files) - set(files[:: 1 + len(files) // 500]):
            file.unlink()
        predictor = fit("--data", folder, "--effort", "quick", "--views", 0)
        files = sorted(unpacked(data(name, "test.zip")).glob("*/*"))
        files = files[:: 1 + len(files) // 300]
        labels = [file.parent.name for file in files]
        report_drift(name, predictor, files, labels)
        if step > 1:
            report_drift(f"{name}, blurred", predictor, list(map(blurred_and_dark, files)), labels)
    for file in sorted(data("ucr").glob("*.zip")):
        learned, tested = ucr(file.stem)
        tested = tested[:: 1 + len(tested) // 300]
        names = [[f"c{label:g}" for label in rows[:, 0]] for rows in (learned, tested)]
        np.savez(saved := new_folder() / "train.npz", x=learned[:, 1:], y=names[0])
        predictor = fit("--data", saved, "--network", "fixed")
        report_drift(file.stem, predictor, tested[:, 1:], names[1])


if __name__ == "__main__":
    choose(surfaces, sounds, series, pump, drift)
