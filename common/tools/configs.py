"""`lockstep configs`: the files to launch with, for those who have no checkout."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from common.core.console import printable
from common.core.outputs import Outputs
from common.core.shipped import shipped
from common.core.storage import expand_home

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
