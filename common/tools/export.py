"""`lockstep export`: a folder that predicts with neither torch nor Lockstep."""

import ast
import shutil
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Option

from common.cli.catalogue import RecipeFile, recipe_of_run
from common.cli.commands import Run
from common.core.console import notice, shell_word
from common.core.errors import LockstepError, UserError
from common.core.shipped import shipped
from common.core.storage import expand_home, partial_name, write_file, write_json, writing
from common.data.reading import ReadOptions, reading_like_run
from common.models.portable import Portable
from common.run.export.card import CARD
from common.run.export.model_folder import card_of
from common.run.export.onnx import largest_difference, quantise, require_onnx, write_graph

TOLERANCE = 1e-3
REQUIREMENTS = {
    "main": ["numpy", "onnxruntime"],
    "read_image": ["pillow"],
    "read_sound": ["soundfile", "soxr"],
}
USE = """## Use

This folder needs neither torch nor Lockstep. It prints one JSON object for each example.

```sh
pip install -r requirements.txt
python predict.py FILE...
```
"""


def export(
    run: Run,
    output: Annotated[Path, Option(help="A new folder, or an earlier export to replace.")],
    int8: Annotated[bool, Option("--int8", help="Store the weights in 8 bits.")] = False,
    data: Annotated[str | None, Option(help="Labelled data to measure the export on.")] = None,
    script: RecipeFile = None,
) -> None:
    """Write a model as ONNX, with a card, requirements.txt and a short predict.py."""
    output, recipe = expand_home(output), recipe_of_run(run, script)
    if recipe.portable is None:
        raise UserError(
            f"A model of the {recipe.settings.recipe} recipe cannot be exported. Use Python."
        )
    is_export = (output / "about.json").is_file() and (output / "model.onnx").is_file()
    if output.is_file() or (output.is_dir() and any(output.iterdir()) and not is_export):
        raise UserError(f"--output {output} holds something else. Give a new folder.")
    require_onnx()
    saved = recipe.open(run)
    portable = recipe.portable(saved, reading_like_run(ReadOptions(), saved.config, saved.assets))
    folder = partial_name(output.absolute())
    try:
        _write(portable, folder, card_of(saved).partition("## Use")[0] + USE)
        before = portable.score(_load_script(folder), data) if data else {}
        if int8:
            _quantise(portable, folder)
        after = portable.score(_load_script(folder), data) if data and int8 else {}
        for name, value in before.items():
            cost = f", in int8 {after[name]:.4g} ({after[name] - value:+.2g})" if after else ""
            print(f"{name}: {value:.4g}{cost}")
        with writing(output):
            output.mkdir(exist_ok=True)
            for file in folder.iterdir():
                file.replace(output / file.name)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    notice(f"Wrote {output}. Try:\n  python {shell_word(output / 'predict.py')} FILE")


def _write(portable: Portable, folder: Path, card: str) -> None:
    needs = [own for name in ("main", portable.reader) for own in REQUIREMENTS.get(name, ())]
    if "tokenizer" in portable.about:
        needs.append("tokenizers")
    write_file(folder / "requirements.txt", "\n".join(needs) + "\n")
    write_file(folder / "predict.py", _script(portable))
    write_file(folder / CARD, card)
    write_json(folder / "about.json", dict(portable.about))
    for graph in portable.graphs:
        file = folder / f"{graph.name}.onnx"
        notice(f"Making {file.name}.")
        write_graph(graph, file)
        difference = largest_difference(graph, file)
        print(f"{file.name}: the largest difference from torch is {difference:.1e}")
        if difference > TOLERANCE:
            raise LockstepError(f"That is more than {TOLERANCE:g}, so nothing is exported.")


def _quantise(portable: Portable, folder: Path) -> None:
    for graph in portable.graphs:
        file = folder / f"{graph.name}.onnx"
        before = file.stat().st_size
        quantise(file, portable.precise)
        print(
            f"{file.name} in int8: {before / 1e6:.1f} MB became {file.stat().st_size / 1e6:.1f}, "
            f"and the largest difference is {largest_difference(graph, file):.1e}"
        )


def _script(portable: Portable) -> str:
    """Return the template with only the functions that this model needs."""
    source = (shipped("templates") / "predict.py").read_text(encoding="utf-8")
    source = source.replace(
        "read_image, describe_classes)", f"{portable.reader}, {portable.describer})"
    )
    *nodes, ending = ast.parse(source).body
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    needed: set[str] = set()
    waiting = [ending]
    while waiting:
        names = {node.id for node in ast.walk(waiting.pop()) if isinstance(node, ast.Name)}
        waiting += [functions[name] for name in names & functions.keys() - needed]
        needed |= names
    lines = source.splitlines(keepends=True)
    for name, node in reversed(functions.items()):
        if name not in needed and node.end_lineno:
            del lines[node.lineno - 1 : node.end_lineno + 2]
    return "".join(lines)


def _load_script(folder: Path) -> ModuleType:
    script = ModuleType("predict")
    script.__file__ = str(folder / "predict.py")
    exec((folder / "predict.py").read_text(encoding="utf-8"), vars(script))
    return script
