"""A Hugging Face config, read so that no setting can be ignored by accident."""

import re
from collections.abc import Mapping
from typing import Any

from isoshard.errors import InputError
from isoshard.kernels.activation import Activation

# Keys that describe the file, its origin or generation, and leave the computation alone.
_DESCRIPTIVE = re.compile(
    r"_.*|.*_version|.*_token_ids?|.*name(_or_path)?|unsloth.*|transformers\.js_config|is_llama_config"
    r"|model_type|(torch_)?dtype|use_cache|return_dict|output_(attentions|hidden_states|past)"
    r"|id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params|tokenizer_class"
    r"|pretraining_tp|chunk_size_feed_forward|gradient_checkpointing|attn_implementation|is_decoder"
    r"|(model_)?max_(seq_len|sequence_length|length|new_tokens)|seq_length|min_length|do_sample|early_stopping"
    r"|num_beams|num_beam_groups|num_return_sequences|temperature|top_k|top_p|typical_p"
    r"|(repetition|length|diversity)_penalty|(encoder_)?no_repeat_ngram_size|(begin_)?suppress_tokens"
)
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

    def refuse_unread(self) -> None:
        for key in self._unread:
            value = self._values[key]
            is_off = value is None or value is False or value == {}
            if not (is_off or _DESCRIPTIVE.fullmatch(key)):
                raise InputError(
                    f"{self._prefix}{key}={value!r:.80} is not implemented; "
                    "if it does not affect the computation, remove it"
                )
