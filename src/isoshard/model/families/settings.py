"""A Hugging Face config, read so that no setting can be ignored by accident."""

import re
from collections.abc import Mapping
from dataclasses import fields
from inspect import getfile
from pathlib import Path
from typing import Any

from isoshard.errors import InputError
from isoshard.kernels.activation import Activation

# Keys that describe the file, its origin or generation, and leave the computation alone.
_DESCRIPTIVE = re.compile(
    r"_.*|.*_version|.*_token_ids?|model_type|(torch_)?dtype|use_cache|return_dict"
    r"|output_(attentions|hidden_states)|id2label|label2id|num_labels|problem_type"
    r"|pretraining_tp|chunk_size_feed_forward|gradient_checkpointing|is_decoder"
)
_FOR_ANY_MODEL = ("auto_map", "quantization_config")  # Transformers reads these outside a model's own file.
_GELUS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Settings:
    """Remembers which keys were read, so that ``refuse_unread`` can name any other."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", original: Any = None) -> None:
        """``original`` is Transformers' config, where ``values`` come from one."""
        self._values, self._prefix, self.original = values, prefix, original
        self._unread = dict.fromkeys(values)

    def get(self, key: str) -> Any:
        self._unread.pop(key, None)
        return self._values.get(key)

    def size(self, key: str) -> int:
        value = self.get(key)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{self._prefix}{key} is {value!r}, but must be a positive integer")
        return value

    def quotient(self, whole: str, parts: str) -> int:
        quotient, remainder = divmod(self.size(whole), self.size(parts))
        if remainder:
            raise InputError(f"{whole}={self.get(whole)} is not a multiple of {parts}={self.get(parts)}")
        return quotient

    def rate(self, key: str) -> float:
        value = self.get(key) or 0.0
        if not isinstance(value, int | float) or not 0 <= value < 1:
            raise InputError(f"{key} is {value!r}, but must be from 0 to below 1")
        return value

    def token_id(self, key: str, vocabulary: int) -> int | None:
        value = self.get(key)
        return vocabulary + value if value and value < 0 else value

    def gelu(self, key: str) -> Activation:
        self.require(key, *_GELUS)
        return _GELUS[self.get(key)]

    def accept(self, *patterns: str) -> None:
        """Let through the keys that match, whatever their values."""
        self._unread = {key: None for key in self._unread if not re.fullmatch("|".join(patterns), key)}

    def require(self, key: str, *implemented: Any) -> None:
        """Refuse ``key`` unless it is absent or has one of the values that we implement."""
        value = self.get(key)
        if value is not None and value not in implemented:
            raise InputError(
                f"{self._prefix}{key}={value!r} is not implemented; "
                f"isoshard takes {' or '.join(map(repr, implemented))}"
            )

    def accept_unused(self) -> None:
        """Let through the keys that Transformers' own config and model never read, whatever their values."""
        kind = type(self.original)
        file = Path(getfile(kind))
        source = file.with_name(file.name.replace("configuration_", "modeling_")).read_text("utf-8")
        used = {
            *re.findall(r'config(?:\.|, ")(\w+)', source),
            *(x.name for x in fields(kind)),
            *_FOR_ANY_MODEL,
        }
        self._unread = {key: None for key in self._unread if key in used}

    def refuse_unread(self) -> None:
        for key in self._unread:
            value, default = self._values[key], getattr(type(self.original), key, None)
            is_off = (value is None or value is False or value == {}) and not default
            if not (is_off or _DESCRIPTIVE.fullmatch(key)):
                raise InputError(
                    f"{self._prefix}{key}={value!r:.80} is not implemented; "
                    "if it does not affect the computation, remove it"
                )
