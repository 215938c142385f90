"""Real W&B: offline runs read back, a closed port on loopback, and a service that dies."""

import json
import re
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from harness import (
    BIN,
    TINY_VAE,
    TOY,
    VAE,
    Job,
    checkpoints,
    history,
    launch,
    read,
    read_csv,
    scored_on_itself,
    tool,
    train,
    words,
)

from common.core.shipped import recipe_files

pytestmark = pytest.mark.slow


def read_back(run, *what):
    (folder,) = run.glob("wandb/offline-run-*")
    command = words(BIN / "wandb", "leet", *what, folder)
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.exhaustive
def test_without_a_key_two_processes_log_one_offline_run(run):
    flags = f"{TINY_VAE} --log-every 2 --wandb-project voices"
    output = launch(2, VAE, run, flags, WANDB_MODE=None, WANDB_BASE_URL="http://127.0.0.1:9")
    assert f"wandb sync {run}/wandb/offline-run-" in output
    logged = read_back(run, "history --keys train/*,val/*")
    rows = [{k: v for k, v in row.items() if not k.startswith("_")} for row in logged["rows"]]
    assert rows == history(run, timings=True)
    assert set(logged["axes"].values()) == {"step"}
    assert (logged["source"]["project"], logged["exit_code"]) == ("voices", 0)
    config = read_back(run, "summary")["config"]
    assert (config["channels"], config["hardware"]["processes"]) == (8, 2)
    (folder,) = run.glob("wandb/offline-run-*")
    assert folder.name.endswith(read(run, "run.json")["id"])
    assert len(list(folder.glob("files/media/audio/samples/*.wav"))) == 4
    assert len(list(folder.glob("files/media/images/samples/*.png"))) == 1


def test_a_killed_and_resumed_run_is_one_offline_run_with_every_step_once(run, monkeypatch):
    flags = "--log-every 1 --steps 30 --overfits"
    command = [sys.executable, *words(TOY, "--output", run, flags)]
    team = {"WANDB_PROJECT": "voices", "WANDB_RUN_GROUP": "g", "WANDB_TAGS": "a,b"}
    fault = words("--fault forward:hang --fault-steps 15")
    with Job(command + fault, run.parent / "log", WANDB_MODE="offline", **team) as job:
        job.until((run / "hanging").exists)
        job.until_step(run, 12)
    assert (checkpoints(run)[-1], history(run)[-1]["step"]) == (12, 14)
    monkeypatch.setenv("WANDB_MODE", "offline")
    train(TOY, run, flags, "--stop-at 21")
    assert read_back(run, "summary")["summary"]["status"] == "paused"
    (paused,) = (log.read_bytes() for log in run.rglob("*.wandb"))
    train(TOY, run, flags)
    assert paused in [log.read_bytes() for log in run.glob("wandb/replaced/*")]

    logged = read_back(run, "history --keys train/*,val/*")
    rows = [{k: v for k, v in row.items() if not k.startswith("_")} for row in logged["rows"]]
    assert rows == history(run, timings=True)
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert logged["source"]["project"] == "voices"
    summary = read_back(run, "summary")["summary"]
    best = min((row for row in rows if "val/loss" in row), key=lambda row: row["val/loss"])
    assert best["step"] < 30
    assert summary["val/loss"] == summary["best/loss"] == best["val/loss"]
    assert (summary["best/step"], summary["status"]) == (best["step"], "finished")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", recipe_files())
def test_every_panel_names_a_metric_that_a_run_logs(run, name, pictures, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    tiny = TINY_VAE if name == "vae" else "--width 4 --batch-size 8 --steps 2 --val-fraction 0.2"
    train(name, run, tiny, "--lambda-adversary 1" if name == "vae" else "")
    logged = set(read_back(run, "summary")["summary"])
    if name == "classifier":
        data = scored_on_itself(pictures)
        for labels in ("hard", "regression"):
            other = train(name, run.with_name(labels), tiny, *data, "--labels", labels)
            logged |= set(read_back(other, "summary")["summary"])
    assert tool("dashboard --dry-run") == 0
    (view,) = (text for text in capsys.readouterr().out.split("\n\n") if f"== '{name}'" in text)
    splits = "train|val|samples|test" if name == "classifier" else "train|val|samples"
    shown = set(re.findall(rf"\b(?:{splits})/[\w-]+", view))
    assert len(shown) > 10
    assert shown - logged == set()


@pytest.mark.exhaustive
def test_a_server_that_cannot_be_reached_does_not_stop_training(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        output = launch(
            1,
            TOY,
            run,
            WANDB_MODE="online",
            WANDB_API_KEY="0" * 40,
            WANDB_BASE_URL=f"http://127.0.0.1:{closed.getsockname()[1]}",
            WANDB_INIT_TIMEOUT=2,
        )
    assert "W&B cannot be reached" in output
    assert [row["step"] for row in read_back(run, "history --keys val/loss")["rows"]] == [10, 20]
    assert read(run, "results.json")["step"] == 20


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_service_that_dies_or_freezes_does_not_stop_training(run, number):
    command = [sys.executable, *words(TOY, "--output", run, "--steps 1000000")]
    with Job(command, run.parent / "log", WANDB_MODE="offline") as job:
        job.until_step(run, 8)
        (service,) = (p for p in psutil.Process(job.process.pid).children() if "wandb" in p.name())
        service.send_signal(number)
        job.until_step(run, checkpoints(run)[-1] + 200)
        job.process.terminate()
        assert job.wait() == 143, job.output
    # The last step's own row may be missing: a signal cuts its validation short.
    last = checkpoints(run)[-1]
    due = [step for step in range(1, last) if step % 3 == 0 or step % 10 == 0]
    assert [row["step"] for row in history(run) if row["step"] < last] == due


def test_the_hint_to_sync_names_the_folder_in_a_shell(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = train(TOY, tmp_path / "my run")
    _, _, folder = shlex.split(re.search(r"`(wandb sync .*)`", capsys.readouterr().err)[1])
    assert [folder] == [str(path) for path in run.glob("wandb/offline-run-*")]


@pytest.mark.parametrize(("data", "medium"), [("pictures", "Image"), ("recordings", "Audio")])
def test_a_table_has_numbers_and_shows_each_mistake(run, data, medium, monkeypatch, request):
    monkeypatch.setenv("WANDB_MODE", "offline")
    flags = "--preset small --width 4 --steps 1 --lr 1e-9 --val-fraction 0.3"
    train("classifier", run, flags, "--data", request.getfixturevalue(data))
    (file,) = run.glob("wandb/offline-run-*/files/media/table/samples/mistakes*.json")
    rows = json.loads(file.read_text())["data"]
    written = read_csv(run / "samples/step-00000001/mistakes.csv")
    assert [row[-2] for row in rows] == [float(row["squared_error"]) for row in written] != []
    assert {row[-1] for row in rows} == {medium}


def test_the_project_of_wandb_init_is_obeyed(run, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text("[default]\nentity = team\nproject = voices\n")
    source = read_back(train(TOY, run), "history --keys val/loss")["source"]
    assert (source["entity"], source["project"]) == ("team", "voices")
