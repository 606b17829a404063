"""Turning groups of options into a command's flags."""

from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from functools import wraps
from inspect import Parameter, Signature, isclass, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from isoshard.cli.config import read_config
from isoshard.errors import InputError
from isoshard.options import Options, flag_of

_CONFIG = Option(help="The same options in TOML; flags win.", callback=read_config, is_eager=True)


def with_flags(function: Callable[..., None], command: str) -> Callable[..., None]:
    """Give Typer a flag for each option of the parameters that are ``Options``, and ``--config``."""
    parameters = signature(function).parameters.values()
    groups = {
        x.name: x.annotation
        for x in parameters
        if isclass(x.annotation) and issubclass(x.annotation, Options)
    }
    offered = {
        name: [x for x in fields(group) if command not in x.metadata["about"].not_on]
        for name, group in groups.items()
    }

    @wraps(function)
    def call(config: Path | None, **given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{x.name: _value(x, given.pop(x.name)) for x in offered[name]})
        function(**given)

    flags = [_flag(declared, command) for group in offered.values() for declared in group]
    own = [x.replace(kind=Parameter.KEYWORD_ONLY) for x in parameters if x.name not in groups]
    config = _parameter("config", Annotated[Path | None, _CONFIG], None)
    call.__signature__ = Signature([*own, *flags, config])  # type: ignore[attr-defined]
    call.__annotations__ = {x.name: x.annotation for x in (*own, *flags, config)}
    return call


def _flag(declared: Field[Any], command: str) -> Parameter:
    about, kind = declared.metadata["about"], declared.type
    default = about.default_on.get(command, declared.default)
    if isinstance(default, tuple):
        kind, default = str, ",".join(map(str, default))
    elif isinstance(default, bool):
        default = False
    flag = Option(*filter(None, [flag_of(declared), about.alias]), help=about.help)
    return _parameter(
        declared.name, Annotated[kind, flag], Parameter.empty if default is MISSING else default
    )


def _parameter(name: str, annotation: Any, default: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _value(declared: Field[Any], given: Any) -> Any:
    if not isinstance(declared.default, tuple):
        return not given if declared.default is True else given
    try:
        return tuple(map(float, given.split(",")))
    except ValueError:
        raise InputError(
            f"{flag_of(declared)} is {given!r}, but must be numbers with commas between"
        ) from None
