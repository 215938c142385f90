"""The promise, resuming, fp16 overflow and running out of memory, on CUDA.

`pytest -m gpu` runs them. Each also runs on the CPU as far as a CPU can, without the mark, so that
the tests themselves are known to work. Where there is one GPU, two processes share it over NCCL.
"""

import pytest
from harness import LIGHTER, TOY, assert_identical, distance, history, launch_many, read, weights

from common.core.shipped import recipe_files

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

SGD = (
    "--steps 8 --batch-size 11 --micro-batch-size 3 --optimizer sgd --lr 0.01 --clip-norm 5 "
    "--log-every 2 --val-fraction 0.03"
)
TOYS = {"tokens": (TOY, ""), "coupled": (TOY, "--loss coupled")}
RECIPES = {name: (file, LIGHTER.get(name, "")) for name, file in recipe_files().items()}


class Rig:
    def __init__(self, device, environment, count, folder):
        self.device, self.count, self.folder = device, count, folder
        self.environment = environment | {"NVIDIA_TF32_OVERRIDE": "0"}
        self.subjects = TOYS | (RECIPES if device == "cuda" else {})

    def train(self, jobs, processes=1, precision="no", config=None):
        """`jobs` is a list of (run's name, recipe, flags)."""
        config = config or ("single_gpu.yaml" if processes == 1 else "multi_gpu.yaml")
        jobs = [(file, self.folder / name, flags, False) for name, file, flags in jobs]
        how = config, "--mixed_precision", precision
        output = launch_many(
            processes,
            jobs,
            self.folder,
            *how,
            as_machines=processes > self.count,
            **self.environment,
        )
        assert {read(run, "run.json")["hardware"]["device"] for _, run, _, _ in jobs} == {
            self.device
        }
        return output

    def each(self, way, flags=""):
        return [
            (f"{n}-{way}", file, f"{SGD} {own} {flags}") for n, (file, own) in self.subjects.items()
        ]

    def pairs(self, first, second):
        return [
            (self.folder / f"{n}-{first}", self.folder / f"{n}-{second}") for n in self.subjects
        ]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, tmp_path_factory):
    found = request.getfixturevalue("on_gpus") if request.param == "cuda" else ({}, 1)
    made = Rig(request.param, *found, tmp_path_factory.mktemp(request.param))
    memory = "--micro-batch-size 11 --fault forward:memory --fault-steps 1"
    made.output = made.train(
        made.each("one")
        + made.each("workers", "--workers 2")
        + [("small", TOY, "--micro-batch-size 3"), ("halved", TOY, memory)]
        # Last, since --exact asks the whole process for deterministic kernels.
        + made.each("exact", "--exact")
        + made.each("resumed", "--exact --stop-at 3")
        + made.each("resumed", "--exact")
    )
    return made


def test_a_resume_changes_no_bit(rig):
    for resumed, unbroken in rig.pairs("resumed", "exact"):
        assert_identical(resumed, unbroken)


def test_workers_and_their_pinned_batches_change_nothing(rig):
    for workers, none in rig.pairs("workers", "one"):
        assert distance(weights(workers), weights(none)) <= 1e-5


def test_running_out_of_memory_halves_the_micro_batch(rig):
    assert f"ran out of memory on {rig.device}. Redoing step 1 in micro-batches of 3" in rig.output
    assert distance(weights(rig.folder / "halved"), weights(rig.folder / "small")) <= 1e-6


def test_two_processes_are_the_same_experiment(rig):
    rig.train(rig.each("two") + rig.each("two-exact", "--exact"), processes=2)
    for two, one in rig.pairs("two", "one"):
        assert distance(weights(two), weights(one)) <= 1e-5
    for two, one in rig.pairs("two-exact", "exact"):
        assert distance(weights(two), weights(one)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_every_recipe(on_gpus, tmp_path, precision):
    rig = Rig("cuda", *on_gpus, tmp_path)
    rig.train(rig.each("half", "--steps 30"), precision=precision)
    for run, _ in rig.pairs("half", "half"):
        assert read(run, "run.json")["hardware"]["precision"] == precision
        assert history(run)[-1]["train/skipped_steps"] < 20


@pytest.mark.gpu
def test_fp16_overflow_skips_steps_and_the_scale_is_resumed(on_gpus, tmp_path):
    rig = Rig("cuda", *on_gpus, tmp_path)
    flags = "--exact --steps 30 --clip-norm 1 --loss-factor 1000"  # far beyond fp16, once scaled
    jobs = [("whole", TOY, flags), ("cut", TOY, f"{flags} --stop-at 4"), ("cut", TOY, flags)]
    rig.train(jobs, precision="fp16")
    assert 4 < history(tmp_path / "whole")[-1]["train/skipped_steps"] < 30
    assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.gpu
def test_fsdp_is_the_same_experiment(on_gpus, tmp_path):
    rig, flags = Rig("cuda", *on_gpus, tmp_path), f"{SGD} {LIGHTER['captioning']}"
    rig.train([("sharded", "captioning", flags)], processes=2, config="fsdp.yaml")
    rig.train([("whole", "captioning", flags)])
    assert distance(weights(tmp_path / "sharded"), weights(tmp_path / "whole")) <= 1e-5
