"""Reads the loading info of transformers' ``from_pretrained``, under ``fixkit run``."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fixkit.fixes.init import rules, unmatched
from fixkit.fixes.init.torch_patches import net


def install(modeling_utils: ModuleType, default_rules: Callable[[], rules.Rules]) -> None:
    """Patch ``PreTrainedModel``, once. What the call returns stays the same."""
    original = modeling_utils.PreTrainedModel.from_pretrained.__func__
    if hasattr(original, rules.PATCH_MARK):
        return

    @functools.wraps(original)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        model, info = original(cls, *args, **{**kwargs, "output_loading_info": True})
        with net(model, "the check of from_pretrained"):
            if info and info["unexpected_keys"] and default_rules().check_loads:
                missing = sorted(info["missing_keys"])
                nothing = dict(model.named_parameters()).keys() <= set(missing)
                unexpected = dict.fromkeys(sorted(info["unexpected_keys"]))
                unmatched.record_keys(model, "from_pretrained", missing, unexpected, nothing)
        return (model, info) if kwargs.get("output_loading_info") else model

    vars(from_pretrained)[rules.PATCH_MARK] = True
    modeling_utils.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
