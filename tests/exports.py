"""Running an export's `predict.py` with only the packages of its requirements.txt."""

import json
import subprocess
import sys

from harness import tool

WITHOUT = """
import runpy, sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path
import re

sys.argv.pop(0)
needed = re.findall(r"^[\\w-]+", Path(sys.argv[0]).with_name("requirements.txt").read_text(), re.M)
for name in needed:
    needed += [re.match(r"[\\w-]+", own)[0] for own in requires(name) or () if ";" not in own]
needed = {name.lower().replace("_", "-") for name in needed}
for module, names in packages_distributions().items():
    is_listed = needed & {name.lower().replace("_", "-") for name in names}
    if not (is_listed or module in sys.stdlib_module_names):
        sys.modules[module] = None
sys.modules["common"] = None
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def predicted(run, *files, flags=""):
    folder = run.parent / "export"
    assert tool("export", run, "--output", folder, flags) == 0
    return by_script(folder, *files)


def by_script(folder, *files):
    command = [sys.executable, "-c", WITHOUT, folder / "predict.py", *files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
