"""A Hugging Face config, read so that no setting can be ignored by accident."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from isoshard.errors import InputError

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


class Settings:
    """Remembers which keys were read, so that ``refuse_unread`` can name any other."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix
        self._unread = dict.fromkeys(values)

    def get(self, key: str) -> Any:
        self._unread.pop(key, None)
        return self._values.get(key)

    def size(self, key: str) -> int:
        value = self.get(key)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{self._prefix}{key} is {value!r}, but must be a positive integer")
        return value

    def require(self, key: str, *implemented: Any) -> None:
        """Refuse ``key`` unless it is absent or has one of the values that we implement."""
        value = self.get(key)
        if value is not None and value not in implemented:
            raise InputError(
                f"{self._prefix}{key}={value!r} is not implemented; "
                f"isoshard takes {' or '.join(map(repr, implemented))}"
            )

    def refuse_unread(self, read_elsewhere: Collection[str] = ()) -> None:
        for key in self._unread:
            value = self._values[key]
            is_off = value is None or value is False or value == {}
            if not (is_off or key in read_elsewhere or _DESCRIPTIVE.fullmatch(key)):
                raise InputError(
                    f"{self._prefix}{key}={value!r:.80} is not implemented; "
                    "if it does not affect the computation, remove it"
                )
