"""What gradient caching, `--exact`, a checkpoint and the wait for data cost, on `small` models."""

from functools import partial

from common.run.history import read_history
from contests import moco
from contests.timing import Clock, Row, interleaved, recipe_task, row, timed_fit


def steps_a_second(recipe: str, *flags: object) -> float:
    timed_fit(*recipe_task(recipe, "--preset", "small", *flags), timer := Clock(4, 24))
    return timer.steps_a_second


def data_wait(recipe: str) -> float:
    flags = "--preset", "small", "--log-every", 5
    run = timed_fit(*recipe_task(recipe, *flags), Clock(4, 15))
    return read_history(run / "metrics.jsonl")[-1]["train/data_wait"]


def run(repeats: int) -> list[Row]:
    def cost(work: str, against: str, recipe: str, ours: str, theirs: str) -> Row:
        sides = {
            name: partial(steps_a_second, recipe, *flags.split())
            for name, flags in (("Lockstep", ours), (against, theirs))
        }
        return row(work, against, interleaved(sides, repeats), "steps/s")

    parts = "--micro-batch-size 8"
    rows = [
        cost("Gradient caching, 4 parts", "one pass", "retrieval", "--micro-batch-size 32", ""),
        cost("`--exact`, VAE, 4 parts", "the plain sum", "vae", f"{parts} --exact", parts),
        cost("A checkpoint at every step, VAE", "none", "vae", "--save-every 1", ""),
    ]
    recipes = "vae", "retrieval", "classifier", "captioning"
    sides = {name: partial(data_wait, name) for name in recipes}
    waits = interleaved(sides | {"moco": partial(moco.data_wait, 32)}, 1)
    note = ", ".join(f"`{name}` {100 * share:.0f} %" for name, (share,) in waits.items())
    return [*rows, Row("The wait for data, without workers", "", "", "", [], note=note)]
