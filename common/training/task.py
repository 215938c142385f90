"""All that the engine knows of a recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from common.core.batches import Examples, Named

if TYPE_CHECKING:
    from common.core.evaluation import Evaluator, Report
    from common.core.samples import Sample
    from common.distributed.rounds import Rounds


@dataclass(frozen=True, kw_only=True)
class Task:
    """Values and plain functions. Every process builds the same one."""

    model: nn.Module
    """What is trained. Mixed precision and compilation apply to its `forward`."""
    train_size: int
    """How many training examples there are: the length of an epoch."""
    load: Callable[[Examples], Any]
    """A micro-batch's CPU tensors, in any nesting. Draw from `Examples.generators` only."""
    forward: Callable[[Any, Any, int], Named]
    """(model, micro-batch, step) -> named sums over the micro-batch, of which "loss" is minimised.

    With `batch_loss`, it returns outputs with one row for each example instead.
    """
    steps: int | None = None
    """The run's length where the settings leave it open, as when it depends on the data."""
    batches: Callable[[int], Sequence[int]] | None = None
    """step -> the examples of its whole batch. By default, shuffled epochs."""
    rounds: "Rounds | None" = None
    """Examples that actor processes make. When `load` is called, it holds the step's round."""
    weight: Callable[[Any], float] | None = None
    """micro-batch -> what its sums count, such as tokens. By default, its examples."""
    batch_loss: Callable[[Named, int], Named] | None = None
    """(the whole batch's outputs, step) -> named mean losses, for a loss that couples examples."""
    after_step: Callable[[Named, int], None] | None = None
    """(the outputs that `batch_loss` saw, step), after each update that was not skipped.

    The place for state that is not learned by gradient. Keep such state in the model's buffers.
    """
    coefficients: Callable[[int], Mapping[str, float]] | None = None
    """step -> scheduled values to log beside the losses."""
    name_of: Callable[[int], str] | None = None
    """example -> its name in messages. By default, its number."""
    preview: "Callable[[Examples], Sample] | None" = None
    """A picture of these examples as the model gets them, for `inspect`."""
    layers: Sequence[nn.Module] = ()
    """The model's parts from input to output, for `--layer-decay`. By default, its children."""
    decays: Callable[[nn.Parameter], bool] | None = None
    """parameter -> whether `--weight-decay` applies to it. By default it applies to all."""
    initialise: Callable[[str], None] | None = None
    """What `--init-from` does with its value. By default, `export.initialise_from`."""
    frozen: tuple[str, ...] = ()
    """Name prefixes of weights that `build` loads and nothing changes. Checkpoints omit them."""
    blocks: nn.ModuleList | None = None
    """Large parts of the model that FSDP may shard. Every forward pass must call each, in order."""
    exported: tuple[str, ...] = ("",)
    """Name prefixes of the weights that go into `model/`. By default, all."""

    evaluate: "Callable[[Any, Evaluator, Any], Report] | None" = None
    """(model, evaluator, `val` or `test`) -> metrics and samples."""
    evaluate_at_end: "Callable[[Any, Evaluator, Any], Report] | None" = None
    """Like `evaluate`, for metrics too slow to repeat: taken once, with the exported weights."""
    evaluate_untrained: bool = False
    """Evaluate before the first step too, so that the results show what training gained."""
    val: Any = None
    test: Any = None
    best_by: str | None = "loss"
    """The validation metric that chooses the exported weights. With None they are the last."""
    higher_is_better: bool = False

    fingerprint: Mapping[str, str] = field(default_factory=dict)
    """A digest of each part of the data that shapes the run. A resume must find the same."""
    assets: Mapping[str, Any] = field(default_factory=dict)
    """What inference needs beside weights and settings, as JSON values."""
    next_command: str = ""
    """What to suggest when the run ends; `{run}` stands for its folder."""
