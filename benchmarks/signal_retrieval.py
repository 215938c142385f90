"""Retrieval of unseen classes among sounds and series, beside the untrained features.

python benchmarks/signal_retrieval.py speakers|sounds|series

`speakers` needs LibriSpeech's dev-clean in the folder that DEV_CLEAN names, and Resemblyzer.
`sounds` needs ESC-50 in the folder that ESC_50 names, as one WAV of 40 clips for each class.
"""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from running import choose, data, print_row, train
from torch import Tensor

from common import load_predictor
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.data.reading import Reading
from common.methods.retrieval.metrics import Keys, retrieval_metrics
from common.methods.retrieval.search import keys_of
from common.models.linear_maps import mean_and_scale

HEADER = "Recall@1", "MAP@R"
UTTERANCES = 20
UTTERANCE_SECONDS = 3
UCR_SETS = "Adiac", "CricketX", "WordSynonyms"


def compare(name: str, seen: Path, unseen: Path) -> dict[str, list[float]]:
    """Train on one set. Return the figures on the other, and those of the features beneath."""
    run, results = train("retrieval", name, "--data", seen, "--test-data", unseen)
    predictor = load_predictor(run)
    examples = predictor.reader(Reading()).read(str(unseen))
    network = predictor.model.encoder
    encoder = predictor.modality.frozen_encoder(getattr(network, "fixed", network))
    features = FrozenFeatures(encoder, examples).gather(predictor.evaluator)
    mean, scale = mean_and_scale(features)
    return {
        "Lockstep": [results["test/recall_at_1"], results["test/map_at_r"]],
        "The untrained features": figures(examples, features),
        "Those, standardised": figures(examples, (features - mean) * scale),
    }


def figures(examples: ExampleSet, embeddings: Tensor) -> list[float]:
    metrics = retrieval_metrics(embeddings, keys_of(examples.labels, examples.families, ())).metrics
    return [metrics["recall_at_1"], metrics["map_at_r"]]


def speakers() -> None:
    """Every second speaker trains. A clip is the first three seconds of an utterance."""
    folder = Path("runs/speakers")
    shutil.rmtree(folder, ignore_errors=True)
    found = sorted(path for path in Path(os.environ["DEV_CLEAN"]).iterdir() if path.is_dir())
    for number, speaker in enumerate(found):
        target = folder / ("seen", "unseen")[number % 2] / speaker.name
        target.mkdir(parents=True)
        files = sorted(speaker.glob("*/*.flac"))
        for index in np.linspace(0, len(files) - 1, UTTERANCES).astype(int):
            wave, rate = soundfile.read(files[index])
            soundfile.write(target / files[index].name, wave[: UTTERANCE_SECONDS * rate], rate)
    print_row("Model", *HEADER)
    for title, row in compare("speakers", folder / "seen", folder / "unseen").items():
        print_row(title, *row)
    print_row("Resemblyzer", *by_resemblyzer(folder / "unseen"))


def by_resemblyzer(folder: Path) -> list[float]:
    from resemblyzer import VoiceEncoder, preprocess_wav

    encoder = VoiceEncoder("cpu", verbose=False)
    files = sorted(folder.glob("*/*"))
    vectors = np.stack([encoder.embed_utterance(preprocess_wav(file)) for file in files])
    labels = torch.tensor([int(file.parent.name) for file in files])
    apart = torch.arange(len(files))
    metrics = retrieval_metrics(torch.from_numpy(vectors), Keys(labels, apart, apart)).metrics
    return [metrics["recall_at_1"], metrics["map_at_r"]]


def sounds() -> None:
    """Every fifth class is unseen. Of the others, every second clip trains."""
    folder = Path("runs/esc50")
    shutil.rmtree(folder, ignore_errors=True)
    for number, file in enumerate(sorted(Path(os.environ["ESC_50"]).glob("*.wav"))):
        is_unseen = number % 5 == 2
        target = folder / ("seen", "unseen")[is_unseen] / file.stem
        target.mkdir(parents=True)
        wave, rate = soundfile.read(file)
        for index in range(0, 40, 1 if is_unseen else 2):
            soundfile.write(target / f"{index}.wav", wave[5 * rate * index :][: 5 * rate], rate)
    print_row("Model", *HEADER)
    for title, row in compare("esc50", folder / "seen", folder / "unseen").items():
        print_row(title, *row)


def series() -> None:
    """Every third class is unseen. It searches among its test series."""
    print_row("Set", "Model", *HEADER)
    for name in UCR_SETS:
        folder = Path("runs/ucr", name)
        zipfile.ZipFile(data("ucr", f"{name}.zip")).extractall(folder)
        for split, part, is_unseen in (("TRAIN", "seen", False), ("TEST", "unseen", True)):
            lines = (folder / f"{name}_{split}.tsv").read_text().splitlines(keepends=True)
            kept = (line for line in lines if (int(line.split()[0]) % 3 == 0) == is_unseen)
            (folder / f"{part}.tsv").write_text("".join(kept))
        for title, row in compare(name, folder / "seen.tsv", folder / "unseen.tsv").items():
            print_row(name, title, *row)


if __name__ == "__main__":
    choose(speakers, sounds, series)
