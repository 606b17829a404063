"""A chat template that takes the place of a model's own: reading it, and writing it into an export."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from isoshard.errors import InputError
from isoshard.model.hf.hub import download
from isoshard.model.hf.tokenizer import TOKENIZER_FILES, load_tokenizer

# A model can have several templates, by name. Most have only this one.
ChatTemplates = Mapping[str, str]
_DEFAULT = "default"


def read_chat_templates(source: str | PathLike[str], model: Path) -> ChatTemplates:
    """Return the templates of ``source``, a Jinja file or another model, for the tokenizer in ``model``."""
    path = Path(source)
    if path.is_file() or (path.suffix in (".jinja", ".jinja2", ".j2") and not path.is_dir()):
        return {_DEFAULT: _read_file(path)}
    other = load_tokenizer(
        path if path.is_dir() else download(str(source), None, ["config.json", *TOKENIZER_FILES])
    )
    templates = (
        other.chat_template if isinstance(other.chat_template, dict) else {_DEFAULT: other.chat_template}
    )
    if not templates.get(_DEFAULT):
        raise InputError(
            f"--chat-template {source} has no default chat template; name a chat model or a Jinja file"
        )
    text, known = "".join(templates.values()), load_tokenizer(model).get_added_vocab()
    special = (token.content for token in other.added_tokens_decoder.values() if token.special)
    require_tokens([token for token in special if token in text and token not in known])
    return templates


def require_tokens(lacking: list[str]) -> None:
    if lacking:
        raise InputError(
            f"the --chat-template needs the special tokens {', '.join(lacking)}, which the model's tokenizer "
            "lacks; choose a template that is written with the model's own tokens"
        )


def write_chat_templates(templates: ChatTemplates, folder: Path) -> None:
    """Write the files that Transformers prefers to any template in ``tokenizer_config.json``."""
    for outdated in (*folder.glob("chat_template.*"), *folder.glob("additional_chat_templates/*")):
        outdated.unlink()
    for name, text in templates.items():
        named = f"additional_chat_templates/{Path(name).name}.jinja"
        file = folder / ("chat_template.jinja" if name == _DEFAULT else named)
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")


def _read_file(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read --chat-template {path}: {error}") from None
    if "messages" not in text or path.suffix == ".json":
        raise InputError(
            f"--chat-template {path} is no Jinja template of messages; name one, or a model's folder"
        )
    return text
