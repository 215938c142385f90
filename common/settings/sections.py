"""The settings that every recipe has, in the sections that `--help` shows.

A setting is declared once. Its flag, its YAML key, its help and its entry in W&B follow from that.
"""

from copy import copy
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from pydantic.fields import FieldInfo

ADJUSTABLE = "adjustable"
"""Marks a setting that does not shape training, and so may change when a run is resumed."""

THIS_LAUNCH = "this launch"
"""Marks an adjustable setting that suits one machine or launch. A resume does not keep it."""

PATH = "path"
"""Marks a setting that may name a file or folder: `~` is expanded, and a run stores it in full."""

INHERITED = "inherited"
"""Marks a setting that shapes the network: its default is the value of the `--init-from` run."""

IN_STEPS = "in steps"
"""Marks a place in the schedule, which moves with the run's length when `--fit-minutes` sets it."""

MAIN_SETTINGS = ("data", "test_data", "output", "preset", "effort", "steps", "batch_size", "lr")
"""What most runs need. `--help` shows these first."""

READING_NAMES = (
    "table",
    "pattern",
    "split_column",
    "data_config",
    "encoding",
    "delimiter",
    "decimal",
    "stream",
    "cache_gb",
    "shuffle_blocks",
)
"""Settings of the readers, whose names a recipe may declare anew for a purpose of its own."""

NEEDS_ALL_FEATURES = (
    "would encode and keep all the data before the first step, which --stream is there to avoid. "
    "Leave one of them out"
)

TRUE = ("true", "yes", "on", "1")
FALSE = ("false", "no", "off", "0")

Fraction = Annotated[float, Field(ge=0, lt=1)]
Schedule = Literal["constant", "cosine", "step", "multistep", "linear", "wsd"]


class Section(BaseModel):
    """Settings that `--help` shows together, under `title`."""

    model_config = ConfigDict(
        defer_build=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )
    title: ClassVar[str] = "Recipe"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Pydantic forgets a field's range and help when a subclass gives it another default.
        bases = (base for base in reversed(cls.__bases__) if issubclass(base, BaseModel))
        for name, field in {n: f for base in bases for n, f in base.model_fields.items()}.items():
            if name in READING_NAMES and name in vars(cls).get("__annotations__", {}):
                continue  # it is the recipe's own setting
            if name in vars(cls) and not isinstance(vars(cls)[name], FieldInfo):
                inherited = copy(field)
                inherited.default = vars(cls)[name]
                setattr(cls, name, inherited)
        super().__init_subclass__(**kwargs)


class DataSettings(Section):
    title = "Data"

    data: Annotated[str | None, PATH, ADJUSTABLE] = None
    """A folder, archive, table, saved dataset, Hub id or URL. Without it, the demo runs."""
    more_data: Annotated[tuple[str, ...], PATH, ADJUSTABLE] = ()
    """Further sources of the same set. Repeating --data gives them too."""
    val_data: Annotated[str | None, PATH, ADJUSTABLE] = None
    """Validation data. Without it, a part of --data is held out."""
    test_data: Annotated[str | None, PATH, ADJUSTABLE] = None
    """Data to evaluate once, at the end, with the exported weights."""
    val_fraction: Fraction = 0.05
    """The fraction of --data to hold out. 0 turns validation off."""
    skip_bad_files: Annotated[bool, ADJUSTABLE] = False
    """Go on without the files that cannot be read. A run lists them in run.json."""
    file_column: Annotated[str | None, ADJUSTABLE] = None
    """The column of a table that names the file. By default a usual name."""
    workers: Annotated[int, ADJUSTABLE, THIS_LAUNCH] = Field(0, ge=0)
    """Processes that load batches ahead, for each training process. Changes no result."""
    auto_workers: Annotated[bool, ADJUSTABLE, THIS_LAUNCH] = True
    """On a GPU, time a few steps and start the workers that it needs. --workers turns this off."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the initial weights, the order of examples and all noise."""

    @model_validator(mode="before")
    @classmethod
    def _given_workers_are_kept(cls, values: Any) -> Any:
        is_given = isinstance(values, dict) and "workers" in values
        return {"auto_workers": False, **values} if is_given else values


class SplitSettings(Section):
    title = "Data"

    split_seed: int | None = Field(None, ge=0, lt=2**32)
    """Fixes which examples are held out. By default it follows --seed."""
    fold: int | None = Field(None, ge=0)
    """Validate on this fold, counted from 0. `lockstep crossval` runs them all."""
    folds: int | None = Field(None, ge=2)
    """How many folds there are. By default one for each value of --group-column."""
    group_related: bool = True
    """Never score an example whose copy, near-copy or patient (or the like) is trained on."""
    augmented_copies: bool = True
    """Take mirrored, turned, cropped and shifted copies for near-copies too."""

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.folds and (self.fold is None or self.fold >= self.folds):
            raise ValueError(f"--folds {self.folds} needs a --fold from 0 to {self.folds - 1}")
        return self


class ReadingSettings(Section):
    title = "Reading data"

    table: Annotated[str | None, PATH, ADJUSTABLE] = None
    """The table that names the files. By default it is found by what it holds."""
    label_column: Annotated[str | None, ADJUSTABLE] = None
    """The column of the class, speaker or caption. By default a usual name, else the sub-folder."""
    split_column: Annotated[str | None, ADJUSTABLE] = None
    """The column that says train, val or test. By default a usual name."""
    group_column: Annotated[str | None, ADJUSTABLE] = None
    """The column of the patient or source, held out as a whole. By default a usual name."""
    pattern: Annotated[str | None, ADJUSTABLE] = None
    """What the parts of a file's path mean, such as '{split}/*/{label}/*'."""
    data_config: Annotated[str | None, ADJUSTABLE] = None
    """The configuration of a Hub data set."""
    encoding: Annotated[str | None, ADJUSTABLE] = None
    """A table's encoding, such as cp1251. By default UTF-8, UTF-16 or Windows-1252."""
    delimiter: Annotated[str | None, ADJUSTABLE] = None
    """A table's delimiter: one character, `tab` or `space`. By default it is detected."""
    decimal: Annotated[str | None, ADJUSTABLE] = None
    """A table's decimal mark: `.` or `,`. The other then separates thousands."""
    tidy_labels: bool = True
    """Read `Cat` and `cat` as one class, and `NaN` or an empty cell as unknown."""
    check_labels: bool = True
    """Read annotation tools' files anywhere in the data, and stop at labels that stay unread."""
    image_fit: Literal["whole", "backbone"] = "whole"
    """Pad an image to a square; or crop or squeeze it, as the backbone's own processor does."""
    bands: Annotated[str, INHERITED] = Field("all", pattern=r"^(all|rgb|[1-9]\d*(,[1-9]\d*)*)$")
    """The bands of a TIFF to learn from: all, or some such as 4,3,2; or rgb, as a photograph."""
    pixel_bits: int | None = Field(None, ge=8, le=32)
    """The bits that images of more than 8 really use, such as 12. By default they are measured."""


class EncoderSettings(Section):
    title = "Encoder"

    width: Annotated[PositiveInt, INHERITED] = 32
    """The channels of the small network's first stage."""

    @property
    def pretrained_part(self) -> str | None:
        """The name of the pretrained encoder, if there is one."""
        return None

    @property
    def pretrained_parts(self) -> list[str | None]:
        """That name, and those of any encoders beside it."""
        return [self.pretrained_part]


class SignalSettings(EncoderSettings):
    """The settings that series and sounds share."""

    distortion: float = Field(1.0, ge=0, le=10)
    """How strongly series and sounds are augmented. 0 turns it off."""


class StreamSettings(Section):
    title = "Large data"

    stream: bool = False
    """Read Parquet or WebDataset shards as the work goes on, and not all before it."""
    cache_gb: Annotated[float | None, ADJUSTABLE] = Field(None, gt=0)
    """The disk that streamed shards may take, or else a split's decoded files. By default 20."""
    shuffle_blocks: PositiveInt | None = None
    """How many blocks of a stream are shuffled together. By default it follows the data's size."""


class LengthSettings(Section):
    title = "Length"

    steps: int | None = Field(1000, gt=0)
    """Optimizer updates. A larger number extends a run."""
    epochs: Annotated[float | None, ADJUSTABLE] = Field(None, gt=0)
    """Passes over the training data, instead of --steps."""
    stop_at: Annotated[int | None, ADJUSTABLE, THIS_LAUNCH] = Field(None, gt=0)
    """Pause after this step, without changing the schedule."""
    max_minutes: Annotated[float | None, ADJUSTABLE, THIS_LAUNCH] = Field(None, gt=0)
    """Pause after this long, without changing the schedule."""
    fit_minutes: Annotated[float | None, ADJUSTABLE, THIS_LAUNCH] = Field(None, gt=0)
    """Measure the pace, and take as many steps as end a whole schedule in about this long."""


class BatchSettings(Section):
    title = "Batch"

    batch_size: int = Field(32, gt=0)
    """Examples in one update, over all processes."""
    micro_batch_size: Annotated[int | None, ADJUSTABLE, THIS_LAUNCH] = Field(None, gt=0)
    """Examples in one forward pass. By default, the batch divided over the processes."""
    gradient_accumulation_steps: Annotated[int | None, ADJUSTABLE, THIS_LAUNCH] = Field(None, gt=0)
    """Forward passes for each process and update, instead of --micro-batch-size."""
    exact: Annotated[bool, ADJUSTABLE] = False
    """Sum gradients in a fixed order, for bit-identical weights on any process count."""
    deterministic: Annotated[bool, ADJUSTABLE] = True
    """Keep cuDNN to kernels that repeat their bits. Without it, cuDNN picks the fastest."""

    @model_validator(mode="after")
    def _one_way_to_cut(self) -> Self:
        if self.micro_batch_size and self.gradient_accumulation_steps:
            raise ValueError("Give either --micro-batch-size or --gradient-accumulation-steps")
        if self.exact and not self.deterministic:
            raise ValueError("Give either --exact or --no-deterministic")
        return self


class OptimizerSettings(Section):
    title = "Optimizer"

    optimizer: str = "adamw"
    """Any name in torch.optim, in any case. `muon` leaves all but the matrices to AdamW."""
    lr: float = Field(1e-3, gt=0)
    """The peak learning rate."""
    betas: tuple[Fraction, Fraction] | None = None
    """Decay rates of the Adam family's moments. By default, the optimizer's own."""
    momentum: Fraction = 0.0
    """Momentum, for SGD and RMSprop."""
    amsgrad: bool = False
    """Use the AMSGrad variant of Adam."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay, as the chosen optimizer defines it."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """Each layer's learning rate is this times that of the layer after it."""
    layer_groups: int = Field(0, ge=0)
    """Neighbouring layers share a rate in this many groups, for fewer kernel launches. 0 is off."""
    clip_norm: float = Field(0.0, ge=0)
    """Scale the gradient down to this norm. 0 turns clipping off."""
    ema: Fraction = 0.0
    """Validate and export a moving average of the weights with this decay. 0 turns it off."""


class ScheduleSettings(Section):
    title = "Schedule"

    schedule: Schedule = "cosine"
    """How the learning rate falls after the warm-up. `wsd` is warm-up, stable, decay."""
    warmup_steps: Annotated[int, IN_STEPS] = Field(0, ge=0)
    """Steps over which the learning rate rises from --warmup-lr to --lr."""
    warmup_lr: float = Field(0.0, ge=0)
    """The learning rate of the first warm-up step."""
    min_lr: float = Field(0.0, ge=0)
    """The schedule decays no further than this."""
    decay_rate: float = Field(0.1, gt=0, le=1)
    """The factor of each drop, for `step` and `multistep`."""
    decay_every: Annotated[int, IN_STEPS] = Field(1000, gt=0)
    """Steps between drops, for `step`."""
    milestones: Annotated[tuple[PositiveInt, ...], IN_STEPS] = ()
    """The steps after which `multistep` drops."""
    decay_fraction: float = Field(0.2, gt=0, le=1)
    """The last fraction of the steps after the warm-up, over which `wsd` falls in a line."""

    @model_validator(mode="after")
    def _multistep_has_milestones(self) -> Self:
        if self.schedule == "multistep" and not self.milestones:
            raise ValueError("--schedule multistep needs steps, such as --milestones 600,800")
        return self


class RunSettings(Section):
    title = "Run"

    preset: Annotated[Literal["demo", "small", "paper", "auto"], ADJUSTABLE] = "small"
    """A set of defaults: `demo` without --data, else `auto`, which looks at the data."""
    output: Annotated[str | None, PATH, ADJUSTABLE, THIS_LAUNCH] = None
    """The run folder; by default a new one under runs/. An existing run is resumed."""
    log_every: Annotated[int, ADJUSTABLE] = Field(50, gt=0)
    """Steps between rows of training metrics."""
    eval_every: Annotated[int, ADJUSTABLE] = Field(500, gt=0)
    """Steps between validations. The last step is validated too."""
    save_every: Annotated[int, ADJUSTABLE] = Field(500, gt=0)
    """Steps between checkpoints. The best step and the last are saved too."""
    keep: Annotated[int, ADJUSTABLE] = Field(2, gt=0)
    """How many of the newest checkpoints to keep, besides the best."""
    patience: Annotated[int | None, ADJUSTABLE] = Field(None, gt=0)
    """End the run after this many validations in a row without a gain."""
    give_up_at: Annotated[int | None, ADJUSTABLE] = Field(None, gt=0)
    """End the run at this step if no validation has beaten the probe of step 0 by a twentieth."""
    init_from: str | None = None
    """Start from the weights of this run, model folder, safetensors file or W&B artifact."""
    max_skipped_steps: Annotated[int, ADJUSTABLE] = Field(10, gt=0)
    """Stop with an error after this many updates in a row that are not finite."""
    timeout_seconds: Annotated[float, ADJUSTABLE] = Field(1800.0, ge=1)
    """Stop with an error when a process or a loader worker makes no progress for this long."""
    shared_disk: Annotated[bool, ADJUSTABLE] = True
    """Refuse an --output that not all machines see: any of them may be first when it resumes."""
    profile: Annotated[bool, ADJUSTABLE, THIS_LAUNCH] = False
    """Trace a few steps into the run folder, and print where their time goes."""


class WandbSettings(Section):
    title = "W&B"

    wandb_project: Annotated[str | None, ADJUSTABLE] = None
    """By default WANDB_PROJECT, else `lockstep`."""
    wandb_entity: Annotated[str | None, ADJUSTABLE] = None
    """The team or user. By default WANDB_ENTITY."""
    wandb_group: Annotated[str | None, ADJUSTABLE] = None
    """By default WANDB_RUN_GROUP."""
    wandb_name: Annotated[str | None, ADJUSTABLE] = None
    """By default WANDB_NAME, else the run folder's name."""
    wandb_tags: Annotated[tuple[str, ...], ADJUSTABLE] = ()
    """By default WANDB_TAGS."""
    wandb_log_model: Annotated[bool, ADJUSTABLE] = False
    """Store model/ as an artifact when the run ends or pauses."""
    log_with: Annotated[tuple[Literal["wandb", "tensorboard", "mlflow"], ...], ADJUSTABLE] = ()
    """Log to `tensorboard` or `mlflow` as well. WANDB_MODE=disabled turns W&B off."""
