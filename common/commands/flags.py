"""Flags, made from settings or a function's signature, and read as people and sweeps type them."""

import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from common.core.config import FALSE, TRUE, Config, flag
from common.core.errors import UserError, suggest
from common.data.intake import Intake, taking_in
from common.run.config_layers import takes_list

READING = {
    "skip_bad_files": (bool, False, "Go on without the files that cannot be read."),
    "file_column": (str | None, None, "The column of a table that names the file."),
}


def with_reading_flags(function: Callable[..., None]) -> Callable[..., None]:
    own = inspect.signature(function, eval_str=True)
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[kind, typer.Option(flag(name), help=help_text)],
        )
        for name, (kind, default, help_text) in READING.items()
        if name not in own.parameters
    ]

    def command(**arguments: Any) -> None:
        with taking_in(Intake(**{option.name: arguments.pop(option.name) for option in added})):
            function(**arguments)

    signature = own.replace(parameters=[*own.parameters.values(), *added])
    command.__signature__ = signature  # type: ignore[attr-defined]
    command.__annotations__, command.__doc__ = {}, function.__doc__
    return command


def invoke(
    function: Callable[..., Any], arguments: list[str], program: str, only_check: bool = False
) -> Any:
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["--help"]})
    app.command()(function)
    command = typer.main.get_command(app)
    known = [name for p in command.params for name in (*p.opts, *p.secondary_opts)] + ["--help"]
    for word in arguments:
        name = word.partition("=")[0]
        if name.startswith("--") and name not in known:
            hint = suggest(name[2:], (option[2:] for option in known if option[:2] == "--"))
            hint = hint.replace("mean ", "mean --") or f" See `{program} --help`."
            raise UserError(f"There is no flag {name}.{hint}")
    try:
        with command.make_context(program, arguments) as context:
            return None if only_check else command.invoke(context)
    except typer.Exit as done:
        sys.exit(done.exit_code)
    except typer.TyperException as error:
        raise UserError(f"{error.format_message()} See `{program} --help`.") from None


def signature_of(settings: type[Config]) -> inspect.Signature:
    """One typer option a setting. All but switches arrive as text, for pydantic to check."""
    file = typer.Option(help="A YAML file of settings, such as a run's config.yaml.")
    options: dict[str, Any] = {"config": Annotated[Path | None, file]}
    for name, field in settings.model_fields.items():
        switch, default = field.annotation is bool, field.default
        if isinstance(default, tuple):
            default = ",".join(map(str, default))
        option = typer.Option(
            f"{flag(name)}/--no-{flag(name)[2:]}" if switch else flag(name),
            help=field.description,
            metavar=None if switch else _metavar(settings, name),
            show_default=False if default in (None, "") else str(default),
            rich_help_panel=settings.section_of(name),
        )
        options[name] = Annotated[bool | None, option] if switch else Annotated[str | None, option]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature(
        [inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in options.items()]
    )


def _metavar(settings: type[Config], name: str) -> str:
    annotation: Any = settings.model_fields[name].annotation
    if takes_list(settings, name):
        return "A,B"
    if get_origin(annotation) is Literal:
        return "|".join(map(str, get_args(annotation)))
    kinds = (annotation, *get_args(annotation))
    return "N" if int in kinds else "X" if float in kinds else "TEXT"


def with_dashes(arguments: Sequence[str]) -> list[str]:
    """`--snake_case=value`, as W&B sweeps write it, becomes `--snake-case=value`."""
    parts = (word.partition("=") for word in arguments)
    return [(a.replace("_", "-") if a.startswith("--") else a) + b + c for a, b, c in parts]


def canonical(settings: type[Config], arguments: Sequence[str]) -> list[str]:
    """Rewrite `--switch=True`, `--switch false` and `--list 1 2` in the forms that typer reads."""
    words, result = with_dashes(arguments), []
    lists: dict[str, list[str]] = {}
    while words:
        word = words.pop(0)
        option, equals, value = word.partition("=")
        name = option[2:].replace("-", "_")
        if not option.startswith("--") or name not in settings.model_fields:
            result.append(word)
            continue
        values = [value] if equals else []
        while words and not words[0].startswith("--"):
            values.append(words.pop(0))
        if settings.model_fields[name].annotation is bool:
            answer = " ".join(values).lower() or "true"
            if answer not in TRUE + FALSE:
                raise UserError(f"{option} cannot be {answer!r}: it must be true or false.")
            result.append(option if answer in TRUE else f"--no-{option[2:]}")
        elif not values:
            raise UserError(f"{option} needs a value.")
        elif len(values) > 1 and not takes_list(settings, name):
            raise UserError(f"{option} takes one value, not {len(values)}. Quote any with spaces.")
        else:
            if takes_list(settings, name):  # a list's flag may be repeated
                values = lists[name] = lists.get(name, []) + values
            result.append(f"{option}={','.join(values)}")
    return result
