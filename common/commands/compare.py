"""`lockstep compare`: runs side by side, without an account."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import Argument, Option

from common.core.console import notice, printable
from common.core.errors import UserError, first_line
from common.core.storage import check_output, expand_home, read_json, write_file
from common.run import curves
from common.run.checkpoint import Checkpoints
from common.run.folder import check_origin
from common.run.history import read_rows

ABSENT = "-"


@dataclass(frozen=True)
class Summary:
    settings: dict[str, Any]
    results: dict[str, Any]
    rows: list[dict[str, Any]]


def compare(
    runs: Annotated[list[Path], Argument(help="Run folders, finished or not.")],
    output: Annotated[Path, Option(help="A .png file for the curves.")] = Path("runs/compare.png"),
) -> None:
    """Print the settings that differ beside the results, and draw the curves together."""
    output = check_output(output, ".png")
    # `runs/*` also names the pictures that this command and `inspect` leave there.
    runs = [run for run in dict.fromkeys(runs) if not (run.suffix == ".png" and run.is_file())]
    names = [run.absolute().name for run in runs]
    labels = names if len(set(names)) == len(names) else [str(run) for run in runs]
    found = {label: _read(expand_home(run)) for label, run in zip(labels, runs, strict=True)}

    settings = _side_by_side([run.settings for run in found.values()], "{}")
    differing = [row for row in settings if len(set(row[1:])) > 1 and row[0] != "output"]
    results = _side_by_side([run.results for run in found.values()], "{:.4g}")
    blank = [""] * len(labels)
    _print([["Setting", *labels], *differing, ["", *blank], ["Result", *blank], *results])

    panels: curves.Panels = {}
    for label, run in found.items():
        for name, points in curves.curves_of(run.rows).items():
            panels.setdefault(name, {})[printable(label)] = points
    if panels:
        write_file(output, curves.draw(dict(sorted(panels.items()))))
        notice(f"\nThe curves are in {output}.")


def _read(run: Path) -> Summary:
    if not (run / "run.json").is_file():
        problem = "is not a run folder" if run.exists() else "does not exist"
        raise UserError(f"{run} {problem}. Give the --output of a training run.")
    record = read_json(run / "run.json")
    check_origin(run, record)
    try:
        settings = {
            "recipe": record["recipe"],
            **yaml.safe_load((run / "config.yaml").read_bytes()),
        }
        facts = {name: record["hardware"][name] for name in ("processes", "device", "precision")}
        facts["data_fingerprint"] = record["data_fingerprint"].get("training")
        facts["git_commit"] = (record["git"]["commit"] or ABSENT)[:10]
        rows = read_rows(run / "metrics.jsonl")
        results = {name: value for row in rows for name, value in row.items()}
        results = {
            n: v for n, v in results.items() if n in ("step", "train/loss") or n[:4] == "val/"
        }
        if saved := Checkpoints(run).steps():  # a run may stop between two logged rows
            results["step"] = max(results.get("step", 0), saved[-1])
        is_finished = (run / "results.json").is_file()
        results |= read_json(run / "results.json") if is_finished else {}
    except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{run} is damaged ({first_line(error)}). Restore it from a copy."
        ) from None
    results = {name: v for name, v in results.items() if not name.startswith("untrained/")}
    return Summary(settings | facts, {"finished": "yes" if is_finished else "no"} | results, rows)


def _side_by_side(columns: list[dict[str, Any]], float_format: str) -> list[list[str]]:
    def cell(column: Mapping[str, Any], name: str) -> str:
        value = column.get(name)
        if isinstance(value, list):
            return ",".join(map(str, value)) or ABSENT
        shown = float_format if isinstance(value, float) else "{}"
        return ABSENT if value is None else shown.format(value)

    names = dict.fromkeys(name for column in columns for name in column)
    return [[str(name), *(cell(column, name) for column in columns)] for name in names]


def _print(table: list[list[str]]) -> None:
    table = [[printable(" ".join(cell.split())) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
