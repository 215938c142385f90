"""Runs as one HTML page that holds its own pictures and sounds, and no script."""

import csv
from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape
from itertools import islice
from pathlib import Path

from common.core.console import printable
from common.core.csv_output import unescape_cell
from common.run import curves
from common.run.summary import Summary, differing_settings, panels_of, side_by_side

MOST_ROWS = 50
POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 88rem; margin: 2rem auto; padding: 0 1.5rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ccc }
h1, h2, h3, figcaption { overflow-wrap: anywhere }
.scroll { overflow-x: auto; max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 0.25rem 1.2rem 0.25rem 0; border-bottom: 1px solid #e4e4e4;
         max-width: 30rem; overflow-wrap: break-word; unicode-bidi: isolate }
img { max-width: 100% }
.samples { display: flex; flex-wrap: wrap; gap: 1.2rem; align-items: flex-start; margin: 1rem 0 }
figure { margin: 0; max-width: 100% }
figcaption, summary { color: #555 }
"""


def report_page(runs: Mapping[str, Summary]) -> str:
    title = next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs"
    results = [{"state": run.state} | run.results for run in runs.values()]
    rows = [row for row in side_by_side(results, "{:.4g}") if row[0] != "finished"]
    parts = [f"<h1>{_text(title)}</h1>", "<h2>Results</h2>", _table(["", *runs], rows)]
    if len(runs) > 1:
        differing = differing_settings(runs.values())
        parts.append("<h2>Settings that differ</h2>")
        parts.append(_table(["", *runs], differing) if differing else "<p>None.</p>")
    settings = _table(["", *runs], side_by_side([run.settings for run in runs.values()], "{}"))
    parts.append(f"<details><summary>All settings</summary>{settings}</details>")
    panels = panels_of(runs) if len(runs) > 1 else curves.panels_by_split(runs[title].rows)
    if panels:
        parts += ["<h2>Curves</h2>", _picture(curves.draw(panels), "The logged metrics")]
    for label, run in runs.items():
        for name, folder in _sample_folders(run).items():
            parts += [f"<h2>{_text(label)}: samples of {name}</h2>", _samples(folder)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)}</title><style>{STYLE}</style></head>\n<body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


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


def _samples(folder: Path) -> str:
    """Show the tables, with the files that their cells name, and then all other files."""
    # A run may come from anyone, and a link in it must not bring our own files into the page.
    files = sorted(
        path for path in folder.glob("[!.]*") if path.is_file() and not path.is_symlink()
    )
    sounds = {path.name: _sound(path.read_bytes()) for path in files if path.suffix == ".wav"}
    pictures = {p.name: _picture(p.read_bytes(), p.stem) for p in files if p.suffix == ".png"}
    tables, named = {}, set()
    for path in (path for path in files if path.suffix == ".csv"):
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            lines = [
                list(map(unescape_cell, row)) for row in islice(csv.reader(file), MOST_ROWS + 2)
            ]
        if lines:
            shown = lines[1 : MOST_ROWS + 1]
            rest = f"<p>These are the first {MOST_ROWS} rows.</p>" if lines[MOST_ROWS + 1 :] else ""
            tables[path.name] = _table(lines[0], shown, sounds | pictures) + rest
            named |= {cell for row in shown for cell in row}
    return "".join(
        '<div class="samples">'
        + "".join(
            f"<figure><figcaption>{_text(Path(name).stem)}</figcaption>{content}</figure>"
            for name, content in group.items()
            if name not in named
        )
        + "</div>"
        for group in (sounds, pictures, tables)
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _table(
    header: Sequence[str], rows: Sequence[Sequence[str]], media: Mapping[str, str] | None = None
) -> str:
    def cell(text: str) -> str:
        return f"<td>{(media or {}).get(text) or _text(text)}</td>"

    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>\n{body}</table></div>'


def _picture(content: bytes, title: str) -> str:
    return f'<img alt="{_text(title)}" src="data:image/png;base64,{b64encode(content).decode()}">'


def _sound(content: bytes) -> str:
    return f'<audio controls src="data:audio/wav;base64,{b64encode(content).decode()}"></audio>'
