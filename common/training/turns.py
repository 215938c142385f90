"""A whole step: one update, or one for each of a task's turns."""

from common.training.learner import Learner
from common.training.loading.loader import LocalBatch
from common.training.step import StepResult, train_step


class Turns:
    """Takes the turns of a step. After one has run out of memory, it goes on with that one."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self._results: dict[str, StepResult] = {}

    @property
    def is_in_mid_step(self) -> bool:
        """Whether the weights lie between two steps, so that they must not be saved."""
        return bool(self._results)

    def take(self, local_batch: LocalBatch) -> StepResult:
        """Make the step's updates. With several, `loss` is the sum of theirs."""
        learner = self.learner
        for optimization in learner.due(local_batch.step)[len(self._results) :]:
            with learner.turn_of(optimization):
                self._results[optimization.turn.name] = train_step(learner, local_batch)
        results, self._results = self._results, {}
        if not learner.task.objective.turns:
            return results[""]
        losses = {
            f"{turn}_{name}": value
            for turn, result in results.items()
            for name, value in result.losses.items()
        }
        return StepResult(
            {"loss": sum(result.losses["loss"] for result in results.values()), **losses},
            sum(result.gradient_norm**2 for result in results.values()) ** 0.5,
            skipped=any(result.skipped for result in results.values()),
        )
