"""Each family maps a config to blocks. They are keyed by the config's ``model_type``."""

from collections.abc import Callable

from isoshard.model.architecture import Architecture
from isoshard.model.families import bert, gemma3, gpt2, llama, mixtures
from isoshard.model.families.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.ministral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "mixtral": mixtures.mixtral,
    "qwen3_moe": mixtures.qwen3_moe,
    "gemma3_text": gemma3.gemma3,
    "gpt2": gpt2.gpt2,
    "bert": bert.bert,
}
