"""Train on real speech with the defaults, convert the test split, and judge the written WAVs.

    python benchmarks/voice_conversion.py fsdd
    python benchmarks/voice_conversion.py librispeech

The judges share no code with the recipe: they have their own features, and hear real recordings
only. LOCKSTEP_TEST_DATA names the folder with the data sets.
"""

import json
import os
import subprocess
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import soundfile
import soxr
import typer
from scipy.fft import dct
from scipy.signal import stft
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from common import load_predictor
from recipes import vae


def cepstra(path: Path, rate: int) -> np.ndarray:
    """20 MFCCs from 40 bands, every 10 ms over 32 ms."""
    wave, own_rate = soundfile.read(path)
    size = rate * 32 // 1000
    hertz, _, spectrum = stft(
        soxr.resample(wave, own_rate, rate), rate, nperseg=size, noverlap=size - rate // 100
    )
    mel = 2595 * np.log10(1 + hertz / 700)
    edges = np.linspace(mel[1], mel[-1] * 0.98, 42)
    bands = np.stack([np.interp(mel, edges[at : at + 3], (0, 1, 0)) for at in range(40)])
    return dct(np.log(bands @ np.abs(spectrum) ** 2 + 1e-11).T, norm="ortho")[:, :20]


def voice_features(frames: np.ndarray) -> np.ndarray:
    return np.r_[frames.mean(axis=0), frames.std(axis=0)]


def word_features(frames: np.ndarray) -> np.ndarray:
    quarters = [part.mean(axis=0) for part in np.array_split(frames[:, :13], 4)]
    return np.concatenate([*quarters, frames[:, :13].std(axis=0)])


def speaker(path: Path) -> str:
    return path.parent.name


def digit(path: Path) -> str:
    return path.name[0]


def unpacked(archive: Path, folder: Path) -> list[Path]:
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
    return sorted(path for path in folder.rglob("*") if path.suffix in (".wav", ".flac"))


def main(
    corpus: Literal["fsdd", "librispeech"],
    run: Annotated[Path | None, typer.Option(help="Judge this run instead of training.")] = None,
) -> None:
    data = Path(os.environ["LOCKSTEP_TEST_DATA"], corpus)
    report: dict[str, Any] = {}
    if run is None:
        run, started = Path("runs", f"{corpus}-{time.strftime('%Y%m%d-%H%M%S')}"), time.monotonic()
        flags = ["--data", str(data / "train.zip"), "--output", str(run)]
        subprocess.run(["accelerate", "launch", vae.__file__, *flags], check=True)
        report["training_seconds"] = round(time.monotonic() - started)

    with tempfile.TemporaryDirectory() as name:
        scratch, rng = Path(name), np.random.default_rng(0)
        clips = unpacked(data / "test.zip", scratch / "test")
        if corpus == "fsdd":
            known, rate = unpacked(data / "train.zip", scratch / "train"), 8000
        else:  # its test speakers are unseen, so half of their recordings teach the judge
            known, clips, rate = clips[::2], clips[1::2], 16_000

        predictor = load_predictor(run)
        trials: list[tuple[Path, Path, Path]] = []
        for source in clips * (1 if corpus == "fsdd" else 5):
            others = [clip for clip in clips if speaker(clip) != speaker(source)]
            others = [clip for clip in others if corpus != "fsdd" or digit(clip) != digit(source)]
            target, output = others[rng.integers(len(others))], scratch / f"{len(trials)}.wav"
            soundfile.write(output, *predictor.convert(source, target))
            trials.append((source, target, output))
        sources, targets, outputs = zip(*trials, strict=True)
        frames = {path: cepstra(path, rate) for path in (*known, *clips, *outputs)}

    questions = [("target_speaker", voice_features, speaker, targets)]
    questions += [("source_speaker", voice_features, speaker, sources)]
    questions += [("source_digit", word_features, digit, sources)] * (corpus == "fsdd")
    for question, features, label, truth in questions:
        for kind, classifier in (("linear", LogisticRegression(max_iter=2000)), ("svm", SVC())):
            judge = make_pipeline(StandardScaler(), classifier)
            judge.fit([features(frames[path]) for path in known], [label(path) for path in known])
            converted, real = (
                judge.score([features(frames[path]) for path in heard], [label(p) for p in truth])
                for heard in (outputs, truth)
            )
            report[f"{question}/{kind}"] = {
                "converted": round(converted, 3),
                "real": round(real, 3),
            }
    print(json.dumps({"run": str(run), "conversions": len(trials), **report}, indent=2))


if __name__ == "__main__":
    typer.run(main)
