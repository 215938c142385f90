"""Where pairs of views come from: a set of images, or a simulator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np

from common.core.batches import Examples, shuffled_batch
from common.core.console import notice
from common.core.devices import Deferred
from common.core.randomness import generator
from common.data.examples import fingerprints
from common.data.stream.order import stream_order
from common.distributed.rounds import ActorConfig, Rounds, collect
from common.methods.moco.simulator import Simulator
from common.vision.augmentation import DRAWS, Augmentation
from common.vision.data.images import Images
from common.vision.sheets import Sheet, Tile

PIXELS_IN_A_PIECE = 1 << 17
PROBE_FRAMES = 16
MOST_SAMPLED = 2000
VALIDATION_WALKS = 4


@dataclass(frozen=True)
class ViewSource:
    """The images that views are made of, and those to evaluate on."""

    frames: Callable[[int, range], Iterator[np.ndarray]]
    """(round, slots) -> their stored images in order, a few at a time."""
    piece_size: int
    size: int
    name_of: Callable[[int], str]
    fingerprint: Mapping[str, str]
    sample: Images
    """Training images, or else some frames like them."""
    val: Images | None
    test: Images | None
    stored: Callable[[int, Sequence[int]], np.ndarray] | None = None
    """(round, any slots) -> their stored images, where those need no simulator."""


def from_images(
    config: ActorConfig, train: Images, val: Images | None, test: Images | None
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
        return train.stored(chosen(round_, slots))

    def frames(round_: int, slots: range) -> Iterator[np.ndarray]:
        yield stored(round_, slots)

    def name_of(example: int) -> str:
        return train.names[chosen(example // config.slots, [example % config.slots])[0]]

    piece_size = max(8, PIXELS_IN_A_PIECE // train.framing.side**2)
    marks = fingerprints(train, val)
    sample = train.take(train.streamed.sample(MOST_SAMPLED)) if train.streamed else train
    return ViewSource(frames, piece_size, len(train), name_of, marks, sample, val, test, stored)


@lru_cache(maxsize=2)
def _images_of_round(count: int, slots: int, seed: int, number: int) -> list[int]:
    return shuffled_batch(count, slots, seed, number)


def from_simulator(
    config: ActorConfig, simulator: Simulator, walk_length: int, others: Mapping[str, Images]
) -> ViewSource:
    """Make a source in which each `walk_length` slots are one walk of the simulator."""
    framing = simulator.framing
    shape = (framing.side, framing.side, 3)
    probes = collect(
        config, lambda _: simulator.walk(PROBE_FRAMES, "probe"), (2, PROBE_FRAMES, *shape)
    )
    if not np.array_equal(*probes):
        notice(
            f"Warning: {simulator.name} gives other frames from the same seed. Training works, but "
            "a resume or another number of actors will not give the same weights."
        )

    def walks(stream: str, count: int) -> Images:
        length = ceil(count / VALIDATION_WALKS)
        size = (VALIDATION_WALKS, length, *shape)
        found = collect(config, lambda walk: simulator.walk(length, stream, walk), size)
        return Images.unlabelled(found.reshape(-1, *shape), framing)

    val = others.get("val")
    marks = {"training": simulator.name, "validation": val.fingerprint() if val else "frames"}
    if val is None and config.val_fraction:
        val = walks("validation", max(8, round(config.val_fraction * config.slots)))
    notice(f"train: frames of {simulator.name}, in rounds of {config.slots:,}")
    return ViewSource(
        lambda round_, slots: simulator.walk(len(slots), "round", round_, slots.start),
        walk_length,
        config.slots,
        lambda example: "round {} slot {}".format(*divmod(example, config.slots)),
        marks,
        walks("sample", min(config.slots, 128)),
        val,
        others.get("test"),
    )


def pair_rounds(config: ActorConfig, source: ViewSource, augment: Augmentation) -> Rounds:
    """Make rounds whose slots each hold two views of one image."""

    def fill(round_: int, slots: range) -> Iterator[np.ndarray]:
        for stored in source.frames(round_, slots):
            these, slots = slots[: len(stored)], slots[len(stored) :]
            yield two_views(
                augment, stored, [generator(config.seed, "views", round_, s) for s in these]
            )

    return Rounds(config, fill, (2, augment.size, augment.size, 3), source.piece_size)


def deferred_views(
    config: ActorConfig,
    source: ViewSource,
    augment: Augmentation,
    examples: Sequence[int],
    view: int,
) -> Deferred:
    """Return what `pair_rounds` would hold as these examples' first or second view, to be made."""
    assert source.stored
    round_, slots = examples[0] // config.slots, [example % config.slots for example in examples]
    generators = [generator(config.seed, "views", round_, slot) for slot in slots]
    for rng in generators:
        rng.random(view * DRAWS)
    return augment(source.stored(round_, slots), generators, defer=True)


def show_pairs(source: ViewSource, rounds: Rounds, examples: Examples) -> Sheet:
    rows = [list(map(Tile, pair)) for pair in rounds.peek(examples.indices)]
    return Sheet(rows, 2, [source.name_of(example) for example in examples.indices])


def two_views(
    augment: Augmentation, stored: np.ndarray, generators: list[np.random.Generator]
) -> np.ndarray:
    """Return two views of each image, uint8 (batch, 2, size, size, 3)."""
    return np.stack([augment(stored, generators).numpy() for _ in range(2)], axis=1)
