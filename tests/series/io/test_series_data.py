"""The forms that series and their labels come in."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from common import UserError
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.splits.holding_out import hold_out_groups
from common.series.inputs import read_series

X = np.array([[1, 2.5, 3, 4], [5, 6, 7, 8], [0, -1, -2, -3]])
NAMES = ["-1", "007", "NA"]


def read(path, **hints):
    (items,) = read_series(str(path), ReaderOptions(Reading(), **hints)).values()
    return [item.values.T.tolist() for item in items], [dict(item.label) for item in items]


def lines(joint, template="{name}{joint}{values}"):
    rows = zip(NAMES, (joint.join(map(str, row)) for row in X), strict=True)
    return "".join(template.format(name=n, joint=joint, values=v) + "\n" for n, v in rows)


TEXTS = {
    "a.tsv": lines("\t"),
    "a.txt": lines("   ", "  {name}{joint}{values}"),
    "a.ts": "#about\n@classLabel true -1 007 NA\n@data\n" + lines(",", "{values}:{name}"),
    "wide.csv": "t0,t1,t2,t3,Label\n" + lines(",", "{values},{name}"),
    "excel.csv": "\ufeffOur traces\r\nlabel;0;1;2;3\r\n" + lines(";").replace(".", ","),
    "lists.csv": "label,signal\n" + lines(", ", '{name},"[{values}]"'),
}


@pytest.mark.parametrize("name", [*TEXTS, "a.npz", "a.parquet", "folder"])
def test_every_form_gives_the_same_series_and_names_as_typed(tmp_path, name):
    path = tmp_path / name
    if name == "a.npz":
        np.savez(path, x=X, y=NAMES)
    elif name == "a.parquet":
        parquet.write_table(pa.table({"signal": X.tolist(), "label": NAMES}), path)
    elif name == "folder":
        path.mkdir()
        for number, (row, label) in enumerate(zip(X, NAMES, strict=True)):
            np.savez(path / f"{number}.npz", trace=row, label=label)
    else:
        path.write_text(TEXTS[name], encoding="utf-8")
    assert read(path) == (X[:, None].tolist(), [{name: 1} for name in NAMES])


def test_numbered_columns_go_by_their_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("label,t1,t10,t2\na,1,10,2\n")
    assert read(tmp_path / "a.csv")[0] == [[[1, 2, 10]]]


def test_classes_may_be_written_with_a_point(tmp_path):
    (tmp_path / "a.csv").write_text("1.0,0.5,0.7\n2.0,0.1,0.3\n")
    assert read(tmp_path / "a.csv")[1] == [{"1.0": 1}, {"2.0": 1}]


@pytest.mark.parametrize(
    "text", ['label,t0,t1\na,"1,20.5",3\n', "1\t#DIV/0!\t2.5\t3.5\n2\t1.5\t2.5\t3.5\n"]
)
def test_a_cell_that_is_no_number_is_named(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=r"line \d, has .* where a number belongs"):
        read(tmp_path / "a.csv")


def test_gaps_are_interpolated_and_a_missing_tail_is_padding(tmp_path):
    (tmp_path / "a.ts").write_text("@classLabel true a\n@data\n1,?,3,NaN:4,5,6:a\n1,2:3,4:a\n")
    assert read(tmp_path / "a.ts")[0] == [[[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4]]]


def test_channels_may_come_first_or_last(tmp_path):
    x = np.arange(60).reshape(2, 3, 10)
    for name, array in (("first", x), ("last", x.transpose(0, 2, 1))):
        np.savez(tmp_path / name, x=array, y=[0, 1])
        assert read(tmp_path / f"{name}.npz")[0] == x.tolist()


@pytest.mark.parametrize(
    ("header", "cell", "label"),
    [
        ("label", "a;b", {"a": 1, "b": 1}),
        ("labels", "\"['a', 'b']\"", {"a": 1, "b": 1}),
        ("p_-1,p_Cat", "0.25,0.75", {"-1": 0.25, "Cat": 0.75}),
        ("label", "", {}),
    ],
)
def test_kinds_of_label(tmp_path, header, cell, label):
    (tmp_path / "a.csv").write_text(f"t0,t1,t2,{header}\n1,2,3,{cell}\n")
    assert read(tmp_path / "a.csv") == ([[[1, 2, 3]]], [label])


def test_ambiguous_arrays_are_named_by_flags(tmp_path):
    np.savez(tmp_path / "a.npz", raw=X, smooth=2 * X, kinds=np.eye(3), class_names=NAMES)
    with pytest.raises(UserError, match=r"raw \(3, 4\).*--input-key"):
        read(tmp_path / "a.npz")
    values, labels = read(tmp_path / "a.npz", input_key="smooth", label_key="kinds")
    assert (values[0], labels[0]) == ([[2, 5, 6, 8]], {"-1": 1, "007": 0, "NA": 0})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([[1], [2, 3]], object), "y": [0, 1]}, "Python objects"),
        ({"x": X, "y": [0, 1]}, "3 series in x, but 2 rows in y"),
        ({"x": X + np.inf, "y": NAMES}, "row 0, has an infinite value"),
        ({"x": X, "y": -np.eye(3)}, "negative"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("name", "counts", "shape", "classes"),
    [
        ("GunPoint", (50, 150), (150, 1), {"1", "2"}),
        ("ECG200", (100, 100), (96, 1), {"-1", "1"}),
        ("JapaneseVowels", (270, 370), (29, 12), set("123456789")),
        ("BasicMotions", (40, 40), (100, 6), {"Standing", "Running", "Walking", "Badminton"}),
    ],
)
def test_the_real_archives(real_data, name, counts, shape, classes):
    parts = read_series(str(real_data / "timeseries" / name), ReaderOptions(Reading()))
    items = parts["train"] + parts["test"]
    assert (len(parts["train"]), len(parts["test"])) == counts
    assert max(item.values.shape for item in items) == shape
    assert {name for item in items for name in item.label} == classes


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from("abcdefg")), min_size=2),
    st.floats(0, 0.9),
)
def test_a_group_stays_on_one_side_and_training_keeps_every_class(rows, fraction):
    labels, groups = zip(*rows, strict=True)
    kept, held = hold_out_groups(labels, groups, fraction, 0)
    assert sorted(kept + held) == list(range(len(rows)))
    assert not {groups[at] for at in kept} & {groups[at] for at in held}
    assert {labels[at] for at in kept} == set(labels)
