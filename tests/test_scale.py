"""What keeps costs in step with the input gives the results of the plain way, or a clear limit."""

import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from harness import CAPTIONING, CLASSIFIER, call, read, read_csv, train, write_table
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from common.core.errors import UserError
from common.data.examples import Example, ExampleSet
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.tables import dialect
from common.data.tables.arrow import check_parquet_size
from common.data.tables.large import WideLine
from common.methods.classifier import metrics as many_classes
from common.methods.classifier.evaluation import score_predictions
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.targets import Targets
from common.run.history import History
from common.series import inputs as reader
from common.series.io import grid
from common.series.modality import SeriesModality
from common.training.recorder import MAX_KEPT, thin_samples


def items_of(labels):
    return ExampleSet(
        Example(str(n), own, "", [np.zeros((4, 1))], 0) for n, own in enumerate(labels)
    )


@pytest.mark.parametrize("mode", ["hard", "soft", "multi"])
def test_scoring_in_parts_gives_the_metrics_of_the_whole_table(mode, monkeypatch):
    monkeypatch.setattr(many_classes, "CELL_BATCH_SIZE", 1)
    rng, scheme = np.random.default_rng(0), LabelScheme(list("abcdef"), mode)
    names = (rng.choice(list("abcdez"), 1 if mode == "hard" else 2, False) for _ in range(90))
    items = items_of({n: rng.random() if mode == "soft" else 1.0 for n in own} for own in names)
    predicted = rng.dirichlet(np.ones(6), 90) + scheme.truth(items, ["z"])[:, :6]
    predicted /= 1.7 if mode == "multi" else predicted.sum(1, keepdims=True)
    predicted = predicted.clip(max=1)
    whole = score_predictions(SeriesModality(InputSettings(), None), scheme, items, predicted)
    parts = many_classes.score_in_parts(scheme, items, lambda run: predicted[run.start : run.stop])
    assert whole.metrics.keys() - parts.metrics.keys() <= {"auroc", "mean_average_precision"}
    assert parts.metrics == pytest.approx({name: whole.metrics[name] for name in parts.metrics})
    assert [list(r[:3]) for r in parts.samples["mistakes"].rows] == [
        r[:3] for r in whole.samples["mistakes"].rows
    ]


@given(
    st.lists(st.dictionaries(st.sampled_from("abcd"), st.integers(1, 3), min_size=1), min_size=1)
)
def test_sparse_labels_break_ties_as_a_dense_table_does(labels):
    dense = np.array([[label.get(name, 0) for name in "abcd"] for label in labels])
    scheme = LabelScheme(list("abcd"), "hard")
    assert scheme.strata(items_of(labels)) == dense.argmax(1).tolist()
    assert (scheme.targets(items_of(labels)) == np.eye(4)[dense.argmax(1)]).all()


def test_the_targets_of_many_classes_take_little_memory():
    items = items_of({str(n // 3): 1.0} for n in range(30_000))
    scheme = LabelScheme([str(n) for n in range(10_000)], "hard")
    tracemalloc.start()
    batch = Targets.of(items, scheme, ["balanced"]).batch([5, 29_999])
    scheme.strata(items)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and batch["targets"].argmax(1).tolist() == [1, 9999]


@pytest.mark.exhaustive
def test_auto_trains_a_network_on_many_classes(tmp_path, run):
    values = np.random.default_rng(0).normal(size=(3 * 8200, 8))
    np.savez(tmp_path / "many.npz", x=values, y=np.arange(len(values)) // 3)
    train(CLASSIFIER, run, "--steps 2 --val-fraction 0.01 --data", tmp_path / "many.npz")
    assert 8 < read(run, "results.json")["val/log_loss"] < 12
    assert len(read_csv(next(run.glob("samples/step-*/classes.csv")))) == 246


WIDE = {
    "header": lambda rows: ["label," + ",".join(f"t{n}" for n in range(20)), *rows],
    "bare": lambda rows: rows,
    "label last": lambda rows: [",".join(row.split(",")[::-1]) for row in rows],
    "trailing delimiter": lambda rows: [f"{row}," for row in rows],
    "spaces and gaps": lambda rows: [row.replace(",", ", ").replace("0.5", "") for row in rows],
    "as R writes": lambda rows: [
        '"","label",' + ",".join(f'"V{n}"' for n in range(20)),
        *(f'"{n}","a, {row[0]}"{row[1:]}' for n, row in enumerate(rows)),
    ],
    "decimal commas": lambda rows: [row.replace(",", ";").replace(".", ",") for row in rows],
    "ragged": lambda rows: [row.rsplit(",", n % 3)[0] for n, row in enumerate(rows)] + ["", ",,"],
}


@pytest.mark.parametrize("form", WIDE)
def test_a_large_table_is_read_as_a_small_one_is(form, tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(40, size=(30, 20)) / 8
    rows = [",".join(["ab"[n % 2], *map(str, own)]) for n, own in enumerate(values)]
    (path := tmp_path / "series.csv").write_text("\r\n".join(WIDE[form](rows)), newline="")

    def series():
        items = reader.read_series(str(path), ReaderOptions(Reading()))["train"]
        return [(item.name, item.label, item.digest, item.values.tolist()) for item in items]

    small = series()
    monkeypatch.setattr(dialect, "LARGE_TABLE", 0)
    monkeypatch.setattr(reader, "MAX_VALUES_HELD", 0)
    assert {type(cells) for _, cells in dialect.split_lines(path.read_text(), "")} == {WideLine}
    assert series() == small and len(small) == 30


def test_a_logger_s_table_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "MAX_CELLS", 100)
    path = write_table(
        tmp_path / "log.csv", ("time", "x", "label"), *((n, 1, "a") for n in range(50))
    )
    with pytest.raises(UserError, match="150 cells"):
        reader.read_series(str(path), ReaderOptions(Reading(), window=10))


def test_a_caption_has_a_limit(sounds, tmp_path, run, capsys):
    shutil.copytree(sounds, data := tmp_path / "data")
    rows = [list(row.values()) for row in read_csv(data / "metadata.csv")]
    write_table(
        data / "metadata.csv", ("file_name", "caption"), (rows[0][0], "on " * 3000), *rows[1:]
    )
    flags = "--width 4 --steps 1 --data", data, "--output", run
    assert call(CAPTIONING, *flags) == 2
    assert f"{rows[0][0]} has a caption of 3,000 words" in capsys.readouterr().err
    assert call(CAPTIONING, *flags, "--skip-bad-files") == 0
    assert read(run, "run.json")["data_fingerprint"]["training"].startswith("11 clips")


@pytest.mark.parametrize("form", ["one text", "one file", "lists"])
def test_parquet_that_unpacks_to_too_much_is_refused(form, tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), [bytes(100_000)])
    column = pa.StructArray.from_arrays([repeated], ["bytes"]) if form == "one file" else repeated
    if form == "lists":
        column = pa.ListArray.from_arrays([0, 20_000], repeated)
    parquet.write_table(pa.table({"x": column}), path := tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(UserError, match=r"unpacks to 2\.0 GB"):
        check_parquet_size(str(path), "a.parquet")


def test_a_long_history_is_held_thinned_with_its_spikes(tmp_path):
    rows = (
        f'{{"step": {n}, "train/loss": {9 if n == 777 else 1 / n}}}\n' for n in range(1, 50_001)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(rows) + '{"step": 500')
    history = History(tmp_path, 49_000)
    history.append({"step": 49_001, "train/loss": 0.5})
    points = history._curves.points["train/loss"]
    assert len(points) <= 10_000 and {(1, 1), (777, 9), (49_001, 0.5)} <= set(points)
    assert max(np.diff([step for step, _ in points])) < 300
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 49_001


def test_a_long_run_keeps_samples_from_all_over(tmp_path):
    for step in range(1, 1001):
        (tmp_path / "samples" / f"step-{step:08d}").mkdir(parents=True)
        thin_samples(tmp_path, step, best_step=333)
    steps = sorted(int(path.name[5:]) for path in (tmp_path / "samples").iterdir())
    assert len(steps) == MAX_KEPT and {1, 333, *range(991, 1001)} <= set(steps)
    assert max(np.diff(steps)) < 60
