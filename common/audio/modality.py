"""Sounds as a kind of data."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from common.audio.playing import compressed_excerpts, in_a_row, playable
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
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.layout.segments import (
    BACKGROUND,
    Segment,
    are_to_cut,
    between,
    seconds_of,
    typical_of,
)
from common.data.reader_options import ReaderOptions, Window, row_segments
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

FILES_HEARD = 16
SOUNDS_MEASURED = 400
POINT_SECONDS = 1.0
SOUND_CELLS = (10, 8)
LONGEST_SECONDS = 60
"""Of a sound that `explain` takes."""


class AudioModality(Modality):
    """Reads, augments, encodes and shows sounds, as log-mel spectrograms."""

    name = "audio"
    noun = "sounds"
    singular = "sound"
    kind = AUDIO
    upload_title = "Sounds"
    place_columns = ("start", "end", "low_hz", "high_hz")
    examples_on_a_sheet = 6
    is_sound = True

    def __init__(
        self,
        config: AudioSettings,
        assets: Mapping[str, Any] | None,
        encoder: HubAudioEncoder | None = None,
    ) -> None:
        """`encoder` is a pretrained one that is already loaded, in place of the settings'."""
        self.config = config
        self.assets = {"modality": self.name}
        self.augmentation_identity = repr([config.distortion, config.crop_seconds])
        self.encoder = encoder
        self._spectrogram: Callable[..., np.ndarray] = partial(log_mels, EVERYDAY_SOUND)
        self._identity = EVERYDAY_IDENTITY
        self._frame_rate = EVERYDAY_SOUND.frames_per_second
        if name := config.pretrained_part:
            if assets:
                self.encoder = HubAudioEncoder.remake(assets["encoder"])
            else:
                self.encoder = HubAudioEncoder.load(locate(name, "--encoder", ("small",)))
                self.encoder.padded_to(config.pad_seconds)
        if self.encoder:
            self.assets["encoder"] = self.encoder.assets
            self._spectrogram = self.encoder.spectrogram
            self._identity = self.encoder.identity
            self._frame_rate = self.encoder.inputs_per_second
        self.frames = max(1, round(config.crop_seconds * self._frame_rate))
        self._is_open = not (assets or config.slow_down)
        self._slow(assets.get("slow_down", 1) if assets else config.slow_down or 1)
        if assets and "window_frames" in assets:
            self._limit_window(assets["window_frames"], assets["shortest_frames"])

    @classmethod
    def of_encoder(cls, encoder: nn.Module) -> "AudioModality":
        """Return the modality of an encoder that hears each sound whole, and at its real speed."""
        pretrained = (part for part in encoder.modules() if isinstance(part, HubAudioEncoder))
        return cls(AudioSettings(slow_down=1, match_length=False), None, next(pretrained, None))

    def _limit_window(self, frames: int, shortest: int) -> None:
        assert isinstance(self.encoder, WhisperAudioEncoder)
        self.encoder.limit_window(frames)
        frames = self.encoder.window_frames
        self.assets |= {"window_frames": frames, "shortest_frames": min(frames, shortest)}
        self.identity = f"{self._encoder_identity} looped in windows of {shortest} to {frames}"

    @property
    def _encoder_identity(self) -> str:
        return repr([self._decoder_identity, self.assets.get("encoder", {}).get("pad_seconds")])

    def _looped(self, mels: np.ndarray) -> np.ndarray:
        """Repeat a sound that is shorter than training's, or whose last window would be."""
        if "window_frames" not in self.assets:
            return mels
        sizes = self.assets["window_frames"], self.assets["shortest_frames"]
        edge, length = looping(len(mels), *sizes)
        return mels[edge + np.arange(length) % (len(mels) - 2 * edge)]

    def _slow(self, factor: int) -> None:
        self.slow_down = factor
        self.frames_per_second = self._frame_rate * factor
        self.decode: Decode = partial(self._spectrogram, slow_down=factor)
        self._decoder_identity = f"{self._identity} {factor}"
        self.identity = self._encoder_identity
        if factor > 1:
            self.assets["slow_down"] = factor

    def find(self, source: str, options: ReaderOptions) -> Mapping[str, Any]:
        target = replace(options.target, takes_segments=True)
        return read_source(source, self.kind, options.reading, target)

    def decoder(self, rows: Sequence[Row], reading: Reading) -> tuple[Decode, str]:
        if self._is_open:
            self._measure_band(rows, reading)
        return self.decode, self._decoder_identity

    def read_inputs(self, inputs: Any, options: ReaderOptions) -> Iterator[ExampleSet]:
        return decoded_in_parts(each_sound(inputs), partial(decode_sound, decode=self.decode))

    def read_upload(self, file: File, options: ReaderOptions) -> ExampleSet:
        whole = Example(file.name, {}, "", [decoded(file, self.decode)], 0, file)
        return self.windows(ExampleSet([whole]), options)

    def _measure_band(self, rows: Sequence[Row], reading: Reading) -> None:
        self._is_open = False
        self._slow(needed_slow_down(sample_files([row.file for row in rows], FILES_HEARD)))
        if self.slow_down > 1:
            reading.note(
                f"Sound: most lies above the model's {BAND_HERTZ // 1000} kHz, so it is heard "
                f"{self.slow_down} times as slow. --slow-down sets another factor."
            )

    def examples_of(self, rows: Sequence[Row], options: ReaderOptions) -> ExampleSet:
        """Decode the recordings, and cut them into any labelled segments and any windows."""
        rows, examples = self._decoded(rows, options)
        segments = row_segments(rows, options)
        rate = self.frames_per_second
        spans = [
            [(seconds_of(s.start), seconds_of(s.end)) for s in segment] for segment in segments
        ]
        is_scanned = options.window and options.keeps_order  # from end to end, as by `predict`
        if not is_scanned and are_to_cut(spans, [example.length / rate for example in examples]):
            typical: list[range] = []
            if options.background and options.reading.checks_labels:
                middle = typical_of(spans)
                typical = [
                    range(round(rate * (end - start if end > start else POINT_SECONDS)))
                    for start, end in middle
                ]
            cut = partial(self._segments, with_background=options.background, typical=typical)
            examples = ExampleSet(chain.from_iterable(map(cut, examples, segments)))
        return self.windows(examples, options)

    def windows(self, examples: ExampleSet, options: ReaderOptions) -> ExampleSet:
        if not options.window:
            return examples
        rate = self.frames_per_second
        return ExampleSet(
            self._part(example, window.frames, example.label)
            for example in examples
            for window in sound_windows(example.length, rate, options.window, options.stride)
        )

    def read_in_windows(self, source: str, options: ReaderOptions) -> ExampleSet:
        examples = self.read_all(source, options)
        typical = replace(options, window=self.typical_seconds, stride=self.typical_seconds / 2)
        wholes = (ExampleSet([example]) for example in examples)
        return ExampleSet(
            chain.from_iterable(
                self.windows(one, typical) if not one[0].window and self.is_long(one) else one
                for one in wholes
            )
        )

    def _segments(
        self,
        example: Example,
        segments: Sequence[Segment],
        with_background: bool,
        typical: Sequence[range],
    ) -> Iterator[Example]:
        """Cut a recording. One without a label is background, in pieces like `typical` ones."""
        rate = self.frames_per_second
        taken = []
        if example.label:
            typical = ()
        if not (segments or typical):
            yield self._part(example, range(example.length), example.label)
        for segment in segments:
            start = seconds_of(segment.start)
            end = seconds_of(segment.end)
            if start == end:  # a point, as Audacity has them
                start = max(0, start - POINT_SECONDS / 2)
                end = end + POINT_SECONDS / 2
            if not 0 <= start < min(end, example.length / rate):
                raise UserError(
                    f"{example.name} lasts {example.length / rate:.2f} s, and has no segment from "
                    f"{segment.start} to {segment.end}. Give its times in seconds from its start."
                )
            frames = range(
                int(start * rate + 1e-6), math.ceil(min(end * rate - 1e-6, example.length))
            )
            taken.append(frames)
            yield self._part(example, frames, segment.label).corrected(segment.correction)
        for frames in between(taken, example.length, typical) if with_background else ():
            yield self._part(example, frames, {BACKGROUND: 1.0})

    def _part(self, example: Example, frames: range, label: Label) -> Example:
        first = example.window.places.start if example.window else 0
        places = range(first + frames.start, first + frames.stop)
        times = (f"{i / self.frames_per_second:.2f}" for i in (places.start, places.stop))
        values = example.values[frames.start : frames.stop]
        window = Window(example.name, places, *times)
        return Example(example.name, label, example.group, [values], 0, example.file, window)

    def _measure(self, train: ExampleSet) -> None:
        """Note how long and how loud the training sounds are."""
        shortest, typical, longest = np.percentile(
            [example.length for example in train], (5, 50, 95)
        )
        self.assets["usual_seconds"] = round(float(typical) / self.frames_per_second, 2)
        if isinstance(self.encoder, WhisperAudioEncoder) and self.config.match_length:
            self._limit_window(max(16, math.ceil(longest)), int(shortest))
        peaks = defaultdict(list)
        for example in train.sample(SOUNDS_MEASURED):
            if BACKGROUND not in example.label:
                peaks[max(example.label, key=example.label.__getitem__, default="")].append(
                    self.peak_db(example.values)
                )
        if peaks:
            self.assets["quietest_db"] = round(
                min(float(np.median(peak)) for peak in peaks.values())
            )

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

    def networks(self, train: ExampleSet | None) -> tuple[nn.Module, Any]:
        if train:
            self._measure(train)
        if self.encoder:
            return nn.Identity(), PooledAudioEncoder(self.encoder)
        return nn.Identity(), SoundEncoder(EVERYDAY_SOUND.mels, self.config.width)

    def fixed_features(self, train: ExampleSet | None, seed: int) -> nn.Module:
        if not self.encoder:
            raise UserError("For sounds, fixed features need a pretrained --encoder.")
        return super().fixed_features(train, seed)

    def batch(
        self, examples: ExampleSet, generators: Generators, defer: bool = False
    ) -> TensorDict:
        if not generators:
            return pad_batch([self._looped(example.values) for example in examples])
        varied = [self._varied(i.values, r) for i, r in zip(examples, generators, strict=True)]
        return pad_batch(list(map(self._looped, varied)), coarsely=is_compiled())

    def augments(self, train: ExampleSet) -> bool:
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

    def show(self, examples: Sequence[Example], titles: Sequence[str]) -> Sample:
        panels = {
            title: example.values for title, example in zip(titles[:6], examples, strict=False)
        }
        return Spectrograms(panels, self.frames_per_second)

    def hertz(self, fractions: np.ndarray) -> np.ndarray:
        """Return the frequencies at these heights of the spectrogram, from 0 to 1."""
        if self.encoder and not isinstance(self.encoder, WhisperAudioEncoder):  # Kaldi's scale
            return self.slow_down * (720 * (8700 / 720) ** fractions - 700)
        lowest = 0 if self.encoder else EVERYDAY_SOUND.min_hertz
        return self.slow_down * hertz_between(lowest, BAND_HERTZ, fractions)

    def sizes(self, examples: ExampleSet) -> list[str]:
        rate = self.frames_per_second
        return [describe_range("duration", [example.length / rate for example in examples], " s")]

    def play(self, examples: Sequence[Example]) -> Sample:
        return in_a_row(examples)

    def excerpts(self, examples: Sequence[Example]) -> Iterable[bytes]:
        return compressed_excerpts(examples, self.slow_down)

    def media(self, file: File) -> list[Medium]:
        return [playable(file)]

    def graph_input(self, model: nn.Module, options: ReaderOptions) -> GraphInput:
        layer = SpectrogramLayer(self.encoder)
        rate = layer.rate * self.slow_down
        about = layer.about | {"sample_rate": rate}
        front: nn.Module = layer
        if "window_frames" in self.assets:
            sizes = self.assets["window_frames"], self.assets["shortest_frames"]
            front = nn.Sequential(layer, Looping(*sizes))

        def wave_of(example: Example) -> np.ndarray:
            assert example.file
            wave = decode_audio(example.file.content(), rate)
            if example.window:
                frames = example.window.places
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

    def can_explain(self, example: Example) -> bool:
        return example.length * self.slow_down <= LONGEST_SECONDS * self.frames_per_second

    def explain(self, example: Example, occlude: Callable[[], Occlusion]) -> Explanation:
        mels = example.values
        rate = self.frames_per_second
        if not self.can_explain(example):
            raise UserError(
                f"{example.title} is too long to explain at once. Give --window, such as 5."
            )
        answer = occlude()
        grid = Grid.over(map(range, mels.shape), SOUND_CELLS)
        quiet = np.percentile(mels.astype(np.float32), 25)

        def hide(values: np.ndarray, frames: slice, bands: slice) -> None:
            values[frames, bands] = np.minimum(values[frames, bands], quiet)

        importance = answer.importance(grid, (2, 2), hide)
        first = example.window.places.start if example.window else 0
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
            example.title,
            answer,
            importance,
            [*pairwise(seconds)],
            [*pairwise(hertz)],
            draw,
            (8, 5),
        )

    @property
    def typical_seconds(self) -> float:
        """The length of a typical training example, as training heard it."""
        longest = self.config.crop_seconds
        return min(longest, self.assets.get("usual_seconds", longest))

    def is_long(self, examples: ExampleSet) -> bool:
        if examples[0].window:
            return super().is_long(examples)
        return examples[0].length >= LONG_RECORDING * self.typical_seconds * self.frames_per_second

    def long_recordings(
        self,
        source: str | File,
        options: ReaderOptions,
        silence_db: float | None = None,
        force: bool = True,
    ) -> Iterator[LongRecording]:
        scanner = SoundScanner(
            decode=self.decode,
            rate=2 * BAND_HERTZ * self.slow_down,
            window_seconds=options.window or self.typical_seconds,
            stride_seconds=options.stride,
            silence_db=silence_db,
            quietest_db=self.assets.get("quietest_db"),
            is_looped="shortest_frames" in self.assets,
        )
        if isinstance(source, File):
            yield scanner.recording(source)
            return
        rows = sorted(all_rows(dict(self.find(source, options))), key=lambda row: row.place)
        for row, segments in zip(rows, row_segments(rows, options), strict=True):
            yield replace(scanner.recording(row.file, segments), name=row.listed_name)
