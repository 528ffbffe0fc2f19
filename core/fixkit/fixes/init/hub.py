"""Weights named by a Hugging Face hub id. The config imports this file, so it needs no torch."""

import importlib
import re
from collections.abc import Iterable
from pathlib import Path

from fixkit.errors import FixkitError

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def is_hub_id(text: str, folder: Path) -> bool:
    """Whether ``text``, seen from ``folder``, names a hub repository and not a path.

    ``outputs/typo`` is a path if ``outputs`` exists: a slip must not fetch a stranger's weights.
    """
    return (
        re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", text, re.ASCII) is not None
        and not text.endswith((*WEIGHT_SUFFIXES, ".json"))
        and not (folder / text.partition("/")[0]).exists()
    )


def fetch(repo: str, choices: Iterable[str], revision: str | None = None) -> Path:
    """Return the cached copy of the first of the files ``choices`` that the repository has."""
    try:
        hub = importlib.import_module("huggingface_hub")
        absent = importlib.import_module("huggingface_hub.utils").EntryNotFoundError
    except ImportError as error:
        raise FixkitError(
            f"There is no file or folder '{repo}', and reading it as a hub id needs "
            "huggingface_hub. Correct the path, or run `pip install huggingface_hub`."
        ) from error
    cause: Exception | None = None
    for name in choices:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=revision))
        except absent as error:
            cause = cause or error
        except Exception as error:  # The client's transport errors share no base class.
            cause = error
            break
    raise FixkitError(
        f"There is no file or folder '{repo}', and the hub gave no weights for that id. Check the "
        f"name, your access and the connection. The hub client said: {cause}"
    ) from cause
