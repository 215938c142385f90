"""Where pairs of views come from: a set of images, or a simulator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np

from common.core.batches import Examples, shuffled_batch
from common.core.console import notice
from common.core.devices import Deferred
from common.core.randomness import generator
from common.data.examples import ExampleSet
from common.data.stream.order import stream_order
from common.distributed.actors import ActorConfig, Rounds, collect
from common.embedding.examples import class_fingerprints
from common.methods.moco.simulator import Simulator
from common.vision.augmentation import DRAWS, Augmentation
from common.vision.modality import ImageModality
from common.vision.sheets import Sheet, Tile

PIXELS_IN_A_PIECE = 1 << 17
PROBE_FRAMES = 16
MAX_SAMPLED = 2000
VALIDATION_WALKS = 4
FRAMES_FOR_STATE = 1024


@dataclass(frozen=True)
class ViewSource:
    """The images that views are made of, and those to evaluate on."""

    frames: Callable[[int, range], Iterator[np.ndarray]]
    """(round, slots) -> their stored images in order, a few at a time.

    They are (slots, 1, side, side, 3), or have 2 frames if the second view shows a later one.
    """
    piece_size: int
    size: int
    name_of: Callable[[int], str]
    fingerprint: Mapping[str, str]
    sample: ExampleSet
    """Training images, or else some frames like them."""
    val: ExampleSet | None
    test: ExampleSet | None
    stored: Callable[[int, Sequence[int]], np.ndarray] | None = None
    """(round, any slots) -> their stored images, where those need no simulator."""
    chosen: Callable[[int, Sequence[int]], list[int]] | None = None
    """(round, any slots) -> the numbers of those images."""
    slots: int = 0
    walks: Mapping[int, np.ndarray] = field(default_factory=dict)
    """The id of `sample` or `val` -> the simulator's records of those frames."""

    def images_of(self, examples: Sequence[int]) -> list[int]:
        """Return the indices of the images that these examples of one round show."""
        assert self.chosen
        return self.chosen(
            examples[0] // self.slots, [example % self.slots for example in examples]
        )


def from_images(
    config: ActorConfig,
    modality: ImageModality,
    train: ExampleSet,
    val: ExampleSet | None,
    test: ExampleSet | None,
) -> ViewSource:
    """Make a source whose rounds run through shuffled epochs of the images."""

    order = stream_order(train.streamed, config)

    def chosen(round_: int, slots: Sequence[int]) -> list[int]:
        if order:
            first = min(slots)
            images = order.stretch(round_ * config.slots + first, max(slots) + 1 - first)
            return [images[slot - first] for slot in slots]
        images = _images_of_round(len(train), config.slots, config.seed + 1, round_ + 1)
        return [images[slot] for slot in slots]

    def stored(round_: int, slots: Sequence[int]) -> np.ndarray:
        return train.stacked(chosen(round_, slots))

    def frames(round_: int, slots: range) -> Iterator[np.ndarray]:
        yield stored(round_, slots)[:, None]

    def name_of(example: int) -> str:
        return train[chosen(example // config.slots, [example % config.slots])[0]].name

    piece_size = max(8, PIXELS_IN_A_PIECE // modality.framing.side**2)
    marks = class_fingerprints(modality, train, val)
    sample = train.take(train.streamed.sample(MAX_SAMPLED)) if train.streamed else train
    sets = sample, val, test
    return ViewSource(
        frames, piece_size, len(train), name_of, marks, *sets, stored, chosen, config.slots
    )


@lru_cache(maxsize=2)
def _images_of_round(count: int, slots: int, seed: int, number: int) -> list[int]:
    return shuffled_batch(count, slots, seed, number)


def from_simulator(
    config: ActorConfig,
    modality: ImageModality,
    simulator: Simulator,
    walk_length: int,
    others: Mapping[str, ExampleSet],
) -> ViewSource:
    """Make a source in which each `walk_length` slots are one walk of the simulator."""

    def walks(count: int, length: int, name: Callable[[int], tuple[Any, ...]]) -> np.ndarray:
        def as_bytes(walk: int) -> Iterator[np.ndarray]:
            return (
                records[:, None].view(np.uint8) for records in simulator.walk(length, *name(walk))
            )

        found = collect(config, as_bytes, (count, length, simulator.record.itemsize))
        return found.view(simulator.record)[..., 0]

    probes = walks(2, PROBE_FRAMES, lambda _: ("probe",))
    if not np.array_equal(*probes["frames"]):
        notice(
            f"Warning: {simulator.name} gives other frames from the same seed. Training works, but "
            "a resume or another number of actors will not give the same weights."
        )

    records = {}

    def frames(stream: str, count: int) -> ExampleSet:
        length = ceil(count / VALIDATION_WALKS)
        found = walks(VALIDATION_WALKS, length, lambda walk: (stream, walk)).reshape(-1)
        images = ExampleSet.of_arrays(found["frames"][:, 0])
        records[id(images)] = found
        return images

    val = others.get("val")
    marks = {"training": simulator.name, "validation": "frames"}
    if val:
        marks["validation"] = class_fingerprints(modality, val, None)["training"]
    if val is None and config.val_fraction:
        val = frames("validation", max(8, round(config.val_fraction * config.slots)))
    notice(f"train: frames of {simulator.name}, in rounds of {config.slots:,}")
    has_state = not np.isnan(probes["state"]).all()
    return ViewSource(
        lambda round_, slots: (
            records["frames"]
            for records in simulator.walk(len(slots), "round", round_, slots.start)
        ),
        walk_length,
        config.slots,
        lambda example: "round {} slot {}".format(*divmod(example, config.slots)),
        marks,
        frames("sample", min(config.slots, FRAMES_FOR_STATE if has_state else 128)),
        val,
        others.get("test"),
        walks=records,
    )


def pair_rounds(
    config: ActorConfig, source: ViewSource, augment: Augmentation, channels: int = 3
) -> Rounds:
    """Make rounds whose slots each hold two views of one image."""

    def fill(round_: int, slots: range) -> Iterator[np.ndarray]:
        for stored in source.frames(round_, slots):
            these = slots[: len(stored)]
            slots = slots[len(stored) :]
            generators = [generator(config.seed, "views", round_, slot) for slot in these]
            yield two_views(augment, stored[:, 0], generators, stored[:, -1])

    return Rounds(config, fill, (2, augment.size, augment.size, channels), source.piece_size)


def deferred_views(
    config: ActorConfig,
    source: ViewSource,
    augment: Augmentation,
    examples: Sequence[int],
    view: int,
) -> Deferred:
    """Return what `pair_rounds` would hold as these examples' first or second view, to be made."""
    assert source.stored
    round_ = examples[0] // config.slots
    slots = [example % config.slots for example in examples]
    generators = [generator(config.seed, "views", round_, slot) for slot in slots]
    for rng in generators:
        rng.random(view * DRAWS)
    return augment(source.stored(round_, slots), generators, defer=True)


def show_pairs(source: ViewSource, rounds: Rounds, examples: Examples) -> Sheet:
    """Draw both views of each example, for `inspect`."""
    rows = [list(map(Tile, pair)) for pair in rounds.peek(examples.indices)]
    return Sheet(rows, 2, [source.name_of(example) for example in examples.indices])


def two_views(
    augment: Augmentation,
    stored: np.ndarray,
    generators: list[np.random.Generator],
    later: np.ndarray | None = None,
) -> np.ndarray:
    """Return two views of each image, uint8 (batch, 2, size, size, 3). The second is of `later`."""
    sources = map(np.ascontiguousarray, (stored, stored if later is None else later))
    return np.stack([augment(source, generators).numpy() for source in sources], axis=1)
