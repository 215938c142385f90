"""The commands around the classifier, on public sets.

python benchmarks/loop.py audit|wrong_labels|suggest|field|activities
python benchmarks/loop.py unknown|unknown_series

`audit` needs cleanlab, of the extra `bench`.
"""

import csv
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from running import (
    call_here,
    choose,
    command,
    data,
    new_folder,
    print_row,
    train,
    train_here,
    unpacked,
    zips,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.preprocessing import StandardScaler

from common import load_predictor
from common.data.reading import training_reading
from common.methods.classifier.audit import VIEWS
from common.methods.classifier.auto import with_frozen_encoder
from common.methods.classifier.model import ProbeEncoder
from common.methods.classifier.splitting import read_labelled
from common.modalities import open_modality
from recipes.classifier import recipe

FROZEN = "--effort", "quick", "--freeze-backbone", "--views", 0
LABELLERS = [f"labeller_{number}" for number in (1, 2, 3)]
ROUNDS = (30, 35, 35)
RATE, FIELD_SECONDS, HISS = 16_000, 600, 10 ** (-55 / 20)
ACTIVITIES = {"walking", "walking_upstairs", "walking_downstairs", "sitting", "standing", "laying"}


def fit(*flags: object) -> tuple[Path, dict[str, Any]]:
    return train_here(recipe, *flags)


def call(*words: object) -> None:
    call_here(recipe, *words)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def new_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    with (path := new_folder() / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def cifar10n(*columns: str) -> list[object]:
    """Return the flags for CIFAR-10 with these labellers' labels, or with their majority."""
    votes = read_rows(data("cifar10n", "votes.csv"))
    pictures = data("cifar10", "train.zip")
    for row in votes:
        row["majority"] = Counter(row[name] for name in LABELLERS).most_common(1)[0][0]
    header = ["file_name", *(columns if len(columns) > 1 else ["label"])]
    table = new_table(header, ([row[name] for name in ("file_name", *columns)] for row in votes))
    return ["--data", pictures, "--table", table]


def audit() -> None:
    from cleanlab.rank import get_label_quality_scores

    flags, output = cifar10n("labeller_1"), new_folder()
    call("audit", *flags, "--output", output)
    rows = read_rows(output / "labels.csv")
    ours = np.array([not row["name"].startswith(f"{row['label']}/") for row in rows])
    print_row("Ranked by", "Real errors among the first k")
    print_row("`audit`", float(ours[: ours.sum()].mean()))

    config = with_frozen_encoder(recipe.parse(list(map(str, flags))))
    modality = open_modality(config)
    items = read_labelled(config, modality, training_reading(config))[0]["train"]
    views = VIEWS if modality.has_noisy_features else 0
    features = StandardScaler().fit_transform(ProbeEncoder(config, modality, items)(items, views))
    given = [next(iter(item.label)) for item in items]
    is_wrong = np.array([not i.name.startswith(f"{g}/") for i, g in zip(items, given, strict=True)])
    labels = np.unique(given, return_inverse=True)[1]
    grid = {"C": [1e-4, 3e-4, 1e-3, 3e-3]}
    search = GridSearchCV(LogisticRegression(max_iter=200), grid, scoring="neg_log_loss", cv=2)
    probe = search.fit(features, labels).best_estimator_
    chances = cross_val_predict(probe, features, labels, cv=10, method="predict_proba")
    for method in ("self_confidence", "normalized_margin"):
        order = np.argsort(get_label_quality_scores(labels, chances, method=method))
        print_row(f"cleanlab, `{method}`", float(is_wrong[order[: is_wrong.sum()]].mean()))


def wrong_labels() -> None:
    cases = {
        "The original labels": zips("cifar10")[:2],
        "The first labeller's": cifar10n("labeller_1"),
        "The same, `--no-doubt-labels`": [*cifar10n("labeller_1"), "--no-doubt-labels"],
        "The majority of three": cifar10n("majority"),
        "The three votes": cifar10n(*LABELLERS),
    }
    print_row("Trained on", "Accuracy", "Log loss")
    for title, flags in cases.items():
        _, results = fit(*flags, *zips("cifar10")[2:], *FROZEN)
        print_row(title, results["test/accuracy"], results["test/kl"])


def suggest() -> None:
    pool = data("eurosat", "unlabelled.zip")
    answers = {
        r["file_name"]: r["label"] for r in read_rows(data("eurosat", "withheld_labels.csv"))
    }

    def learn(names: Iterable[str]) -> tuple[Path, float]:
        folder = new_folder()
        with zipfile.ZipFile(pool) as archive:
            for name in names:
                archive.extract(name, folder / answers[name])
        run, results = fit("--data", folder, *zips("eurosat")[2:])
        return run, results["test/accuracy"]

    found = []
    for seed in range(5):
        names, runs, scores = list[str](), list[Path](), list[float]()
        for count in ROUNDS:
            output = new_folder() / "next.csv"
            flags = "--data", pool, "--count", count, "--seed", seed, "--output", output
            call("suggest", *runs[-1:], *flags)
            names += [row["name"] for row in read_rows(output)]
            run, score = learn(names)
            runs, scores = [*runs, run], [*scores, score]
        drawn = np.random.default_rng(seed).permutation(list(answers)).tolist()
        found.append([scores[0], learn(drawn[:30])[1], scores[-1], learn(drawn[:100])[1]])
    means = np.mean(found, axis=0).tolist()
    print_row("Labels", "`suggest`", "At random")
    print_row(30, *means[:2])
    print_row(100, *means[2:])


def tell_apart(title: str, run: Path, known: Any, *others: Any) -> None:
    predictor = load_predictor(run)
    novelty = [predictor.novelty(own, force=True) for own in (known, *others)]
    doubt = [-predictor.predict_proba(own, force=True).max(1) for own in (known, *others)]
    areas = [
        float(roc_auc_score([0] * len(own[0]) + [1] * len(own[at]), np.r_[own[0], own[at]]))
        for at in (1, 2)
        for own in (novelty, doubt)
    ]
    print_row(title, float((novelty[0] > 0).mean()), *areas)


def unknown() -> None:
    """Every third class is left out of training."""
    print_row("Data", "Known, flagged", "Left out", "By probability", "Other set", "By probability")
    for name, other in (("eurosat", "cifar10"), ("esc10", "fsdd")):
        parts = (name, "train.zip"), (name, "test.zip"), (other, "test.zip")
        learned, tested, strange = (unpacked(data(*part)) for part in parts)
        (learned / "metadata.csv").unlink(missing_ok=True)
        left_out = sorted(own.name for own in learned.iterdir() if own.is_dir())[::3]
        for file in (file for own in left_out for file in (learned / own).iterdir()):
            file.unlink()
        files = sorted(tested.glob("*/*"))
        files, others = files[:: 1 + len(files) // 400], sorted(strange.glob("*/*"))
        known, new = (
            [f for f in files if (f.parent.name in left_out) == is_new] for is_new in (0, 1)
        )
        run, _ = fit("--data", learned, "--views", 0)
        tell_apart(name, run, known, new, others[:: len(others) // 100])


def unknown_series() -> None:
    """The same for series. Their score was chosen with another third of the classes left out."""
    print_row("Data", "Known, flagged", "Left out", "By probability", "Other set", "By probability")
    for name, other in (("CricketX", "Car"), ("WordSynonyms", "Ham"), ("Adiac", "Strawberry")):
        rows, tested_rows, strange_rows = (
            np.loadtxt(next(unpacked(data("ucr", f"{own}.zip")).rglob(f"*_{split}.tsv")))
            for own, split in ((name, "TRAIN"), (name, "TEST"), (other, "TEST"))
        )
        classes = np.unique(rows[:, 0])[::3]
        rows, is_new = rows[~np.isin(rows[:, 0], classes)], np.isin(tested_rows[:, 0], classes)
        np.savez(file := new_folder() / "a.npz", x=rows[:, 1:], y=[f"c{y:g}" for y in rows[:, 0]])
        series = (
            tested_rows[~is_new, 1:],
            tested_rows[is_new, 1:],
            strange_rows[:, 1 : len(rows[0])],
        )
        tell_apart(name, fit("--data", file, "--effort", "quick")[0], *series)


def field() -> None:
    """ESC-10's test clips, spread over generated hiss. An event is a clip without silent ends."""
    run, _ = fit(*zips("esc10")[:2])
    rng, clips = np.random.default_rng(0), sorted(unpacked(data("esc10", "test.zip")).glob("*/*"))
    print_row("Clips", "Events found", "Event F1", "Events in the hiss")
    for half in np.split(rng.permutation(len(clips)), 2):
        wave, truth = rng.normal(0, HISS, FIELD_SECONDS * RATE), []
        for slot, at in enumerate(half):
            sound = soundfile.read(clips[at])[0]
            start = int((slot * FIELD_SECONDS / len(half) + rng.uniform(1, 6)) * RATE)
            wave[start : start + len(sound)] += sound
            first, last = start + np.flatnonzero(np.abs(sound) > 4 * HISS)[[0, -1]]
            truth.append((clips[at].parent.name, first / RATE, last / RATE))
        soundfile.write(file := new_folder() / "field.wav", wave.clip(-1, 1), RATE)
        call("detect", run, "--data", file, "--output", file.with_suffix(".csv"))
        found = events_of(read_rows(file.with_suffix(".csv")))
        strays = sum(all(overlap(own, true) == 0 for true in truth) for own in found)
        print_row(len(truth), len(found), 2 * hits(found, truth, 0.5) / len(found + truth), strays)


Event = tuple[str, float, float]


def events_of(rows: Iterable[dict[str, str]]) -> list[Event]:
    return [
        (row["label"], float(row["start"]), float(row["end"]))
        for row in rows
        if row["label"] != "unknown"
    ]


def overlap(one: Event, other: Event) -> float:
    shared = max(0, min(one[2], other[2]) - max(one[1], other[1]))
    return shared / (max(one[2], other[2]) - min(one[1], other[1]))


def hits(found: Sequence[Event], truth: Sequence[Event], least: float) -> int:
    return sum(any(e[0] == true[0] and overlap(e, true) > least for e in found) for true in truth)


def activities() -> None:
    """HAPT's six activities, where an event counts at half overlap."""
    tested = unpacked(data("hapt", "test.zip"))
    print_row("Flags", "Events found", "True", "Event F1")
    for flags in ([], ["--background"]):
        run, _ = train("classifier", "hapt", *zips("hapt"), "--window", 128, "--stride", 64, *flags)
        command("classifier", "detect", run, "--data", tested, "--output", run / "events.csv")
        rows, counts = read_rows(run / "events.csv"), np.zeros(3, int)
        for file in tested.rglob("*.csv"):
            own = [row for row in rows if Path(row["name"]).stem == file.stem]
            found, truth = (
                [event for event in events if event[0].lower() in ACTIVITIES]
                for events in (events_of(own), labelled_stretches(file))
            )
            counts += len(found), len(truth), hits(found, truth, 0.5)
        print_row(" ".join(flags) or "None", *counts[:2], float(2 * counts[2] / counts[:2].sum()))


def labelled_stretches(file: Path) -> list[Event]:
    events: list[Event] = []
    for row in read_rows(file):
        is_same = bool(events) and events[-1][0] == row["activity"]
        start = events.pop()[1] if is_same else float(row["time"])
        events.append((row["activity"], start, float(row["time"])))
    return events


if __name__ == "__main__":
    choose(audit, wrong_labels, suggest, unknown, unknown_series, field, activities)
