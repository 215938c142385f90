"""`Config`: the settings of a run, which a recipe extends with its own."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    ModelWrapValidatorHandler,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from common.core.console import flag
from common.core.urls import SECRET_IN_URL, holds_secret
from common.settings.sections import (
    PATH,
    READING_NAMES,
    BatchSettings,
    DataSettings,
    LengthSettings,
    OptimizerSettings,
    ReadingSettings,
    RunSettings,
    ScheduleSettings,
    Section,
    SplitSettings,
    StreamSettings,
    WandbSettings,
)

# Which value a setting gets. From weakest to strongest:
#
# 1. the class's default
# 2. the preset's
# 3. what `Config.implied` derives from other settings
# 4. what the `auto` preset has chosen from the data
# 5. an earlier run's: all settings of the run that is resumed, or the shape of `--init-from`
# 6. what the user gives: a file's values, then the flags

Values = Mapping[str, Any]

ALTERNATIVES = (("steps", "epochs"), ("micro_batch_size", "gradient_accumulation_steps"))
"""Two ways to say one thing. Giving one of them cancels what a weaker layer said of the other."""


def resolve(
    kind: Any, given: Values, chosen: Values | None = None, earlier: Values | None = None
) -> dict[str, Any]:
    """Return the values of a `Config` class. Until `auto` has chosen, it has those of `small`."""
    explicit = (chosen or {}, earlier or {}, given)
    stated = merge(*explicit)
    preset = kind.default_preset(stated)
    if preset == "auto":
        preset = explicit[0].get("preset", preset)
    defaults = kind.presets.get(preset, {})
    draft = kind.model_construct(**_typed(kind, merge(defaults, stated, {"preset": preset})))
    implied = draft.implied({name for layer in explicit for name in layer})
    return merge(defaults, implied, *explicit, {"preset": preset})


def merge(*layers: Values) -> dict[str, Any]:
    """Let each layer overrule those before it."""
    values: dict[str, Any] = {}
    for layer in layers:
        for pair in ALTERNATIVES:
            if any(layer.get(name) is not None for name in pair):
                values |= dict.fromkeys(pair)
        values |= layer
    return values


def _typed(kind: Any, values: Values) -> dict[str, Any]:
    """Convert each value by itself. A wrong one is left for the whole class to report."""
    typed = {}
    for name in values.keys() & kind.model_fields.keys():
        with suppress(ValidationError):
            typed[name] = _adapter(kind, name).validate_python([values[name]])[0]
    return typed


@cache
def _adapter(kind: Any, name: str) -> TypeAdapter[Any]:
    """Return the validator of one setting, inside a tuple so that it takes the class's rules."""
    field = kind.model_fields[name]
    annotation: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(tuple[annotation], config=kind.model_config)


# `Config`: the settings of a run, which a recipe extends with its own.


@dataclass(frozen=True)
class Choice:
    """What the `auto` preset makes of the data: defaults, and the reason for them."""

    settings: Mapping[str, Any]
    reason: str

    @classmethod
    def small(cls, reason: str) -> "Choice":
        """Return the choice of the `small` preset, for this reason."""
        return cls({"preset": "small"}, f"the small preset, since {reason}.")


class Config(
    StreamSettings,
    SplitSettings,
    WandbSettings,
    RunSettings,
    ScheduleSettings,
    OptimizerSettings,
    BatchSettings,
    LengthSettings,
    ReadingSettings,
    DataSettings,
):
    """A recipe subclasses this with its name, its own settings, and its presets."""

    title = "Recipe"
    recipe: ClassVar[str] = "recipe"
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """What each preset changes in the class's defaults."""
    sources: ClassVar[tuple[str, ...]] = ("data",)
    """The settings that name data. With none of them given, the preset is `demo`."""
    help_example: ClassVar[str] = "--data DATA --output runs/first"
    """The flags of the command with which `--help` opens."""
    help_settings: ClassVar[tuple[str, ...]] = ()
    """The recipe's own settings that `--help` shows first, beside `MAIN_SETTINGS`."""
    card_example: ClassVar[str] = ""
    """A line of Python that uses the `predictor`, for the model card."""
    learns_labels: ClassVar[bool] = True
    """Whether it learns its examples' labels. A run that starts from it then never scores those."""
    reads_in_parallel: ClassVar[bool] = False
    """Whether all processes may run `choose` and `build` at once, and so share the decoding.

    Otherwise the main one goes first, which suits a `build` that downloads or writes files.
    """
    usual_groups: ClassVar[tuple[str, ...]] = (
        "patient", "subject", "participant", "person", "user", "donor", "animal", "mouse",
        "specimen", "cell", "group", "session",
    )  # fmt: skip
    """The columns that give groups without being named, the widest first."""

    _reading: Any = PrivateAttr(None)
    """The run's `Reading`, which `choose` and `build` share so that the data is opened once."""

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        """Return the defaults that follow from other settings, such as fine-tuning's lower rate.

        `self` has every value but the implied ones, and `given` names those that are no defaults.
        """
        return {}

    def choose(self, given: Collection[str]) -> Choice:
        """Look at the data, and choose the defaults of `auto`. `given` names what the user set.

        A recipe that does not override this has no `auto`, and takes `small`.
        """
        return Choice.small("this recipe has nothing better")

    @model_validator(mode="wrap")
    @classmethod
    def _resolve(
        cls, given: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        """Fill in the preset, however the settings are made: by flags, or by calling the class."""
        if not isinstance(given, dict):
            return validate(given)
        if isinstance(sources := given.get("data"), list | tuple) and sources:
            given = given | {"data": sources[0], "more_data": sources[1:]}
        config = validate(resolve(cls, given, **info.context or {}))
        config.model_fields_set.intersection_update(given)
        return config

    @model_validator(mode="after")
    def _urls_hold_no_secret(self) -> Self:
        for name in self.marked(PATH):
            if any(map(holds_secret, self.paths(name))):
                raise ValueError(f"{flag(name)} {SECRET_IN_URL}")
        return self

    @model_validator(mode="after")
    def _stream_has_one_source(self) -> Self:
        if self.stream and self.more_data:
            raise ValueError("--stream takes one --data. Put all the shards below one prefix")
        return self

    def __eq__(self, other: object) -> bool:
        """Compare the values, and not which of them the user gave."""
        return type(self) is type(other) and vars(self) == vars(other)

    @property
    def given_values(self) -> dict[str, Any]:
        """The values that the user has set, by flag, file or argument."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def paths(self, name: str) -> list[str]:
        """Return the paths or URLs that a setting holds: none, one or several."""
        value = getattr(self, name)
        return list(map(str, value if isinstance(value, tuple | list) else filter(None, [value])))

    @property
    def data_sources(self) -> tuple[str, ...]:
        return (self.data, *self.more_data) if self.data else ()

    @property
    def input_paths(self) -> list[str]:
        """Every path or URL that the run reads data from."""
        names = (name for name in self.marked(PATH) if name != "output")
        return [path for name in names for path in self.paths(name)]

    @property
    def sweep_name(self) -> str:
        """The file in `sweeps/` that searches the settings of this kind of model."""
        return self.recipe

    @property
    def solved_during_training(self) -> tuple[str, ...]:
        """Name prefixes of the tensors that a closed form derives from the trained weights.

        It magnifies their rounding, so `verify` compares these only where it expects the same bits.
        """
        return ()

    @property
    def max_cpu_micro_batch_size(self) -> int | None:
        """The most that a CPU takes in one pass, unasked. It gets no warning as memory runs out."""
        return None

    @property
    def seed_of_split(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

    @classmethod
    def default_preset(cls, values: Mapping[str, Any]) -> str:
        """Return the preset that `values` name, or else the one for their kind of source."""
        has_data = any(values.get(name) is not None for name in cls.sources)
        preset = values.get("preset") or ("auto" if has_data else "demo")
        return "small" if preset == "auto" and cls.choose is Config.choose else str(preset)

    @classmethod
    def marked(cls, marker: str) -> list[str]:
        """Return the names of the settings that carry a marker such as `ADJUSTABLE`."""
        return [name for name, field in cls.model_fields.items() if marker in field.metadata]

    @classmethod
    def redeclares(cls, name: str) -> bool:
        """Whether the recipe has given one of `READING_NAMES` a meaning of its own."""
        own_classes = (base for base in cls.__mro__ if base not in Config.__mro__)
        return name in READING_NAMES and any(
            name in vars(base).get("__annotations__", {}) for base in own_classes
        )

    @classmethod
    def section_of(cls, name: str) -> str:
        """Return the title of the class that first declared a setting."""
        sections = (base for base in reversed(cls.__mro__) if issubclass(base, Section))
        return next(base.title for base in sections if name in base.model_fields)
