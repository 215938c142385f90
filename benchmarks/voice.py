"""Voice conversion between speakers that training never saw, after kNN-VC (Baas et al. 2023).

    python benchmarks/voice.py target_speech|training_speech|exported|paper|full_band|speed|memory

LIBRISPEECH names the folder `dev-clean`, and RAVDESS the one with `Actor_01`. VOICE_RUN names a run
of the defaults on the test data's 53 minutes of LibriSpeech, and is otherwise trained.

The speakers are the ten of dev-clean that have a chapter of seven minutes. Only that chapter is
used, so the converter and the judge hear one session. Of its recordings, the four nearest to 6.5 s
are sources, each for another target. The next five go to the judge, and the rest to `convert`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import torch
from running import ROOT, choose, command, data, peak_megabytes, print_row, train
from scipy.signal import welch
from transformers import logging
from voice_judges import RATE, WHISPER, Judges, equal_errors, packed, read, unit

from common import load_predictor
from common.methods.vae.evaluation.judges import word_errors

SPEAKERS = ("422", "1919", "3170", "3853", "777", "3576", "3000", "3081", "2078", "2086")
SOURCES, ENROLLED = 4, 5
SCRATCH = tempfile.TemporaryDirectory()
TITLES = "Word errors", "Equal error rate", "Similarity", "DNSMOS"


class Speaker(NamedTuple):
    sources: list[Path]
    enrolled: list[Path]
    given: list[Path]

    def reference(self, seconds: float) -> list[tuple[np.ndarray, int]]:
        """The first so many seconds of what `convert` may hear."""
        waves, left = [], round(seconds * RATE)
        for path in self.given:
            if left > 0:
                waves.append((read(path)[:left], RATE))
                left -= len(waves[-1][0])
        assert not left
        return waves


@cache
def speaker(name: str) -> Speaker:
    chapters = Path(os.environ["LIBRISPEECH"], name).glob("[0-9]*")
    seconds = [{f: soundfile.info(f).duration for f in sorted(c.glob("*.flac"))} for c in chapters]
    longest = max(seconds, key=lambda own: sum(own.values()))
    files = sorted(longest, key=lambda file: abs(longest[file] - 6.5))
    return Speaker(files[:SOURCES], files[SOURCES:][:ENROLLED], sorted(files[SOURCES + ENROLLED :]))


def sources_for(target: str, speakers: Sequence[str] = SPEAKERS) -> list[Path]:
    at = speakers.index(target)
    return [speaker(speakers[at - 1 - turn]).sources[turn] for turn in range(SOURCES)]


def transcript(name: str) -> str:
    chapter = name.rpartition("-")[0]
    file = Path(os.environ["LIBRISPEECH"], *chapter.split("-"), f"{chapter}.trans.txt")
    return dict(line.split(" ", 1) for line in file.read_text().splitlines())[name]


judges = cache(Judges)


def judged(made: dict[str, list[Path]]) -> list[object]:
    """Return the `TITLES` of the recordings that should be each speaker's.

    As in kNN-VC, the verifier must tell them from as many real ones, each held against one other
    real recording. So the best equal error rate is 50 %.
    """
    judge, wrong, words = judges(), 0, 0
    fake, real, similarities = [], [], []
    for name, paths in made.items():
        for group in packed(paths):
            text = " ".join(transcript(path.stem) for path in group)
            said = judge.processor.tokenizer.normalize(text).split()
            wrong, words = (
                wrong + word_errors(said, judge.words(WHISPER, *group)),
                words + len(said),
            )
        enrolled = np.stack([judge.voice(path) for path in speaker(name).enrolled])
        ours = np.stack([judge.voice(path) for path in paths])
        fake.append(ours @ enrolled.T)
        real.append(np.stack([judge.voice(path) for path in speaker(name).sources]) @ enrolled.T)
        similarities.append(ours @ unit(enrolled.mean(0)))
    rate, _ = equal_errors(np.ravel(real), np.ravel(fake))
    quality = np.mean([judge.quality(path) for paths in made.values() for path in paths])
    return [
        f"{100 * wrong / words:.1f} %",
        f"{100 * rate:.1f} %",
        float(np.mean(similarities)),
        f"{quality:.2f}",
    ]


def converted(run: Path, seconds: float, speakers: Sequence[str] = SPEAKERS) -> list[object]:
    predictor, folder, made = load_predictor(run), scratch(), {}
    for name in speakers:
        voice = predictor.prepare(speaker(name).reference(seconds))
        (folder / name).mkdir()
        made[name] = [folder / name / f"{path.stem}.wav" for path in sources_for(name, speakers)]
        for source, path in zip(sources_for(name, speakers), made[name], strict=True):
            soundfile.write(path, *predictor.convert(source, voice))
    return judged(made)


def scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def trained(name: str, every: int = 1, *flags: object) -> Path:
    """Train on every so-manieth speaker of the test data's LibriSpeech."""
    folder = scratch()
    for part in ("train.zip", "more.zip"):
        shutil.unpack_archive(data("librispeech", part), folder)
    for at, voice in enumerate(sorted(folder.glob("[0-9]*"))):
        if at % every:
            shutil.rmtree(voice)
    judges_off = "--word-judge", "off", "--speaker-judge", "off"
    return train("vae", name, "--data", folder, *judges_off, *flags)[0]


@cache
def usual_run() -> Path:
    return Path(os.environ.get("VOICE_RUN") or trained("voices"))


def target_speech() -> None:
    print_row("Of the target", *TITLES)
    print_row("Real speech", *judged({name: speaker(name).sources for name in SPEAKERS}))
    for title, seconds in (("10 s", 10), ("1 min", 60), ("2 min", 120), ("5 min", 300)):
        print_row(title, *converted(usual_run(), seconds))


def training_speech() -> None:
    print_row("Speakers in training", *TITLES)
    for every in (25, 5):
        print_row(len(range(0, 251, every)), *converted(trained(f"voices-{every}", every), 10))
    print_row(251, *converted(usual_run(), 10))


@cache
def exported_script() -> list[object]:
    folder = scratch()
    subprocess.run(["lockstep", "export", usual_run(), "--output", folder], check=True)
    return [sys.executable, folder / "predict.py"]


def exported() -> None:
    folder, made = scratch(), {}
    for name in SPEAKERS:
        flags: list[object] = ["--output", folder / name]
        for at, (wave, rate) in enumerate(speaker(name).reference(10)):
            soundfile.write(folder / f"{name}-{at}.wav", wave, rate)
            flags += ["--target", folder / f"{name}-{at}.wav"]
        flags += [word for path in sources_for(name) for word in ("--source", path)]
        subprocess.run(list(map(str, [*exported_script(), *flags])), check=True)
        made[name] = [folder / name / f"{path.stem}.wav" for path in sources_for(name)]
    print_row("With 10 s of the target", *TITLES)
    print_row("The export", *judged(made))


def paper() -> None:
    """A thousandth of the published examples. PAPER_RUN may name such a run."""
    flags = "--preset", "paper", "--batch-size", 16, "--steps", 1500, "--annealing-steps", 1500
    run = os.environ.get("PAPER_RUN") or trained("paper", 1, *flags, "--eval-every", 500)
    print_row("With 10 s of the target", *TITLES)
    print_row("`paper`", *converted(Path(run), 10))


def high_spectrum(waves: Sequence[tuple[np.ndarray, int]]) -> np.ndarray:
    """Decibels in each kilohertz from 8 to 16, below the whole, with every wave equally loud."""
    spectra = [welch(wave / wave.std(), rate, nperseg=rate // 50)[1] for wave, rate in waves]
    power = np.mean(spectra, 0)
    return 10 * np.log10(power[160:320].reshape(8, -1).sum(1) / power.sum() + 1e-14)


def full_band() -> None:
    """Each actor's voice is given by one sentence, and judged on the other, said by the next."""
    predictor = load_predictor(usual_run())
    actors = sorted(Path(os.environ["RAVDESS"]).glob("Actor_*"))

    def recordings(actor: Path, sentence: int) -> list[tuple[np.ndarray, int]]:
        files = sorted(actor.glob(f"03-01-0[12]-0?-0{sentence}-*.wav"))  # neutral and calm
        found = (soundfile.read(file, dtype="float32", always_2d=True) for file in files)
        return [(wave.mean(1), rate) for wave, rate in found]

    errors: dict[str, list[np.ndarray]] = {"The sources": [], "Converted": [], "The references": []}
    for target, source in zip(actors, [*actors[1:], actors[0]], strict=True):
        given, sources = recordings(target, 1), recordings(source, 2)
        voice, wanted = predictor.prepare(given), high_spectrum(recordings(target, 2))
        made = [predictor.convert(own, voice) for own in sources]
        for title, waves in zip(errors, (sources, made, given), strict=True):
            errors[title].append(np.abs(high_spectrum(waves) - wanted))
    print_row("Recordings", "Mean distance (dB)", "The worst actor's", "Bands within 6 dB")
    for title, own in errors.items():
        each = np.array(own)
        print_row(
            title, f"{each.mean():.1f}", f"{each.mean(1).max():.1f}", f"{(each <= 6).mean():.0%}"
        )


def long_conversions(*minutes: int) -> Iterator[tuple[str, list[float], list[int]]]:
    """Yield each way's seconds and megabytes, for sources at 44.1 kHz and a prepared target."""
    folder = scratch()
    source, voice = folder / "source.wav", folder / "target.voice"
    target = "--target", Path(os.environ["RAVDESS"], "Actor_02"), "--output", voice
    command("vae", "prepare", usual_run(), *target)
    minute = np.concatenate([wave for wave, _ in speaker(SPEAKERS[0]).reference(60)])
    files = "--source", source, "--target", voice, "--output", folder / "new.wav"
    in_torch = [sys.executable, ROOT / "recipes/vae.py", "convert", usual_run()]
    for title, line in (("`convert`", in_torch), ("The export", exported_script())):
        seconds, megabytes = [], []
        for count in minutes:
            with soundfile.SoundFile(source, "w", 44_100, 1) as file:
                for _ in range(count):
                    file.write(soxr.resample(minute, RATE, 44_100))
            started = time.monotonic()
            megabytes.append(peak_megabytes(*line, *files))
            seconds.append(time.monotonic() - started)
        yield title, seconds, megabytes


def speed() -> None:
    print_row("Way", "Seconds for a second of speech")
    for title, (short, long), _ in long_conversions(1, 6):
        print_row(title, (long - short) / 300)


def memory() -> None:
    print_row("Way", "MB for 2 minutes", "For an hour")
    for title, _, megabytes in long_conversions(2, 60):
        print_row(title, *megabytes)


if __name__ == "__main__":
    logging.set_verbosity_error()
    with torch.no_grad(), SCRATCH:
        choose(target_speech, training_speech, exported, paper, full_band, speed, memory)
