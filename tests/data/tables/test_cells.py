"""Cells as people write them give the clean file's result, or a message that names the cause."""

import unicodedata

import numpy as np
import pytest
import soundfile
from harness import CLASSIFIER, build, call, read_csv, scored_on_itself, train, write_table
from layouts import picture, sound, text
from PIL import Image

from common.audio.spectrogram import LogMel
from common.core.errors import UserError
from common.data.numbers import read_numbers
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading, ReadingFlags
from common.data.tables.dialect import decode
from common.methods.vae.data.speech import SpeechReader
from common.series.inputs import read_series

VALUES = np.random.default_rng(0).normal(size=(24, 7)).round(3)
LABELS = ["a", "b"] * 12
CLEAN = [(label, row.astype("f").tolist()) for label, row in zip(LABELS, VALUES, strict=True)]
QUICK = "--steps 2 --width 8 --batch-size 4 --val-fraction 0"


def series(path, **options):
    hints = ReaderOptions(Reading(ReadingFlags(**options)))
    items = read_series(str(path), hints)["train"]
    return [(";".join(item.label), item.values.T.ravel().tolist()) for item in items]


def lines(path, *rows):
    text(path, rows)
    return path


def labelled_pictures(folder, header, labels):
    rows = [(f"{n}.png", *([own] if isinstance(own, str) else own)) for n, own in enumerate(labels)]
    for name, *_ in rows:
        picture(folder / name)
    write_table(folder / "metadata.csv", ("file_name", *header.split()), *rows)
    return folder


def learned(data, *flags):
    task = build(CLASSIFIER, "--data", data, "--val-fraction 0", *flags)
    return task.export.assets["labels"], list(task.export.assets["classes"])


def test_thousands_are_not_decimals(tmp_path):
    path = lines(tmp_path / "x.csv", "label,t0,t1,t2", 'a,980,"1,250","12,000"', "b,1,2,3")
    assert series(path)[0] == ("a", [980, 1250, 12000])
    assert series(path, decimal=",")[0] == ("a", [980, 1.25, 12])
    path = lines(tmp_path / "x.csv", "label,t0,t1,t2", 'a,9,"1,250","12,000"', "b,1,2,3")
    with pytest.raises(UserError, match="--decimal"):
        series(path)
    assert series(path, decimal=".")[0] == ("a", [9, 1250, 12000])
    path = lines(tmp_path / "x.csv", "label;t0;t1;t2", "a;0,5;1 250,5;-12 000", "b;1;2;3")
    assert series(path)[0] == ("a", [0.5, 1250.5, -12000])


@pytest.mark.parametrize(
    "moments",
    [
        "-0.3 -0.2 -0.1 0 0.1 0.2 0.3",
        "t-6 t-5 t-4 t-3 t-2 t-1 t",
        "t-3 t-2 t-1 t0 t+1 t+2 t+3",
        "23:00 23:30 00:00 00:30 01:00 01:30 02:00",
        "2023-10 2023-11 2023-12 2024-01 2024-02 2024-03 2024-04",
        "0 5e-05 0.0001 0.00015 0.0002 0.00025 0.0003",
        "Jan Feb Mar Apr May Jun Jul",
    ],
)
def test_a_header_of_moments_keeps_the_order_of_the_file(tmp_path, moments):
    rows = [(label, *row) for label, row in zip(LABELS, VALUES, strict=True)]
    assert series(write_table(tmp_path / "x.csv", ("label", *moments.split()), *rows)) == CLEAN


def test_lists_of_one_and_zero_are_one_hot(tmp_path):
    data = labelled_pictures(tmp_path / "hot", "label", ["[1, 0]", "[0, 1]"] * 3)
    clean = labelled_pictures(tmp_path / "clean", "label", ["0", "1"] * 3)
    assert learned(data) == learned(clean) == ("hard", ["0", "1"])


def test_unicode_forms_and_spaces_at_the_ends_make_no_new_class(tmp_path):
    names = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")]
    data = labelled_pictures(tmp_path, "label", [*names, "cat", "cat "])
    assert learned(data) == ("hard", ["café", "cat"])


def test_a_comma_parts_classes_only_where_that_is_meant(tmp_path):
    names = ["normal", "pneumonia, bacterial", "pneumonia, viral"]
    data = labelled_pictures(tmp_path / "one", "label", names * 2)
    assert learned(data) == ("hard", names)
    parted = ["bacterial", "normal", "pneumonia", "viral"]
    assert learned(data, "--label-separators ,") == ("multi", parted)
    lists = labelled_pictures(tmp_path / "lists", "label", ["cat", "dog", "cat, dog"] * 2)
    assert learned(lists) == ("multi", ["cat", "dog"])


def test_a_label_wins_over_columns_that_only_start_like_probabilities(tmp_path):
    rows = [("up", 0.01, 0.04), ("down", 0.2, 0.5)] * 3
    data = labelled_pictures(tmp_path, "label p_value p_adj", rows)
    assert learned(data) == ("hard", ["down", "up"])


@pytest.mark.parametrize("opened", [(3,), (3, 9), (23,)])
def test_a_quote_that_never_closes_swallows_no_row(tmp_path, opened):
    rows = [
        ",".join(['"5 inch' if n in opened else "x", LABELS[n], *map(str, VALUES[n])])
        for n in range(24)
    ]
    assert series(lines(tmp_path / "x.csv", "name,label,t0,t1,t2,t3,t4,t5,t6", *rows)) == CLEAN


def test_a_label_at_the_end_of_each_row_is_found_and_short_first_rows_are_kept(tmp_path):
    expected = [(str(n % 2), row[: 2 if n < 2 else 7]) for n, (_, row) in enumerate(CLEAN)]
    rows = [(*row, label) for label, row in expected]
    assert series(write_table(tmp_path / "numbers.csv", *rows)) == expected
    rows = [(*row[:-1], "ab"[int(row[-1])]) for row in rows]
    found = series(write_table(tmp_path / "words.csv", *rows))
    assert found == [("ab"[int(label)], row) for label, row in expected]


def test_rows_without_labels_keep_their_first_value_even_if_it_is_a_class(tmp_path, run):
    values = np.r_[[[1, *VALUES[0, 1:]]], VALUES[1:]]
    rows = [(n % 2 + 1, *row) for n, row in enumerate(values)]
    train(CLASSIFIER, run, "--data", labelled := write_table(tmp_path / "x.csv", *rows), QUICK)

    def predicted(path):
        assert call(CLASSIFIER, "predict", run, "--data", path, "--output", tmp_path / "p.csv") == 0
        return read_csv(tmp_path / "p.csv")

    bare = [("1", *values[0, 1:]), *values[1:]]
    assert predicted(write_table(tmp_path / "bare.csv", *bare)) == predicted(labelled)


def test_the_templates_table_has_no_index_and_needs_its_target(tmp_path):
    rows = [(n, *row) for n, row in enumerate(VALUES[:, :3])]
    path = write_table(tmp_path / "indexed.csv", ("", "a", "b", "y"), *rows)
    assert (read_numbers(str(path), Reading()) == VALUES[:, :3]).all()
    path = write_table(tmp_path / "empty.csv", ("a", "b", "y"), *((*r[1:3], "") for r in rows))
    with pytest.raises(UserError, match="nothing in its last column, y"):
        read_numbers(str(path), Reading())


def test_a_cell_may_hold_a_long_list(tmp_path):
    values = np.random.default_rng(0).normal(size=20_000).astype("f").tolist()
    path = write_table(tmp_path / "x.csv", ("label", "signal"), ("a", values), ("b", values))
    assert series(path) == [("a", values), ("b", values)]


def test_text_that_is_not_utf8_draws_a_notice_whose_flag_mends_it(tmp_path, capsys):
    table = labelled_pictures(tmp_path, "label", ["кошка", "собака"] * 2) / "metadata.csv"
    table.write_bytes(table.read_text("utf-8").encode("cp1251"))
    learned(tmp_path)
    assert "--encoding" in capsys.readouterr().err
    assert learned(tmp_path, "--encoding cp1251") == ("hard", ["кошка", "собака"])
    assert "--encoding" not in capsys.readouterr().err


def test_twelve_bit_images_fill_the_range_together(tmp_path):
    def pixels(folder, scale, dtype):
        for n, peak in enumerate((255, 60, 255, 120)):
            (folder / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
            ramp = np.tile(np.linspace(0, peak, 32).round(), (32, 1)) * scale
            Image.fromarray(ramp.round().astype(dtype)).save(folder / f"{'ab'[n % 2]}/{n}.png")
        task = build(CLASSIFIER, *scored_on_itself(folder), "--val-fraction 0")
        return np.stack([item.values for item in task.evaluation.test]).astype(int)

    deep, clean = pixels(tmp_path / "12", 4095 / 255, "u2"), pixels(tmp_path / "8", 1, "u1")
    assert np.abs(deep - clean).max() <= 1


def test_a_flac_without_a_length_is_read_whole(tmp_path):
    sound(path := tmp_path / "a.flac", seconds=1.3)
    (clean,) = SpeechReader(LogMel(), Reading()).read(str(path))
    content = bytearray(path.read_bytes())
    content[21] &= 0xF0
    content[22:42] = bytes(20)  # the count of samples, and the checksum
    (piped := tmp_path / "b.flac").write_bytes(content)
    assert soundfile.info(piped).frames != soundfile.info(path).frames
    (found,) = SpeechReader(LogMel(), Reading()).read(str(piped))
    assert np.array_equal(found.values, clean.values)


@pytest.mark.parametrize("label", ["→", "☃ 猫", "Zoé", "5 µm"])
def test_valid_utf_8_is_never_taken_for_another_encoding(label):
    text = f"file,label\n0.png,{label}\n1.png,cat\n"
    assert decode(text.encode(), "a.csv") == (text, "")
