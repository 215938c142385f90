"""An export's predict.py, and beside it the modules with which Lockstep itself reads files."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from common.core.shipped import PACKAGE, shipped
from common.models.portable import Portable

READERS = "lockstep_readers"
"""What `common` is called there, so that an installed Lockstep of another release is not used."""


def script_files(portable: Portable) -> dict[str, str]:
    """Return predict.py, its requirements and the modules that it imports, by their paths."""
    needs = ["numpy>=2.0", "onnxruntime>=1.24.1", *portable.script.packages]
    script = _script(portable)
    files = {"requirements.txt": "\n".join(needs) + "\n", "predict.py": _renamed(script)}
    waiting = list(_imported(ast.walk(ast.parse(script))))
    while waiting:
        path = "/".join(waiting.pop().split(".")[1:]) + ".py"
        if f"{READERS}/{path}" not in files:
            source = (PACKAGE / path).read_text(encoding="utf-8")
            files[f"{READERS}/{path}"] = _renamed(source)
            waiting += _imported(ast.parse(source).body)
    return files


def load_script(portable: Portable, folder: Path) -> ModuleType:
    """Return the script as a module of this process, on the graphs in `folder`."""
    script = ModuleType("predict")
    script.__file__ = str(folder / "predict.py")
    exec(_script(portable), vars(script))
    return script


def _imported(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("common."):
            yield node.module


def _renamed(source: str) -> str:
    return re.sub(r"\bfrom common\.", f"from {READERS}.", source)


def _script(portable: Portable) -> str:
    """Return the template with only the functions that this model needs."""
    source = (shipped("templates") / portable.script.template).read_text(encoding="utf-8")
    source = re.sub(r"    main\(.*\)\n$", f"    main({portable.script.main_arguments})\n", source)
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
