"""Pictures as a kind of data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import TensorDict
from common.core.errors import UserError
from common.core.samples import Sample
from common.data.cache.decoded import Decode
from common.data.cache.features import FrozenEncoder, Generators
from common.data.examples import Example, ExampleSet
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.rows import Row
from common.data.service import decoded
from common.data.stream.examples import sample_files
from common.data.summary import describe_range
from common.encoding.modality import GraphInput, Modality, decoded_in_parts
from common.encoding.occlusion import Explanation, Grid, Occlusion, veil_unimportant
from common.vision.backbones import make_augmentation, make_image_encoder
from common.vision.encoders import ImageEncoder
from common.vision.files import IMAGES, decode_image, open_image
from common.vision.inputs import ImageInputs, image_decoder
from common.vision.settings import ImageSettings
from common.vision.sheets import Sheet, Tile
from common.vision.text import text_model_of

PIXELS_IN_A_SAMPLE = 1 << 19
MAX_MEASURED = 100
IMAGE_CELLS = (7, 7)
LARGEST_NOISY = 112
"""Pictures of up to this size are mostly enlarged, which makes their features noisy."""


class ImageModality(Modality):
    """Reads, augments, encodes and shows pictures."""

    name = "images"
    noun = "images"
    singular = "picture"
    kind = IMAGES
    upload_title = "Pictures"
    place_columns = ("top", "bottom", "left", "right")
    examples_on_a_sheet = 32
    thumbnails_show_copies = True
    has_events = False
    feature_batch_size = 4

    def __init__(self, config: ImageSettings, assets: Mapping[str, Any] | None = None) -> None:
        self.encoder = make_image_encoder(config, assets)
        self.framing = self.encoder.framing
        self.augment = make_augmentation(config, self.framing.size)
        self.assets = {"modality": self.name, "backbone": self.encoder.assets}
        self._name_pixels(self.framing.identity)
        self.augmentation_identity = repr(self.augment)
        self.text_model = text_model_of(config, self.encoder)

    def find(self, source: str, options: ReaderOptions) -> Mapping[str, Any]:
        if options.window:
            raise UserError("--window is for series and sounds, and this data is images.")
        return super().find(source, options)

    def decoder(self, rows: Sequence[Row], reading: Reading) -> tuple[Decode, str]:
        decode, identity = image_decoder(self.framing, [row.file for row in rows], reading)
        self._name_pixels(identity)
        return decode, identity

    def _name_pixels(self, identity: str) -> None:
        self._pixels_identity = identity
        self.identity = repr([identity, self.encoder.assets])

    def frozen_encoder(
        self, module: nn.Module, features_of: Callable[..., Tensor] | None = None, name: str = ""
    ) -> FrozenEncoder:
        """Cache the groups of each backbone by themselves, so that either can be used alone."""
        if name or not isinstance(module, ImageEncoder):
            return super().frozen_encoder(module, features_of, name)
        parts = [
            replace(
                Modality.frozen_encoder(self, member, member.joined_groups),
                key=repr(["groups", self._pixels_identity, member.assets, member.framing.shape]),
            )
            for member in module.members
        ]
        return replace(super().frozen_encoder(module), parts=parts)

    @property
    def inputs(self) -> ImageInputs:
        """What brings new pictures to the size and the range of training's."""
        return ImageInputs.of(self.framing, self.assets)

    def read_inputs(self, inputs: Any, options: ReaderOptions) -> Iterator[ExampleSet]:
        return decoded_in_parts(self.inputs.each(inputs), self.inputs.decode)

    def read_upload(self, file: File, options: ReaderOptions) -> ExampleSet:
        decode = partial(decode_image, framing=self.framing, pixel_range=self.inputs.pixel_range)
        return ExampleSet([Example(file.name, {}, "", [decoded(file, decode)], 0, file)])

    def networks(self, train: ExampleSet | None) -> tuple[nn.Module, Any]:
        if train:
            self.encoder.adapt(self.plain(train.sample(256)))
        return nn.Identity(), self.encoder

    def sample_pixels(self, train: ExampleSet) -> Tensor:
        """Return evenly spaced plain pictures, the more the smaller they are."""
        if train.streamed:
            return self.plain(train.sample(ceil(PIXELS_IN_A_SAMPLE / self.framing.size**2)))
        stride = ceil(len(train) * self.framing.size**2 / PIXELS_IN_A_SAMPLE)
        return self.plain(train.take(range(0, len(train), stride)))

    def plain(self, examples: ExampleSet) -> Tensor:
        """Return uint8 (batch, size, size, 3), as a network sees pictures outside training."""
        return torch.from_numpy(self.framing.middle(examples.stacked()))

    def batch(
        self, examples: ExampleSet, generators: Generators, defer: bool = False
    ) -> TensorDict:
        if generators:
            return {"values": self.augment(examples.stacked(), generators, defer)}
        return {"values": self.plain(examples)}

    def augments(self, train: ExampleSet) -> bool:
        return self.augment.is_random

    @property
    def has_noisy_features(self) -> bool:
        return self.framing.size <= LARGEST_NOISY

    def graph_input(self, model: nn.Module, options: ReaderOptions) -> GraphInput:
        return GraphInput(
            name="pixels",
            free_axes={0: "batch"},
            reader="read_image",
            about=self.inputs.about,
            samples=self.inputs.samples(),
            of_example=lambda example: self.framing.middle(example.values[None]),
        )

    def show(self, examples: Sequence[Example], titles: Sequence[str]) -> Sample:
        return Sheet([[Tile(example.values)] for example in examples], notes=titles)

    def thumbnail(self, example: Example) -> np.ndarray:
        return self.framing.middle(example.values[None, ..., :3])[0]

    def sizes(self, examples: ExampleSet) -> list[str]:
        """Describe the sizes of the pictures on disk. The cache has only the training size."""
        files = [example.file for example in examples if example.file]
        some_files = sample_files(files, MAX_MEASURED)
        widths, heights = zip(*(open_image(file.read()).size for file in some_files), strict=True)
        among = f" (of {len(some_files)} of them)" if len(some_files) < len(files) else ""
        return [
            describe_range("width", widths, " px") + among,
            describe_range("height", heights, " px") + among,
        ]

    def explain(self, example: Example, occlude: Callable[[], Occlusion]) -> Explanation:
        assert example.file
        answer = occlude()
        fit = self.framing.fit
        frame = np.array(example.values.shape[:2])
        size = np.array(open_image(example.file.content()).size[::-1])
        scales = frame / size if fit == "squash" else {"whole": min, "crop": max}[fit](frame / size)
        margins = (frame - size * scales) / 2
        seen = np.maximum(margins, (frame - self.framing.shape[:2]) // 2).astype(int)
        grid = Grid.over(map(range, seen, frame - seen), answer.cells or IMAGE_CELLS)
        shown = example.values[grid.down[0] : grid.down[-1], grid.across[0] : grid.across[-1]]
        colour = np.median(shown, axis=(0, 1))

        def hide(values: np.ndarray, down: slice, across: slice) -> None:
            values[down, across] = colour

        importance = answer.importance(grid, (2, 2), hide)
        down, across = (
            ((np.array(edges) - margin) / scale).clip(0, limit).round().astype(int).tolist()
            for edges, margin, scale, limit in zip(
                (grid.down, grid.across), margins, scales * np.ones(2), size, strict=True
            )
        )

        def draw(figure: Any) -> None:
            extent = across[0], across[-1], down[-1], down[0]
            for axes in (panels := figure.subplots(1, 2)):
                axes.imshow(shown[..., :3], extent=extent)
                axes.set_axis_off()
            veil_unimportant(panels[1], importance, extent, "upper")

        return Explanation(
            example.title, answer, importance, [*pairwise(down)], [*pairwise(across)], draw, (7, 4)
        )
