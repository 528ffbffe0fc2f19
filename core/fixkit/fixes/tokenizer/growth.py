"""Resizes the embeddings at the moment when the run would raise without that.

That is when a token beyond them is looked up, and when a checkpoint of the other size is loaded.
"""

from __future__ import annotations

import dataclasses
import gc
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fixkit.common.distributed import world_groups
from fixkit.common.host_sync import needs_sync
from fixkit.common.modules import is_trainable
from fixkit.faults import no_safety_net, safety_net
from fixkit.fixes.tokenizer.change import fixed, warning
from fixkit.fixes.tokenizer.embeddings import resize_embeddings, unsupported_reason
from fixkit.fixes.tokenizer.hooks import OwnHook
from fixkit.fixes.tokenizer.model import TextModel, layer_of
from fixkit.fixes.tokenizer.normalize import GROWN, UNCOVERED, untrained_warning
from fixkit.fixes.tokenizer.vocabulary import Vocabulary
from fixkit.report.finding import Notify
from fixkit.report.policy import Policy

ASK = "Resize them before the model is wrapped, or set `tokenizer.grow_embeddings: true`."

_KEY = "grow_embeddings"
_FIRST_LOOKUPS = 10
_growths: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Growth]] = weakref.WeakKeyDictionary()


class Growth:
    """The hooks of one model whose tokenizer has added tokens that it has no embeddings for.

    Attributes:
        original: The size that the embeddings had when the hooks were installed.
        restored: Whether a state dict has been loaded since the hooks were installed.
        partners: Those of a teacher or a reference model, which must keep the same size.
    """

    def __init__(
        self, model: TextModel, vocabulary: Vocabulary, policy: Policy, notify: Notify
    ) -> None:
        self.restored = False
        self.partners: list[Growth] = []
        self._model, self._vocabulary = model, vocabulary
        self._policy, self._notify = policy, notify
        self.original = model.vocab_size
        self._watches = False
        self._limit = model.vocab_size
        self._lookups: list[Any] = []
        self.stop_syncing_if(None)
        # The public method is new in torch 2.5.
        self._load = model.module._register_load_state_dict_pre_hook(OwnHook(self._before_load))
        _growths[model.module] = weakref.ref(self)

    @staticmethod
    def of(module: nn.Module) -> Growth | None:
        """Return the hooks that a model has."""
        reference = _growths.get(module)
        return None if reference is None else reference()

    @property
    def is_pending(self) -> bool:
        """Whether tokens still lack an embedding."""
        return self._model.vocab_size < self._vocabulary.size

    def update(
        self, model: TextModel, vocabulary: Vocabulary, policy: Policy, notify: Notify
    ) -> None:
        """Follow a later call of the fix. PEFT may have wrapped the embeddings since."""
        self._model, self._vocabulary = model, vocabulary
        self._policy, self._notify = policy, notify

    def watch_lookups(self, watches: bool) -> None:
        """Check the ids of each forward pass for as long as tokens are missing, or stop that."""
        self._watches = watches
        while self._lookups:
            self._lookups.pop().remove()
        size = self._model.vocab_size
        if watches and size < self._vocabulary.size:
            weight = layer_of(self._model.embedding)._parameters.get("weight")
            # A decoder may have a module of its own for the same weight.
            shared = [
                module
                for module in self._model.module.modules()
                if isinstance(module, nn.Embedding) and module._parameters.get("weight") is weight
            ]
            hook = OwnHook(self._before_lookup)
            modules = dict.fromkeys([self._model.embedding, *shared])
            self._lookups = [module.register_forward_pre_hook(hook) for module in modules]
            self._limit = len(weight) if weight is not None else size

    def stop_syncing_if(self, is_unused: Callable[[], bool] | None) -> None:
        """To check ids on an accelerator is a host sync. Training can do without, after its start.

        Args:
            is_unused: Says whether the data is free of the missing tokens. It is asked once.
        """
        self._is_unused, self._synced, self._skips_training = is_unused, 0, False

    def remove(self) -> None:
        """Take the hooks off."""
        self.watch_lookups(False)
        self._load.remove()
        del _growths[self._model.module]

    def grow(self, used: set[int]) -> None:
        """Give every token an embedding, since those in ``used`` need one."""
        model, vocabulary = self._model, self._vocabulary
        seen = f"The run uses {vocabulary.show(sorted(used))}, which the embeddings lacked."
        done = f"They grew from {model.vocab_size:,} to {vocabulary.size:,} tokens."
        trained = sorted(used - {vocabulary.id("pad")})
        if self._resize(vocabulary.size, seen, done) and trained and _has_frozen_table(model):
            self._notify(untrained_warning(vocabulary, trained))

    def _before_lookup(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        ids = args[0] if args else None
        if not isinstance(ids, torch.Tensor) or ids.is_meta or not ids.numel():
            return
        with safety_net(self._notify, "tokenizer", "resizing the embeddings") as attempt:
            if self._must_read(ids) and (top := int(ids.max())) >= self._limit:
                self._on_missing(top)
        if attempt.failed:
            self.watch_lookups(False)

    def _must_read(self, ids: torch.Tensor) -> bool:
        if not (needs_sync(ids) and torch.is_grad_enabled()):
            return True
        self._synced += 1
        if self._synced > _FIRST_LOOKUPS and self._is_unused is not None:
            self._skips_training, self._is_unused = self._is_unused(), None
        return not self._skips_training

    def _on_missing(self, number: int) -> None:
        if self._model.vocab_size > number:  # The user has resized them since.
            self.watch_lookups(True)
        elif number in self._vocabulary.added:
            reason = unsupported_reason(self._model)
            if world_groups():
                reason = "the other ranks would not"
            if reason is None:
                self.grow({number})
            else:
                seen = f"The embeddings lack {self._vocabulary.show([number])}, and cannot grow"
                self._notify(warning(f"{seen}: {reason}.", ASK, _KEY, UNCOVERED))

    def _before_load(self, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        with safety_net(self._notify, "tokenizer", "resizing the embeddings"):
            self.restored = True
            model, size = self._model, self._model.vocab_size
            own = {id(p) for table in model.tables for p in table.parameters() if len(p) == size}
            names = model.module.named_parameters(remove_duplicate=False)
            saved = [state.get(prefix + name) for name, p in names if id(p) in own]
            sizes = {len(tensor) for tensor in saved if isinstance(tensor, torch.Tensor)}
            known = {self.original, self._vocabulary.size} - {size}
            if len(sizes) == 1 and sizes <= known and unsupported_reason(model) is None:
                (wanted,) = sizes
                seen = f"The checkpoint has embeddings for {wanted:,} tokens, not {size:,}."
                self._resize(wanted, seen, "The model took its size.")

    def _resize(self, size: int, seen: str, done: str) -> bool:
        change = fixed(seen, done, _KEY, "rescued")
        finding = self._policy.decide(change, "resize them")
        if finding is not change:
            self._notify(finding)
            return False
        old, reset = self._model.vocab_size, False
        with no_safety_net(), torch.inference_mode(False):
            for growth in (self, *self.partners):
                model = growth._model
                if model.vocab_size == old and unsupported_reason(model) is None:
                    reset |= resize_embeddings(model, size, _optimizers_of(model))
                    growth.watch_lookups(growth._watches)
        done += " Their optimizer state was reset." if reset else ""
        # Back at the size that the model came with, the run is as it would be without fixkit.
        if size == self.original:
            change = dataclasses.replace(change, status="not_needed", effect="none")
        self._notify(dataclasses.replace(change, done=done, topic=GROWN))
        return True


def _has_frozen_table(model: TextModel) -> bool:
    return is_trainable(model.module) and not all(map(is_trainable, model.tables))


def _optimizers_of(model: TextModel) -> list[torch.optim.Optimizer]:
    """Find the optimizers with state for the model. A loop of the user's own names none of them.

    A fused one would read past the end of state that had not grown.
    """
    found = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
    states = {id(vars(o)["state"]): o for o in found if vars(o).get("state")}
    return [o for o in states.values() if any(p in o.state for p in model.module.parameters())]
