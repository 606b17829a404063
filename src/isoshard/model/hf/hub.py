"""Downloading a model's files from the Hugging Face hub."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from isoshard.errors import InputError, RunError

_RETRY_SECONDS = (1, 4)  # These are the pauses between the attempts.


def download(name: str, commit: str | None, patterns: Sequence[str], shows_progress: bool = False) -> Path:
    """Fetch the files that match ``patterns``, and return their folder, which is named after its commit.

    Without a ``commit`` the newest is taken.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    for pause in (*_RETRY_SECONDS, 0):
        try:
            has_bars = shows_progress and sys.stderr.isatty()
            with _quiet_retries(), nullcontext() if has_bars else disable_progress_bars():
                return Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns)))
        except HFValidationError:
            raise InputError(
                f"model {name!r} is neither a folder nor a name on the Hugging Face hub"
            ) from None
        except Exception as error:  # The hub's HTTP and Xet clients raise many kinds.
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code < 500
            # A name that the hub never answered for may as well be a mistyped folder.
            if is_refused or (isinstance(error, LocalEntryNotFoundError) and commit is None):
                raise InputError(
                    f"model {name!r} is not a folder, and the Hugging Face hub says: {reason}"
                ) from None
        time.sleep(pause)
    raise RunError(f"the download of {name} kept failing ({reason}); run the same command again to go on")


@contextmanager
def _quiet_retries() -> Iterator[None]:
    """The hub's client has retries of its own, and would log two lines for each."""
    logger = logging.getLogger("huggingface_hub.file_download")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
