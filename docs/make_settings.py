"""Write docs/settings.md from the recipes' settings. Run it after changing one."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common import Config
from common.cli.catalogue import load_recipe
from common.cli.flags import default_text, metavar_of
from common.core.console import flag
from common.core.shipped import recipe_files
from common.settings.defaults import EffortSettings
from common.settings.sections import ADJUSTABLE

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

Every setting is a flag, a key in a `--config` file, and an entry in W&B. A key is the flag's name
without the leading dashes. [Running and resuming](runs.md#settings) says which value wins. A
setting marked † may change when a run is resumed.

Each recipe's section starts with its table of defaults, `DEFAULTS` in its script. The column
"Default" holds where no row of that table does.

`python docs/make_settings.py` writes this page from the code."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def as_code(value: Any) -> str:
    text = "off" if value is False else default_text(value)
    return f"`{text}`" if text else ""


def setting_row(settings: type[Config], name: str) -> list[str]:
    about = settings.model_fields[name]
    spelling = flag(name)
    if about.annotation is not bool:
        spelling += f" {metavar_of(settings, name)}"
    mark = " †" if ADJUSTABLE in about.metadata else ""
    meaning = " ".join((about.description or "").split())
    return [f"`{spelling}`{mark}", as_code(about.default), meaning]


def sections(settings: type[Config], names: Iterable[str]) -> Iterator[str]:
    by_title: dict[str, list[str]] = {}
    for name in names:
        by_title.setdefault(settings.section_of(name), []).append(name)
    for title, members in by_title.items():
        yield f"### {title}"
        yield table(("Flag", "Default", "Meaning"), (setting_row(settings, n) for n in members))


def presets(settings: type[Config]) -> str:
    """Tabulate each setting that a preset changes, or whose default is the recipe's own."""
    columns = {"small": {}, **settings.presets}
    rows = []
    for name, about in settings.model_fields.items():
        shared = Config.model_fields.get(name)
        is_own_default = shared is not None and shared.default != about.default
        if is_own_default or any(name in preset for preset in columns.values()):
            values = (preset.get(name, about.default) for preset in columns.values())
            rows.append([f"`{flag(name)}`", *map(as_code, values)])
    return table(("Flag", *(f"`{name}`" for name in columns)), rows)


def defaults(settings: type[EffortSettings]) -> str:
    """Tabulate the recipe's table of defaults."""
    rows = (
        [case, ", ".join(f"`{flag(name)}` {default_text(v) or 'off'}" for name, v in row.items())]
        for case, row in settings.defaults.items()
    )
    return table(("For", "The defaults are"), rows)


def page() -> str:
    blocks = [INTRODUCTION, "## Every recipe", *sections(Config, Config.model_fields)]
    for name in recipe_files():
        settings = load_recipe(name)[0].settings
        own = [setting for setting in settings.model_fields if setting not in Config.model_fields]
        blocks += [f"## `{name}`", f"### The defaults of `{name}`", defaults(settings)]
        blocks += [*sections(settings, own), "### Presets", presets(settings)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
