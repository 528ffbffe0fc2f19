"""Sets a missing pad token when a script pads its data before any model or trainer is known.

The script's own code then makes labels from that padding, so the first batches are checked.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import mmap
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.faults import safety_net
from fixkit.fixes.tokenizer.change import fixed
from fixkit.fixes.tokenizer.hooks import OwnHook
from fixkit.fixes.tokenizer.missing_pad import PADDING_METHOD, PadOnDemand
from fixkit.fixes.tokenizer.model import TextModel, find_models, ids_in
from fixkit.fixes.tokenizer.special_tokens import choose_pad, dedicated_pad, special_ids_in_text
from fixkit.fixes.tokenizer.vocabulary import Vocabulary, special_token
from fixkit.report.finding import Finding
from fixkit.report.policy import Policy
from fixkit.steps import StepWatcher, stopping

if TYPE_CHECKING:
    from fixkit.run import Run

_FIRST_PASSES = 16
_IGNORE = -100
_SEEN = "The script pads its data, and the tokenizer had no pad token."

in_a_run: weakref.WeakSet[Any] = weakref.WeakSet()
"""The tokenizers that a run has seen. Its config and its model decide for them."""

_padded: weakref.WeakSet[Any] = weakref.WeakSet()
_shared: list[mmap.mmap] = []  # Forked workers, such as those of `datasets`, write to it too.


@dataclasses.dataclass(frozen=True)
class EarlyPad:
    """The pad token that was set for preprocessing, in this process or in one forked from it.

    Attributes:
        source: The tokenizer's ``name_or_path``.
        token: The token.
        number: Its id.
        is_eos: Whether it is also EOS.
        option: The key that has chosen it.
    """

    source: str
    token: str
    number: int
    is_eos: bool
    option: str

    @staticmethod
    def of(tokenizer: Any) -> EarlyPad | None:
        """Return the one for a run's tokenizer, or the last one if the run has no tokenizer."""
        text = _shared[0][:].partition(b"\0")[0] if _shared else b""
        pad = EarlyPad(*json.loads(text)) if text else None
        if pad is None or tokenizer is None:
            return pad
        if _source(tokenizer) != pad.source:
            return None
        if special_token(tokenizer, "pad") is None:  # Only the workers' copies have it.
            _padded.add(tokenizer)
        return pad if tokenizer in _padded else None

    @property
    def finding(self) -> Finding:
        """What the report says of it."""
        return fixed(_SEEN, f"It is now {self.token!r}.", self.option, "rescued")


def patch_class(kind: Any, read_config: Callable[[], Any], show: Callable[[Finding], None]) -> None:
    """Under ``fixkit run``, let every tokenizer of this base class pad without a pad token."""
    method = getattr(kind, PADDING_METHOD, None)
    if method is None:
        return
    _shared[:] = [mmap.mmap(-1, 4 * mmap.PAGESIZE)]

    @functools.wraps(method)  # A plain function, since its bound form gets pickled.
    def padding(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, tokenizer, *args, **kwargs)
        try:
            return call()
        except ValueError:
            is_decided = tokenizer in in_a_run or PadOnDemand.of(tokenizer) is not None
            if is_decided or special_token(tokenizer, "pad") is not None:
                raise
            with safety_net(show, "tokenizer", "a pad token"):
                _set_pad(tokenizer, call, read_config(), show)
            if special_token(tokenizer, "pad") is None:
                raise
        return call()

    setattr(kind, PADDING_METHOD, padding)


def _set_pad(
    tokenizer: Any, call: Callable[[], Any], config: Any, show: Callable[[Finding], None]
) -> None:
    settings, policy, vocabulary = config.tokenizer, Policy.of(config), Vocabulary(tokenizer)
    text_ids = special_ids_in_text(vocabulary, None, [])
    # Any model has embeddings up to its special tokens. A later one may have just been added.
    size = max([vocabulary.ordinary_size, *(number + 1 for number in text_ids)])
    number = choose_pad(vocabulary, None, text_ids, below=size)
    if not (settings.enabled and settings.fill_special_tokens) or number is None:
        return
    token, option = vocabulary.tokens[number], "fill_special_tokens"
    tokenizer.pad_token = token
    try:
        call()
    except ValueError:  # It was about something else.
        return
    finally:
        tokenizer.pad_token = None
    if not policy.allows("rescued"):
        return show(policy.decide(fixed(_SEEN, "", option, "rescued"), "set one"))
    adds = settings.add_pad_token and policy.allows("changed_result")
    if adds and (own := dedicated_pad(vocabulary, text_ids)) is not None:
        token, option = own[0], "add_pad_token"
        own[1].apply()
    tokenizer.pad_token = token
    _padded.add(tokenizer)
    is_eos = token == vocabulary.name("eos")
    pad = EarlyPad(_source(tokenizer), token, tokenizer.pad_token_id, is_eos, option)
    text = json.dumps(dataclasses.astuple(pad)).encode() + b"\0"
    if _shared[0][: len(text)] != text:
        _shared[0][: len(text)] = text
        show(pad.finding)


def _source(tokenizer: Any) -> str:
    return str(getattr(tokenizer, "name_or_path", ""))


class PaddingCheck(StepWatcher):
    """Stops a run that the early pad token would turn from a crash into wrong training."""

    fix = "tokenizer"

    def __init__(self, run: Run, pad: EarlyPad, classifier: TextModel | None) -> None:
        self._report, self._pad, self._passes = run.report, pad, 0
        self._pooled_by = ids_in(classifier.config, "pad") if classifier else []
        # PEFT calls its model's forward method, which skips the hooks. Lightning skips the root's.
        self._handles = [
            module.register_forward_pre_hook(OwnHook(self._look), with_kwargs=True, prepend=True)
            for module in dict.fromkeys([run.model, *find_models(run.model)])
        ]

    def after_backward(self, microbatch: object) -> None:
        """End the check after the first microbatches."""
        self._passes += 1
        if self._passes == _FIRST_PASSES:
            self.close()

    def close(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()

    def _look(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = kwargs.get("input_ids", args[0] if args else None)
        net = safety_net(self._report.add, "tokenizer", "the check of the padding")
        with stopping(self._report, "tokenizer"), net:
            if problem := self._problem(ids, kwargs.get("attention_mask"), kwargs.get("labels")):
                raise FixkitError(
                    f"The tokenizer had no pad token, so the data was padded with "
                    f"{self._pad.token!r}. {problem}"
                )

    def _problem(self, ids: Any, mask: Any, labels: Any) -> str:
        pad = self._pad.number
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
            return ""
        if self._pooled_by and pad not in self._pooled_by and (ids[:, -1] == pad).any():
            return (
                f"The classifier takes id {self._pooled_by[0]} for padding, and would read the "
                "padding as text. Set tokenizer.pad_token to that token before preprocessing."
            )
        if not isinstance(labels, torch.Tensor) or labels.shape != ids.shape:
            return ""
        trained, is_pad = labels != _IGNORE, ids == pad
        if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
            is_text = mask != 0
        else:  # Padding repeats, and an EOS that ends a text does not.
            is_text = ~(is_pad & is_pad.roll(1, 1))
            is_text[:, 0] = True
        advice = "Set a label to -100 where attention_mask is 0, and not by the pad id."
        if ((labels == pad) & is_pad & ~is_text).any():
            return f"The labels include that padding, which the model would learn. {advice}"
        ends = (is_pad & is_text)[:, 1:] & trained[:, :-1]
        if self._pad.is_eos and ends.any() and not (labels == pad).any():
            return (
                f"That is also EOS, and the labels mask it, so the model would not stop. {advice}"
            )
        return ""
