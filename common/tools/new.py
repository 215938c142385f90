"""`lockstep new` and `configs`: files of one's own to start from."""

import keyword
import re
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from common.core.console import notice, printable
from common.core.errors import UserError, missing_extra
from common.core.outputs import Outputs
from common.core.shipped import recipe_files, shipped
from common.core.storage import expand_home

# `lockstep new`: a recipe of one's own to start from.

TEMPLATES = {
    "table": "my_recipe",
    "dataset": "dataset",
    "text": "text",
    "gan": "gan",
    "segmentation": "segmentation",
    "diffusion": "diffusion",
}
GOALS = {"gan": ("energy_distance", "minimize"), "segmentation": ("dice", "maximize")}
TEMPLATE_HELP = (
    "table: a CSV of numbers. dataset: a torch Dataset of images. text: LoRA on a language model. "
    "gan: two optimizers that take turns. segmentation: a U-Net with masks. diffusion: images "
    "from noise. A shipped recipe's name: a copy of that recipe."
)
SWEEP = """\
# What `lockstep tune ./{name}.py --output runs/search` searches. `wandb sweep` reads it too.
program: {name}.py
command: ["${{env}}", accelerate, launch, "${{program}}", "${{args}}"]
method: bayes
run_cap: 20
metric: {{name: val/{metric}, goal: {goal}}}
parameters:
  lr: {{distribution: log_uniform_values, min: 0.0001, max: 0.03}}
"""


def new(
    name: Annotated[str, Argument(help="The recipe's name, such as house_prices.")],
    outputs: Outputs,
    template: Annotated[str, Option(help=TEMPLATE_HELP)] = "table",
) -> None:
    """Write NAME.py here: a recipe that trains, resumes and logs as it is."""
    name = name.removesuffix(".py")
    file = Path(f"{name}.py")
    if not re.fullmatch(r"[A-Za-z][\w-]{0,39}", name, re.ASCII) or keyword.iskeyword(name):
        raise UserError(f"NAME cannot be {name}: it must be a word such as house_prices.")
    if (file.exists() or file.is_symlink()) and not outputs.overwrite:
        raise UserError(f"{file} exists already. Choose another name, or give --overwrite.")
    if name in recipe_files():
        raise UserError(f"{name} is the name of a shipped recipe. Try my_{name}.")
    if hides_a_module(name):
        raise UserError(f"{file} would hide Python's module {name} from the recipe. Try my_{name}.")
    if template == "text" and find_spec("peft") is None:
        raise missing_extra("--template text", "peft", "lora")
    script, space = _from_template(name, template)
    outputs.write(file, script)
    sweep = Path("sweeps", f"{name}.yaml")
    if outputs.overwrite or not sweep.exists():
        outputs.write(sweep, space)
    notice(
        f"Wrote {file} and its search space, {sweep}. Try:\n"
        f"  accelerate launch {file}\n  lockstep verify ./{file}"
    )


def _from_template(name: str, template: str) -> tuple[str, str]:
    """Return the text of the new script, and that of its search space."""
    if template in TEMPLATES:
        script = (shipped("templates") / f"{TEMPLATES[template]}.py").read_text(encoding="utf-8")
        metric, goal = GOALS.get(template, ("loss", "minimize"))
        return script.replace("my_recipe", name), SWEEP.format(name=name, metric=metric, goal=goal)
    if template not in recipe_files():
        known = ", ".join([*TEMPLATES, *recipe_files()])
        raise UserError(f"--template cannot be {template}: it must be one of {known}.")
    script = recipe_files()[template].read_text(encoding="utf-8")
    space = (shipped("sweeps") / f"{template}.yaml").read_text(encoding="utf-8")
    return (
        script.replace(f'recipe = "{template}"', f'recipe = "{name}"'),
        re.sub(rf"(?<=[-/]){template}\b", name, space)
        .replace(f"recipes.{template}", f"{name}.py")
        .replace(" --module,", ""),
    )


def hides_a_module(name: str) -> bool:
    """Whether a script of this name would hide a module, as its folder comes first on the path."""
    elsewhere = [folder for folder in sys.path if Path(folder).absolute() != Path.cwd()]
    spec = PathFinder.find_spec(name, elsewhere)
    return name in (*sys.stdlib_module_names, "common", "recipes") or bool(spec and spec.origin)


# `lockstep configs`: the files to launch with, for those who have no checkout.

FOLDERS = ("accelerate_configs", "sweeps", "configs")


def configs(
    outputs: Outputs, folder: Annotated[Path, Argument(help="Where to put them.")] = Path()
) -> None:
    """Copy the accelerate configs, the SLURM script and the sweep files. Existing files stay."""
    for name in FOLDERS:
        for source in sorted(shipped(name).iterdir()):
            if source.name == "dashboard.yaml":  # which `lockstep dashboard` reads where it is
                continue
            copy = expand_home(folder) / name / source.name
            if is_new := outputs.overwrite or not copy.exists():
                outputs.write(copy, source.read_bytes())
            print(printable(f"{copy}{'' if is_new else ' is there already, and stays'}"))
