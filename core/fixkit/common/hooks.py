"""Module hooks that follow a model into its copies, but not into its pickles."""

from typing import Any, TypeVar

from torch import nn

HookT = TypeVar("HookT", bound="TransientHook")


class TransientHook:
    """Base of every forward hook or pre-hook that fixkit puts on a user's module.

    A subclass must work from the module that it is called with and keep none of its own, so that
    ``deepcopy`` and ``DataParallel`` replicas, which share the hook, use their own weights.

    Attributes:
        fix: The fix that it belongs to, where an adapter needs to know.
        needed_to_run: Whether the forward pass fails without it. A probe lifts the others.
    """

    fix = ""
    needed_to_run = False

    def __deepcopy__(self: HookT, memo: dict[int, Any]) -> HookT:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # ``torch.save(model)`` must load where fixkit is absent, so the hook is saved as a
        # built-in that takes any arguments and returns None: ``().__init__``.
        return getattr, ((), "__init__")


def find_hook(module: nn.Module, kind: type[HookT]) -> HookT | None:
    """Return the forward hook or pre-hook of this class that is on ``module``, if any."""
    hooks: tuple[object, ...] = (
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
    )
    return next((hook for hook in hooks if isinstance(hook, kind)), None)


def remove_hooks(module: nn.Module, kind: type[TransientHook]) -> None:
    """Take every forward hook and pre-hook of this class off ``module``."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)
