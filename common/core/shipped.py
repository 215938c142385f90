"""Where the files lie that Lockstep ships beside `common`."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def shipped(folder: str) -> Path:
    """Return a folder at the top of the checkout, or its copy inside an installed wheel."""
    return (
        PACKAGE / "shipped" / folder if (PACKAGE / "shipped").is_dir() else PACKAGE.parent / folder
    )


def recipe_files() -> dict[str, Path]:
    """Return the shipped recipes' files by name, without importing them."""
    return {file.stem: file for file in sorted((PACKAGE.parent / "recipes").glob("[!_]*.py"))}
