"""The settings that say how the classifier's examples are read and encoded."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from common.series.encoders import Network
from common.settings.sections import ADJUSTABLE, INHERITED, PATH
from common.vision.settings import FreezingSettings, is_pretrained

FIXED_NETWORKS = ("rocket", "fixed", "blend")


class InputSettings(FreezingSettings):
    title = "Inputs and labels"

    labels: Literal["auto", "hard", "soft", "multi", "regression"] = "auto"
    """Learn the most likely class, a distribution, each class by itself, or numbers."""
    label_smoothing: float | None = Field(None, ge=0, lt=1)
    """The fraction of a target that is spread evenly. By default 0.05 for hard labels, else 0."""
    class_weights: tuple[str, ...] = ()
    """`balanced`, or NAME=WEIGHT for the classes that should not count 1."""
    favour_rare: bool = True
    """Choose a rare class's label sooner. It changes no probability. Not with --class-weights."""
    doubt_labels: bool = True
    """Where many labels look wrong, weigh each against what a solved head sees."""
    true_class_probabilities: bool = False
    """Where labels are doubted, give the true class's probability, and not a written label's."""
    flag_unknown: bool = True
    """Keep in the model what ordinary inputs are like, for `predict`'s column `unknown`."""
    background: bool = False
    """Learn the unlabelled stretches of recordings as the class `background`, for `detect`."""
    unlabelled_data: Annotated[str | None, PATH, ADJUSTABLE] = None
    """More examples of the same kind, without labels, for a solved head to learn from."""
    modality: Annotated[Literal["auto", "series", "images", "audio"], ADJUSTABLE] = "auto"
    """What the data holds. By default its files decide."""
    input_key: Annotated[str | None, ADJUSTABLE] = None
    """The array or columns that hold the series, where that is not plain."""
    label_key: Annotated[str | None, ADJUSTABLE] = None
    """The array or column of the labels; or A,B,C, a column for each class; or `first` or `last`.
    """
    label_separators: Annotated[str, ADJUSTABLE] = ";|,"
    """The separators of several labels in a cell. By default a comma only where that is plain."""
    channel_axis: Annotated[Literal["auto", "first", "last"], ADJUSTABLE] = "auto"
    """Where a series' array has its channels. By default, on the shorter axis."""
    standardise: Annotated[Literal["training", "series"], INHERITED] = "training"
    """Scale series by the training data's mean and spread, or each by its own."""
    network: Annotated[Literal[Network, "rocket", "fixed", "blend"], INHERITED] = "residual"
    """For series: a trained network, `rocket` or all `fixed` features, or a `blend` of both."""
    distortion: float = Field(1.0, ge=0, le=10)
    """How strongly series and sounds are augmented. 0 turns it off."""
    crop_seconds: float = Field(5.0, gt=0)
    """Training hears a random part of a longer clip. Prediction hears all of it."""
    match_length: bool = True
    """Split a sound that is longer than training's, and loop a shorter one, for Whisper."""
    slow_down: int | None = Field(None, ge=1, le=64)
    """Hear sounds this many times as slow, and so above 8 kHz. By default, where they need it."""
    head: Annotated[Literal["linear", "ridge"], INHERITED] = "linear"
    """For images and sounds: learn the head by gradient, or solve it on several layers."""
    encoder: Annotated[str, INHERITED] = "small"
    """For sounds: small, from nothing; or a Whisper's or AST's Hub id or folder."""
    rows: Annotated[Literal["auto", "series", "moments"], ADJUSTABLE] = "auto"
    """Whether a row of a table is a whole series, or one moment of a recording."""
    id_column: Annotated[str | None, ADJUSTABLE] = None
    """The column, or columns A,B, that name a row's recording. By default a usual name."""
    time_column: Annotated[str | None, ADJUSTABLE] = None
    """The column that puts a recording's rows in order. By default a usual name."""
    resample: bool = True
    """Put training recordings on one grid: at one rate, short gaps filled, split at long ones."""
    window: PositiveInt | None = None
    """Cut recordings into examples of this many rows."""
    stride: PositiveInt | None = None
    """Rows from one window's start to the next. By default --window."""

    @property
    def pretrained_part(self) -> str | None:
        names = (name for name in (self.encoder, self.backbone) if is_pretrained(name))
        return next(names, None)

    @property
    def sweep_name(self) -> str:
        if self.tunes_features or not self.solves_head:
            return f"{self.recipe}-pretrained" if self.pretrained_part else self.recipe
        if self.head == "ridge":
            return f"{self.recipe}-{'sounds' if is_pretrained(self.encoder) else 'images'}"
        return f"{self.recipe}-{'blend' if self.trains_network else 'fixed'}"

    @property
    def is_closed_form(self) -> bool:
        return self.head == "ridge"

    @property
    def solves_head(self) -> bool:
        return self.network in FIXED_NETWORKS or self.head == "ridge"

    @property
    def trains_network(self) -> bool:
        """Whether a whole network learns, alone or beside a solved head."""
        return not self.solves_head or self.network == "blend"

    @property
    def has_rival_start(self) -> bool:
        """Whether the solved head alone competes with what is trained from it."""
        return self.tunes_features or (self.network == "blend" and self.effort != "quick")

    @property
    def tunes_features(self) -> bool:
        """Whether the encoder beneath a solved head goes on to learn."""
        return self.head == "ridge" and self.trains_backbone

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.stride and not self.window:
            raise ValueError("--stride needs a --window")
        return self
