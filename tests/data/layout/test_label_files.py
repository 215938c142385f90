"""A file that looks like labels is used, or stops the run by name."""

import json

import numpy as np
import openpyxl
import pytest
import soundfile
from harness import CLASSIFIER, write_table
from layouts import picture, table, text

from common import UserError
from common.cli.catalogue import load_recipe
from common.data.layout.captions import captions_in
from common.methods import classifier

NAMES = [f"img{number}.png" for number in range(8)]
CLASSES = ["oak", "elm"] * 4
PLAIN = {name: {label: 1.0} for name, label in zip(NAMES, CLASSES, strict=True)}
EVENTS = [(0.5, 1.0, "wren"), (1.5, 2.25, "tit")]
TAKES = ["north/take1.wav", "north/take10.wav", "south/take2.wav"]
SEGMENTS = sorted((take, f"{start:.2f}", label) for take in TAKES for start, _, label in EVENTS)


def examples(data, *flags):
    recipe, _ = load_recipe(str(CLASSIFIER))
    words = ["--data", str(data), "--preset", "small", "--val-fraction", "0", *flags]
    return classifier.load(recipe.parse(words)).train


def labels(data, *flags):
    return {example.name.rpartition("/")[2]: example.label for example in examples(data, *flags)}


def segments(data, *flags):
    found = examples(data, *flags)
    return sorted(
        (next(t for t in TAKES if t.endswith(e.name)), e.window.start, *e.label) for e in found
    )


@pytest.fixture
def pictures(tmp_path):
    for name in NAMES:
        picture(tmp_path / "data/images" / name)
    return tmp_path / "data"


@pytest.fixture
def takes(tmp_path):
    rng = np.random.default_rng(0)
    for take in TAKES:
        (tmp_path / "data" / take).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "data" / take, rng.normal(0, 0.1, 48_000), 16_000)
    return tmp_path / "data"


def coco(annotations):
    return json.dumps(
        {
            "images": [{"id": 7 + n, "file_name": name} for n, name in enumerate(NAMES)],
            "categories": [{"id": 3, "name": "oak"}, {"id": 1, "name": "elm"}],
            "annotations": [{"image_id": 7 + n, "category_id": c} for n, c in annotations],
        }
    )


def test_cocos_categories_are_a_pictures_labels(pictures):
    boxes = [(n, (3, 1)[n % 2]) for n in range(8)] * 2
    text(pictures / "annotations/instances.json", [coco(boxes)])
    assert labels(pictures) == PLAIN
    text(pictures / "annotations/instances.json", [coco([*boxes[:7], (0, 1)])])
    assert labels(pictures) == PLAIN | {NAMES[0]: {"oak": 1, "elm": 1}, NAMES[7]: {"": 0}}


def test_cvats_tags_go_before_its_boxes(pictures):
    images = (
        f'<image name="{name}"><tag label="{label}"/><box label="leaf"/></image>'
        for name, label in zip(NAMES, CLASSES, strict=True)
    )
    text(pictures / "annotations.xml", ["<annotations>", *images, "</annotations>"])
    assert labels(pictures) == PLAIN


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("labels/img0.txt", "1 0.5 0.5 0.25 0.25", "YOLO"),
        ("voc/img0.xml", "<annotation><filename>img0.png</filename></annotation>", "Pascal VOC"),
        ("images/img0.json", '{"shapes": [], "imageHeight": 32}', "LabelMe"),
        ("other.json", coco([(0, 1)]).replace("img", "elsewhere"), "COCO"),
    ],
)
def test_labels_of_pictures_that_are_not_read_are_named(pictures, name, content, kind):
    text(pictures / name, [content])
    with pytest.raises(UserError, match=f"{name.rpartition('/')[2]} is .*{kind}"):
        labels(pictures)


def raven(path):
    header = "Selection,View,Begin Time (s),End Time (s),Low Freq (Hz),Annotation"
    table(path, header, [(1, "Waveform", a, b, 100, c) for a, b, c in EVENTS], sep="\t")


def birdnet(path):
    header = "Start (s),End (s),Scientific name,Common name,Confidence"
    table(path, header, [(a, b, f"Avis {c}", c, 0.9) for a, b, c in EVENTS])


def audacity(path):
    text(path, (f"{a:f}\t{b:f}\t{c}" for a, b, c in EVENTS))


def textgrid(path, tiers=("calls",)):
    lines = [
        'File type = "ooTextFile"',
        'Object class = "TextGrid"',
        "",
        0,
        3,
        "<exists>",
        len(tiers),
    ]
    for tier in tiers:
        lines += ['"IntervalTier"', f'"{tier}"', 0, 3, 3, 0, 0.5, '""']
        lines += [
            cell for a, b, c in EVENTS for cell in (a, b, f'"{c if tier == "calls" else "x"}"')
        ]
    text(path, lines)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (raven, "tables/{}.Table.1.selections.txt"),
        (birdnet, "results/all/{}.BirdNET.results.csv"),
        (audacity, "tracks/{}_audacity.txt"),
        (textgrid, "grids/{}.TextGrid"),
    ],
)
def test_tracks_label_their_recordings_from_anywhere(takes, write, name):
    for take in TAKES:
        write(takes / name.format(take[6:-4]))
    assert segments(takes) == SEGMENTS


def test_of_several_tiers_one_is_asked_for(takes):
    for take in TAKES:
        textgrid((takes / take).with_suffix(".TextGrid"), ("noise", "calls"))
    with pytest.raises(UserError, match="--label-column calls"):
        segments(takes)
    assert segments(takes, "--label-column", "calls") == SEGMENTS


@pytest.mark.parametrize(("write", "name"), [(raven, "day1.selections.txt"), (text, "take1.eaf")])
def test_the_sites_are_no_classes_while_a_track_is_unread(takes, write, name):
    write(takes / name)
    with pytest.raises(UserError, match=name):
        labels(takes)
    for flags in (("--pattern", "{label}/*"), ("--no-check-labels",)):
        assert {c for label in labels(takes, *flags).values() for c in label} == {"north", "south"}


def test_tracks_of_few_recordings_do_not_leave_the_sites_as_classes(takes):
    raven(takes / "tables/take1.selections.txt")
    assert {label for *_, label in segments(takes)} == {"wren", "tit"}
    with_background = segments(takes, "--background")
    assert {label for take, _, label in with_background if take != TAKES[0]} == {"background"}


def save(path, rows, form):
    """Write rows as a spreadsheet might."""
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path.with_suffix(".xlsx"))
    elif form == "german":
        cells = (
            [str(c).replace(".", ",") if isinstance(c, float) else str(c) for c in r] for r in rows
        )
        path.write_text("".join(";".join(row) + "\r\n" for row in cells), "utf-8-sig")
    elif form == "unicode":
        path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-16")
    else:
        write_table(path, *rows)


FORMS = ["csv", "xlsx", "german", "unicode"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("header", "times"),
    [
        ((), lambda a, b: (a, b)),
        (("file", "start_ms", "end_ms", "label"), lambda a, b: (int(1000 * a), int(1000 * b))),
        (
            ("file", "Begin Time - msec", "Duration - msec", "label"),
            lambda a, b: (1000 * a, 1000 * (b - a)),
        ),
        (("file", "offset", "duration", "label"), lambda a, b: (a, b - a)),
    ],
)
def test_segments_in_any_form_are_the_same(takes, header, times, form):
    rows = [(take, *times(a, b), label) for take in TAKES for a, b, label in EVENTS]
    save(takes / "events.csv", [header, *rows] if header else rows, form)
    assert segments(takes) == SEGMENTS


@pytest.mark.parametrize(
    ("times", "problem"),
    [
        (("", 2), "no start"),
        ((1, ""), "no end"),
        (("", ""), "no start"),
        ((2, 1), "ends before"),
        (("x", 2), "'x'"),
        ((1, "inf"), "'inf'"),
    ],
)
def test_a_bad_segment_is_named_by_its_row(takes, times, problem):
    rows = [(take, *event) for take in TAKES for event in EVENTS]
    write_table(
        takes / "events.csv", ("file", "start", "end", "label"), *rows, (TAKES[0], *times, "tit")
    )
    with pytest.raises(UserError, match=f"events.csv, line 8, .*{problem}"):
        segments(takes)


def vote_rows():
    """The third person disagrees on the first two pictures."""
    return [
        (name, person, CLASSES[number + (person == "c" and number < 2)])
        for number, name in enumerate(NAMES)
        for person in "abc"
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "header", [("task", "annotator", "label"), ("Input.image_url", "WorkerId", "Answer.tree.label")]
)
def test_a_row_for_each_vote_is_a_column_for_each_person(pictures, header, form):
    rows = vote_rows()
    wide = [(name, *(row[2] for row in rows if row[0] == name)) for name in NAMES]
    columns = write_table(pictures / "votes.csv", ("file", "rater_1", "rater_2", "rater_3"), *wide)
    expected = labels(pictures)
    columns.unlink()
    save(pictures / "votes.csv", [header, *rows[::-1]], form)
    found = labels(pictures)
    assert found[NAMES[0]]["oak"] > 2 * found[NAMES[0]]["elm"] > 0
    for name in NAMES:
        assert found[name] == pytest.approx(expected[name], abs=0.02)


def test_several_rows_without_a_person_are_asked_about(pictures):
    write_table(
        pictures / "a.csv", ("file", "label"), *zip(NAMES, CLASSES, strict=True), (NAMES[0], "ivy")
    )
    with pytest.raises(UserError, match=r"annotator.*--labels multi"):
        labels(pictures)
    assert labels(pictures, "--labels", "multi") == PLAIN | {NAMES[0]: {"oak": 1, "ivy": 1}}


def test_a_rater_who_skipped_casts_no_vote(pictures):
    rows = [(name, label, "NA") for name, label in zip(NAMES, CLASSES, strict=True)]
    write_table(pictures / "votes.csv", ("file", "rater_1", "rater_2"), *rows)
    assert [list(label) for label in labels(pictures).values()] == [[c] for c in CLASSES]


@pytest.mark.parametrize("mark", [" ", ","])
def test_several_class_numbers_in_a_line_are_several_classes(pictures, mark):
    lines = (mark.join([name, str(n % 2), *"2" * (n < 3)]) for n, name in enumerate(NAMES))
    text(pictures / "list.txt", lines)
    assert labels(pictures)[NAMES[1]] == {"1": 1, "2": 1}
    assert labels(pictures)[NAMES[4]] == {"0": 1}


@pytest.mark.parametrize(("other", "is_class"), [("elm", False), ("torn_label", True)])
def test_a_tools_folder_for_what_has_no_label_is_no_class(tmp_path, other, is_class):
    for number, name in enumerate(NAMES):
        picture(tmp_path / ("oak", other, "no_label")[number % 3] / name)
    assert ({"no_label": 1} in labels(tmp_path).values()) == is_class


@pytest.mark.parametrize(
    "note", ["dark, wet\nasked, none", "see img1.png, left\nsee it, right", 'a "b"\n\nc;d']
)
def test_a_quoted_cell_of_several_lines_is_one_cell(pictures, note):
    rows = [(name, note, label) for name, label in zip(NAMES, CLASSES, strict=True)]
    write_table(pictures / "labels.csv", ("file", "notes", "label"), *rows)
    assert labels(pictures) == PLAIN


def test_two_stray_quotes_that_enclose_rows_are_named(pictures):
    text(pictures / "labels.csv", ["file,label", 'img0.png,"oak', "img1.png,elm", 'img2.png,oak"'])
    with pytest.raises(UserError, match="line 2, opens a quote"):
        labels(pictures)


@pytest.mark.parametrize(
    ("suffix", "name"),
    [(".dcm", "DICOM"), (".nii.gz", "NIfTI"), (".mat", "MATLAB"), (".edf", "EDF"), (".h5", "HDF5")],
)
def test_other_formats_are_named_for_what_they_are(tmp_path, suffix, name):
    for number in range(4):
        text(tmp_path / f"scans/scan{number}{suffix}")
    write_table(tmp_path / "ids.csv", ("id", "label"), *((f"scan{n}", n % 2) for n in range(4)))
    with pytest.raises(UserError, match=f"scan0{suffix} is an? {name}.*read it with"):
        labels(tmp_path)


def test_a_caption_that_is_an_object_gives_its_text():
    cell = json.dumps([{"caption": "a dog", "id": 1}, {"tokens": ["rain"], "raw": "Rain."}, "wind"])
    assert captions_in({"captions": cell}, ["captions"]) == ["a dog", "Rain.", "wind"]
    with pytest.raises(UserError, match="the keys words"):
        captions_in({"captions": '{"words": 3}'}, ["captions"])
