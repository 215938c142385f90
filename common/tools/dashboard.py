"""`lockstep dashboard`: the team's W&B workspace, with a view for each recipe."""

from typing import Annotated, Any

import yaml
from typer import Option

from common.core.console import printable
from common.core.errors import UserError, missing_extra
from common.core.shipped import shipped
from common.models.sharing import asking_wandb

SECTIONS = ("quality", "losses", "samples", "tables", "speed", "health")

Sections = dict[str, list[list[str]]]
"""A section's name -> its panels -> their metrics."""


def dashboard(
    wandb_entity: Annotated[str, Option(envvar="WANDB_ENTITY", help="The team or user.")] = "",
    wandb_project: Annotated[str, Option(envvar="WANDB_PROJECT", help="The project.")] = "lockstep",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the panels, and send nothing.")
    ] = False,
) -> None:
    """Create a W&B view for each recipe. A view that exists is left as the team has arranged it."""
    if not (wandb_entity or dry_run):
        raise UserError("Give --wandb-entity or set WANDB_ENTITY, or look first with --dry-run.")
    entity = wandb_entity or "ENTITY"
    views = {
        name: workspace(entity, wandb_project, name, layout) for name, layout in layouts().items()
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


def workspace(entity: str, project: str, recipe: str, layout: Sections) -> Any:
    """Make a recipe's W&B workspace."""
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
        return reports.LinePlot(x="step", y=metrics)

    panels = {name: [panel(name, metrics) for metrics in panels] for name, panels in layout.items()}
    panels["samples"] += panels.pop("tables")
    view = workspaces.Workspace(
        entity,
        project,
        name=f"Lockstep {recipe}",
        sections=[
            workspaces.Section(n.title(), panel, is_open=True) for n, panel in panels.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        runset_settings=workspaces.RunsetSettings(filters=f"Config('recipe') == '{recipe}'"),
    )
    view._internal_name = f"nw-lockstep{recipe}-v"  # a fixed address, to be found again by
    return view


def _outline(view: Any) -> str:
    lines = [
        f"{view.name}, in {view.entity}/{view.project}: runs where {view.runset_settings.filters}"
    ]
    for section in view.sections:
        lines.append(f"  {section.name}")
        for panel in section.panels:
            metrics = getattr(panel, "y", None) or getattr(panel, "media_keys", None)
            lines.append(f"    {', '.join(metrics or [panel.table_name])}")
    return "\n".join(lines)
