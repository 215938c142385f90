"""`Task`: all that the engine knows of a recipe."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from common.core.batches import Examples, TensorDict
from common.core.errors import UserError, suggest

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from common.core.evaluation import Evaluator, Report
    from common.core.samples import Sample
    from common.data.reading import Reading
    from common.distributed.actors import Rounds


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """Where the examples come from, and how they are batched and shown."""

    train_size: int | None = None
    load: Callable[[Examples], Any] | None = None
    steps: int | None = None
    """As the fields of `Task`, which may be left out where these are given."""
    example_count: int | None = None
    """The user's examples, for the model card, where `train_size` counts segments or a sample."""
    batches: Callable[[int], Sequence[int]] | None = None
    """step -> the examples of its whole batch. By default, shuffled epochs."""
    rounds: "Rounds | None" = None
    """Examples that actor processes make. When `load` is called, it holds the step's round."""
    name_of: Callable[[int], str] | None = None
    """example -> its name in messages. By default, its number."""
    preview: "Callable[[Examples], Sample] | None" = None
    """examples -> a picture of them as the model gets them, for `inspect`."""
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    """A digest of each part of the data that shapes the run. A resume must find the same."""
    reading: "Reading | None" = None
    """What the readers found and left out, for run.json and `inspect`."""
    prepare: "Callable[[Evaluator], None] | None" = None
    """Called before the steps, once the model has its weights and its device, to fill a cache."""
    absent: Mapping[str, str] = field(default_factory=dict)
    """A key that this run's batches lack -> the message for a `forward` that asks for it."""


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One of several updates that a step makes in turn on the same batch, as in a GAN."""

    name: str
    """It goes before the names of this turn's losses."""
    trains: nn.Module
    """The part of the model that this turn updates. The parts of other turns get no gradient."""
    forward: Callable[[Any, Any, int], TensorDict]
    """As `Task.forward`. It is given the whole model."""
    optimizer: "Callable[[Any], Optimizer] | None" = None
    """As `Weights.optimizer`, which is the default. It is given `trains`."""
    scheduler: "Callable[[Optimizer, int], LRScheduler] | None" = None
    """As `Weights.scheduler`, which is the default."""
    every: int = 1
    """The turn is taken at the steps that are multiples of this."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """How the outputs of `forward` become the loss of a whole batch."""

    weight: Callable[[Any], float] | None = None
    """micro-batch -> what its sums count, such as tokens. By default, its examples."""
    batch_loss: Callable[[TensorDict, int], TensorDict] | None = None
    """(the whole batch's outputs, step) -> named mean losses, for a loss that couples examples."""
    after_step: Callable[[TensorDict, int], None] | None = None
    """(the outputs that `batch_loss` saw, step), called after each update that was not skipped.

    This is the place for state that is not learned by gradient. Keep it in the model's buffers.
    """
    coefficients: Callable[[int], Mapping[str, float]] | None = None
    """step -> scheduled values to log beside the losses."""
    reduction: Literal["sum", "mean"] | None = None
    """Whether `forward` returns sums over the micro-batch, or means over what `weight` counts.

    Where it is not declared they are taken for sums, and a new run warns if they look like means.
    """
    turns: Sequence[Turn] = ()
    """Several updates in each step, each with its own optimizer, in place of `Task.forward`."""
    description: str = ""
    """The method in plain words, for the line that announces the run."""


def is_matrix(parameter: nn.Parameter) -> bool:
    """Whether a parameter has several axes, unlike a bias or a gain. It suits `Weights.decays`."""
    return parameter.ndim > 1


@dataclass(frozen=True, kw_only=True)
class Weights:
    """How the model's weights are started, optimised and sharded."""

    layers: Sequence[nn.Module] = ()
    """The model's parts from input to output, for `--layer-decay`. By default, its children."""
    decays: Callable[[nn.Parameter], bool] | None = None
    """parameter -> whether `--weight-decay` applies to it. By default it applies to all."""
    initialise: Callable[[str], None] | None = None
    """What `--init-from` does with its value. By default it loads each tensor that fits."""
    skipped_keys: Callable[[Mapping[str, Any]], tuple[str, ...]] | None = None
    """That run's assets -> name prefixes of its weights that would mean something else here."""
    required_keys: tuple[str, ...] = ()
    """Name prefixes that `--init-from` must supply, since they would be frozen at random values."""
    start: "Callable[[Evaluator], None] | None" = None
    """Sets a new run's weights in place, after any `--init-from`: the place for a closed form.

    Every process calls it, to share the work. The main process's weights are then given to all.
    """
    solved: int = 0
    """How many weights `start` solves that get no gradient, for the run's first line."""
    finish: "Callable[[Evaluator], None] | None" = None
    """Sets buffers that follow from a finished run's best weights, before they are exported.

    Every process calls it. The main process's model is exported.
    """
    frozen: tuple[str, ...] = ()
    """Name prefixes of weights that `build` loads and nothing changes. Checkpoints omit them."""
    blocks: nn.ModuleList | None = None
    """Large parts of the model that FSDP may shard. Every forward pass must call each, in order."""
    optimizer: "Callable[[Any], Optimizer] | None" = None
    """model -> an optimizer, in place of `--optimizer`. A group's rate is its schedule's peak."""
    scheduler: "Callable[[Optimizer, int], LRScheduler] | None" = None
    """(optimizer, steps) -> a scheduler, in place of `--schedule`. It steps after every step."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How the model is validated and tested, and which weights are the best."""

    evaluate: "Callable[[Any, Evaluator, Any], Report] | None" = None
    """(model, evaluator, `val` or `test`) -> metrics and samples."""
    samples: Callable[[Any, torch.device], Mapping[str, Any]] | None = None
    """(model, device) -> named samples, made at each validation, with or without `val` data."""
    evaluate_at_end: "Callable[[Any, Evaluator, Any], Report] | None" = None
    """Like `evaluate`, for metrics too slow to repeat: taken once, with the exported weights."""
    evaluate_untrained: bool = False
    """Evaluate before the first step too, so that the results show what training gained."""
    start_competes: bool = False
    """Export the weights that the run started with, unless a validation finds better ones."""
    advice_if_start_wins: str = ""
    """What works better, for the closing summary of a run that exports its start."""
    overview: "Callable[[], Sample] | None" = None
    """What `curves.png` shows, where the steps do so little that their curves are only noise."""
    val: Any = None
    """The validation data, in whatever form `evaluate` takes."""
    test: Any = None
    """The test data, which is evaluated once, at the end."""
    best_by: str | None = "loss"
    """The validation metric that chooses the exported weights. With None they are the last."""
    higher_is_better: bool = False
    """Whether a higher value of `best_by` is the better one."""


@dataclass(frozen=True, kw_only=True)
class Export:
    """What goes into `model/`."""

    exported: tuple[str, ...] = ("",)
    """Name prefixes of the weights to export. By default, all."""
    assets: Mapping[str, Any] = field(default_factory=dict)
    """What inference needs beside weights and settings, as JSON values."""
    next_command: str = ""
    """What to suggest when the run ends. `{run}` is its folder, and `{recipe}` its script."""


GROUPS: dict[str, type] = {
    "data": TrainingData,
    "objective": Objective,
    "weights": Weights,
    "evaluation": Evaluation,
    "export": Export,
}
GROUP_OF = {
    member.name: name
    for name, group in GROUPS.items()
    for member in fields(group)
    if member.name not in ("train_size", "load", "steps")
}


@dataclass(frozen=True, kw_only=True, init=False)
class Task:
    """What to train, as values and plain functions. Every process builds the same one.

    A group's field may also be given and read directly: `Task(..., val=rows).val`.
    """

    model: nn.Module
    """What is trained. Mixed precision and compilation apply to its `forward`."""
    train_size: int
    """How many training examples there are: the length of an epoch."""
    load: Callable[[Examples], Any]
    """examples -> a micro-batch's CPU tensors, in any nesting."""
    forward: Callable[[Any, Any, int], TensorDict]
    """(model, micro-batch, step) -> named sums over the micro-batch, of which "loss" is minimised.

    With `batch_loss`, it returns outputs with one row for each example instead.
    """
    steps: int | None = None
    """The run's length where the settings leave it open, as when it depends on the data."""
    data: TrainingData = field(default_factory=TrainingData)
    objective: Objective = field(default_factory=Objective)
    weights: Weights = field(default_factory=Weights)
    evaluation: Evaluation = field(default_factory=Evaluation)
    export: Export = field(default_factory=Export)

    def __init__(
        self,
        *,
        model: nn.Module,
        train_size: int | None = None,
        load: Callable[[Examples], Any] | None = None,
        forward: Callable[[Any, Any, int], TensorDict] | None = None,
        steps: int | None = None,
        data: TrainingData | None = None,
        objective: Objective | None = None,
        weights: Weights | None = None,
        evaluation: Evaluation | None = None,
        export: Export | None = None,
        **members: Any,
    ) -> None:
        groups: dict[str, Any] = {
            "data": data or TrainingData(),
            "objective": objective or Objective(),
            "weights": weights or Weights(),
            "evaluation": evaluation or Evaluation(),
            "export": export or Export(),
        }
        for name, group in groups.items():
            if not isinstance(group, GROUPS[name]):
                raise UserError(f"Task.{name} must be a common.{GROUPS[name].__name__}.")
        for name, value in members.items():
            if name not in GROUP_OF:
                raise TypeError(f"Task has no field {name}.{suggest(name, GROUP_OF)}")
            groups[GROUP_OF[name]] = replace(groups[GROUP_OF[name]], **{name: value})
        train_size = groups["data"].train_size if train_size is None else train_size
        load = groups["data"].load if load is None else load
        steps = steps or groups["data"].steps
        if train_size is None:
            raise UserError("A Task needs `train_size`, or a `data` that has it.")
        if turns := groups["objective"].turns:
            _check_turns(model, groups["objective"], forward)
            forward = turns[0].forward
        vars(self).update(
            model=model, train_size=train_size, load=load, forward=forward, steps=steps, **groups
        )
        _check(self)

    if not TYPE_CHECKING:  # so that mypy still reports a mistyped attribute

        def __getattr__(self, name: str) -> Any:
            if name not in GROUP_OF:
                raise AttributeError(f"Task has no field {name}.{suggest(name, GROUP_OF)}")
            return getattr(getattr(self, GROUP_OF[name]), name)


def _check_turns(model: nn.Module, objective: Objective, forward: object) -> None:
    turns = objective.turns
    if not all(isinstance(turn, Turn) for turn in turns):
        raise UserError("Task.turns must be a list of common.Turn.")
    if objective.batch_loss or forward not in (None, turns[0].forward):
        raise UserError(
            "A task with `turns` takes no `forward` or `batch_loss`: a turn has its own."
        )
    if len({turn.name for turn in turns} - {""}) < len(turns):
        raise UserError("Each of Task.turns needs a name of its own.")
    if min(turn.every for turn in turns) != 1:
        raise UserError("Turn.every must be at least 1, and exactly 1 for one of the turns.")
    for turn in turns:
        if not isinstance(turn.trains, nn.Module) or not (
            set(turn.trains.parameters()) <= set(model.parameters())
        ):
            raise UserError(f"The turn {turn.name} must train a module that is part of Task.model.")


def _check(task: Task) -> None:
    """Refuse a task whose fault would otherwise show only in the middle of a run."""
    if not isinstance(task.model, nn.Module):
        raise UserError(f"Task.model must be a torch.nn.Module, not {type(task.model).__name__}.")
    for part in (task, *(getattr(task, name) for name in GROUPS)):
        for member in fields(part):
            value = getattr(part, member.name)
            is_left_out = value is None and member.default is None
            if "Callable[" in str(member.type) and not (callable(value) or is_left_out):
                raise UserError(
                    f"Task.{member.name} must be a function, not {type(value).__name__}."
                )

    if task.objective.reduction not in (None, "sum", "mean"):
        raise UserError(
            f'Task.reduction must be "sum" or "mean", not {task.objective.reduction!r}.'
        )
    evaluation = task.evaluation
    for name, split in (("val", evaluation.val), ("test", evaluation.test)):
        if split is not None and evaluation.evaluate is None:
            raise UserError(
                f"The task has `{name}` data and no `evaluate` function. Give it "
                f"evaluate(model, evaluator, data), or leave `{name}` out."
            )
    try:
        json.dumps(dict(task.export.assets))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Task.assets must hold JSON values, since model/ stores them: {error}. Turn an array "
            "into a list with .tolist()."
        ) from None
