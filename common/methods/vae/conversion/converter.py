"""A whole conversion, at any sample rate and of any length. It needs no torch."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_type_hints
from zipfile import BadZipFile

import numpy as np
import soundfile
import soxr

from common.audio.files import LONGEST_HOURS, own_blocks, stream_audio
from common.audio.spectrogram import LogMel
from common.audio.speech.f0 import RATE
from common.audio.speech.griffin_lim import Vocoder, griffin_lim
from common.core.errors import LockstepError, WrongInput
from common.methods.vae.conversion.envelopes import Kernel, MelEnvelopes, PretrainedEnvelopes
from common.methods.vae.conversion.high_band import HighBand, Levels, band_edge, with_source_above
from common.methods.vae.conversion.levels import without_clipping
from common.methods.vae.conversion.mels import MelConverter, MelVoice
from common.methods.vae.conversion.pitch import PitchControl
from common.methods.vae.conversion.source_filter import AdaptedVoice, EnvelopeConverter
from common.methods.vae.conversion.utterance import PIECE_SECONDS
from common.models.network import Network

OVERLAP_SECONDS = 2
LOWEST_RATE, HIGHEST_RATE = 8000, 192_000
"""Of an output whose rate is given."""
SYNTHETIC = "Synthetic speech: a voice conversion made with Lockstep."
"""The comment in every converted file."""
PLAIN = PitchControl()


class Voice(NamedTuple):
    """All that a conversion needs of a target."""

    in_band: AdaptedVoice | MelVoice
    high_band: Levels
    band_edge: float = math.inf
    """In hertz: where the target's recordings end, if that is within the model's band."""


class Conversion(NamedTuple):
    """A converted recording, which is computed block by block."""

    blocks: Iterator[np.ndarray]
    rate: int

    def whole(self) -> tuple[np.ndarray, int]:
        """Return the whole wave and its rate."""
        return np.concatenate(list(self.blocks)).clip(-1, 1), self.rate

    def write(self, file: Path | BinaryIO) -> None:
        """Write a WAV that says what it is."""
        with soundfile.SoundFile(file, "w", self.rate, 1, "PCM_16", format="WAV") as sound:
            sound.comment = SYNTHETIC
            for block in self.blocks:
                sound.write(block.clip(-1, 1))


@dataclass(frozen=True)
class Converter:
    """Converts recordings of any rate and length into a prepared voice."""

    in_band: EnvelopeConverter | MelConverter
    """Converts at the model's own rate."""
    model: str
    """The digest of a stored model's weights, which a prepared voice belongs to."""

    @classmethod
    def of(
        cls,
        about: Mapping[str, Any],
        networks: Mapping[str, Network],
        vocoder: Vocoder | None = None,
    ) -> "Converter":
        """Assemble one as an `Architecture` describes it, by default with its best vocoder."""
        features = LogMel(**about["features"])
        model = about["model"]
        if "kernel" in about:
            envelopes = PretrainedEnvelopes(networks, Kernel(*about["kernel"]))
            revoice = vocoder and (lambda wave: vocoder(features(wave))[: len(wave)])
            return cls(EnvelopeConverter(envelopes, features, revoice=revoice), model)
        of_mels = vocoder or partial(griffin_lim, features, networks["pitch"])
        plain = MelConverter(networks, features, about["window_frames"], of_mels)
        if vocoder or not plain.takes_pitch or features.sample_rate != RATE:
            return cls(plain, model)
        return cls(
            EnvelopeConverter(MelEnvelopes(plain, Kernel()), features, for_words=plain), model
        )

    @property
    def features(self) -> LogMel:
        return self.in_band.features

    @property
    def rate(self) -> int:
        return self.features.sample_rate

    def prepare(
        self, recordings: Iterable[tuple[np.ndarray, int]], name: str = "The target"
    ) -> Voice:
        """Make one voice of the waves of a speaker, each with its rate."""
        waves = []
        levels = []
        edges = []
        for wave, rate in recordings:
            if len(non_silent := self.in_band.sounding(resampled(wave, rate, self.rate))):
                waves.append(non_silent)
                edges.append(band_edge(non_silent, self.rate))
                if rate > self.rate:
                    levels.append(HighBand(self.rate, rate).levels(wave))
        if not waves:
            raise WrongInput(f"{name} is silent. Give a recording of the speaker.")
        voice = self.in_band.voice(waves)
        if isinstance(voice, AdaptedVoice) and voice.habits.is_no_voice:
            raise WrongInput(
                f"{name} sounds like music or noise, not like speech. Give a recording of the "
                "speaker alone."
            )
        edge = max(edges) if max(edges) < self.rate / 2 else math.inf
        return Voice(voice, Levels.of_voice(levels), edge)

    def convert(
        self,
        source: bytes | Path,
        voice: Voice,
        control: PitchControl = PLAIN,
        sample_rate: int | None = None,
    ) -> Conversion:
        """Convert an audio file block by block, by default at its own rate."""
        check_rate(sample_rate)
        _, own_rate = next(own_blocks(source, np.inf), (None, self.rate))
        wanted = sample_rate or own_rate
        rate = max(own_rate, wanted)
        blocks = self.stream(stream_audio(source, rate), rate, voice, control)
        return Conversion(blocks if rate == wanted else _at_rate(blocks, rate, wanted), wanted)

    def stream(
        self, blocks: Iterable[np.ndarray], rate: int, voice: Voice, control: PitchControl = PLAIN
    ) -> Iterator[np.ndarray]:
        """Convert blocks of samples into as many samples, in bounded memory."""
        in_band: Any = voice.in_band
        if isinstance(in_band, AdaptedVoice) and isinstance(self.in_band, MelConverter):
            raise WrongInput(
                "With this model, --vocoder needs the target's recordings as --target."
            )
        say = self.in_band.speaker(in_band, control)
        high_band = HighBand(self.rate, rate)

        def convert(wave: np.ndarray) -> np.ndarray:
            source = resampled(wave, rate, self.rate)
            output = say(source)
            if not np.isfinite(output).all():
                raise LockstepError("The model's output is not finite. Check the recordings.")
            if voice.band_edge < self.rate / 2:
                output = resampled(output, self.rate, self.rate, len(source))
                output = with_source_above(output, source, self.rate, voice.band_edge)
            output = resampled(output, self.rate, rate, len(wave))
            if rate > self.rate:
                output = high_band.filled(output, wave, voice.high_band)
            return without_clipping(output, rate)

        return in_chunks(convert, blocks, PIECE_SECONDS * rate, OVERLAP_SECONDS * rate)


def check_rate(sample_rate: int | None) -> None:
    """Refuse a sample rate that cannot be written."""
    if sample_rate is not None and sample_rate not in range(LOWEST_RATE, HIGHEST_RATE + 1):
        raise WrongInput(
            f"The sample rate is {sample_rate}. Expected one from {LOWEST_RATE} to {HIGHEST_RATE}."
        )


def target_pieces(content: bytes | Path) -> Iterator[tuple[np.ndarray, int]]:
    """Decode a recording of the target at its own rate, a few minutes at a time."""
    held: list[np.ndarray] = []
    for block, rate in own_blocks(content, LONGEST_HOURS):
        if sum(map(len, held)) > 10 * PIECE_SECONDS * rate:
            yield np.concatenate(held), rate
            held = []
        held.append(block)
    if held:
        yield np.concatenate(held), rate


def resampled(wave: np.ndarray, rate: int, wanted: int, samples: int | None = None) -> np.ndarray:
    """Return at least one sample, or exactly `samples`."""
    wave = wave if rate == wanted else soxr.resample(wave, rate, wanted)
    samples = samples or max(1, len(wave))
    return np.pad(wave, (0, max(0, samples - len(wave))))[:samples]


def _at_rate(blocks: Iterable[np.ndarray], rate: int, wanted: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(rate, wanted, 1)
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def in_chunks(
    function: Callable[[np.ndarray], np.ndarray],
    blocks: Iterable[np.ndarray],
    size: int,
    overlap: int,
) -> Iterator[np.ndarray]:
    """Apply a length-keeping function to overlapping chunks, and join them in mid-overlap.

    The fade is short, since two chunks' phases differ and a long one would sound like a chorus.
    """
    fade = ((np.arange(overlap) / overlap - 0.5) * 32 + 0.5).clip(0, 1).astype(np.float32)
    waiting = np.zeros(0, np.float32)
    tail: np.ndarray | None = None

    def joined(chunk: np.ndarray) -> np.ndarray:
        if tail is None:
            return chunk
        return np.concatenate([tail * (1 - fade) + chunk[:overlap] * fade, chunk[overlap:]])

    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) > size:
            chunk = joined(function(waiting[:size]))
            tail = chunk[-overlap:]
            waiting = waiting[size - overlap :]
            yield chunk[:-overlap]
    yield joined(function(waiting))


# A prepared target as a file: numpy's .npz of a `Voice`'s arrays, which runs no code.

SUFFIX = ".voice"
FORMAT = 1
KINDS = {kind.__name__: kind for kind in (AdaptedVoice, MelVoice)}


def encode_voice(voice: Voice, model: str) -> bytes:
    """`model` is the digest of the weights, with which alone a voice has a meaning."""
    file = io.BytesIO()
    kind = type(voice.in_band).__name__
    np.savez(file, format=FORMAT, model=model, kind=kind, **dict(_flat(voice, "")))
    return file.getvalue()


def is_voice(content: bytes) -> bool:
    """Tell one by the name of its archive's first member."""
    return content.startswith(b"PK") and content[30:40] == b"format.npy"


def decode_voice(content: bytes, name: str, model: str) -> Voice:
    """Read a .voice file, and refuse one that another model has prepared."""
    try:
        arrays = dict(np.load(io.BytesIO(content)))
        is_newer = arrays["format"] > FORMAT
        is_of_model = str(arrays["model"]) == model
        if is_of_model and not is_newer:
            in_band = _nested(KINDS[str(arrays["kind"])], arrays, "in_band.")
            edge = float(arrays.get("band_edge", math.inf))
            return Voice(in_band, _nested(Levels, arrays, "high_band."), edge)
    except (BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError):
        raise WrongInput(f"{name} is no prepared voice, or is damaged. Prepare it again.") from None
    cause = "by a newer Lockstep" if is_newer else "for another model"
    raise WrongInput(f"{name} was prepared {cause}. Prepare it again from the recordings.")


def _flat(record: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in record._asdict().items():
        if isinstance(value, tuple):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _nested(kind: Any, arrays: Mapping[str, np.ndarray], prefix: str) -> Any:
    def field(name: str, field_type: type) -> Any:
        if issubclass(field_type, tuple):
            return _nested(field_type, arrays, f"{prefix}{name}.")
        return float(arrays[prefix + name]) if field_type is float else arrays[prefix + name]

    return kind(*(field(name, hint) for name, hint in get_type_hints(kind).items()))
