"""The text of `--help`: what the command does, an example, and its flags by section."""

import inspect
import shutil
import textwrap
from typing import Any

WIDEST = 100
FLAG_COLUMNS = 32
MAIN_SECTION = "Main flags"


def help_text(command: Any, program: str) -> str:
    """Lay out a typer command's help. A flag's section is its `rich_help_panel`."""
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], MAIN_SECTION: []}
    for parameter in command.params:
        if parameter in arguments:
            sections["Arguments"].append((parameter.name.upper(), parameter.help or ""))
        else:
            title = parameter.rich_help_panel or "Flags"
            sections.setdefault(title, []).append((_spelling(parameter), _meaning(parameter)))

    usage = [program, *(p.name.upper() + ("..." if p.nargs < 0 else "") for p in arguments)]
    blocks = [f"Usage: {' '.join(usage)} [FLAGS]", inspect.cleandoc(command.help or "")]
    for title, rows in sections.items():
        if rows:
            blocks.append("\n".join([f"── {title} ──", *(help_row(*row) for row in rows)]))
    return "\n\n".join(block for block in blocks if block)


def help_row(name: str, meaning: str) -> str:
    """Return a name with its meaning beside it, wrapped to the terminal."""
    width = max(FLAG_COLUMNS + 30, min(WIDEST, shutil.get_terminal_size().columns))
    indent = " " * FLAG_COLUMNS
    text = textwrap.fill(
        meaning, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    name = f"  {name}"
    if text and len(name) >= FLAG_COLUMNS - 1:
        return f"{name}\n{text}"
    return name + text[len(name) :]


def _spelling(option: Any) -> str:
    names = ", ".join([*option.opts, *option.secondary_opts])
    if option.is_flag:
        return names
    return f"{names} {option.metavar or option.name.upper()}"


def _meaning(option: Any) -> str:
    text = " ".join((option.help or "").split())
    if option.required:
        return f"{text} Required."
    default = option.show_default if isinstance(option.show_default, str) else option.default
    if default is None or default is False or default == "":
        return text
    return f"{text} Default: {default}."
