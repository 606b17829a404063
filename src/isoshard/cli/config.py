"""``--config``: a command's options from a TOML file. Those on the command line win."""

import tomllib
from pathlib import Path
from typing import Any

import typer

from isoshard.errors import InputError


def read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Keys are the options' names. Those of other commands are passed over, so that one file serves all."""
    if path is None:
        return None
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"--config {path} cannot be read: {error}") from None
    commands: Any = context.find_root().command
    known = {key for command in commands.commands.values() for key in _by_key(command)}
    own, defaults = _by_key(context.command), {}
    for key, value in values.items():
        name = key.replace("_", "-")
        if name not in known - {"config", "help"}:
            raise InputError(f"{path}: there is no option {key!r}")
        if name in own:
            defaults[own[name].name] = _as_typed(own[name], value, f"{path}: {key}")
    context.default_map = defaults
    return path


def _by_key(command: Any) -> dict[str, Any]:
    return {parameter.opts[0].removeprefix("--"): parameter for parameter in command.params}


def _as_typed(parameter: Any, value: Any, place: str) -> Any:
    """As text, so that the option's own parser judges it and 2.5 is not rounded into an integer."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise InputError(f"{place} is {value!r:.60}, but must be a plain value")
    texts = [str(item) for item in items]
    return texts if parameter.nargs == -1 or parameter.multiple else ",".join(texts)
