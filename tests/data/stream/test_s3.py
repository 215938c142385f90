"""Data on a real S3 server on the loopback, which fails as stores do."""

import io
import os
import shutil
import signal

import numpy as np
import pytest
from harness import (
    CLASSIFIER,
    MOCO,
    Job,
    assert_identical,
    call,
    checkpoints,
    launch,
    launcher,
    process_counts,
    read,
    tool,
    train,
    words,
)
from PIL import Image

from benchmarks.s3_server import KEY, SECRET, serving
from common.data.reading import Reading, ReadingFlags
from common.data.sources.rows_by_split import read_source
from common.data.stream.store import StoreError
from common.vision.files import IMAGES

pytestmark = pytest.mark.skipif(not shutil.which("rclone"), reason="rclone is not installed")

STREAMED = (
    "--preset small --width 4 --image-size 16 --batch-size 12 --micro-batch-size 4 --exact "
    "--steps 40 --save-every 10 --stream --cache-gb 0.0005"
)
FLAGS = f"{STREAMED} --data s3://bucket/shards"


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """5 MB of images in a store, loose and as packed shards."""
    root, rng = tmp_path_factory.mktemp("store"), np.random.default_rng(0)
    for number in range(800):
        pixels = rng.integers(100, size=(48, 48, 3)) + 40 * (number % 4)
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        (folder := root / "bucket/images" / f"class{number % 4}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(file.getvalue())
    assert tool("pack --data", root / "bucket/images", "--output", root / "bucket/shards") == 0
    return root / "bucket"


@pytest.fixture
def store(bucket, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    with serving(bucket.parent) as relay:
        for name, value in relay.environment.items():
            monkeypatch.setenv(name, value)
        yield relay


@pytest.fixture(scope="module")
def from_disk(bucket, tmp_path_factory):
    run = tmp_path_factory.mktemp("local") / "run"
    return train(CLASSIFIER, run, STREAMED, "--data", bucket / "shards")


def test_every_kind_of_failure_is_tried_again(store, from_disk, run):
    store.fails_every, store.faults = 20, ["503", "cut", "reset", "503", "cut", "hang"]
    train(CLASSIFIER, run, FLAGS, "--timeout-seconds 15")
    assert store.counts["faults"] >= len(store.faults)
    assert_identical(run, from_disk)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_killed_run_goes_on_with_other_processes_and_writes_no_secret(store, from_disk, run):
    store.fails_every = 20
    command = launcher(2) + words(CLASSIFIER, FLAGS, "--output", run, "--workers 1")
    with Job(command, run.parent / "log", run.parent, WANDB_MODE="offline") as job:
        job.until_step(run, 10)
        os.killpg(job.process.pid, signal.SIGKILL)
    output = launch(3, CLASSIFIER, run, FLAGS, WANDB_MODE="offline")
    assert "Resuming" in output and process_counts(run) == [2, 3]
    assert_identical(run, from_disk)
    written = [path for path in run.parent.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in written)
    assert not [p for p in written for own in (KEY, SECRET) if own.encode() in p.read_bytes()]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_store_that_stays_away_saves_the_run_and_ends_it(store, from_disk, run):
    flags = FLAGS, "--save-every 1000 --log-every 1 --timeout-seconds 15 --workers 1"
    command = launcher(2) + words(CLASSIFIER, *flags, "--steps 4000 --output", run)
    with Job(command, run.parent / "log", run.parent) as job:
        job.until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text())
        store.fails_every = 1
        assert job.wait() != 0
    assert "The store failed" in job.output and "The run is saved" in job.output, job.output
    assert "DataLoader" not in job.output and process_counts(run) == [2]
    store.fails_every, (saved,) = 0, checkpoints(run)
    train(CLASSIFIER, run, FLAGS, "--steps 4000 --stop-at", saved + 2)
    assert checkpoints(run)[-1] == saved + 2


def test_actors_stream_too(store, bucket, tmp_path):
    flags = "--steps 6 --round-size 24 --group-size 2 --queue-size 24 --val-fraction 0"
    local = train(MOCO, tmp_path / "local", STREAMED, flags, "--data", bucket / "shards")
    shutil.rmtree(tmp_path / "cache")
    assert_identical(train(MOCO, tmp_path / "remote", FLAGS, flags, "--actors 2"), local)


def test_training_starts_before_most_of_the_data_is_fetched(store, bucket, run):
    train(CLASSIFIER, run, FLAGS, "--stop-at 1")
    assert store.counts["bytes"] < sum(p.stat().st_size for p in bucket.glob("shards/*")) / 2


def test_a_shard_that_is_replaced_in_mid_run_is_noticed(store, bucket, tmp_path):
    shutil.copytree(
        bucket / "shards", own := bucket / "foreign", ignore=lambda *_: ["_index.arrow"]
    )
    rows = read_source("s3://bucket/foreign", IMAGES, Reading(ReadingFlags(stream=True)))["train"]
    shards = sorted(own.iterdir())
    assert rows[0].file.read().startswith(b"\x89PNG")
    shutil.copy(shards[0], shards[-1])
    with pytest.raises(StoreError, match=f"{shards[-1].name} has changed"):
        rows[-1].file.read()


def test_without_stream_a_url_is_copied_once(store, bucket, tmp_path):
    shutil.copytree(bucket / "images/class0", bucket / "few/a", ignore=lambda _, n: sorted(n)[9:])
    shutil.copytree(bucket / "images/class1", bucket / "few/b", ignore=lambda _, n: sorted(n)[9:])
    flags = "--preset small --width 4 --steps 2 --batch-size 4 --data"
    local = train(CLASSIFIER, tmp_path / "local", flags, bucket / "few")
    assert_identical(train(CLASSIFIER, tmp_path / "remote", flags, "s3://bucket/few"), local)
    next((bucket / "few/a").iterdir()).unlink()
    store.counts.clear()
    again = train(CLASSIFIER, tmp_path / "again", flags, "s3://bucket/few")
    assert store.counts["requests"] < 9
    assert read(again, "run.json")["data_fingerprint"]["training"].startswith("17 examples")


def test_pack_writes_to_a_store(store, bucket):
    store.fails_every = 20
    assert tool("pack --data", bucket / "images", "--output s3://bucket/again") == 0
    made, first = (
        {p.name: p.read_bytes() for p in bucket.glob(f"{n}/*")} for n in ("again", "shards")
    )
    assert made == first


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"s3://{KEY}:{SECRET}@bucket/shards", "holds a password"),
        (f"s3://bucket/shards?X-Amz-Signature={SECRET}", "holds a password"),
        ("s3://bucket/nothing", "nothing"),
    ],
)
def test_a_wrong_url_is_refused_without_repeating_a_secret(store, url, message, run, capsys):
    assert call(CLASSIFIER, FLAGS.rpartition(" ")[0], url, "--output", run) == 2
    said = capsys.readouterr().err
    assert message in said and SECRET not in said and not run.exists()


def test_wrong_keys_are_refused_at_once(store, run, capsys, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-and-wrong")
    assert call(CLASSIFIER, FLAGS, "--output", run) == 2
    assert "credentials" in capsys.readouterr().err and store.counts["requests"] < 5
