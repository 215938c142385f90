"""Data sets are read as they are published, and where that is unclear the advice works."""

import gzip
import json
import shlex
import shutil
import tarfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import CLASSIFIER, RETRIEVAL, ROOT, VAE, build, call, read, train, write_table
from layouts import CASES, counts, picture, text

from common.api import load_predictor

ONLY_THE_USER_KNOWS = {"omniglot"}
ROWS = [(f"p{n}.png", ("oak", "elm", "ash")[n % 3]) for n in range(12)]


@pytest.fixture
def root(tmp_path):
    """Deep enough that looking above a table finds no other test's files."""
    return tmp_path / "a/b/data"


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(recipe, *flags):
        script = ROOT / f"recipes/{recipe}.py"
        status = call(
            script, "inspect", shlex.join(map(str, flags)), "--output", tmp_path / "b.png"
        )
        printed = capsys.readouterr()
        return status, counts(printed.out), printed.err

    return run


@pytest.fixture
def flat(root):
    """Twelve pictures in one folder, and their fingerprint under a plain metadata.csv."""
    for name, _ in ROWS:
        picture(root / "images" / name)
    table = write_table(root / "images/metadata.csv", ("file_name", "label"), *ROWS)
    clean = fingerprint(root / "images")
    table.unlink()
    return clean


def fingerprint(data, *flags):
    return build(CLASSIFIER, "--data", data, "--val-fraction 0", *flags).data.fingerprint


def advice(message):
    lines = [shlex.split(line) for line in message.splitlines() if line.startswith("  lockstep ")]
    return [words[2:] for words in lines]


@pytest.mark.parametrize("name", sorted(set(CASES) - ONLY_THE_USER_KNOWS))
def test_a_published_layout_is_read_rightly(root, inspect, name):
    case = CASES[name](root)
    status, found, message = inspect(case.recipe, *case.flags)
    assert status == 0, message
    assert found in (case.expected, *case.also_right), message


@pytest.mark.parametrize("name", sorted(ONLY_THE_USER_KNOWS))
def test_where_only_the_user_knows_a_printed_command_gives_the_classes(root, inspect, name):
    case = CASES[name](root)
    _, _, message = inspect(case.recipe, *case.flags)
    assert "Warning" in message
    assert inspect(case.recipe, *advice(message)[0], "--val-fraction", 0)[1] == case.expected


def test_of_several_likely_columns_none_is_guessed(root, inspect):
    case = CASES["ham10000"](root)
    status, _, message = inspect("classifier", "--data", root)
    assert status == 2
    assert inspect("classifier", *advice(message)[0], "--val-fraction", 0)[1] == case.expected


def test_folds_are_not_taken_for_classes(root, inspect):
    CASES["urbansound8k"](root)
    (root / "metadata/UrbanSound8K.csv").unlink()
    status, _, message = inspect("classifier", "--data", root)
    assert status == 2 and "look like folds" in message


def write_excel(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


RECORDS = [{"photo": name, "kind": label} for name, label in ROWS]
LINES = [f"{name},{label}" for name, label in [("photo", "kind"), *ROWS]]
TABLES = {
    "trees.csv": lambda path: text(path, LINES),
    "trees.tsv": lambda path: text(path, (line.replace(",", "\t") for line in LINES)),
    "trees.txt": lambda path: text(path, (line.replace(",", " ") for line in LINES[1:])),
    "trees.csv.gz": lambda path: path.write_bytes(gzip.compress("\n".join(LINES).encode())),
    "trees.json": lambda path: text(path, [json.dumps(RECORDS)]),
    "by_name.json": lambda path: text(path, [json.dumps(dict(ROWS))]),
    "trees.jsonl": lambda path: text(path, map(json.dumps, RECORDS)),
    "trees.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
    "trees.xlsx": lambda path: write_excel(path, [("photo", "kind"), *ROWS]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_found_by_what_it_holds_and_may_be_the_data_itself(root, flat, name):
    (root / "about").mkdir()
    TABLES[name](table := root / "about" / name)
    assert fingerprint(root) == flat
    assert fingerprint(table) == flat
    assert fingerprint(root / "images", "--table", table) == flat


@pytest.mark.parametrize(
    "spelling", ["images/{}.png", "{}.png", "{}", "/mnt/theirs/images/{}.png", r"images\{}.png"]
)
def test_a_row_finds_its_file_however_it_names_it(root, flat, spelling):
    rows = [(spelling.format(name.removesuffix(".png")), label) for name, label in ROWS]
    write_table(root / "trees.csv", ("image", "label"), *rows)
    assert fingerprint(root) == flat


def test_a_name_that_two_files_have_is_refused(root, flat, inspect):
    shutil.copytree(root / "images", root / "copies")
    write_table(root / "trees.csv", ("image", "label"), *ROWS)
    status, _, message = inspect("classifier", "--data", root)
    assert status == 2 and "could be any of" in message


def test_a_file_that_is_listed_for_testing_is_never_trained_on(root, flat, inspect):
    write_table(root / "train.csv", ("image", "label"), *ROWS)
    write_table(root / "test.csv", ("image", "label"), *ROWS[9:])
    _, found, _ = inspect("classifier", "--data", root, "--val-fraction", 0)
    assert found == {"train": (9, 3), "test": (3, 3)}


def test_a_column_gives_the_splits_and_the_run_says_so(root, flat, inspect):
    rows = [(*row, ("training", "dev", "Test", "training")[n // 3]) for n, row in enumerate(ROWS)]
    write_table(root / "trees.csv", ("image", "label", "use"), *rows)
    _, found, message = inspect("classifier", "--data", root, "--split-column", "use")
    assert found == {"train": (6, 3), "val": (3, 3), "test": (3, 3)}
    assert "Splits: the column use of" in message
    assert "Classes: the column label of" in message and "(oak, elm, ash)" in message


@pytest.mark.parametrize(
    "flags",
    [
        "--file-column x",
        "--label-column x",
        "--split-column x",
        "--group-column x",
        "--pattern x/{label}/*",
        "--data-config x",
        "--delimiter ;",
        "--decimal ,",
        "--encoding cp1251",
    ],
)
@pytest.mark.parametrize("script", [CLASSIFIER, RETRIEVAL, VAE], ids=lambda path: path.stem)
def test_a_flag_without_effect_is_an_error(pictures, recordings, run, capsys, script, flags):
    data = recordings if script == VAE else pictures
    assert call(script, "--data", data, "--output", run, "--steps 1", flags) == 2
    assert flags.split()[1] in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.xz"])
def test_a_tar_is_read_like_its_folder(pictures, tmp_path, suffix):
    with tarfile.open(path := tmp_path / f"digits.{suffix}", f"w:{suffix[4:]}") as archive:
        archive.add(pictures, "digits")
    assert fingerprint(path) == fingerprint(pictures)


def test_a_cut_tar_is_refused(pictures, tmp_path, inspect):
    with tarfile.open(path := tmp_path / "digits.tar.gz", "w:gz") as archive:
        archive.add(pictures, "digits")
    path.write_bytes(path.read_bytes()[:3000])
    status, _, message = inspect("classifier", "--data", path)
    assert status == 2 and "not a whole tar" in message


@pytest.mark.parametrize(("name", "kind"), [("pets.7z", "7-Zip"), ("pets.rar", "RAR")])
def test_another_archive_is_named_for_what_it_is(root, inspect, name, kind):
    text(root / name)
    for data in (root / name, root):
        status, _, message = inspect("classifier", "--data", data)
        assert status == 2 and f"{kind} archive" in message


def test_a_run_whose_data_now_reads_otherwise_is_told_how_to_go_on(root, run, capsys):
    """The first release took the first folders for the classes, and did not see this table."""
    rows = [(f"fold{n % 2}/{name}", label) for n, (name, label) in enumerate(ROWS)]
    for name, _ in rows:
        picture(root / name)
    flags = "--data", root, "--steps 4 --width 8 --batch-size 4 --val-fraction 0"
    train(CLASSIFIER, run, *flags, "--pattern {label}/* --stop-at 2")
    (run / "run.json").write_text(json.dumps(read(run, "run.json") | {"format": 1}))
    settings = (run / "config.yaml").read_text().splitlines()
    text(run / "config.yaml", (line for line in settings if not line.startswith("pattern")))
    write_table(root / "trees.csv", ("image", "label"), *rows)

    assert call(CLASSIFIER, *flags, "--output", run) == 2
    assert "by fewer rules. If the files are the same" in (message := capsys.readouterr().err)
    assert f"--init-from {run}" in message
    assert load_predictor(run).classes == ["fold0", "fold1"]
    train(CLASSIFIER, new := run.with_name("new"), *flags, "--init-from", run)
    assert read(new, "model/model.json")["assets"]["classes"] == ["ash", "elm", "oak"]


@pytest.mark.parametrize("column", ["rings", "id", "tree_id"])
def test_bare_numbers_name_no_files_outside_a_tables_folder(root, inspect, column):
    for number in range(12):
        picture(root / f"other/{number}.png")
    (root / "tables").mkdir()
    rows = [(number, label) for number, (_, label) in enumerate(ROWS)]
    table = write_table(root / "tables/trees.csv", (column, "label"), *rows)
    status, _, message = inspect("classifier", "--data", table, "--modality", "images")
    assert status == 2 and "Give --data the folder of the files" in message
    named = fingerprint(root / "other", "--table", table)
    assert fingerprint(root, "--modality images") == named
