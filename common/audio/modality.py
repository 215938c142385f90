"""Sounds as a kind of data."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
from torch import nn

from common.audio.augmentation import spec_augment, vary_sound
from common.audio.encoders import (
    HubAudioEncoder,
    PooledAudioEncoder,
    SoundEncoder,
    WhisperAudioEncoder,
)
from common.audio.energy import BAND_HERTZ, needed_slow_down
from common.audio.files import AUDIO, decode_audio
from common.audio.graph import Looping, SpectrogramLayer
from common.audio.inputs import decode_sound, each_sound, sample_waves
from common.audio.playing import in_a_row, playable
from common.audio.scanning import SoundScanner
from common.audio.settings import AudioSettings
from common.audio.spectrogram import EVERYDAY_IDENTITY, EVERYDAY_SOUND, hertz_between, log_mels
from common.audio.windows import looping, sound_windows
from common.core.batches import TensorDict
from common.core.environment import is_compiled
from common.core.errors import UserError
from common.core.samples import Sample, Spectrograms
from common.data.cache.decoded import Decode
from common.data.cache.features import Generators
from common.data.examples import Item, Labelled
from common.data.files.listing import File
from common.data.layout.stretches import BACKGROUND, Stretch, are_to_cut, between, seconds_of
from common.data.reader_options import Hints, Window, row_stretches
from common.data.reading import Reading
from common.data.rows import Row
from common.data.service import Medium, decoded
from common.data.sources.rows_by_split import all_rows, read_source
from common.data.stream.examples import sample_files
from common.data.summary import describe_range
from common.data.tables.labels import Label
from common.encoding.modality import (
    LONG_RECORDING,
    GraphInput,
    LongRecording,
    Modality,
    decoded_in_parts,
)
from common.encoding.occlusion import Explanation, Grid, Occlusion, veil_unimportant
from common.models.masked import pad_batch
from common.models.pretrained import locate

FILES_HEARD, SOUNDS_MEASURED = 16, 400
POINT_SECONDS = 1.0
SOUND_CELLS = (10, 8)
LONGEST_SECONDS = 60
"""Of a sound that `explain` takes."""


class AudioModality(Modality):
    name = "audio"
    noun = "sounds"
    kind = AUDIO
    upload_title = "Sounds"
    place_columns = ("start", "end", "low_hz", "high_hz")
    examples_on_a_sheet = 6
    is_sound = True

    def __init__(self, config: AudioSettings, assets: Mapping[str, Any] | None) -> None:
        self.config = config
        self.assets = {"modality": self.name}
        self.augmentation_identity = repr([config.distortion, config.crop_seconds])
        self.encoder: HubAudioEncoder | None = None
        self._spectrogram: Callable[..., np.ndarray] = partial(log_mels, EVERYDAY_SOUND)
        self._identity, self._frame_rate = EVERYDAY_IDENTITY, EVERYDAY_SOUND.frames_per_second
        if name := config.pretrained_part:
            if assets:
                self.encoder = HubAudioEncoder.remake(assets["encoder"])
            else:
                self.encoder = HubAudioEncoder.load(locate(name, "--encoder", ("small",)))
            self.assets["encoder"] = self.encoder.assets
            self._spectrogram, self._identity = self.encoder.spectrogram, self.encoder.identity
            self._frame_rate = self.encoder.inputs_per_second
        self.frames = max(1, round(config.crop_seconds * self._frame_rate))
        self._is_open = not (assets or config.slow_down)
        self._slow(assets.get("slow_down", 1) if assets else config.slow_down or 1)
        if assets and "window_frames" in assets:
            self._limit_window(assets["window_frames"], assets["shortest_frames"])

    def _limit_window(self, frames: int, shortest: int) -> None:
        assert isinstance(self.encoder, WhisperAudioEncoder)
        self.encoder.limit_window(frames)
        frames = self.encoder.window_frames
        self.assets |= {"window_frames": frames, "shortest_frames": min(frames, shortest)}
        self.identity = f"{self._decoder_identity} looped in windows of {shortest} to {frames}"

    def _looped(self, mels: np.ndarray) -> np.ndarray:
        """Repeat a sound that is shorter than training's, or whose last window would be."""
        if "window_frames" not in self.assets:
            return mels
        sizes = self.assets["window_frames"], self.assets["shortest_frames"]
        edge, length = looping(len(mels), *sizes)
        return mels[edge + np.arange(length) % (len(mels) - 2 * edge)]

    def _slow(self, factor: int) -> None:
        self.slow_down, self.frames_per_second = factor, self._frame_rate * factor
        self.decode: Decode = partial(self._spectrogram, slow_down=factor)
        self.identity = self._decoder_identity = f"{self._identity} {factor}"
        if factor > 1:
            self.assets["slow_down"] = factor

    def find(self, source: str, hints: Hints) -> Mapping[str, Any]:
        target = replace(hints.target, takes_stretches=True)
        return read_source(source, self.kind, hints.reading, target)

    def decoder(self, rows: Sequence[Row], reading: Reading) -> tuple[Decode, str]:
        if self._is_open:
            self._measure_band(rows, reading)
        return self.decode, self._decoder_identity

    def read_inputs(self, inputs: Any, hints: Hints) -> Iterator[Labelled]:
        return decoded_in_parts(each_sound(inputs), partial(decode_sound, decode=self.decode))

    def read_upload(self, file: File, hints: Hints) -> Labelled:
        whole = Item(file.name, {}, "", [decoded(file, self.decode)], 0, file)
        return self.windows(Labelled([whole]), hints)

    def _measure_band(self, rows: Sequence[Row], reading: Reading) -> None:
        self._is_open = False
        self._slow(needed_slow_down(sample_files([row.file for row in rows], FILES_HEARD)))
        if self.slow_down > 1:
            reading.note(
                f"Sound: most lies above the model's {BAND_HERTZ // 1000} kHz, so it is heard "
                f"{self.slow_down} times as slow. --slow-down sets another factor."
            )

    def examples_of(self, rows: Sequence[Row], hints: Hints) -> Labelled:
        """Decode the recordings, and cut them into any labelled stretches and any windows."""
        rows, items = self._decoded(rows, hints)
        stretches, rate = row_stretches(rows, hints), self.frames_per_second
        spans = [[(seconds_of(s.start), seconds_of(s.end)) for s in own] for own in stretches]
        is_scanned = hints.window and hints.keeps_order  # from end to end, as by `predict`
        if not is_scanned and are_to_cut(spans, [item.length / rate for item in items]):
            cut = partial(self._stretches, with_background=hints.background)
            items = Labelled(chain.from_iterable(map(cut, items, stretches)))
        return self.windows(items, hints)

    def windows(self, items: Labelled, hints: Hints) -> Labelled:
        if not hints.window:
            return items
        rate = self.frames_per_second
        return Labelled(
            self._part(item, window.frames, item.label)
            for item in items
            for window in sound_windows(item.length, rate, hints.window, hints.stride)
        )

    def _stretches(
        self, item: Item, stretches: Sequence[Stretch], with_background: bool
    ) -> Iterator[Item]:
        rate, taken = self.frames_per_second, []
        if not stretches:
            yield self._part(item, range(item.length), item.label)
        for stretch in stretches:
            start, end = seconds_of(stretch.start), seconds_of(stretch.end)
            if start == end:  # a point, as Audacity has them
                start, end = max(0, start - POINT_SECONDS / 2), end + POINT_SECONDS / 2
            if not 0 <= start < min(end, item.length / rate):
                raise UserError(
                    f"{item.name} lasts {item.length / rate:.2f} s, and has no stretch from "
                    f"{stretch.start} to {stretch.end}. Give its times in seconds from its start."
                )
            frames = range(int(start * rate + 1e-6), math.ceil(min(end * rate - 1e-6, item.length)))
            taken.append(frames)
            yield self._part(item, frames, stretch.label).corrected(stretch.correction)
        for frames in between(taken, item.length) if with_background else ():
            yield self._part(item, frames, {BACKGROUND: 1.0})

    def _part(self, item: Item, frames: range, label: Label) -> Item:
        first = item.window.places.start if item.window else 0
        places = range(first + frames.start, first + frames.stop)
        times = (f"{at / self.frames_per_second:.2f}" for at in (places.start, places.stop))
        values, window = item.values[frames.start : frames.stop], Window(item.name, places, *times)
        return Item(item.name, label, item.group, [values], 0, item.file, window)

    def _measure(self, train: Labelled) -> None:
        """Note how long and how loud the training sounds are."""
        shortest, usual, longest = np.percentile([item.length for item in train], (5, 50, 95))
        self.assets["usual_seconds"] = round(float(usual) / self.frames_per_second, 2)
        if isinstance(self.encoder, WhisperAudioEncoder) and self.config.match_length:
            self._limit_window(max(16, math.ceil(longest)), int(shortest))
        peaks = defaultdict(list)
        for item in train.sample(SOUNDS_MEASURED):
            if BACKGROUND not in item.label:
                peaks[max(item.label, key=item.label.__getitem__, default="")].append(
                    self.peak_db(item.values)
                )
        if peaks:
            self.assets["quietest_db"] = round(min(float(np.median(own)) for own in peaks.values()))

    def peak_db(self, mels: np.ndarray) -> float:
        """Return the level of a spectrogram's loudest frames, in decibels below full scale."""
        loud, quiet = self._white_noise
        decibels = -20 + (mels - loud) * 20 / (loud - quiet).mean()
        edges = self.hertz(np.linspace(0, 1, len(loud) + 1))
        powers = 10 ** (decibels / 10) @ (np.diff(edges) / np.ptp(edges))
        return 10 * math.log10(np.percentile(powers, 95) + 1e-14)

    @cached_property
    def _white_noise(self) -> list[np.ndarray]:
        """The mean spectrum of white noise at -20 and at -40 dB, which give the scale."""
        rate = 2 * BAND_HERTZ * self.slow_down
        noise = np.random.default_rng(0).normal(0, 1, rate)
        sounds = (decode_sound((level * noise, rate), 0, self.decode) for level in (0.1, 0.01))
        return [mels[2:-2].mean(0, dtype=np.float64) for mels in sounds]

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        if train:
            self._measure(train)
        if self.encoder:
            return nn.Identity(), PooledAudioEncoder(self.encoder)
        return nn.Identity(), SoundEncoder(EVERYDAY_SOUND.mels, self.config.width)

    def fixed_features(self, train: Labelled | None, seed: int) -> nn.Module:
        if not self.encoder:
            raise UserError("For sounds, --head ridge needs a pretrained --encoder.")
        return super().fixed_features(train, seed)

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> TensorDict:
        if not generators:
            return pad_batch([self._looped(item.values) for item in items])
        varied = [self._varied(i.values, r) for i, r in zip(items, generators, strict=True)]
        return pad_batch(list(map(self._looped, varied)), coarsely=is_compiled())

    def augments(self, train: Labelled) -> bool:
        return bool(self.config.distortion) or any(i.length > self.frames for i in train)

    def _varied(self, mels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        frames = self.frames
        mels = mels[rng.integers(max(1, len(mels) - frames + 1)) :][:frames]
        if strength := self.config.distortion:
            shift = rng.integers(len(mels))
            if len(mels) > frames // 2:
                mels = np.roll(mels, shift, axis=0)
            if not self.encoder:  # whose spectrogram has a scale of its own
                mels = vary_sound(mels, strength, rng)
            mels = spec_augment(mels, strength, rng)
        return mels

    def show(self, items: Sequence[Item], titles: Sequence[str]) -> Sample:
        panels = {title: item.values for title, item in zip(titles[:6], items, strict=False)}
        return Spectrograms(panels, self.frames_per_second)

    def hertz(self, fractions: np.ndarray) -> np.ndarray:
        """Return the frequencies at these heights of the spectrogram, from 0 to 1."""
        if self.encoder and not isinstance(self.encoder, WhisperAudioEncoder):  # Kaldi's scale
            return self.slow_down * (720 * (8700 / 720) ** fractions - 700)
        lowest = 0 if self.encoder else EVERYDAY_SOUND.min_hertz
        return self.slow_down * hertz_between(lowest, BAND_HERTZ, fractions)

    def sizes(self, items: Labelled) -> list[str]:
        rate = self.frames_per_second
        return [describe_range("duration", [item.length / rate for item in items], " s")]

    def play(self, items: Sequence[Item]) -> Sample:
        return in_a_row(items)

    def media(self, file: File) -> list[Medium]:
        return [playable(file)]

    def graph_input(self, model: nn.Module, hints: Hints) -> GraphInput:
        layer = SpectrogramLayer(self.encoder)
        rate = layer.rate * self.slow_down
        about = layer.about | {"sample_rate": rate}
        front: nn.Module = layer
        if "window_frames" in self.assets:
            sizes = self.assets["window_frames"], self.assets["shortest_frames"]
            front = nn.Sequential(layer, Looping(*sizes))

        def wave_of(item: Item) -> np.ndarray:
            assert item.file
            wave = decode_audio(item.file.content(), rate)
            if item.window:
                frames = item.window.places
                stop = (frames.stop + 1 - about["extra_frames"]) * about["hop"] - 1
                wave = wave[frames.start * about["hop"] : stop]
            return np.pad(wave, (0, max(0, about["fewest_samples"] - len(wave))))[None]

        return GraphInput(
            name="waves",
            free_axes={0: "batch", 1: "samples"},
            reader="read_sound",
            about=about,
            samples=sample_waves(layer.rate),
            of_example=wave_of,
            front=front,
            as_inputs=lambda waves: [(wave, rate) for wave in waves],
            precise=[layer.basis, layer.filters],
        )

    def can_explain(self, item: Item) -> bool:
        return item.length * self.slow_down <= LONGEST_SECONDS * self.frames_per_second

    def explain(self, item: Item, occlude: Callable[[], Occlusion]) -> Explanation:
        mels, rate = item.values, self.frames_per_second
        if not self.can_explain(item):
            raise UserError(
                f"{item.title} is too long to explain at once. Give --window, such as 5."
            )
        answer, grid = occlude(), Grid.over(map(range, mels.shape), SOUND_CELLS)
        quiet = np.percentile(mels.astype(np.float32), 25)

        def hide(values: np.ndarray, frames: slice, bands: slice) -> None:
            values[frames, bands] = np.minimum(values[frames, bands], quiet)

        importance, first = (
            answer.importance(grid, (2, 2), hide),
            item.window.places.start if item.window else 0,
        )
        seconds = ((first + np.array(grid.down)) / rate).round(2).tolist()
        hertz = self.hertz(np.array(grid.across) / mels.shape[1]).round().astype(int).tolist()

        def draw(figure: Any) -> None:
            extent = seconds[0], seconds[-1], 0, mels.shape[1]
            for axes in (panels := figure.subplots(2, 1, sharex=True)):
                axes.imshow(
                    mels.T.astype(np.float32), "magma", origin="lower", aspect="auto", extent=extent
                )
                axes.set_yticks(grid.across[::2], hertz[::2])
                axes.set_ylabel("Hz")
            veil_unimportant(panels[1], importance.T, extent, "lower")
            panels[1].set_xlabel("seconds")

        return Explanation(
            item.title, answer, importance, [*pairwise(seconds)], [*pairwise(hertz)], draw, (8, 5)
        )

    @property
    def usual_seconds(self) -> float:
        """The length of a typical training example, as training heard it."""
        longest = self.config.crop_seconds
        return min(longest, self.assets.get("usual_seconds", longest))

    def is_long(self, items: Labelled) -> bool:
        if items[0].window:
            return super().is_long(items)
        return items[0].length >= LONG_RECORDING * self.usual_seconds * self.frames_per_second

    def long_recordings(
        self, source: str | File, hints: Hints, silence_db: float | None = None, force: bool = True
    ) -> Iterator[LongRecording]:
        scanner = SoundScanner(
            decode=self.decode,
            rate=2 * BAND_HERTZ * self.slow_down,
            window_seconds=hints.window or self.usual_seconds,
            stride_seconds=hints.stride,
            silence_db=silence_db,
            quietest_db=self.assets.get("quietest_db"),
            is_looped="shortest_frames" in self.assets,
        )
        if isinstance(source, File):
            yield scanner.recording(source)
            return
        rows = sorted(all_rows(dict(self.find(source, hints))), key=lambda row: row.place)
        for row, stretches in zip(rows, row_stretches(rows, hints), strict=True):
            yield replace(scanner.recording(row.file, stretches), name=row.listed_name)
