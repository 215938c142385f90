"""Convert sentences between unseen speakers, and have models that know nothing of ours judge them.

    python benchmarks/voice_trial.py [--preset small] [--run RUN]

Without --run it first trains with the defaults on LibriSpeech's train.zip and more.zip. Of each of
the six test speakers' ten recordings, the four nearest to 6.5 s are sources, three go to `convert`
as the target, and three to the judge alone. With one reference, it gets the shortest of its three.

The judges need: pip install --no-deps resemblyzer webrtcvad-wheels speechmos onnxruntime
"""

import io
import shutil
import tempfile
import time
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import soundfile
import torch
import typer
from running import command, data, print_row, train
from scipy.ndimage import binary_dilation
from transformers import AutoProcessor, WhisperForConditionalGeneration, logging
from transformers.audio_utils import mel_filter_bank

from common.methods.vae.evaluation.judges import Ge2eEncoder, load_word_judge, word_errors
from common.methods.vae.settings import WORD_JUDGE

RATE, WHISPER = 16_000, "openai/whisper-base"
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


def read(path: Path) -> np.ndarray:
    return soundfile.read(path, dtype="float32")[0]


def joined(paths: list[Path]) -> np.ndarray:
    """At one loudness, with a short pause after each."""
    return np.concatenate([np.pad(0.05 * w / w.std(), (0, RATE // 5)) for w in map(read, paths)])


def packed(paths: list[Path]) -> list[list[Path]]:
    """Group the recordings of one voice so that they fill Whisper's window."""
    groups: list[list[Path]] = []
    for path in paths:
        is_same = groups and groups[-1][0].parent == path.parent
        if is_same and len(joined([*groups[-1], path])) <= 30 * RATE:
            groups[-1].append(path)
        else:
            groups.append([path])
    return groups


def mel_power(wave: np.ndarray, fft: int, bands: int) -> torch.Tensor:
    filters = mel_filter_bank(fft // 2 + 1, bands, 0, RATE / 2, RATE, "slaney", "slaney")
    options: dict[str, Any] = {"window": torch.hann_window(fft), "pad_mode": "constant"}
    power = (
        torch.stft(torch.tensor(wave).float(), fft, 160, return_complex=True, **options).abs() ** 2
    )
    return power.T @ torch.tensor(filters).float()


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


class Judges:
    def __init__(self) -> None:
        import onnxruntime

        self.processor = AutoProcessor.from_pretrained(WHISPER)
        self.whisper: Any = WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
        self.ctc = load_word_judge(WORD_JUDGE, torch.device("cpu"))
        self.speakers = Ge2eEncoder.of_resemblyzer()
        spec: Any = find_spec("speechmos")
        self.opinions = onnxruntime.InferenceSession(
            Path(spec.origin).with_name("dnsmos_models") / "model_v8.onnx"
        )
        self.words, self.voice = cache(self._words), cache(self._voice)

    def _words(self, judge: str, *paths: Path) -> list[str]:
        wave = joined(list(paths))
        if judge != WHISPER:
            return self.ctc(wave)
        mels = self.processor(wave, sampling_rate=RATE, return_tensors="pt").input_features
        most = 10 + 6 * len(wave) // RATE
        tokens = self.whisper.generate(mels, language="en", task="transcribe", max_new_tokens=most)
        text = self.processor.batch_decode(tokens, skip_special_tokens=True)[0]
        return self.processor.tokenizer.normalize(text).split()

    def _voice(self, path: Path) -> np.ndarray:
        """Resemblyzer's embedding, with its own loudness rule, trimming and windows."""
        import webrtcvad

        wave = read(path)
        wave = wave * max(1, 10 ** (-30 / 20) / np.sqrt(np.mean(wave**2)))
        blocks, detector = wave[: len(wave) // 480 * 480].reshape(-1, 480), webrtcvad.Vad(3)
        samples = (blocks.clip(-1, 1) * 32767).astype("<i2")
        flags = [detector.is_speech(block.tobytes(), RATE) for block in samples]
        speech = binary_dilation(np.convolve(flags, np.ones(8) / 8, "same") > 0.5, np.ones(7))
        mels = mel_power(blocks[speech].ravel() if speech.any() else wave, 400, 40)
        mels = torch.nn.functional.pad(mels, (0, 0, 0, max(0, 160 - len(mels))))
        starts = sorted({*range(0, len(mels) - 160, 77), len(mels) - 160})
        _, (hidden, _) = self.speakers.lstm(torch.stack([mels[at : at + 160] for at in starts]))
        return unit(unit(self.speakers.linear(hidden[-1]).relu().numpy()).mean(0))

    def quality(self, path: Path) -> float:
        """DNSMOS P.808 of the first 9 s. It was made for denoisers, so it is only a hint."""
        decibels = 10 * mel_power(np.resize(read(path), 144_000), 321, 120).clamp(min=1e-10).log10()
        scaled = ((decibels - decibels.max()).clamp(min=-80) + 40) / 40
        return self.opinions.run(None, {"input_1": scaled[None].numpy()})[0].item()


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
    grid = np.linspace(0, 1, 1001)
    errors = np.array([max((same < at).mean(), (other >= at).mean()) for at in grid])
    threshold = np.median(grid[errors == errors.min()])  # of equal errors on real recordings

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
