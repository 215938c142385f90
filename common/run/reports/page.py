"""Runs as one HTML page that holds its own pictures and sounds, and no script."""

import csv
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import jinja2

from common.core.console import printable
from common.core.csv_output import unescape_cell
from common.run import history as curves
from common.run.reports.ranking import rankings
from common.run.reports.summary import Summary, differing_settings, panels_of, side_by_side

MAX_ROWS = 50
MEDIA = {".wav": "audio/wav", ".ogg": "audio/ogg", ".png": "image/png"}


@dataclass(frozen=True)
class Medium:
    """A picture or a sound that the page holds."""

    title: str
    kind: str
    content: bytes

    @property
    def encoded(self) -> str:
        return b64encode(self.content).decode()


@dataclass(frozen=True)
class Samples:
    """A run's samples, as the page shows them."""

    media: dict[str, Medium]
    """By their files' names, which the tables' cells may hold."""
    tables: dict[str, list[list[str]]]

    def is_illustrated(self, table: str) -> bool:
        return not self.media.keys().isdisjoint(chain.from_iterable(self.tables[table]))

    @property
    def loose_media(self) -> list[list[Medium]]:
        """The sounds, and the pictures, that no table shows."""
        rows = (row for lines in self.tables.values() for row in lines[1 : MAX_ROWS + 1])
        named = set(chain.from_iterable(rows))
        loose = [medium for name, medium in self.media.items() if name not in named]
        return [[medium for medium in loose if medium.kind == kind] for kind in MEDIA.values()]


def report_page(runs: Mapping[str, Summary]) -> str:
    """Return the HTML page of these runs."""
    title = next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs"
    ranked = rankings(runs)
    runs = {label: run for ranking in ranked for label, run in ranking.runs.items()}
    results = [{"state": run.state} | run.results for run in runs.values()]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
    )
    page = environment.get_template("page.html").render(
        title=title,
        header=["", *runs],
        results=[row for row in side_by_side(results, "{:.4g}") if row[0] != "finished"],
        differing=differing_settings(runs.values()) if len(runs) > 1 else None,
        settings=side_by_side([run.settings for run in runs.values()], "{}"),
        rankings=ranked,
        curves=_curves(runs),
        sections=[
            (f"{label}: samples of {name}", _samples(folder), label == ranking.first)
            for ranking in ranked
            for label, run in ranking.runs.items()
            for name, folder in _sample_folders(run).items()
        ],
        most_rows=MAX_ROWS,
    )
    return printable(page).lstrip()


def _curves(runs: Mapping[str, Summary]) -> list[Medium]:
    """Return the logged metrics of runs that learn by steps, and the best solved run's overview."""
    pictures = []
    for label, run in [(label, run) for label, run in runs.items() if run.has_overview][:1]:
        if picture := _samples(run.path / "samples").media.get("curves.png"):
            pictures.append(Medium(f"What {label} has learned", picture.kind, picture.content))
    trained = {label: run for label, run in runs.items() if not run.has_overview}
    panels = panels_of(trained)
    if len(runs) == 1 and trained:
        panels = curves.panels_by_split(next(iter(runs.values())).rows)
    if panels:
        pictures.append(Medium("The logged metrics", "image/png", curves.draw(panels)))
    return pictures


def _sample_folders(run: Summary) -> dict[str, Path]:
    """Return the samples of the exported step, or else the latest, and those of the test."""
    folders = (path for path in run.path.glob("samples/step-*") if path.name[5:].isdecimal())
    steps = {int(path.name[5:]): path for path in folders}
    found = {}
    if steps:
        step = run.results["model_step"] if run.results.get("model_step") in steps else max(steps)
        found[f"step {step}"] = steps[step]
    if (run.path / "samples" / "test").is_dir():
        found["the test"] = run.path / "samples" / "test"
    return found


def _samples(folder: Path) -> Samples:
    samples = Samples({}, {})
    for path in sorted(folder.glob("[!.]*")):
        # A run may come from anyone, and a link in it must not bring our own files into the page.
        if path.is_symlink() or not path.is_file():
            continue
        if path.suffix in MEDIA:
            samples.media[path.name] = Medium(path.stem, MEDIA[path.suffix], path.read_bytes())
        elif path.suffix == ".csv":
            with path.open(encoding="utf-8", errors="replace", newline="") as file:
                rows = islice(csv.reader(file), MAX_ROWS + 2)
                if lines := [list(map(unescape_cell, row)) for row in rows]:
                    samples.tables[path.stem] = lines
    return samples
