"""Flags, made from settings or a function's signature, and read as people and sweeps type them."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from common.commands.help import MAIN_SECTION, help_text
from common.core.config import FALSE, MAIN_SETTINGS, PATH, TRUE, Config, flag
from common.core.console import notice
from common.core.errors import UserError, first_few, suggest
from common.data.intake import Intake, taking_in
from common.data.reading import Reading, ReadOptions
from common.run.config_layers import takes_list

READING = {
    option.name: (option.type, option.default, Config.model_fields[option.name].description)
    for option in fields(ReadOptions)
    if option.name != "group_column"  # only training holds anything out
}


def with_reading_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Add the flags of `ReadOptions` to a command.

    A command that has a parameter named `reading` gets them there, as a `Reading`.
    """
    own = inspect.signature(function, eval_str=True)
    takes_reading = "reading" in own.parameters and own.parameters["reading"].annotation in (
        Reading,
        Reading | None,
    )
    kept = [p for p in own.parameters.values() if not (takes_reading and p.name == "reading")]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[
                kind,
                typer.Option(
                    flag(name),
                    help=help_text,
                    metavar=None
                    if kind is bool
                    else metavar_of(Config, name).replace("PATH", "TEXT"),
                    rich_help_panel="Reading data",
                ),
            ],
        )
        for name, (kind, default, help_text) in READING.items()
        if name not in own.parameters
    ]

    def command(**arguments: Any) -> None:
        options = ReadOptions(**{option.name: arguments.pop(option.name) for option in added})
        default = Intake(options.skip_bad_files, options.file_column, options=options)
        with taking_in(default):
            if takes_reading:
                arguments["reading"] = default.reading()
            function(**arguments)

    command.__signature__ = own.replace(parameters=[*kept, *added])  # type: ignore[attr-defined]
    command.__annotations__, command.__doc__ = {}, function.__doc__
    return command


def invoke(
    function: Callable[..., Any], arguments: list[str], program: str, only_check: bool = False
) -> Any:
    """Call a function with the arguments that typer reads for it from a command line."""
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": []})
    app.command()(function)
    command = typer.main.get_command(app)
    known = [name for p in command.params for name in (*p.opts, *p.secondary_opts)] + ["--help"]
    for word in arguments:
        name = word.partition("=")[0]
        if name.startswith("--") and name not in known:
            hint = suggest(name[2:], (option[2:] for option in known if option[:2] == "--"))
            hint = hint.replace("mean ", "mean --") or f" See `{program} --help`."
            raise UserError(f"There is no flag {name}.{hint}")
    if "--help" in arguments:
        print(help_text(command, program))
        sys.exit(0)
    if not only_check:
        _warn_of_repeats(command, arguments)
    try:
        with command.make_context(program, arguments) as context:
            return None if only_check else command.invoke(context)
    except typer.Exit as done:
        sys.exit(done.exit_code)
    except typer.TyperException as error:
        raise UserError(f"{error.format_message()} See `{program} --help`.") from None


def _warn_of_repeats(command: Any, arguments: Sequence[str]) -> None:
    """Warn where a flag that names one file is repeated. Repeating a number is a usual override."""
    values: dict[str, list[str]] = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        values.setdefault(name, []).append(value if equals else following)
    for option in command.params:
        name = option.opts[0]
        is_single = option.param_type_name == "option" and not (option.multiple or option.is_flag)
        if is_single and option.metavar in (None, "PATH") and len(set(values.get(name, ()))) > 1:
            *dropped, last = values[name]
            notice(
                f"Warning: {name} takes one value, so {last} is used and {first_few(dropped)} is "
                f"not."
            )


def signature_of(settings: type[Config]) -> inspect.Signature:
    """Make a signature with one typer option for each setting. Pydantic checks the values."""
    file = typer.Option(
        help="A YAML file of settings, such as a run's config.yaml.",
        metavar="PATH",
        rich_help_panel=MAIN_SECTION,
    )
    options: dict[str, Any] = {"config": Annotated[Path | None, file]}
    for name, field in settings.model_fields.items():
        switch = field.annotation is bool
        is_main = name in (*MAIN_SETTINGS, *settings.help_settings)
        option = typer.Option(
            f"{flag(name)}/--no-{flag(name)[2:]}" if switch else flag(name),
            help=field.description,
            metavar=None if switch else metavar_of(settings, name),
            show_default=False if name == "preset" else default_text(field.default) or False,
            rich_help_panel=MAIN_SECTION if is_main else settings.section_of(name),
        )
        options[name] = Annotated[bool | None, option] if switch else Annotated[str | None, option]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature(
        [inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in options.items()]
    )


def default_text(default: Any) -> str:
    """Return a default as it would be typed, or nothing for one that is off or absent."""
    if default is None or default is False:
        return ""
    if default is True:
        return "on"
    return ",".join(map(str, default)) if isinstance(default, tuple) else str(default)


def metavar_of(settings: type[Config], name: str) -> str:
    """Return what stands for a setting's value in the help."""
    annotation: Any = settings.model_fields[name].annotation
    if takes_list(settings, name):
        return "A,B"
    if get_origin(annotation) is Literal:
        return "|".join(map(str, get_args(annotation)))
    if PATH in settings.model_fields[name].metadata:
        return "PATH"
    kinds = (annotation, *get_args(annotation))
    kinds = tuple(get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in kinds)
    return "N" if int in kinds else "X" if float in kinds else "TEXT"


def with_dashes(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--snake_case=value`, as W&B sweeps write it, as `--snake-case=value`."""
    words = []
    for word in arguments:
        name, equals, value = word.partition("=")
        words.append(name.replace("_", "-") + equals + value if name.startswith("--") else word)
    return words


def normalise_flags(settings: type[Config], arguments: Sequence[str]) -> list[str]:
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
