"""What the patches of ``nn.Module`` may do to a model. They are called with no run at hand."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fixkit.report.policy import Policy

PATCH_MARK = "_fixkit"


@dataclass(frozen=True)
class Rules:
    """The mode, and the keys of ``init`` that bear on them."""

    policy: Policy
    load_into_meta: bool
    repair: bool
    check_loads: bool = True

    @classmethod
    def of(cls, config: Any) -> "Rules":
        """Return the rules of a ``Config``."""
        init = config.init
        keys = init.load_into_meta, init.repair, init.check_loads
        return cls(Policy.of(config), *(init.enabled and key for key in keys))


_of_runs: WeakKeyDictionary[nn.Module, Rules] = WeakKeyDictionary()


def remember(model: nn.Module, rules: Rules) -> None:
    """From now on, apply these rules to ``model``, to its parts and to what wraps it."""
    _of_runs.pop(model, None)
    _of_runs[model] = rules


def remembered(module: nn.Module) -> Rules | None:
    """Return the rules of the latest run whose model holds ``module``, or is held by it."""
    inner = set(module.modules())
    for model, rules in reversed(list(_of_runs.items())):
        if model in inner or any(part is module for part in model.modules()):
            return rules
    return None


def is_patched() -> bool:
    """Whether fixkit sees the script's own ``load_state_dict`` and ``to_empty``."""
    return hasattr(nn.Module.load_state_dict, PATCH_MARK)


def load_remedy(policy: Policy) -> str:
    """Say how to make the weights reach a model that is on the meta device."""
    if not policy.allows("changed_result"):
        needs = "`mode: fix`" if is_patched() else "`fixkit run` and `mode: fix`"
        return f"With {needs} the load takes effect. Or load after to_empty()."
    if is_patched():
        return "Name the checkpoint in init.weights, or load after to_empty()."
    return "Name the checkpoint in init.weights, or start the script with `fixkit run`."
