"""Sets a missing pad token, or a config's missing pad id, when the run would raise without it.

Until then both stay None: a script may test for that, and a classifier pools by it.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import nn

from fixkit.faults import safety_net
from fixkit.fixes.tokenizer.change import fixed, warning
from fixkit.fixes.tokenizer.hooks import OwnHook
from fixkit.fixes.tokenizer.model import TextModel, ids_in
from fixkit.fixes.tokenizer.normalize import reused_pads
from fixkit.report.finding import Finding, Notify
from fixkit.report.policy import Policy

PADDING_METHOD = "_get_padding_truncation_strategies"
"""The private method of a transformers tokenizer that raises if it has no token to pad with."""

_FIRST_PASSES = 4
_handles: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class PadOnDemand:
    """Stands in for ``PADDING_METHOD`` on one tokenizer, until that is asked to pad.

    It goes with the tokenizer to a data loader's workers, but not into a file or a copy.

    Args:
        tokenizer: The tokenizer.
        token: The token to pad with.
        finding: What to report then. Unless it is ``fixed``, the token stays unset.
        notify: Gets that finding. It must pickle.
        reused: Whether the token occurs in real text too, and must stay out of the config.
    """

    def __init__(
        self, tokenizer: Any, token: str, finding: Finding, notify: Notify, reused: bool
    ) -> None:
        self._reused = reused
        self.tokenizer, self.token, self.finding, self._notify = tokenizer, token, finding, notify

    @staticmethod
    def of(tokenizer: object) -> PadOnDemand | None:
        """Return the one that a tokenizer has."""
        found = getattr(tokenizer, "__dict__", {}).get(PADDING_METHOD)
        return found if isinstance(found, PadOnDemand) else None

    def install(self) -> None:
        """Put it on the tokenizer."""
        vars(self.tokenizer)[PADDING_METHOD] = self

    def remove(self) -> None:
        """Take it off."""
        vars(self.tokenizer).pop(PADDING_METHOD, None)

    def fill(self) -> None:
        """Set the pad token, if the mode allows it, and report that."""
        self.remove()
        self.tokenizer.pad_token = self.token if self.finding.status == "fixed" else None
        if self._reused and self.tokenizer.pad_token is not None:
            reused_pads[self.tokenizer] = self.tokenizer.pad_token_id
        self._notify(self.finding)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = functools.partial(getattr(type(self.tokenizer), PADDING_METHOD), self.tokenizer)
        try:
            return method(*args, **kwargs)
        except ValueError as error:
            if self.tokenizer.pad_token is not None:
                raise
            self.tokenizer.pad_token = self.token
            try:
                result = method(*args, **kwargs)
            except ValueError:  # It was about something else.
                self.tokenizer.pad_token = None
                raise error from None
            self.fill()
            if self.tokenizer.pad_token is None:
                raise
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is not None:
            return super().__reduce_ex__(protocol)
        return getattr, (self.tokenizer, PADDING_METHOD)


class ConfigPad:
    """Watches the batches of a model that reads its config's pad id.

    A decoder that classifies finds each sample's last token by it, and raises on a batch of several
    samples if it has none. An encoder-decoder raises when it shifts its labels.
    """

    def __init__(self, model: TextModel, tokenizer: Any, policy: Policy, notify: Notify) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._policy, self._notify = policy, notify
        self._passes = 0
        # PEFT calls a classifier's forward method, which skips its hooks.
        inner = getattr(model.module, "base_model", model.module)
        hooked = model.module if model.is_encoder_decoder else inner
        self._handle = hooked.register_forward_pre_hook(OwnHook(self._look), with_kwargs=True)

    @staticmethod
    def watch(model: TextModel, tokenizer: Any, policy: Policy, notify: Notify) -> None:
        """Start watching, if the model may need it. This replaces an earlier watch."""
        ConfigPad.stop(model)
        lacks = model.config is not None and not ids_in(model.config, "pad")
        if pools_by_pad(model) or (model.is_encoder_decoder and lacks):
            _handles[model.module] = ConfigPad(model, tokenizer, policy, notify)._handle

    @staticmethod
    def stop(model: TextModel) -> None:
        """Stop watching."""
        if (handle := _handles.pop(model.module, None)) is not None:
            handle.remove()

    def _look(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids, mask = args[0] if args else kwargs.get("input_ids"), kwargs.get("attention_mask")
        with safety_net(self._notify, "tokenizer", "the check of the pad id") as attempt:
            if own := ids_in(self._model.config, "pad"):
                self._passes += 1
                if pools_by_pad(self._model):
                    self._compare(own[0], _padding_in(ids, mask))
            elif self._model.is_encoder_decoder:
                if kwargs.get("labels") is not None and kwargs.get("decoder_input_ids") is None:
                    self._fill(set())
            elif isinstance(ids, torch.Tensor) and len(ids) > 1:
                self._fill(_padding_in(ids, mask))
        if attempt.failed or self._passes >= _FIRST_PASSES:
            self._handle.remove()

    def _compare(self, own: int, padding: set[int]) -> None:
        if len(padding) == 1 and own not in padding:
            (pad,) = padding
            seen = (
                f"Batches are padded with id {pad}, but the config's pad id is {own}, so the "
                "classifier reads the padding in place of a sample's last token."
            )
            advice = "Set the config's pad_token_id, or `tokenizer.align_ids: true`."
            self._notify(warning(seen, advice, "align_ids", "pools on padding"))

    def _fill(self, padding: set[int]) -> None:
        pad = getattr(self._tokenizer, "pad_token_id", None)
        if pad is None and (waiting := PadOnDemand.of(self._tokenizer)) is not None:
            pad = self._tokenizer.convert_tokens_to_ids(waiting.token)  # A worker may have set it.
        if pad is None or padding - {pad}:
            return
        seen = "The model needs a pad id, and its config had none."
        change = fixed(seen, f"Set pad_token_id={pad}.", "align_ids", "rescued")
        finding = self._policy.decide(change, "give it the tokenizer's")
        self._notify(finding)
        if finding is change:
            self._model.config.pad_token_id = pad


def pools_by_pad(model: TextModel) -> bool:
    """Whether it is a classifier that finds a sample's last token by its config's pad id."""
    if model.head is not None or model.is_encoder_decoder or model.config is None:
        return False
    forward = inspect.unwrap(type(model.module).forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return "num_labels" in vars(model.module) and "pad_token_id" in names


def _padding_in(ids: Any, mask: Any) -> set[int]:
    """Return the ids that the mask hides at the end of a sample."""
    if not all(isinstance(t, torch.Tensor) and t.ndim == 2 for t in (ids, mask)):
        return set()
    return set(ids[:, -1][mask[:, -1] == 0].tolist())
