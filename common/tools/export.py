"""`lockstep export`: a folder that predicts with neither torch nor Lockstep."""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any

from accelerate.utils import patch_environment
from typer import Option

from common.cli.catalogue import RecipeFile, recipe_of_run
from common.cli.commands import Run
from common.cli.recipe import Recipe
from common.core.console import notice, shell_word
from common.core.errors import LockstepError, UserError
from common.core.outputs import Outputs
from common.core.storage import expand_home, partial_name, write_file, writing
from common.data.reading import ReadingFlags, reading_like_run
from common.models.exported import Exported
from common.models.portable import Portable
from common.run.export.card import CARD
from common.run.export.model_folder import card_of
from common.run.export.onnx import (
    largest_difference,
    load_script,
    milliseconds,
    quantise,
    require_onnx,
    script_files,
    write_graph,
)

TOLERANCE = 1e-3
INT8_BOUND = 0.05
USE = "## Use\n\nThis folder needs neither torch nor Lockstep. "


def export(
    run: Run,
    output: Annotated[Path, Option(help="A new folder, or an earlier export to replace.")],
    outputs: Outputs,
    int8: Annotated[bool, Option("--int8", help="Store the weights in 8 bits.")] = False,
    data: Annotated[str | None, Option(help="Labelled data to measure the export on.")] = None,
    int8_bound: Annotated[
        float, Option(min=0, help="The largest difference from torch that --int8 may cause.")
    ] = INT8_BOUND,
    script: RecipeFile = None,
) -> None:
    """Write a model as ONNX, with a card, requirements.txt and a short predict.py."""
    output = expand_home(output)
    recipe = recipe_of_run(run, script)
    is_export = (output / "about.json").is_file() and (output / "model.onnx").is_file()
    others = [path for path in output.glob("[!.]*") if path.name != "lost+found"]
    if output.is_file() or (others and not (is_export or outputs.overwrite)):
        raise UserError(f"--output {output} holds something else. Give a new folder.")
    require_onnx()
    saved = recipe.open(run)
    portable = portable_of(recipe, saved)
    texts = script_files(portable) | {
        CARD: card_of(saved).partition("## Use")[0] + USE + portable.script.usage,
        "about.json": json.dumps(dict(portable.about), indent=2) + "\n",
    }
    names = [*texts, *(f"{graph.name}.onnx" for graph in portable.graphs)]
    outputs.folder(output, names=names)
    is_new = not output.exists()
    folder = partial_name(output / "export")  # on the output's own disk
    try:
        with writing(output, UserError):
            folder.mkdir(parents=True)
        with writing(output):
            for name, text in texts.items():
                write_file(folder / name, text)
            _write_graphs(portable, folder)
            _measure(portable, folder, data, int8_bound if int8 else None)
        for name in names:
            with outputs.writing(output / name) as partial:
                (folder / name).replace(partial)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if is_new and output.is_dir() and not any(output.iterdir()):
            output.rmdir()
    notice(f"Wrote {output}. Try:\n  python {shell_word(output / 'predict.py')} --help")


def portable_of(recipe: Recipe[Any], saved: Exported[Any]) -> Portable:
    """Return a run's graphs on the CPU and in fp32, where they are traced, checked and timed."""
    reading = reading_like_run(ReadingFlags(), saved.config, saved.assets)
    with patch_environment(accelerate_use_cpu="true", accelerate_mixed_precision="no"):
        return recipe.portable(saved, reading)


def _write_graphs(portable: Portable, folder: Path) -> None:
    for graph in portable.graphs:
        file = folder / f"{graph.name}.onnx"
        notice(f"Making {file.name}.")
        write_graph(graph, file)
        difference = largest_difference(graph, file)
        print(f"{file.name}: the largest difference from torch is {difference:.1e}")
        if difference > TOLERANCE:
            raise LockstepError(f"That is more than {TOLERANCE:g}, so nothing is exported.")


def _measure(portable: Portable, folder: Path, data: str | None, int8_bound: float | None) -> None:
    """Print the metrics on any data. With a bound, quantise, and print them again."""
    before = portable.score(load_script(portable, folder), data) if data else {}
    if int8_bound is not None:
        _quantise(portable, folder, int8_bound)
    after = (
        portable.score(load_script(portable, folder), data)
        if data and int8_bound is not None
        else {}
    )
    for graph in portable.graphs:
        file = folder / f"{graph.name}.onnx"
        print(
            f"{file.name}: {file.stat().st_size / 1e6:.1f} MB, and {milliseconds(graph, file):.3g} "
            "ms for one input on one thread"
        )
    for name, value in before.items():
        cost = f", in int8 {after[name]:.4g} ({after[name] - value:+.2g})" if after else ""
        print(f"{name}: {value:.4g}{cost}")


def _quantise(portable: Portable, folder: Path, bound: float) -> None:
    for graph in portable.graphs:
        file = folder / f"{graph.name}.onnx"
        before = file.stat().st_size
        quantise(file, portable.precise)
        difference = largest_difference(graph, file)
        print(
            f"{file.name} in int8: {before / 1e6:.1f} MB became {file.stat().st_size / 1e6:.1f}, "
            f"and the largest difference is {difference:.1e}"
        )
        if not difference <= bound:
            raise LockstepError(
                f"That is more than {bound:g}, so nothing is exported. Leave out --int8, or raise "
                "--int8-bound and judge the result by --data."
            )
