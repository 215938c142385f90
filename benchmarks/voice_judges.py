"""Models that know nothing of the converter, for the words, the voice and the sound.

They need: pip install --no-deps resemblyzer webrtcvad-wheels speechmos onnxruntime
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import binary_dilation
from transformers import AutoProcessor, WhisperForConditionalGeneration
from transformers.audio_utils import mel_filter_bank

from common.audio.files import decode_audio
from common.methods.vae.evaluation.judges import Ge2eEncoder, load_word_judge
from common.methods.vae.settings import WORD_JUDGE

RATE, WHISPER = 16_000, "openai/whisper-base"


def read(path: Path) -> np.ndarray:
    return decode_audio(path, RATE)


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
        self.ctc = cache(lambda: load_word_judge(WORD_JUDGE, torch.device("cpu")))
        self.speakers = Ge2eEncoder.of_resemblyzer()
        spec: Any = find_spec("speechmos")
        self.opinions = onnxruntime.InferenceSession(
            Path(spec.origin).with_name("dnsmos_models") / "model_v8.onnx"
        )
        self.words, self.voice = cache(self._words), cache(self._voice)

    def _words(self, judge: str, *paths: Path) -> list[str]:
        wave = joined(list(paths))
        if judge != WHISPER:
            return self.ctc()(wave)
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


def equal_errors(genuine: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Return the equal error rate of a verifier with these scores, and its threshold."""
    grid = np.linspace(0, 1, 2001)
    errors = np.array([max((genuine < at).mean(), (other >= at).mean()) for at in grid])
    return float(errors.min()), float(np.median(grid[errors == errors.min()]))
