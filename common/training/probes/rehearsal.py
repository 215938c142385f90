"""Steps that are taken only to learn something, on a model that is then thrown away."""

from collections.abc import Generator
from contextlib import closing

from common.core.evaluation import Evaluator, evaluating
from common.distributed.processes import OutOfMemory, Processes
from common.run.checkpoint import Progress
from common.settings.config import Config
from common.training.learner import Learner, load_weights
from common.training.loading.loader import LocalBatches, load
from common.training.loading.micro_batch import first_micro_batch_size, with_micro_batch_size
from common.training.recovery import halve_micro_batch
from common.training.start import first_weights, solve_start
from common.training.step import StepResult
from common.training.task import Task
from common.training.turns import Turns


def ready_learner(config: Config, task: Task, processes: Processes) -> Learner:
    """Return a learner as a new run has it before its first step, with its caches filled."""
    omitted = load_weights(task, processes.on_main(lambda: first_weights(task, config.init_from)))
    solve_start(task, config, processes, omitted)
    learner = Learner(with_micro_batch_size(config, None), task, processes, omitted)
    if task.data.prepare:
        with evaluating(task.model):
            task.data.prepare(Evaluator(processes.device, config.seed, processes))
    return learner


def rehearse(learner: Learner, config: Config, steps: int) -> Generator[StepResult, None, None]:
    """Take the first steps of a run, and write nothing. Close the iterator to stop early."""
    processes, turns = learner.processes, Turns(learner)
    progress = Progress(first_micro_batch_size(config, processes.count, None, learner.task.model))
    while progress.step < steps:
        batches = LocalBatches(learner.task, learner.config, progress.micro_batch_size, processes)
        with closing(load(batches, range(progress.step + 1, steps + 1))) as stream:
            try:
                for local_batch in stream:
                    yield turns.take(local_batch)
                    progress.step = local_batch.step
            except OutOfMemory as error:
                halve_micro_batch(learner, progress, error)
