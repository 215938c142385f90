"""What reaches the terminal."""

import time
from types import SimpleNamespace

from common.core.console import never_silent
from common.core.errors import first_line
from common.core.progress import progress


def test_an_error_that_starts_with_a_newline_is_still_quoted():
    assert first_line(ImportError("\n  It needs timm.\nInstall it.")) == "It needs timm"


def test_the_time_left_follows_the_recent_pace(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("common.core.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress("Training", 1000) as show:
        for done in (1, 2, 3, 103, 203, 303, 400):
            clock.now += 10
            show(done, "")
    assert capsys.readouterr().err.splitlines()[-1].endswith("0:01:01 left")


def test_work_that_prints_nothing_is_said_to_go_on(monkeypatch, capsys):
    monkeypatch.setattr("common.core.console.MAX_SILENT_SECONDS", 0.05)
    deadline = time.monotonic() + 30
    with never_silent():
        while "Still working" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.05)
