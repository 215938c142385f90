"""The one rule for writing files, as a property of every command that writes."""

import inspect
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from generated import beeps
from harness import ROOT, read_csv, tool, write_table
from hypothesis import given
from hypothesis import strategies as st

from common.cli.catalogue import load_recipe
from common.core.errors import UserError
from common.core.outputs import Outputs
from common.core.shipped import recipe_files
from common.tools.main import TOOLS, load_tool

SHORT = "--steps 2 --batch-size 4 --warmup-steps 0"
PHOTOS = "--data data/photos --backbone models/dinov2"
# A command -> its words, and the files that it may replace because a flag names them.
COMMANDS = {
    "predict": ("classifier predict finished/ridge --data data/photos --output out/p.csv", "p.csv"),
    "evaluate": ("classifier evaluate finished/ridge --data data/photos --samples out", ""),
    "audit": (f"classifier audit {PHOTOS} --output out", ""),
    "suggest": (
        "classifier suggest finished/ridge --data data/pool --count 2 --output out/n.csv",
        "",
    ),
    "detect": (
        "classifier detect finished/sounds --data data/sounds/low --output out/e.csv "
        "--audacity out/tracks --raven out/tables",
        "e.csv",
    ),
    "explain": ("classifier explain finished/ridge --data data/pool/0.png --output out", ""),
    "inspect": (f"classifier inspect {PHOTOS} --output out/b.png", "b.png"),
    "embed": ("retrieval embed finished/layers --data data/pool --output out/x.npz", "x.npz"),
    "search": (
        "retrieval search finished/layers --gallery index --query data/pool/0.png "
        "--output out/h.csv --sheet out/h.png",
        "h.csv h.png",
    ),
    "caption": (
        "captioning caption finished/captioner --data data/sounds --output out/c.csv",
        "c.csv",
    ),
    "captioning evaluate": (
        "captioning evaluate finished/captioner --data data/sounds --samples out "
        "--sentence-model none",
        "",
    ),
    "convert": (
        "vae convert finished/mel_vae --source data/sounds/low --target data/sounds/high "
        "--output out",
        "",
    ),
    "prepare": (
        "vae prepare finished/mel_vae --target data/sounds/high --output out/a.voice",
        "a.voice",
    ),
    "runs": ("runs finished/own --output out/r.csv", "r.csv"),
    "compare": ("compare finished/own --output out/c.png", "c.png"),
    "report": ("report finished/own --output out/r.html", "r.html"),
    "find-lr": ("./prices.py find-lr --width 2 --output out/lr.png", "lr.png"),
    "export": ("export finished/network --output out", ""),
    "crossval": (f"crossval ./prices.py --width 2 {SHORT} --folds 2 --output out", ""),
    "tune": (f"tune ./prices.py --width 2 {SHORT} --trials 1 --output out", "trials.json"),
}
SLOW = ("export", "tune")
NEVER_REPLACE = ("index", "new", "configs", "pack")
"""These keep what exists, and have tests of their own."""


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Work among stored runs of every recipe, and their data."""
    source = ROOT / "tests/format_2"
    for name in ("data", "models", "index", "sweeps"):
        shutil.copytree(source / name, tmp_path / name)
    shutil.copy(source / "prices.py", tmp_path)
    (tmp_path / "finished").symlink_to(source / "finished")
    monkeypatch.chdir(tmp_path)


def written():
    """The files in out/, without those of any runs and their logs."""
    files = (path for path in sorted(Path("out").rglob("[!.]*")) if path.is_file())
    return [path for path in files if not path.parts[1].startswith(("fold-", "trial-"))]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in SLOW)) for n in COMMANDS]
)
def test_a_command_replaces_only_what_a_flag_names_or_it_wrote_itself(stored, name, capsys):
    command, named = COMMANDS[name]
    assert tool(command) == 0
    shutil.move("out", "first")
    shutil.copytree("first", "out", copy_function=shutil.copy)  # with new times
    assert tool(command) == 0
    assert written()

    for path in written()[:: 1 + len(written()) // 8]:
        if path.name in named.split():
            continue
        ours = path.read_bytes()
        path.write_bytes(edited := ours + b"\n")
        os.utime(path, (0, 0))
        before = {other: other.read_bytes() for other in written()}
        capsys.readouterr()
        assert tool(command) == 2, path
        assert str(path) in capsys.readouterr().err
        assert {other: other.read_bytes() for other in written()} == before
        path.write_bytes(ours)

    path = next(path for path in written() if path.name != "trials.json")
    path.write_bytes(edited := b"mine")
    assert tool(command, "" if path.name in named.split() else "--overwrite") == 0
    assert path.read_bytes() != edited


def test_every_command_with_an_output_takes_the_rule_and_is_tested_above():
    functions = [f for name in recipe_files() for f in load_recipe(name)[0].commands.values()]
    functions += [load_tool(name) for section in TOOLS.values() for name in section]
    for function in functions:
        parameters = inspect.signature(function).parameters
        if {"output", "samples"} & set(parameters):
            assert Outputs in [p.annotation for p in parameters.values()], function
            assert function.__name__ in (*COMMANDS, *NEVER_REPLACE)


@given(st.lists(st.sampled_from(["write", "edit", "delete", "touch"]), max_size=8))
def test_an_edit_is_never_lost_whatever_came_before(tmp_path_factory, actions):
    path, is_edited = tmp_path_factory.mktemp("outputs") / "result.txt", False
    for number, action in enumerate(actions):
        if action == "write" and is_edited:
            with pytest.raises(UserError, match=r"result\.txt"):
                Outputs().write(path, f"ours {number}")
            assert path.read_text().startswith("mine")
        elif action == "write":
            Outputs().write(path, f"ours {number}")
            assert path.read_text() == f"ours {number}"
        elif action == "edit":
            is_edited = bool(path.write_text(f"mine {number}"))
        elif action == "delete":
            is_edited = bool(path.unlink(missing_ok=True))
        elif path.exists():
            os.utime(path, (number, number))


@pytest.mark.parametrize("header", [("name", "label"), ("file_name", "caption_1")])
def test_a_list_of_labels_is_kept_even_where_a_flag_names_it(stored, header):
    table = write_table(Path("mine.csv"), header, ("0.png", "red"))
    assert tool("classifier predict finished/ridge --data data/pool --output mine.csv") == 2
    assert read_csv(table) == [dict(zip(header, ("0.png", "red"), strict=True))]


def test_the_track_and_recordings_that_a_run_was_trained_on_are_kept(stored, capsys):
    rng = np.random.default_rng(0)
    Path("field").mkdir()
    for number in range(2):
        sound, track = beeps(rng, ["low", "high"] * 2)
        soundfile.write(f"field/{number}.wav", sound, 16_000)
        Path(f"field/{number}.txt").write_text(track)
    assert tool("classifier --data field --encoder models/whisper --output run", SHORT) == 0
    assert tool("classifier detect run --data field/1.wav --output e.csv --audacity field") == 2
    assert "the run's training data" in capsys.readouterr().err
    assert Path("field/1.txt").read_text() == track


def test_two_inputs_never_share_an_output(stored, capsys):
    Path("takes").mkdir()
    for name in ("site#1.wav", "site&1.wav", "take.wav"):
        shutil.copy("data/sounds/low/0.wav", Path("takes", name))
    command = "classifier detect finished/sounds --data takes --output e.csv --audacity tracks"
    assert tool(command) == 0
    assert len(list(Path("tracks").iterdir())) == 3
    soundfile.write("takes/take.flac", *soundfile.read("takes/take.wav"))
    assert tool(command) == 2
    assert "take.flac and take.wav would both be" in capsys.readouterr().err


def test_a_folder_that_a_full_disk_cut_short_is_finished_by_the_same_command(stored, monkeypatch):
    write = Path.write_bytes

    def fail_on_pictures(path, content):
        if ".png" in path.name:
            raise OSError(28, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fail_on_pictures)
        assert tool(COMMANDS["audit"][0]) != 0
    assert [path.name for path in Path("out").iterdir()] == ["labels.csv"]
    assert tool(COMMANDS["audit"][0]) == 0
