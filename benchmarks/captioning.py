"""Train the captioning recipe on public sets, and judge what `caption` writes.

python benchmarks/captioning.py scoring|agreement|small|pretrained|sentences|mixtures|clotho
python benchmarks/captioning.py pictures|pictures_decoder

`clotho` takes the folder that CLOTHO names, or else the 19 clips of the test data.
`pictures` needs UCM-Captions in the folder that UCM_CAPTIONS names, as for photographs.py. The
defaults for pictures were chosen on a part of its training pictures.
"""

import csv
import json
import os
import re
import shutil
import time
import zipfile
from collections import defaultdict
from itertools import permutations
from pathlib import Path

import numpy as np
from running import choose, command, data, print_row, train

from common.audio.files import decode_audio
from common.core.outputs import Outputs
from common.core.samples import Sound
from common.core.storage import write_file
from common.data.reading import Reading
from common.methods.captioning.commands import score_files
from common.methods.captioning.metrics import SENTENCE_MODEL, SentenceSimilarity

RATE, PART, OVERLAP = 16_000, 32_000, 4000
DCASE_2024 = {"bleu_1": 0.5948, "bleu_4": 0.1695, "rouge_l": 0.3927, "cider_d": 0.4619}
"""The scores that the challenge's baseline has published for Clotho's evaluation split."""
PHRASES = {
    "baby_cry": "a baby cries",
    "chainsaw": "a chainsaw runs",
    "clock_tick": "a clock ticks",
    "dog_bark": "a dog barks",
    "fire_crackling": "a fire crackles",
    "helicopter": "a helicopter flies",
    "person_sneeze": "someone sneezes",
    "rain": "rain falls",
    "rooster": "a rooster crows",
    "sea_waves": "waves break",
}


def captions(run: Path, source: Path) -> dict[str, str]:
    command("captioning", "caption", run, "--data", source, "--output", run / "captions.csv")
    with (run / "captions.csv").open(encoding="utf-8") as file:
        return {row["file_name"]: row["caption_predicted"] for row in csv.DictReader(file)}


def scoring() -> None:
    file, started = data("captions", "clotho_scored_candidates.csv"), time.monotonic()
    ours, seconds = score_files(file, file, Reading()).metrics, time.monotonic() - started
    published = json.loads(data("captions", "corpus_scores.json").read_text())
    print_row("Largest difference", "Seconds")
    print_row(f"{max(abs(ours[name] - published[name]) for name in published):.0e}", seconds)


def _class_names(*flags: str) -> None:
    """A clip's caption is its folder's name."""
    run, results = train("captioning", "esc10", "--data", data("esc10", "train.zip"), *flags)
    said = captions(run, data("esc10", "test.zip"))
    right = sum(text == name.split("/")[0].replace("_", " ") for name, text in said.items())
    print_row("Exactly right", "Seconds")
    print_row(right / len(said), results["seconds"])


def small() -> None:
    _class_names("--preset", "small")


def pretrained() -> None:
    _class_names(
        "--preset",
        "small",
        "--encoder",
        "openai/whisper-tiny",
        "--decoder",
        "distilbert/distilgpt2",
    )


def sentences() -> None:
    """Ten clips learned by heart. Then each file's name gets the next one's audio."""

    def plain(text: str) -> list[str]:
        return re.sub(r"[^\w\s]", "", text.lower()).split()

    folder = data("clotho_clips", "validation")
    with data("clotho_clips", "clotho_captions_validation.csv").open(encoding="utf-8") as file:
        own = {name: list(map(plain, texts)) for name, *texts in list(csv.reader(file))[1:]}
    run, results = train("captioning", "clotho-clips", "--data", folder, "--preset", "small")
    (swapped := run / "swapped").mkdir()
    names = list(own)
    for name, other in zip(names, [*names[1:], names[0]], strict=True):
        shutil.copy(folder / other, swapped / name)
    counts = [
        sum(plain(text) in own[name] for name, text in captions(run, source).items())
        for source in (folder, swapped)
    ]
    print_row("Own captions", "With swapped audio", "Seconds")
    print_row(*counts, results["seconds"])


def agreement() -> None:
    """How often a metric prefers the caption that most people did, in Clotho-Eval."""
    with data("captions", "clotho_preferences.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if float(row["votes"])]
    references = [[text for n, text in row.items() if "reference" in n and text] for row in rows]
    similarity = SentenceSimilarity(SENTENCE_MODEL)
    first, second = (
        similarity.each([r[side] for r in rows], references) for side in ("first", "second")
    )
    votes = np.sign([float(row["votes"]) for row in rows])
    print_row("Pairs", "Agreement of sentence_similarity")
    print_row(len(rows), float(np.mean(np.sign(np.subtract(first, second)) == votes)))


def _write_mixtures(split: str, count: int, orders: list[tuple[str, ...]], folder: Path) -> None:
    """Join real clips of a split in some of these orders, with a generated caption for each."""
    rng, clips = np.random.default_rng(0), defaultdict(list)
    with zipfile.ZipFile(data("esc10", f"{split}.zip")) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".ogg")):
            wave = decode_audio(archive.read(name), RATE)
            energy = np.cumsum(wave**2)
            start = int((energy[PART:] - energy[:-PART]).argmax())  # its loudest stretch
            clips[name.split("/")[0]].append(wave[start : start + PART])
    rows = []
    for number in range(count):
        order = orders[rng.integers(len(orders))]
        wave = np.zeros(len(order) * (PART - OVERLAP) + OVERLAP, np.float32)
        for turn, kind in enumerate(order):
            part = clips[kind][rng.integers(len(clips[kind]))]
            wave[turn * (PART - OVERLAP) :][:PART] += (
                part / np.abs(part).max() * rng.uniform(0.2, 0.5)
            )
        write_file(folder / f"{number}.wav", Sound(wave, RATE).render())
        rows.append((f"{number}.wav", " and then ".join(PHRASES[kind] for kind in order)))
    Outputs(overwrite=True).write_csv(folder / "metadata.csv", ("file_name", "caption"), rows)


def mixtures() -> None:
    """The test has only clips, and orders of sounds, that training has not heard."""
    folder, rng = Path("runs/mixtures"), np.random.default_rng(0)
    known: list[tuple[str, ...]] = []
    new: list[tuple[str, ...]] = []
    for size, repeats in ((2, 8), (3, 1)):  # as many pairs as triples
        for order in permutations(PHRASES, size):
            (new if rng.random() < 0.2 else known).extend([order] * repeats)
    _write_mixtures("train", 800, known, folder / "train")
    _write_mixtures("test", 200, new, folder / "test")
    files = "--data", folder / "train", "--test-data", folder / "test"
    print_row("Flags", "Whole sentence right", "CIDEr-D", "Seconds")
    for flags in ("", "--bridge-dropout 0.1 --no-consensus --beams 3", "--preset small"):
        _, results = train("captioning", "mixtures", *files, *flags.split())
        scores = results["test/exact_match"], results["test/cider_d"]
        print_row(flags or "None", *scores, results["seconds"])


def _on_ucm(title: str, *flags: object) -> Path:
    """All 210 test pictures are scored, as in the papers, though two are copies of training's."""
    folder = Path(os.environ["UCM_CAPTIONS"])
    files = "--data", folder / "train", "--test-data", folder / "test", "--no-group-related"
    run, results = train("captioning", "ucm", *files, *flags)
    print_row(title, results["test/cider_d"], results["test/bleu_4"], results["seconds"])
    return run


def pictures() -> None:
    print_row("Model", "CIDEr-D", "BLEU-4", "Seconds")
    run = _on_ucm("Lockstep")
    test = Path(os.environ["UCM_CAPTIONS"], "test")
    greedy = json.loads(command("captioning", "evaluate", run, "--data", test, "--beams", 1))
    print_row("With greedy search, as the export has", greedy["cider_d"], greedy["bleu_4"], "")


def pictures_decoder() -> None:
    print_row("Model", "CIDEr-D", "BLEU-4", "Seconds")
    flags = "--decoder", "distilbert/distilgpt2", "--no-freeze-decoder", "--steps", 250
    _on_ucm("A fine-tuned DistilGPT2, 250 steps", *flags)


def clotho() -> None:
    """Train on the development split or, where there is none, on the validation split."""
    folder = Path(os.environ.get("CLOTHO") or data("clotho_clips"))
    sources: list[object] = ["--data", folder]
    if not any(folder.glob("**/development")):
        sources = ["--data", folder / "validation", "--test-data", folder / "evaluation"]
    _, results = train("captioning", "clotho", *sources)
    print_row("System", "BLEU-1", "BLEU-4", "ROUGE-L", "CIDEr-D", "Seconds")
    print_row("Lockstep", *(results[f"test/{name}"] for name in DCASE_2024), results["seconds"])
    print_row("DCASE 2024 baseline, on all of Clotho", *DCASE_2024.values(), "")


if __name__ == "__main__":
    choose(
        scoring,
        agreement,
        small,
        pretrained,
        sentences,
        mixtures,
        pictures,
        pictures_decoder,
        clotho,
    )
