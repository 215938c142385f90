"""The real W&B client and agent against a stand-in for the service."""

import json
import signal
import sys

import pytest
import yaml
from harness import (
    BIN,
    CLASSIFIER,
    ROOT,
    TOY,
    Job,
    call,
    checkpoints,
    distance,
    exported,
    finish,
    history,
    read,
    scored_on_itself,
    tool,
    train,
    words,
)
from wandb_stand_in import StandIn

from common import load_model
from common.cli.catalogue import load_recipe
from common.core.shipped import recipe_files
from common.models.sharing import local_path
from common.tools.dashboard import layouts

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture
def service(monkeypatch):
    with StandIn() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
        yield server
        server.shutdown()


def metrics(rows):
    return [
        {k: v for k, v in row.items() if k in ("step", "train/loss", "val/loss")} for row in rows
    ]


def test_a_run_killed_ahead_of_wandb_and_behind_it_has_every_step_once(service, run):
    flags = "--log-every 1 --save-every 8 --steps 30 --test-size 2"
    command = [sys.executable, *words(TOY, "--output", run, flags, "--fault forward:hang")]
    team = words("--wandb-project voices --wandb-group g --wandb-tags a,b")
    with Job([*command, "--fault-steps", "7", *team], run.parent / "log") as job:
        job.until(lambda: any(len(one["history"]) == 6 for one in service.runs.values()))
    (logged,) = service.runs.values()
    assert checkpoints(run) == []

    service.refuses_rows = True
    (run / "hanging").unlink()
    with Job([*command, "--fault-steps", "19"], run.parent / "log") as job:
        job.until((run / "hanging").exists)
        job.until_step(run, 16)
    assert (checkpoints(run)[-1], len(logged["history"])) == (16, 6)

    service.refuses_rows = False
    train(TOY, run, flags)
    assert list(service.runs) == [read(run, "run.json")["id"]]
    assert metrics(logged["history"]) == metrics(history(run))
    assert [row["_step"] for row in logged["history"]] == list(range(1, 31))
    assert logged["history"][-1]["test/loss"] == read(run, "results.json")["test/loss"]
    assert (logged["project"], logged["groupName"], logged["tags"]) == ("voices", "g", ["a", "b"])
    assert (logged["summary"]["status"], logged["endings"]) == ("finished", [0])


def test_a_run_begun_offline_goes_on_online_as_one_run(service, run, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    train(TOY, run, "--stop-at 11")
    assert not service.runs
    monkeypatch.setenv("WANDB_MODE", "online")
    train(TOY, run)
    (logged,) = service.runs.values()
    assert metrics(logged["history"]) == metrics(history(run))
    assert not list(run.glob("wandb/offline-run-*"))


@pytest.mark.parametrize(
    ("flags", "status", "endings"),
    [
        ("--fault load:SIGTERM", "preempted", ["preempting", 143]),
        ("--fault forward:raise", "crashed", [1]),
    ],
)
def test_how_a_run_ended_is_marked(service, run, flags, status, endings):
    finish([sys.executable, *words(TOY, "--output", run, flags)], run.parent)
    (logged,) = service.runs.values()
    assert (logged["summary"]["status"], logged["endings"]) == (status, endings)


def test_a_logged_model_is_taken_by_reference(service, run, tmp_path, pictures, capsys):
    flags = "--data", pictures, "--steps 2 --batch-size 4"
    train(CLASSIFIER, run, *flags, "--width 4 --image-size 16 --wandb-log-model")
    reference = f"team/lockstep/model-{read(run, 'run.json')['id']}:latest"
    assert f"wandb://{reference}" in capsys.readouterr().err

    assert distance(load_model(reference).state_dict(), exported(run)) == 0
    answers = []
    for source in (run, f"wandb://{reference}"):
        assert call(CLASSIFIER, "evaluate", source, "--data", pictures) == 0
        answers.append(json.loads(capsys.readouterr().out))
    assert answers[0] == answers[1]
    tuned = train(CLASSIFIER, tmp_path / "tuned", *flags, "--lr 1e-9 --init-from", reference)
    assert exported(tuned)["head.weight"].allclose(exported(run)["head.weight"], atol=1e-6)

    assert call(CLASSIFIER, "evaluate team/lockstep/nothing:v0 --data", pictures) == 2
    assert "Cannot fetch the W&B artifact team/lockstep/nothing:v0" in capsys.readouterr().err


@pytest.mark.parametrize("pause", ["", "--stop-at 1"])
def test_a_logged_model_has_the_card_that_the_run_ends_with(service, run, pictures, pause):
    flags = *scored_on_itself(pictures), "--steps 2 --batch-size 4"
    train(CLASSIFIER, run, *flags, "--width 4 --image-size 16 --wandb-log-model", pause)
    stored = local_path(f"wandb://team/lockstep/model-{read(run, 'run.json')['id']}:latest")
    assert (stored / "README.md").read_text() == (run / "model/README.md").read_text()


def test_a_reference_needs_a_key_but_a_resume_needs_no_artifact(run, tmp_path, pictures, capsys):
    flags = "--data", pictures, "--steps 2 --batch-size 4"
    assert call(CLASSIFIER, *flags, "--output", run, "--init-from wandb://a/b/c") == 2
    assert "Run `wandb login`" in capsys.readouterr().err
    source = train(CLASSIFIER, tmp_path / "source", *flags, "--width 4 --image-size 16")
    train(CLASSIFIER, run, *flags, "--stop-at 1 --init-from", source)
    source.rename(tmp_path / "gone")
    assert read(train(CLASSIFIER, run, *flags, "--init-from", source), "results.json")["step"] == 2


def test_the_dashboard_is_created_once(service, capsys):
    assert tool("dashboard --wandb-entity team --wandb-project p") == 0
    assert capsys.readouterr().out.count("created") == len(service.views) == len(recipe_files())
    view = service.views["nw-lockstepvae-v"]
    assert (view["entityName"], view["projectName"]) == ("team", "p")
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [s["name"] for s in sections] == [
        "Quality",
        "Test",
        "Losses",
        "Samples",
        "Speed",
        "Health",
    ]
    plots = [panel["config"] for panel in sections[0]["panels"]]
    assert [plot["metrics"] for plot in plots] == layouts()["vae"]["quality"]
    assert {plot["xAxis"] for plot in plots} == {"step"}
    assert tool("dashboard --wandb-entity team --wandb-project p") == 0
    assert capsys.readouterr().out.count("exists") == len(service.views)


@pytest.mark.parametrize("name", recipe_files())
def test_every_value_of_a_sweep_is_a_valid_setting(name):
    sweep = yaml.safe_load((ROOT / f"sweeps/{name}.yaml").read_text())
    recipe, _ = load_recipe(name)
    for setting, choice in sweep["parameters"].items():
        ends = [choice[key] for key in ("value", "min", "max") if key in choice]
        for value in choice.get("values", ends):
            assert getattr(recipe.parse([f"--{setting}={value}"]), setting) == value
    assert sweep["program"] == f"recipes.{name}"
    assert any(sweep["metric"]["name"] in panel for panel in layouts()[name]["quality"])


def test_an_agent_runs_each_trial_of_a_sweep_in_a_folder_of_its_own(service, tmp_path, pictures):
    service.sweep = (ROOT / "sweeps/classifier.yaml").read_text()
    same = {"data": str(pictures), "steps": 2, "width": 4, "val_fraction": 0.2}
    rates = {"first": 0.001, "second": 0.002}
    for name, rate in rates.items():
        values = {key: {"value": value} for key, value in (same | {"lr": rate}).items()}
        trial = {"type": "run", "run_id": name, "program": "recipes.classifier", "args": values}
        service.trials.append(trial)
    path = f"{BIN}:/usr/bin:/bin"
    status, output = finish(words(BIN / "wandb", "agent --count 2 team/p/s"), tmp_path, PATH=path)
    assert status == 0, output
    for name, rate in rates.items():
        run, logged = tmp_path / "runs/classifier-s" / name, service.runs[name]
        assert yaml.safe_load((run / "config.yaml").read_text())["lr"] == rate
        assert (logged["sweep"], logged["project"]) == ("s", "p")
        assert logged["summary"]["val/brier"] == read(run, "results.json")["val/brier"]


def test_a_preemption_that_reaches_wandbs_service_too_is_still_reported(service, run):
    command = [sys.executable, *words(TOY, "--steps 1000000 --output", run)]
    with Job(command, run.parent / "log") as job:
        job.until_step(run, 8)
        for process in sorted(job.processes(), key=lambda process: -process.pid):  # as SLURM does
            process.terminate()
        assert job.wait() == 143, job.output
    (logged,) = service.runs.values()
    assert (logged["summary"]["status"], logged["endings"][-2:]) == (
        "preempted",
        ["preempting", 143],
    )
    assert metrics(logged["history"]) == metrics(history(run))


def test_a_finished_run_sends_the_rows_that_wandb_did_not_take(service, run, capsys):
    service.refuses_rows = True
    impatient = (
        "import common.run.trackers.wandb as t, runpy, sys; t.PATIENCE_SECONDS = 1; del sys.argv[0]"
    )
    command = [
        sys.executable,
        "-c",
        f"{impatient}; runpy.run_path(sys.argv[0], run_name='__main__')",
    ]
    flags = words(TOY, "--test-size 2 --output", run)
    status, output = finish(command + flags, run.parent, WANDB_INIT_TIMEOUT=30)
    assert status == 0 and "left behind" in output, output
    service.refuses_rows = False
    for _ in range(2):
        assert call(TOY, "--test-size 2 --output", run) == 0
    assert capsys.readouterr().err.count("sent now") == 1
    (logged,) = service.runs.values()
    assert metrics(logged["history"]) == metrics(history(run))
    assert logged["history"][-1]["test/loss"] == read(run, "results.json")["test/loss"]
    assert (logged["summary"]["status"], logged["endings"]) == ("finished", [0])


@pytest.mark.parametrize("is_preempted", [False, True])
def test_a_trial_is_queued_again_only_if_its_agent_did_not_stop_it(service, tmp_path, is_preempted):
    sweep = {"method": "grid", "command": [sys.executable, "${program}", "${args}"]}
    service.sweep = yaml.safe_dump(sweep)
    values = {"steps": {"value": 1000000}}
    service.trials.append({"type": "run", "run_id": "one", "program": str(TOY), "args": values})
    run = tmp_path / "runs/toy-s/one"
    with Job(words(BIN / "wandb", "agent --count 1 team/p/s"), tmp_path / "log", tmp_path) as job:
        job.until_step(run, 8)
        if is_preempted:
            for process in job.processes():
                process.terminate()
        else:
            service.stops.append({"type": "stop", "run_id": "one"})
        job.wait()
    logged = service.runs["one"]
    assert logged["summary"]["status"] == ("preempted" if is_preempted else "stopped")
    assert ("preempting" in logged["endings"]) == is_preempted


def test_a_trial_notices_that_its_inherited_service_has_ended(service, run):
    agent = "import subprocess, sys, wandb; wandb.setup(); subprocess.run(sys.argv[1:])"
    command = [sys.executable, *words(TOY, "--steps 1000000 --output", run)]
    with Job([sys.executable, "-c", agent, *command], run.parent / "log") as job:
        job.until_step(run, 8)
        (trial,) = (process for process in job.processes() if process.cmdline() == command)
        assert not trial.children()
        (inherited,) = (process for process in job.processes() if "wandb-core" in process.name())
        inherited.kill()
        trial.send_signal(signal.SIGUSR1)
        job.wait()
    (logged,) = service.runs.values()
    assert logged["summary"]["status"] == "preempted"
    assert metrics(logged["history"]) == metrics(history(run))
