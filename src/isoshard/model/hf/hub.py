"""Downloading a model's files from the Hugging Face hub."""

import sys
from contextlib import nullcontext
from pathlib import Path

from isoshard.errors import InputError


def download(name: str, *patterns: str, is_large: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if is_large and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except HFValidationError:
        raise InputError(f"model {name!r} is neither a folder nor a name on the Hugging Face hub") from None
    except OSError as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"model {name!r} is not a folder, and the Hugging Face hub says: {reason}") from None
