"""`lockstep dashboard`: the team's W&B workspace, with a view for each recipe."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import Argument, Option

from common.core.cache_folder import digest_of
from common.core.console import printable
from common.core.errors import UserError, missing_extra
from common.core.shipped import shipped
from common.models.sharing import asking_wandb, default_project
from common.run.migrations import read_record
from common.run.reports.summary import Summary, read_summaries

SECTIONS = ("quality", "test", "losses", "samples", "tables", "speed", "health")
OF_THE_ENGINE = {
    "examples_per_second": "speed",
    "data_wait": "speed",
    "grad_norm": "health",
    "skipped_steps": "health",
    "lr": "health",
}

Sections = dict[str, list[list[str]]]
"""A section's name -> its panels -> their metrics."""


def dashboard(
    runs: Annotated[
        list[Path] | None, Argument(help="Runs of any recipe, whose own metrics make the view.")
    ] = None,
    wandb_entity: Annotated[str, Option(envvar="WANDB_ENTITY", help="The team or user.")] = "",
    wandb_project: Annotated[str, Option(envvar="WANDB_PROJECT", help="The project.")] = "",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the panels, and send nothing.")
    ] = False,
) -> None:
    """Create a W&B view for each shipped recipe, or for the recipes of some runs.

    A view that exists is left as the team has arranged it.
    """
    found = list(read_summaries(runs).values()) if runs else []
    usual = default_project() | (_logged_to(found[0].path) if found else {})
    wandb_project = wandb_project or usual["project"]
    if not ((entity := wandb_entity or usual.get("entity", "")) or dry_run):
        raise UserError("Give --wandb-entity or set WANDB_ENTITY, or look first with --dry-run.")
    views = {
        recipe: workspace(entity or "ENTITY", wandb_project, recipe, layout, is_logged=bool(found))
        for recipe, layout in (layouts_of_runs(found) if found else layouts()).items()
    }
    if dry_run:
        print(printable("\n\n".join(map(_outline, views.values()))))
        return
    with asking_wandb(f"create views in {entity}/{wandb_project}") as wandb:
        wandb.Api().create_project(wandb_project, entity)  # it leaves one that exists alone
        for name, view in views.items():
            try:
                view.from_url(view.url)
                what = "exists"
            except ValueError:
                view.save()
                what = "created"
            print(printable(f"{name:<12}{what:<9}{view.url}"))


def layouts() -> dict[str, Sections]:
    """Return each recipe's sections and panels."""
    views = yaml.safe_load((shipped("configs") / "dashboard.yaml").read_bytes())
    shared = views.pop("every recipe")

    def panels(recipe: str, section: str) -> list[list[str]]:
        listed = [*shared.get(section, []), *views[recipe].get(section, [])]
        return [[panel] if isinstance(panel, str) else panel for panel in listed]

    return {recipe: {section: panels(recipe, section) for section in SECTIONS} for recipe in views}


def _logged_to(run: Path) -> dict[str, str]:
    identity = read_record(run / "run.json", run).get("wandb", {})
    return {name: identity[name] for name in ("project", "entity") if identity.get(name)}


def layouts_of_runs(runs: Sequence[Summary]) -> dict[str, Sections]:
    """Return each recipe's panels, from what these runs have logged."""
    views = {}
    for recipe in dict.fromkeys(run.settings["recipe"] for run in runs):
        alike = [run for run in runs if run.settings["recipe"] == recipe]
        rows = [row for run in alike for row in (*run.rows, run.results)]
        panels: dict[tuple[str, str], list[str]] = {}
        for name in dict.fromkeys(name for row in rows for name in row if "/" in name):
            if section := _section_of(name):
                panels.setdefault((section, name.partition("/")[2]), []).append(name)
        for name, section in (sample for run in alike for sample in _samples_of(run.path)):
            panels[section, name] = [name]
        views[recipe] = {
            section: [panel for (place, _), panel in panels.items() if place == section]
            for section in SECTIONS
        }
    return views


def _section_of(name: str) -> str | None:
    split, _, metric = name.partition("/")
    if metric in ("epoch", "left_out"):
        return None
    if split == "test":
        return "test"
    if split == "train" and metric in OF_THE_ENGINE:
        return OF_THE_ENGINE[metric]
    return "losses" if "loss" in metric else "quality"


def _samples_of(run: Path) -> Iterator[tuple[str, str]]:
    """Yield each sample's name in W&B, and its section. What a table shows is not logged alone."""
    steps = sorted(run.glob("samples/step-*"))
    for folder in (*steps[-1:], run / "samples" / "test"):
        prefix = "samples/test-" if folder.name == "test" else "samples/"
        in_tables = "".join(file.read_text(errors="replace") for file in folder.glob("*.csv"))
        for file in sorted(folder.glob("[!.]*")):
            if file.name not in in_tables:
                yield prefix + file.stem, "tables" if file.suffix == ".csv" else "samples"


def workspace(
    entity: str, project: str, recipe: str, layout: Sections, is_logged: bool = False
) -> Any:
    """Make a recipe's W&B workspace. One that `is_logged` has an address for each set of panels."""
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports import v2 as reports
    except ImportError:
        raise missing_extra("`lockstep dashboard`", "wandb-workspaces", "dashboards") from None

    def panel(section: str, metrics: list[Any]) -> Any:
        if section == "tables":
            return reports.WeavePanelSummaryTable(table_name=metrics[0])
        if section == "samples":
            return reports.MediaBrowser(media_keys=metrics)
        if section == "test":
            return reports.BarPlot(metrics=metrics)
        return reports.LinePlot(x="step", y=metrics)

    panels = {name: [panel(name, metrics) for metrics in panels] for name, panels in layout.items()}
    panels["samples"] += panels.pop("tables")
    view = workspaces.Workspace(
        entity,
        project,
        name=f"Lockstep {recipe}" + (", as logged" if is_logged else ""),
        sections=[
            workspaces.Section(n.title(), panel, is_open=True)
            for n, panel in panels.items()
            if panel
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        runset_settings=workspaces.RunsetSettings(filters=f"Config('recipe') == {recipe!r}"),
    )
    address = digest_of(recipe, layout) if is_logged else recipe
    view._internal_name = f"nw-lockstep{address}-v"  # a fixed address, to be found again by
    return view


def _outline(view: Any) -> str:
    lines = [
        f"{view.name}, in {view.entity}/{view.project}: runs where {view.runset_settings.filters}"
    ]
    for section in view.sections:
        lines.append(f"  {section.name}")
        for panel in section.panels:
            metrics = getattr(panel, "y", None) or getattr(panel, "media_keys", None)
            metrics = metrics or getattr(panel, "metrics", None)
            lines.append(f"    {', '.join(metrics or [panel.table_name])}")
    return "\n".join(lines)
