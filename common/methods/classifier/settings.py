"""The settings that say how the classifier's examples are read and encoded."""

from typing import Annotated, Literal

from pydantic import Field

from common.encoding.freezing import Mode
from common.modalities import ModalitySettings
from common.series.settings import FIXED_NETWORKS
from common.settings.sections import ADJUSTABLE, INHERITED, PATH
from common.vision.settings import is_pretrained

NOT_WITH_WISE_FT = ("ema", "init_from", "lora_rank", "second_backbone", "tune_blocks")


class InputSettings(ModalitySettings):
    title = "Inputs and labels"

    labels: Literal["auto", "hard", "soft", "multi", "regression", "normal"] = "auto"
    """Learn the likeliest class, a distribution, each class, numbers, or what is normal."""
    label_smoothing: float | None = Field(None, ge=0, lt=1)
    """The fraction of a target that is spread evenly. By default 0.05 for hard labels, else 0."""
    class_weights: tuple[str, ...] = ()
    """`balanced`, or NAME=WEIGHT for the classes that should not count 1."""
    favour_rare: bool = True
    """Choose a rare class's label sooner. It changes no probability. Not with --class-weights."""
    doubt_labels: bool = True
    """Where many labels look wrong, weigh each against what a linear probe sees."""
    true_class_probabilities: bool = False
    """Where labels are doubted, give the true class's probability, and not a written label's."""
    flag_unknown: bool = True
    """Keep in the model what ordinary inputs are like, for `predict`'s column `unknown`."""
    unknown_by_ridge: Annotated[bool, INHERITED] = True
    """For series, a ridge classifier's doubt counts in `anomaly_score` too."""
    background: bool = False
    """Learn the unlabelled segments of recordings as the class `background`, for `detect`."""
    unlabelled_data: Annotated[str | None, PATH, ADJUSTABLE] = None
    """More examples of the same kind, without labels, for a linear probe to learn from."""
    classes: str | None = None
    """The classes' names: A,B,C, or a file with `name` or `name: description` in each line."""
    use_names: bool = True
    """With a SigLIP backbone, let the classes' names count as far as the labels bear them out."""
    teacher: str | None = None
    """Distil this run's classifier into --backbone, which by default is then a small, fast one."""
    wise_ft: float = Field(0, ge=0, le=1)
    """The share of fine-tuned weights in a student's backbone (WiSE-FT). 0 turns it off."""
    label_key: Annotated[str | None, ADJUSTABLE] = None
    """The array or column of the labels; or A,B,C, a column for each class; or `first` or `last`.
    """
    label_separators: Annotated[str, ADJUSTABLE] = ";|,"
    """The separators of several labels in a cell. By default a comma only where that is plain."""
    head: Annotated[Literal["linear", "ridge"], INHERITED] = "linear"
    """For images and sounds: learn the head by gradient, or as a linear probe on several layers."""

    @property
    def mode(self) -> Mode:
        if self.labels == "normal":
            return "probe"
        if self.network == "blend":
            return "ensemble"
        if self.network in FIXED_NETWORKS:
            return "probe"
        if self.head == "ridge":
            return "finetune" if self.trains_backbone else "probe"
        return "gradient"

    @property
    def start_competes(self) -> bool:
        """Whether step 0, the probe alone, is a candidate for the best checkpoint."""
        return self.mode == "finetune" or (self.mode == "ensemble" and self.effort != "quick")

    @property
    def solved_during_training(self) -> tuple[str, ...]:
        return ("head.", "held_out", "mixer.", "noise.", "trust") if self.wise_ft else ()

    @property
    def sweep_name(self) -> str:
        if self.mode in ("gradient", "finetune"):
            return f"{self.recipe}-pretrained" if self.pretrained_part else self.recipe
        if self.mode == "ensemble":
            return f"{self.recipe}-blend"
        if self.network in FIXED_NETWORKS:
            return f"{self.recipe}-fixed"
        return f"{self.recipe}-{'sounds' if is_pretrained(self.encoder) else 'images'}"
