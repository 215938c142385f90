"""`lockstep configs`: the files to launch with, for those who have no checkout."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument

from common.core.console import printable
from common.core.errors import UserError
from common.core.shipped import shipped
from common.core.storage import expand_home, writing

FOLDERS = ("accelerate_configs", "sweeps", "configs")


def configs(folder: Annotated[Path, Argument(help="Where to put them.")] = Path()) -> None:
    """Copy the accelerate configs, the SLURM script and the sweep files. None replaces a file."""
    for name in FOLDERS:
        for source in sorted(shipped(name).iterdir()):
            if source.name == "dashboard.yaml":  # which `lockstep dashboard` reads where it is
                continue
            copy = expand_home(folder) / name / source.name
            if is_new := not copy.exists():
                with writing(copy, UserError):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, copy)
            print(printable(f"{copy}{'' if is_new else ' is there already, and stays'}"))
