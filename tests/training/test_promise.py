"""The same experiment on 1, 2 and 3 processes, for the toy and for every file in recipes/."""

from itertools import product

import pytest
from generated import write_waves
from harness import (
    LIGHTER,
    TOY,
    assert_identical,
    distance,
    history,
    launch_many,
    process_counts,
    train,
    weights,
    write_table,
)

from common.core.shipped import recipe_files

pytestmark = pytest.mark.slow

# 11 examples in micro-batches of 3, 3, 3, 2: uneven in size, and over 3 processes in number.
SGD = (
    "--steps 20 --batch-size 11 --micro-batch-size 3 --optimizer sgd --lr 0.01 --momentum 0.9 "
    "--warmup-steps 2 --clip-norm 5 --log-every 3 --eval-every 20 --val-fraction 0.03 --keep 9"
)
EXACT = f"{SGD} --exact --optimizer adam --lr 0.002 --ema 0.9 --micro-batch-size 2"

SUBJECTS = {
    "tokens": (TOY, ""),
    "coupled": (TOY, "--loss coupled"),
    # Two micro-batches leave a third process idle, as does a single validation example.
    "tokens-idle": (TOY, "--batch-size 4 --val-size 1"),
    "coupled-idle": (TOY, "--loss coupled --batch-size 4 --val-size 1"),
    **{name: (file, LIGHTER.get(name, "")) for name, file in recipe_files().items()},
    "vae": ("vae", "--lambda-adversary 1 --channels 8 --pairs 4"),
    "vae-encoder": (
        "vae",
        "--encoder {whisper} --channels 8 --data {speech} --pairs 2 --val-fraction 0.2",
    ),
    "classifier-finetune": (
        "classifier",
        "--data {photos} --backbone {dinov2} --no-freeze-backbone --views 1 --val-fraction 0.2",
    ),
    "classifier-ensemble": ("classifier", "--data {series} --network blend --width 2"),
    "classifier-student": (
        "classifier",
        "--data {photos} --teacher {teacher} --backbone {dinov2} --second-backbone {siglip} "
        "--no-freeze-backbone --views 1",
    ),
    "classifier-tuned-student": (
        "classifier",
        "--data {photos} --teacher {teacher} --backbone {dinov2} --wise-ft 0.5 --ema 0",
    ),
    "retrieval-captions": (
        "retrieval",
        "--data {photos} --table {captions} --captions --backbone {siglip} --val-fraction 0.45",
    ),
    "retrieval-series": (
        "retrieval",
        "--data {paces} --per-class 2 --embedding-size 16 --val-fraction 0.3",
    ),
    "classifier-normal": (
        "classifier",
        "--data {photos} --labels normal --backbone {dinov2} --val-fraction 0.2",
    ),
    "captioning-pictures": (
        "captioning",
        "--data {photos} --table {captions} --backbone {dinov2} --decoder-width 32 "
        "--decoder-layers 1 --sentence-model none --val-fraction 0.2",
    ),
    "moco-adapter": ("moco", "--data {photos} --backbone {dinov2} --val-fraction 0.2"),
    "moco-student": (
        "moco",
        "--data {photos} --teacher {dinov2} --backbone small --width 4 --image-size 16 "
        "--round-size 33 --val-fraction 0.2",
    ),
}
IDLE = ["tokens-idle", "coupled-idle"]
TOYS = ["tokens", "coupled"]
RECIPES = [subject for subject in SUBJECTS if subject not in TOYS + IDLE]
# A recipe's other methods, such as `classifier-finetune`, are left to the exhaustive tests.
OTHER_METHODS = [subject for subject in RECIPES if subject not in recipe_files()]
EVERY_SUBJECT = [
    pytest.param(subject, marks=[pytest.mark.exhaustive] * (subject in OTHER_METHODS))
    for subject in SUBJECTS
]
COUNTS = [(precision, count) for precision in ("fp32", "fp64") for count in (2, 3)]

# The ways in which each kind of subject is trained, by how their names start.
OF_IDLE_TOYS = ("moved-exact", "exact1", "fp641", "fp643")
OF_RECIPES = ("moved-exact", "exact1")
OF_RECIPES_EXHAUSTIVELY = ("fp321", "fp322", "fp641", "fp643", "resumed2")


def of_recipes(*cases):
    marks = pytest.mark.exhaustive
    return [pytest.param(name, *case, marks=marks) for name in RECIPES for case in cases]


def ways(processes):
    """(way, flags, whether in fp64) for one launch. A way without a number spans the launches."""
    pause = {1: "--stop-at 7", 3: "--stop-at 14 --workers 1", 2: ""}[processes]
    yield "moved-exact", f"{EXACT} {pause}", False
    yield "moved", f"{SGD} {pause}", False
    yield f"exact{processes}", EXACT, False
    yield f"fp32{processes}", SGD, False
    yield f"fp64{processes}", SGD, True
    if processes < 3:
        yield f"resumed{processes}", f"{SGD} --stop-at 8", False
        yield f"resumed{processes}", f"{SGD} --workers 2", False


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, tiny_model, recordings, photos):
    """(subject, way, processes) -> run folder. Only what the selected tests compare is trained."""
    folder = tmp_path_factory.mktemp("promise")
    series = write_waves(folder / "series.csv", ["ab"[number % 2] for number in range(40)])
    models = {kind: tiny_model(kind) for kind in ("whisper", "dinov2", "siglip")}
    teacher = train(
        "classifier",
        folder / "teacher",
        "--data",
        photos,
        "--backbone",
        models["siglip"],
        "--views 0",
    )
    rows = [
        (f"{f.parent.name}/{f.name}", f"{f.parent.name} {n % 3}")
        for n, f in enumerate(sorted(photos.glob("*/*")))
    ]
    captions = write_table(folder / "captions.csv", ("file", "caption"), *rows)
    paths = dict(
        speech=recordings, photos=photos, series=series, teacher=teacher, captions=captions
    )
    paces = [0.2 * (1 + number % 8) for number in range(40)]
    paths["paces"] = write_waves(folder / "paces.csv", [f"at {p:.1f}" for p in paces], paces)
    is_exhaustive = any(item.get_closest_marker("exhaustive") for item in request.session.items)
    has_others = not all(item.get_closest_marker("exhaustive") for item in request.session.items)
    wanted = dict.fromkeys(TOYS * has_others, "") | dict.fromkeys(IDLE * has_others, OF_IDLE_TOYS)
    starts = OF_RECIPES * has_others + OF_RECIPES_EXHAUSTIVELY * is_exhaustive
    wanted |= dict.fromkeys(RECIPES, starts)
    wanted |= dict.fromkeys(OTHER_METHODS, (OF_RECIPES + OF_RECIPES_EXHAUSTIVELY) * is_exhaustive)

    def path(subject, way, processes=""):
        return folder / f"{subject}-{way}{processes}"

    for processes in (1, 3, 2):
        jobs = []
        for subject, starts in wanted.items():
            file, own = SUBJECTS[subject]
            own = own.format(**paths, **models)
            jobs += [
                (file, path(subject, way), f"{flags} {own}", double)
                for way, flags, double in ways(processes)
                if way.startswith(starts)
            ]
        launch_many(processes, jobs, folder)
    return path


@pytest.mark.parametrize(
    ("subject", "precision", "processes"),
    [
        *((name, *case) for name in TOYS for case in COUNTS),
        *((name, "fp64", 3) for name in IDLE),
        *of_recipes(("fp32", 2), ("fp64", 3)),
    ],
)
def test_process_count_changes_no_weight(runs, subject, precision, processes):
    one, several = runs(subject, precision, 1), runs(subject, precision, processes)
    tolerance = {"fp32": 1e-5, "fp64": 1e-10}[precision]
    one, several = weights(one), weights(several)
    if subject == "classifier-tuned-student" and precision == "fp32":
        # Its probe is solved from the trained weights, which magnifies their rounding.
        for name in ("head.weight", "head.bias", "held_out"):
            del one[name], several[name]
    assert distance(one, several) <= tolerance


@pytest.mark.parametrize("subject", EVERY_SUBJECT)
def test_the_compared_runs_really_train(runs, subject):
    run = runs(subject, "moved-exact")
    assert distance(weights(run, 14), weights(run, 20)) > 1e-4
    assert history(run)[-1]["train/skipped_steps"] == 0


@pytest.mark.parametrize(
    ("subject", "processes"),
    [*product(TOYS, [2, 3]), *product(IDLE, [3]), *of_recipes([3])],
)
def test_process_count_changes_no_metric(runs, subject, processes):
    one, several = (history(runs(subject, "fp64", count)) for count in (1, processes))
    assert any(name.startswith("val/") for name in one[-1])
    assert several == [pytest.approx(row, abs=1e-9) for row in one]


@pytest.mark.parametrize(("subject", "count"), [("tokens", 7), ("tokens-idle", 1)])
@pytest.mark.parametrize("processes", [1, 3])
def test_each_validation_example_counts_once(runs, subject, count, processes):
    assert history(runs(subject, "fp64", processes))[-1]["val/count"] == count


@pytest.mark.parametrize("subject", TOYS)
@pytest.mark.parametrize("processes", [2, 3])
def test_exact_is_bit_identical_over_process_counts_with_adam(runs, subject, processes):
    assert_identical(runs(subject, "exact", processes), runs(subject, "exact", 1))


@pytest.mark.parametrize(("subject", "processes"), [*product(TOYS, [1, 2]), *of_recipes([2])])
def test_a_pause_and_then_loader_workers_change_no_bit(runs, subject, processes):
    resumed = runs(subject, "resumed", processes)
    assert process_counts(resumed) == [processes, processes]
    assert_identical(resumed, runs(subject, "fp32", processes))


@pytest.mark.parametrize("subject", TOYS)
def test_a_run_moved_from_1_to_3_to_2_processes_is_the_same_run(runs, subject):
    assert process_counts(runs(subject, "moved")) == [1, 3, 2]
    assert distance(weights(runs(subject, "moved")), weights(runs(subject, "fp32", 1))) <= 1e-5


@pytest.mark.parametrize("subject", EVERY_SUBJECT)
def test_an_exact_run_moved_from_1_to_3_to_2_processes_has_the_same_bits(runs, subject):
    assert process_counts(runs(subject, "moved-exact")) == [1, 3, 2]
    assert_identical(runs(subject, "moved-exact"), runs(subject, "exact", 1))
