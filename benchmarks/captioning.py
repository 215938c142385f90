"""Train the captioning recipe on public sets, and judge what `caption` writes.

python benchmarks/captioning.py scoring|small|pretrained|sentences
"""

import csv
import json
import re
import shutil
import time
from pathlib import Path

from running import choose, command, data, print_row, train

from common.methods.captioning.scoring import score_files


def captions(run: Path, source: Path) -> dict[str, str]:
    command("captioning", "caption", run, "--data", source, "--output", run / "captions.csv")
    with (run / "captions.csv").open(encoding="utf-8") as file:
        return {row["file_name"]: row["caption_predicted"] for row in csv.DictReader(file)}


def scoring() -> None:
    file, started = data("captions", "clotho_scored_candidates.csv"), time.monotonic()
    ours, seconds = score_files(file, file).metrics, time.monotonic() - started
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
    _class_names()


def pretrained() -> None:
    _class_names("--encoder", "openai/whisper-tiny", "--decoder", "distilbert/distilgpt2")


def sentences() -> None:
    """Ten clips learned by heart. Then each file's name gets the next one's audio."""

    def plain(text: str) -> list[str]:
        return re.sub(r"[^\w\s]", "", text.lower()).split()

    folder = data("clotho_clips", "validation")
    with data("clotho_clips", "clotho_captions_validation.csv").open(encoding="utf-8") as file:
        own = {name: list(map(plain, texts)) for name, *texts in list(csv.reader(file))[1:]}
    run, results = train("captioning", "clotho-clips", "--data", folder)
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


if __name__ == "__main__":
    choose(scoring, small, pretrained, sentences)
