"""A model folder's tokenizer."""

from pathlib import Path
from typing import Any, NamedTuple

from isoshard.errors import InputError

TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)


class MaskTokens(NamedTuple):
    """Masking a text needs these ids of its tokenizer."""

    mask_id: int
    special_ids: tuple[int, ...]  # These are never masked.


def has_tokenizer(folder: Path) -> bool:
    return any(file for pattern in ("tokenizer*", "vocab.*") for file in folder.glob(pattern))


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    found = (file for pattern in TOKENIZER_FILES for file in folder.glob(pattern))
    return {str(file.relative_to(folder)): file.read_bytes() for file in found if file.is_file()}


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not has_tokenizer(folder):
        raise InputError(f"{folder} has no tokenizer; add one, or give the data as input_ids")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # tokenizer.json can carry both, and they would silently change the data.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"cannot load the tokenizer in {folder}: {error}") from None
    return tokenizer


def read_padding_id(folder: Path, vocabulary: int) -> int | None:
    """Return the tokenizer's padding token, if it has one that does not also end texts."""
    tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
    if tokenizer is None or tokenizer.pad_token_id == tokenizer.eos_token_id:
        return None
    return tokenizer.pad_token_id if tokenizer.pad_token_id in range(vocabulary) else None


def read_mask_tokens(folder: Path, vocabulary: int) -> MaskTokens | None:
    tokenizer = load_tokenizer(folder) if has_tokenizer(folder) else None
    if tokenizer is None or tokenizer.mask_token_id not in range(vocabulary):
        return None
    return MaskTokens(tokenizer.mask_token_id, tuple(tokenizer.all_special_ids))
