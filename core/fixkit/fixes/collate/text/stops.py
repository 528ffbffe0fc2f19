"""Makes ``generate`` stop at the token that ends the turns which a model is trained on."""

import os
import weakref
from typing import Any

from torch import nn

from fixkit.fixes.collate.facts import Facts, innermost
from fixkit.fixes.collate.notices import Notices, in_trainer


class Stops:
    """The ids at which one model stops. It keeps neither the model nor its config alive."""

    def __init__(self, model: nn.Module | None, facts: Facts) -> None:
        config = None if model is None else getattr(innermost(model), "generation_config", None)
        self._config = None if config is None else weakref.ref(config)
        self._process = os.getpid()
        self._known = set(facts.eos_ids if config is None else _ids(config))

    def add(self, terminators: set[int], notices: Notices) -> None:
        """Add ids, or say that they are missing. In a trainer, the tokenizer fix does both."""
        if not (new := sorted(terminators - self._known)) or in_trainer():
            return
        self._known.update(new)
        config = None if self._config is None else self._config()
        if config is not None and os.getpid() == self._process:
            config.eos_token_id = list(dict.fromkeys([*_ids(config), *new]))
        else:
            notices.warn(
                f"The chat template ends a turn with id {new[0]}, at which generate may not stop.",
                "Call fixkit.normalize_tokenizer(tokenizer, model).",
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_config": None}


def _ids(config: Any) -> list[int]:
    ids = getattr(config, "eos_token_id", None)
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]
