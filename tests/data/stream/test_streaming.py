"""`--stream` and `lockstep pack` on local shards. test_s3.py has a real store and its faults."""

import io
import re
import shutil
import tarfile
import threading
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import datasets
import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock
from fsspec.implementations.memory import MemoryFileSystem
from harness import (
    CAPTIONING,
    CLASSIFIER,
    MOCO,
    RETRIEVAL,
    ROOT,
    TINY_VAE,
    VAE,
    assert_identical,
    build,
    call,
    history,
    read,
    read_csv,
    scored_on_itself,
    tool,
    train,
    words,
)
from PIL import Image
from pyarrow import parquet

from common.cli.catalogue import load_recipe
from common.core.errors import UserError
from common.data.reading import Reading, ReadingFlags
from common.data.sources.rows_by_split import read_source
from common.data.stream.shards import Shards
from common.data.stream.store import Store
from common.methods.classifier import probe_plan as plan
from common.vision.files import IMAGES

CLASSES, EACH = 10, 120
SMALL = "--preset small --width 4 --image-size 16 --batch-size 20 --steps 6"
FORMS = ["packed", "parquet", "one row group", "tar", "tar.gz"]


def png(label, number):
    pixels = np.random.default_rng([label, number]).integers(60, size=(32, 32, 3)) + 20 * label
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_parquet(path, rows, group=25):
    names = [f"class{label}" for label in range(CLASSES)]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    cells = [{"image": {"bytes": own, "path": name}, "label": label} for name, own, label in rows]
    parquet.write_table(pa.Table.from_pylist(cells, features.arrow_schema), path, group)


def write_tar(path, rows):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content, label in rows:
            for suffix, own in ((".png", content), (".cls", f"class{label}".encode())):
                member = tarfile.TarInfo(name.replace("/", "-").replace(".png", suffix))
                member.size = len(own)
                archive.addfile(member, io.BytesIO(own))


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The same images, sorted by class, as a folder and as each form of shards."""
    root = tmp_path_factory.mktemp("forms")
    rows = [(f"class{c}/{n}.png", png(c, n), c) for c in range(CLASSES) for n in range(EACH)]
    for name, content, _ in rows:
        (root / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "folder" / name).write_bytes(content)
    for form in FORMS[1:]:
        (root / form).mkdir()
        for number in range(12):
            own, stem = rows[100 * number :][:100], root / form / f"train-{number:04d}"
            if form.startswith("tar"):
                write_tar(stem.with_suffix(f".{form}"), own)
            else:
                write_parquet(stem.with_suffix(".parquet"), own, 25 if form == "parquet" else 100)
    assert tool("pack --data", root / "folder", "--output", root / "packed") == 0
    return root


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def downloads(monkeypatch):
    """The bytes of each download that the test makes."""
    sizes, real = [], Shards._download
    monkeypatch.setattr(Shards, "_download", lambda s, d: sizes.append(d.size) or real(s, d))
    return sizes


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def labelled_contents(source, **options):
    rows = read_source(str(source), IMAGES, Reading(ReadingFlags(**options)))["train"]
    return sorted((row.columns.get("label", row.folder), row.file.read()) for row in rows)


def label_of(task, example):
    return re.search(r"class\d", task.data.name_of(example))[0]


@pytest.mark.parametrize("form", FORMS)
def test_a_stream_holds_the_files_and_labels_of_the_folder(forms, form):
    expected = labelled_contents(forms / "folder")
    assert labelled_contents(forms / form, stream=True) == expected
    assert labelled_contents(forms / form) == expected


@pytest.mark.parametrize("form", FORMS)
def test_an_epoch_takes_each_example_once_and_mixes_a_sorted_set(forms, form):
    task = build(CLASSIFIER, SMALL, "--stream --val-fraction 0 --data", forms / form)
    epochs = [[task.data.batches(step) for step in range(at, at + 60)] for at in (1, 61)]
    for batches in epochs:
        assert sorted(sum(batches, [])) == list(range(CLASSES * EACH))  # noqa: RUF017
        kinds = [len({label_of(task, example) for example in batch}) for batch in batches]
        assert np.mean(kinds) > (4.5 if form == "packed" else 7), "a full shuffle has 8.8"
    assert epochs[0] != epochs[1]
    assert task.data.batches(7) == epochs[0][6]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.exhaustive
def test_the_cache_s_size_changes_no_weight_and_is_kept(forms, form, tmp_path, cache, monkeypatch):
    flags = SMALL, "--stream --steps 30 --data", forms / form
    most, seen, real = size_of(forms / "packed") // 8, [], Shards._fetch

    def fetch(*arguments):
        contents = real(*arguments)
        with FileLock(cache / "stream/locks/room"):
            seen.append(size_of(cache))
        return contents

    with monkeypatch.context() as patch:
        patch.setattr(Shards, "_fetch", fetch)
        tight = train(CLASSIFIER, tmp_path / "tight", *flags, "--cache-gb", most / 1e9)
    assert most / 2 < max(seen) <= most
    assert_identical(train(CLASSIFIER, tmp_path / "roomy", *flags), tight)


@pytest.mark.parametrize("form", ["packed", "parquet", "tar"])
def test_a_resume_fetches_little_and_gives_the_same_run(forms, form, tmp_path, cache, downloads):
    flags = SMALL, "--stream --steps 50 --val-fraction 0 --shuffle-blocks 4 --data", forms / form
    whole = train(CLASSIFIER, tmp_path / "whole", *flags)
    assert sum(downloads) < 1.5 * size_of(forms / form)
    train(CLASSIFIER, tmp_path / "parts", *flags, "--stop-at 48")
    shutil.rmtree(cache)
    downloads.clear()
    assert_identical(train(CLASSIFIER, tmp_path / "parts", *flags), whole)
    assert 0 < sum(downloads) < size_of(forms / form) / 2


@pytest.mark.parametrize("form", ["packed", "parquet"])
def test_validation_lies_in_few_blocks_and_every_class_is_trained_on(forms, form):
    task = build(CLASSIFIER, SMALL, "--stream --val-fraction 0.1 --data", forms / form)
    val, trained = task.evaluation.val, task.data.batches.examples
    assert 80 <= len(val) <= 160 and len(val) + task.train_size == CLASSES * EACH
    assert not set(val.streamed.blocks) & set(trained.blocks)
    assert len({label_of(task, example) for example in range(task.train_size)}) == CLASSES


@pytest.mark.parametrize("form", ["packed", "tar"])
def test_retrieval_gets_several_images_of_several_classes(forms, form):
    task = build(RETRIEVAL, SMALL, "--stream --val-fraction 0.2 --data", forms / form)
    for step in (1, 30, 200):
        batch = task.data.batches(step)
        counts = Counter(label_of(task, example) for example in batch)
        assert len(batch) == 20 and len(counts) >= 3 and min(counts.values()) >= 4
        assert len(set(batch)) >= 16 and not set(counts) & set(task.evaluation.val.classes)


def test_retrieval_refuses_shards_that_scatter_each_class_and_its_advice_works(tmp_path, capsys):
    rows = [(f"{n}.png", png(0, n), n % 400) for n in np.random.default_rng(0).permutation(800)]
    write_tar(tmp_path / "all.tar", rows)
    flags = SMALL, "--stream --val-fraction 0 --output", tmp_path / "run", "--data"
    assert call(RETRIEVAL, *flags, tmp_path / "all.tar") == 2
    assert "lockstep pack" in capsys.readouterr().err
    assert tool("pack --data", tmp_path / "all.tar", "--output", tmp_path / "packed") == 0
    assert call(RETRIEVAL, *flags, tmp_path / "packed") == 0


@pytest.mark.parametrize("name", ["moco", "retrieval", "vae", "captioning", "sounds", "own"])
def test_every_recipe_streams_and_resumes(name, forms, recordings, sounds, tmp_path):
    script, data, flags = {
        "moco": (MOCO, None, f"{SMALL} --round-size 40 --queue-size 40 --group-size 2"),
        "retrieval": (RETRIEVAL, None, SMALL),
        "vae": (VAE, recordings, f"{TINY_VAE} --val-fraction 0.3"),
        "captioning": (CAPTIONING, sounds, "--width 4 --steps 4 --batch-size 4 --mixup 0.4"),
        "sounds": (CLASSIFIER, recordings, "--width 4 --steps 4 --batch-size 4 --val-fraction 0.3"),
        "own": (ROOT / "templates/dataset.py", None, "--steps 4"),
    }[name]
    shards = tmp_path / "shards" if data else forms / "packed"
    assert not data or tool("pack --data", data, "--output", shards) == 0
    flags = flags, "--stream --data", shards
    whole = train(script, tmp_path / "whole", *flags)
    train(script, tmp_path / "parts", *flags, "--stop-at 3")
    assert_identical(train(script, tmp_path / "parts", *flags, "--workers 1"), whole)
    assert not list((tmp_path / "cache").glob("*.arrow")), "nothing is decoded ahead"


@pytest.mark.parametrize("script", [CLASSIFIER, RETRIEVAL])
def test_quick_keeps_no_features_of_a_stream(script, forms, tiny_model, run, cache):
    flags = "--stream --effort quick --steps 2 --batch-size 8 --backbone", tiny_model("dinov2")
    train(script, run, *flags, "--data", forms / "packed")
    assert read(run, "run.json")["auto"]["freeze_backbone"] and not (cache / "features").exists()


@pytest.mark.parametrize(("script", "metric"), [(CLASSIFIER, "accuracy"), (RETRIEVAL, "map_at_r")])
def test_a_stream_is_tuned_from_a_closed_form(script, metric, forms, tiny_model, run, monkeypatch):
    monkeypatch.setattr(plan, "MAX_SOLVED_OF_A_STREAM", 100)
    flags = "--stream --steps 4 --batch-size 8 --val-fraction 0.2 --backbone", tiny_model("dinov2")
    flags = *flags, "--flip 0 --jitter 0 --min-crop 1 --data", forms / "packed"
    whole = train(script, run, *flags)
    assert not read(run, "run.json")["auto"]["freeze_backbone"]
    assert history(run)[0]["step"] == 0 and history(run)[0][f"val/{metric}"] > 0.35  # chance: 0.1
    train(script, run.with_name("parts"), *flags, "--stop-at 2")
    assert_identical(train(script, run.with_name("parts"), *flags), whole)


def test_packed_sounds_keep_their_captions_speakers_and_splits(sounds, recordings, tmp_path):
    def test_split(script, *flags):
        recipe = load_recipe(str(script))[0]
        config = recipe.parse(words("--preset small --val-fraction 0", *flags))
        return recipe.build(config).evaluation.test

    for script, data in ((CAPTIONING, sounds), (VAE, recordings)):
        shards = tmp_path / script.stem
        assert tool("pack --data", data, "--test-data", data, "--output", shards) == 0
        sides = ([*scored_on_itself(data)], ["--no-group-related --stream --data", shards])
        plain, streamed = (test_split(script, *flags) for flags in sides)
        assert plain.fingerprint() == streamed.fingerprint()
        assert [own.name for own in plain] == [own.name for own in streamed]


def test_decoding_on_threads_changes_no_weight(forms, tmp_path, monkeypatch):
    flags = SMALL, "--stream --cache-gb 0.001 --steps 8 --data", forms / "packed"
    runs = []
    for count in (1, 4):
        threads = SimpleNamespace(get_num_threads=lambda count=count: count)
        monkeypatch.setattr("common.data.examples.torch", threads)
        runs.append(train(CLASSIFIER, tmp_path / str(count), *flags))
    assert_identical(*runs)


def test_commands_read_a_stream(forms, run, tmp_path):
    train(CLASSIFIER, run, SMALL, "--stream --data", forms / "packed")
    flags = "predict", run, "--data", forms / "parquet", "--output"
    assert call(CLASSIFIER, *flags, tmp_path / "a.csv", "--stream --cache-gb 0.001") == 0
    assert call(CLASSIFIER, *flags, tmp_path / "b.csv") == 0
    assert read_csv(tmp_path / "a.csv") == read_csv(tmp_path / "b.csv")


@pytest.mark.parametrize("form", ["packed", "parquet", "tar"])
def test_a_shard_that_changed_is_noticed(forms, form, tmp_path, run, capsys, cache):
    shutil.copytree(forms / form, data := tmp_path / "data")
    flags = SMALL, "--stream --steps 70 --val-fraction 0 --output", run, "--data", data
    assert call(CLASSIFIER, *flags, "--stop-at 2") == 0
    assert "prefetch" not in {thread.name for thread in threading.enumerate()}
    shutil.rmtree(cache)
    shard = sorted(data.glob("train-*"))[5]
    content = bytearray(shard.read_bytes())
    content[content.index(b"IDAT") + 100] ^= 1
    shard.write_bytes(content)
    assert call(CLASSIFIER, *flags) != 0
    said = capsys.readouterr().err
    assert (f"{shard} has changed" if form == "packed" else "training data differs") in said


def test_packed_shards_resume_from_another_place(forms, tmp_path, run):
    train(CLASSIFIER, run, SMALL, "--stream --stop-at 3 --data", forms / "packed")
    shutil.copytree(forms / "packed", tmp_path / "moved", copy_function=shutil.copyfile)
    train(CLASSIFIER, run, SMALL, "--stream --data", tmp_path / "moved")
    assert read(run, "results.json")["step"] == 6


def test_a_damaged_block_is_fetched_again(forms, cache):
    expected = labelled_contents(forms / "packed", stream=True)
    for number, path in enumerate(cache.glob("stream/*.block")):
        content = path.read_bytes()
        path.write_bytes([content[:-50], bytes(len(content)), b"\xff" * 99][number % 3])
    assert labelled_contents(forms / "packed", stream=True) == expected


def test_a_bad_file_saves_the_run_and_can_be_skipped(tmp_path, run, capsys):
    rows = [(f"{n}.png", b"torn" if n == 77 else png(n % 2, n), n % 2) for n in range(600)]
    write_tar(tmp_path / "all.tar", rows)
    flags = SMALL, "--stream --steps 30 --val-fraction 0 --data", tmp_path / "all.tar"
    assert call(CLASSIFIER, *flags, "--output", run) == 2
    assert "all.tar/77.png is not an image" in capsys.readouterr().err
    skipping = train(CLASSIFIER, tmp_path / "skipping", *flags, "--skip-bad-files")
    assert_identical(train(CLASSIFIER, run, *flags, "--skip-bad-files"), skipping)
    packing = "pack --data", tmp_path / "all.tar", "--output", tmp_path / "packed"
    assert tool(*packing) == 2 and not (tmp_path / "packed").exists()
    assert tool(*packing, "--skip-bad-files") == 0
    assert len(labelled_contents(tmp_path / "packed", stream=True)) == 599


def test_a_pack_that_was_cut_off_is_refused_and_can_be_run_again(forms, tmp_path, run, capsys):
    shutil.copytree(forms / "packed", shards := tmp_path / "shards")
    packing = "pack --data", forms / "folder", "--output", shards
    assert tool(*packing) == 2, "a finished one is not written over"
    next(shards.glob("*.parquet")).unlink()
    assert call(CLASSIFIER, SMALL, "--stream --data", shards, "--output", run) == 2
    assert "lists shards that are not there" in capsys.readouterr().err
    (shards / "_unfinished").write_text("")
    for flag in ("--stream", ""):
        assert call(CLASSIFIER, SMALL, flag, "--data", shards, "--output", run) == 2
        assert "has not finished" in capsys.readouterr().err
    assert tool(*packing) == 0
    made, first = (
        {p.name: p.read_bytes() for p in f.iterdir()} for f in (shards, forms / "packed")
    )
    assert made == first


def test_datasets_reads_packed_shards(forms, tmp_path):
    files = [str(path) for path in (forms / "packed").glob("*.parquet")]
    rows = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path))
    assert len(rows) == CLASSES * EACH and rows[0]["image"].size == (32, 32)
    assert rows[0]["label"] == rows[0]["file_name"][:6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data folder", "lockstep pack"),
        ("--data packed --cache-gb 0.00001", "--cache-gb is too small"),
        ("--data packed --modality series", "for images and sounds"),
        ("", "--stream has no effect"),
    ],
)
def test_what_cannot_be_streamed_is_refused(forms, flags, message, run, capsys, monkeypatch):
    monkeypatch.chdir(forms)
    assert call(CLASSIFIER, "--stream --width 4", flags, "--output", run) == 2
    assert message in capsys.readouterr().err and not run.exists()


@pytest.mark.parametrize(
    "refusal",
    [type("HttpError", (Exception,), {"code": 401})("Anonymous caller"), OSError("Forbidden: b/a")],
)
def test_a_refusal_in_the_words_of_gcsfs_is_not_tried_again(monkeypatch, refusal):
    monkeypatch.setattr(MemoryFileSystem, "find", find := Mock(side_effect=refusal))
    with pytest.raises(UserError, match="Check the credentials"):
        Store("memory://bucket/shards", 3).files()
    assert find.call_count == 1
