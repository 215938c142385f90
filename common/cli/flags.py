"""Flags, made from settings or a function's signature, and read as people and sweeps type them."""

import inspect
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from rich.markup import escape

from common.core.console import flag
from common.core.errors import UserError, first_few, suggest
from common.core.outputs import OVERWRITE_HELP, Outputs
from common.core.storage import expand_home
from common.run.earlier_run import inherited_settings, output_of_config_file
from common.run.migrations import given_config
from common.settings.config import ALTERNATIVES, Config, Values, merge
from common.settings.defaults import EffortSettings
from common.settings.files import make_config, takes_list
from common.settings.sections import FALSE, MAIN_SETTINGS, PATH, TRUE

C = TypeVar("C", bound=Config)

MAIN_SECTION = "Main flags"
CONFIG_HELP = "A YAML file of settings, such as a run's config.yaml."
ONE_SOURCE = ("--data", "--val-data", "--test-data", "--query", "--source", "--target")
RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's name or file.")]
TrainingFlags = Annotated[
    list[str] | None, typer.Argument(metavar="FLAGS", help="The recipe's training flags.")
]
OVERWRITE_FLAG = inspect.Parameter(
    "overwrite",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--overwrite", help=OVERWRITE_HELP)],
)


def invoke(
    function: Callable[..., Any],
    arguments: list[str],
    program: str,
    other_commands: Mapping[str, str] | None = None,
    passes_flags_on: bool = False,
) -> Any:
    """Call a function with the arguments that typer reads for it from a command line.

    `other_commands` are listed in its help. With `passes_flags_on`, flags that it does not know go
    to its last argument, a list.
    """
    app = typer.Typer(add_completion=False, rich_markup_mode="rich")
    if other_commands and "--help" in arguments:
        app.callback(invoke_without_command=True)(function)
        for name, about in other_commands.items():
            app.command(name, help=escape(about))(lambda: None)
    else:
        app.command(context_settings={"ignore_unknown_options": passes_flags_on})(function)
    command: Any = typer.main.get_command(app)
    for part in (command, *command.params):
        part.help = escape(part.help or "")
    if not passes_flags_on:
        _refuse_unknown_flags(command, arguments, program)
    _refuse_repeats(command, arguments)
    try:
        with command.make_context(program, arguments) as context:
            return command.invoke(context)
    except typer.Exit as done:
        sys.exit(done.exit_code)
    except typer.TyperException as error:
        raise UserError(f"{error.format_message()} See `{program} --help`.") from None


def short_help(
    settings: type[Config], program: str, about: str, commands: Mapping[str, str]
) -> str:
    """Return a recipe's `--help`: its commands and its usual flags."""

    def rows(entries: Mapping[str, str]) -> Iterator[str]:
        width = max(map(len, entries)) + 4
        for name, text in entries.items():
            first_sentence = " ".join(text.partition("\n\n")[0].split()).partition(". ")[0]
            yield textwrap.fill(
                f"{first_sentence.rstrip('.')}.",
                max(60, min(100, shutil.get_terminal_size().columns)),
                initial_indent=f"  {name}".ljust(width),
                subsequent_indent=" " * width,
            )

    flags = {"--config PATH": CONFIG_HELP}
    for name in (*MAIN_SETTINGS, *settings.help_settings):
        if field := settings.model_fields.get(name):
            value = "" if field.annotation is bool else metavar_of(settings, name)
            choices = f" ({value.replace('|', ', ')})" if "|" in value else ""
            meaning = (field.description or "").partition(". ")[0].rstrip(".")
            flags[f"{flag(name)} {'NAME' if choices else value}"] = meaning + choices
    lines = [f"Usage: {program} [FLAGS], or {program} COMMAND ...", "", about, ""]
    lines += ["Commands, each with a --help of its own:", *rows(commands), ""]
    lines += ["Usual flags for training:", *rows(flags), ""]
    return "\n".join([*lines, "--help-all lists every flag, with its defaults."])


def with_overwrite_flag(function: Callable[..., None]) -> Callable[..., None]:
    """Put the flag `--overwrite` in the place of a function's parameter of the type `Outputs`."""
    signature = inspect.signature(function, eval_str=True)
    parameters = list(signature.parameters.values())
    outputs = next((p for p in parameters if p.annotation is Outputs), None)
    if outputs is None:
        return function

    def command(overwrite: bool, **arguments: Any) -> None:
        function(**arguments, **{outputs.name: Outputs(overwrite)})

    parameters = [p for p in parameters if p is not outputs] + [OVERWRITE_FLAG]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {}
    command.__doc__ = function.__doc__
    return command


def _refuse_unknown_flags(command: Any, arguments: Sequence[str], program: str) -> None:
    known = [name for p in command.params for name in (*p.opts, *p.secondary_opts)] + ["--help"]
    for word in arguments:
        name = word.partition("=")[0]
        if name.startswith("--") and name not in known:
            hint = suggest(name[2:], (option[2:] for option in known if option[:2] == "--"))
            hint = hint.replace("mean ", "mean --") or f" See `{program} --help`."
            raise UserError(f"There is no flag {name}.{hint}")


def _refuse_repeats(command: Any, arguments: Sequence[str]) -> None:
    """Refuse two sources where one is taken. Repeating another flag is a usual override."""
    values: dict[str, set[str]] = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        values.setdefault(name, set()).add(value if equals else following)
    for option in command.params:
        name = option.opts[0]
        given = sorted(values.get(name, ()))
        is_source = name in ONE_SOURCE
        if is_source and not option.multiple and len(given) > 1:
            raise UserError(f"{name} takes one value here, not {first_few(given)}. Give one.")


def signature_of(settings: type[Config], writes_files: bool = False) -> inspect.Signature:
    """Make a signature with one typer option for each setting. Pydantic checks the values."""
    file = typer.Option(
        help=CONFIG_HELP,
        metavar="PATH",
        rich_help_panel=MAIN_SECTION,
    )
    options: dict[str, Any] = {"config": Annotated[Path | None, file]}
    for name, field in settings.model_fields.items():
        switch = field.annotation is bool
        is_main = name in (*MAIN_SETTINGS, *settings.help_settings)
        about = [field.description or ""]
        metavar = " " if switch else metavar_of(settings, name)
        if "|" in metavar:  # which would widen the column of every flag
            about = [*about, f"One of {metavar.replace('|', ', ')}."]
            metavar = "NAME"
        if name != "preset" and (default := defaults_in_words(settings, name)):
            about.append(f"Default: {default}.")
        option = typer.Option(
            f"{flag(name)}/--no-{flag(name)[2:]}" if switch else flag(name),
            help=" ".join(about),
            metavar=metavar,
            show_default=False,
            rich_help_panel=MAIN_SECTION if is_main else settings.section_of(name),
        )
        options[name] = Annotated[bool | None, option] if switch else Annotated[str | None, option]
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(name, keyword, default=None, annotation=annotation)
        for name, annotation in options.items()
    ]
    if writes_files and "overwrite" not in options:
        parameters.append(OVERWRITE_FLAG)
    return inspect.Signature(parameters)


def parse_settings(kind: type[C], flags: Values, file: Path | None) -> C:
    """Return the settings that a `--config` file and the flags above it ask for."""
    if file and file.name == "config.yaml" and file.with_name("model.json").is_file():
        run = expand_home(file).resolve().parent.parent
        if (run / "run.json").is_file():  # whose own settings have the paths that model/ lacks
            file = run / "config.yaml"
    from_file = given_config(kind, file) if file else {}
    if file and from_file.get("output"):
        from_file["output"] = output_of_config_file(expand_home(file), from_file["output"])
    for first, second in (*ALTERNATIVES, ("steps", "fit_minutes"), ("epochs", "fit_minutes")):
        if flags.get(first) is not None and flags.get(second) is not None:
            raise UserError(f"Give either {flag(first)} or {flag(second)}, not both.")
    if "data" in flags and from_file.get("more_data"):
        from_file["more_data"] = []
    names = from_file.keys() | flags.keys()
    given = {name: value for name, value in merge(from_file, flags).items() if name in names}
    origins = {name: file for name in from_file if file and name not in flags}
    return make_config(kind, given, earlier=inherited_settings(kind, given), origins=origins)


def defaults_in_words(settings: type[Config], name: str) -> str:
    """Say what a setting is by default: in each case of the recipe's table, and otherwise."""
    table = settings.defaults if issubclass(settings, EffortSettings) else {}
    cases_of: dict[str, list[str]] = {}
    for case, values in table.items():
        if name in values:
            cases_of.setdefault(default_text(values[name]) or "off", []).append(case)
    parts = [f"{value} for {', and for '.join(cases)}" for value, cases in cases_of.items()]
    if otherwise := default_text(settings.model_fields[name].default):
        parts.append(f"else {otherwise}" if parts else otherwise)
    return "; ".join(parts)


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
    if PATH in settings.model_fields[name].metadata:
        return "PATH"
    if takes_list(settings, name):
        return "A,B"
    if get_origin(annotation) is Literal:
        return "|".join(map(str, get_args(annotation)))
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
    words = with_dashes(arguments)
    result = []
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
            if name == "data" and lists.setdefault(name, values) != values:
                name = "more_data"
                option = flag("more_data")
            if takes_list(settings, name):  # a list's flag may be repeated
                values = lists[name] = lists.get(name, []) + values
            separator = "\n" if PATH in settings.model_fields[name].metadata else ","
            result.append(f"{option}={separator.join(values)}")
    return result
