"""What reaches the terminal."""

from types import SimpleNamespace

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
