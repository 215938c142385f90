"""Convert sentences between unseen speakers, and have models that know nothing of ours judge them.

    python benchmarks/voice_trial.py [--preset small] [--run RUN]

Without --run it first trains with the defaults on LibriSpeech's train.zip and more.zip. Of each of
the six test speakers' ten recordings, the four nearest to 6.5 s are sources, three go to `convert`
as the target, and three to the judge alone. With one reference, it gets the shortest of its three.
"""

import io
import shutil
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import soundfile
import torch
import typer
from running import command, data, print_row, train
from transformers import logging
from voice_judges import WHISPER, Judges, equal_errors, packed, unit

from common.methods.vae.evaluation.judges import word_errors
from common.methods.vae.settings import WORD_JUDGE

WOMEN = {"367", "533", "1998"}


def lay_out(work: Path) -> list[str]:
    """Write sources/, given/, one/, enrolled/ and to/TARGET/, and return the speakers."""
    with zipfile.ZipFile(data("librispeech", "test.zip")) as archive:
        files = {n: archive.read(n) for n in sorted(archive.namelist()) if n.endswith(".flac")}
    seconds = {name: soundfile.info(io.BytesIO(own)).duration for name, own in files.items()}
    found = sorted({name.split("/")[0] for name in files}, key=int)
    women, men = ([own for own in found if (own in WOMEN) == flag] for flag in (True, False))
    speakers = [speaker for pair in zip(women, men, strict=True) for speaker in pair]

    def put(names: list[str], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            (folder / Path(name).name).write_bytes(files[name])

    for at, speaker in enumerate(speakers):
        own = [name for name in files if name.startswith(f"{speaker}/")]
        sources = sorted(sorted(own, key=lambda name: abs(seconds[name] - 6.5))[:4])
        rest = sorted((name for name in own if name not in sources), key=lambda n: -seconds[n])
        parts = {
            "sources": sources,
            "given": rest[::2],
            "one": rest[::2][-1:],
            "enrolled": rest[1::2],
        }
        for part, names in parts.items():
            put(names, work / part / speaker)
        for number, name in enumerate(sources):
            put([name], work / "to" / speakers[(at + 1 + number) % len(speakers)])
    return speakers


def judge(judges: Judges, work: Path, title: str, folder: str, speed: object = "") -> None:
    sources = {path.stem: path for path in work.glob("sources/*/*")}
    centroids = {
        own.name: unit(np.mean([judges.voice(path) for path in sorted(own.iterdir())], 0))
        for own in work.glob("enrolled/*")
    }
    real = [
        (judges.voice(path) @ centroid, path.parent.name == speaker)
        for path in sources.values()
        for speaker, centroid in centroids.items()
    ]
    same, other = (
        np.array([score for score, own in real if own == flag]) for flag in (True, False)
    )
    _, threshold = equal_errors(same, other)

    made, rates = sorted(work.glob(f"{folder}/*/*")), []
    for name in (WHISPER, WORD_JUDGE):
        wrong = words = 0
        for group in packed(made):
            said = [word for path in group for word in judges.words(name, sources[path.stem])]
            wrong, words = wrong + word_errors(said, judges.words(name, *group)), words + len(said)
        rates.append(f"{100 * wrong / words:.1f} %")
    scores = np.array([judges.voice(path) @ centroids[path.parent.name] for path in made])
    accepted = f"{(scores >= threshold).sum()} of {len(made)}"
    quality = f"{np.mean([judges.quality(path) for path in made]):.2f}"
    print_row(title, *rates, float(scores.mean()), accepted, quality, speed)


def main(
    preset: Annotated[str, typer.Option(help="What to train.")] = "auto",
    run: Annotated[Path | None, typer.Option(help="Judge this run instead of training.")] = None,
) -> None:
    logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        work = Path(name)
        if run is None:
            for part in ("train.zip", "more.zip"):
                shutil.unpack_archive(data("librispeech", part), work / "speech")
            run, results = train("vae", "voices", "--data", work / "speech", "--preset", preset)
            print(f"Trained {run} in {results['seconds']} s.")
        speakers, judges = lay_out(work), Judges()
        seconds = sum(soundfile.info(path).duration for path in work.glob("to/*/*"))
        titles = "Whisper's errors", "wav2vec2's", "Similarity", "Accepted", "Quality"
        print_row("", *titles, "Times real time, with six starts")
        judge(judges, work, "The sources, unchanged", "to")
        for title, part in (("Three references", "given"), ("One reference", "one")):
            started = time.monotonic()
            for speaker in speakers:
                flags = "--source", work / "to" / speaker, "--target", work / part / speaker
                command("vae", "convert", run, *flags, "--output", work / f"from-{part}" / speaker)
            speed = f"{seconds / (time.monotonic() - started):.1f}"
            judge(judges, work, title, f"from-{part}", speed)


if __name__ == "__main__":
    typer.run(main)
