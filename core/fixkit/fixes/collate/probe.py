"""Runs a model on a few tokens, without changing it, to see what padding does to its output.

``Probe`` is also the base of the packing probe.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from fixkit.common.hooks import TransientHook
from fixkit.common.modules import has_shards
from fixkit.common.rng import preserve_rng_state
from fixkit.common.snapshot import cannot_restore, restoring
from fixkit.fixes.collate.fields import IDS, MASK, POSITIONS
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.pickle_compat import RenamedAttributes

_TOKENS = 8
_PADDING = 5
_CHANGES = "This model's output changes when a sample is padded."


@dataclass(frozen=True)
class PaddingSupport(RenamedAttributes):
    """Which padding leaves a model's output unchanged.

    Attributes:
        left_problem: Why it cannot be padded on the left. Empty if it can.
        right_problem: Why padding on the right may change its output. Empty if it does not.
        first_position: The position id of a sample's first token, if it takes ``position_ids``.
        needs_positions: Whether left padding changes its output unless they are given.
        bidirectional: Whether a token's output depends on later tokens.
    """

    left_problem: str = ""
    right_problem: str = ""
    first_position: int | None = None
    needs_positions: bool = False
    bidirectional: bool = False


def probe_padding(model: nn.Module, info: ModelInfo) -> PaddingSupport:
    """Test the model's padding. A causal model that is padded on the right needs no test."""
    not_tested = "The tokenizer did not pad on the left when the Collator was built."
    if not info.accepts(IDS) or (info.causal and not info.pads_left):
        return PaddingSupport(left_problem=not_tested if info.accepts(IDS) else "")
    try:
        if problem := cannot_run(model) or cannot_restore(model):
            reason = f"The model {problem}, so it could not be run to test its padding."
            return PaddingSupport(reason, "" if info.causal else reason)
        with preserving(model):
            probe = _PaddingProbe(model, info)
            right = "" if probe.unchanged(left=False) else _CHANGES
            if not info.pads_left:
                return PaddingSupport(not_tested, right)
            first = probe.first_position()
            if not probe.unchanged(left=True, first=first):
                return PaddingSupport("Padding on the left changes this model's output.", right)
            needed = first is not None and probe.needs_positions(first)
            bidirectional = not info.causal and probe.bidirectional()
            return PaddingSupport("", right, first, needed, bidirectional)
    except Exception as error:  # Any model may be passed, and may need other inputs.
        reason = f"The model could not be run to test its padding ({type(error).__name__})."
        return PaddingSupport(reason, "" if info.causal else reason)


class Probe:
    """Base of the probes, which compare a model's outputs with those for the samples alone.

    Build and use one inside ``preserving``. A subclass sets ``_alone``, the reference output.

    Args:
        model: The model.
        info: What is known about it.
        call: Runs it on keyword arguments.
        device: Where its inputs must be.
    """

    _alone: torch.Tensor

    def __init__(
        self, model: nn.Module, info: ModelInfo, call: Callable[..., Any], device: Any
    ) -> None:
        self._model, self._info, self._call, self._device = model, info, call, device

    @cached_property
    def _rounding(self) -> float:
        return _rounding_error(self._model)

    def _ordinary_ids(self, count: int) -> list[int]:
        """Return ids that the model embeds, and that are neither padding nor EOS."""
        info = self._info
        tables = [m.num_embeddings for m in self._model.modules() if isinstance(m, nn.Embedding)]
        smallest = min((size for size in tables if size > 4), default=16)
        size = min(info.vocab_size or smallest, 1000)
        ordinary = [i for i in range(size) if i != info.pad_id and i not in info.eos_ids]
        step = 1 if len(ordinary) % 7 == 0 else 7
        return [ordinary[(len(ordinary) // 3 + step * i) % len(ordinary)] for i in range(count)]

    def _forward(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        """Return the model's main output, in fp32 on the CPU."""
        return _main_output(self._call(**inputs))

    def _matches_alone(self, output: torch.Tensor) -> bool:
        """Whether ``output`` equals the reference, to rounding."""
        return distance(output, self._alone) <= 8 * self._rounding

    def _default_position(
        self, candidates: Iterable[int], run_from: Callable[[int], torch.Tensor]
    ) -> int | None:
        """Return the first position id for which ``run_from`` gives the model's default output."""
        starts = dict.fromkeys(candidates)
        return next((at for at in starts if distance(run_from(at), self._alone) < 1e-6), None)


class _PaddingProbe(Probe):
    """Runs one short sample alone, and then padded in different ways."""

    def __init__(self, model: nn.Module, info: ModelInfo) -> None:
        super().__init__(model, info, model, parameter_device(model))
        self._ids = self._ordinary_ids(_TOKENS)
        self._alone = self._run(self._ids, [1] * _TOKENS, None)

    def first_position(self) -> int | None:
        """Return the position id that the model gives a first token by default."""
        if not self._info.accepts(POSITIONS):
            return None
        # A larger id could be past the position embedding, which is a fatal error on a GPU.
        candidates = [first for first in (0, self._info.pad_id + 1, 1, 2) if first < 8]
        return self._default_position(candidates, partial(self._run, self._ids, [1] * _TOKENS))

    def unchanged(self, *, left: bool, first: int | None = None) -> bool:
        """Whether the padded sample gives what it gives alone, to rounding."""
        padded = self._padded(left, first, self._info.pad_id)
        if not self._matches_alone(padded):
            return False
        if not self._info.causal:  # Other heads may look for the pad id itself.
            return True
        # Equal shapes round alike, so this shows a leak that half precision would hide above.
        return distance(self._padded(left, first, self._ids[0]), padded) <= self._rounding

    def needs_positions(self, first: int) -> bool:
        """Whether left padding without position ids is clearly further off than with them."""
        given, omitted = (
            distance(self._padded(True, start, self._info.pad_id), self._alone)
            for start in (first, None)
        )
        return not omitted <= max(4 * given, 2 * self._rounding)

    def bidirectional(self) -> bool:
        """Whether the output for the first token changes with the last token."""
        other = self._run([*self._ids[:-1], self._ids[0]], [1] * _TOKENS, None)
        return other.ndim < 3 or not torch.equal(other[:, 0], self._alone[:, 0])

    def _padded(self, left: bool, first: int | None, fill: int) -> torch.Tensor:
        ids, mask = [fill] * _PADDING, [0] * _PADDING
        if left:
            output = self._run(ids + self._ids, mask + [1] * _TOKENS, first)
        else:
            output = self._run(self._ids + ids, [1] * _TOKENS + mask, first)
        if output.shape == self._alone.shape:
            return output
        if not left:
            return output[:, :-_PADDING]
        virtual = output.shape[1] - _TOKENS - _PADDING  # PEFT's virtual tokens come first.
        return torch.cat([output[:, :virtual], output[:, -_TOKENS:]], dim=1)

    def _run(self, ids: list[int], mask: list[int], first: int | None) -> torch.Tensor:
        inputs = {IDS: torch.tensor([ids])}
        if self._info.accepts(MASK):
            inputs[MASK] = torch.tensor([mask])
        if first is not None:
            inputs[POSITIONS] = position_ids(torch.tensor([mask]), first)
        if self._info.encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([self._ids[:3]])
        return self._forward({key: value.to(self._device) for key, value in inputs.items()})


def cannot_run(model: nn.Module) -> str:
    """Return why this process cannot run the model on its own. Empty if it can."""
    if any(parameter.is_meta for parameter in model.parameters()):
        return "is on the meta device"
    return "is sharded" if has_shards(model) else ""


@contextlib.contextmanager
def preserving(model: nn.Module, *, keep_mode: bool = False) -> Iterator[None]:
    """Run without gradients, by default in eval mode. Restore the model and the random state."""
    with (
        preserve_rng_state(parameter.device for parameter in model.parameters()),
        torch.no_grad(),
        _without_observers(model),
        restoring(model, sharded=has_shards(model)),
    ):
        for module in model.modules():
            module.training = module.training and keep_mode
        try:
            yield
        finally:
            # Autocast would reuse the weights that it has just cast, which have no gradient.
            torch.clear_autocast_cache()


@contextlib.contextmanager
def _without_observers(model: nn.Module) -> Iterator[None]:
    """Remove fixkit's hooks, which would report on the probe, except those that cast its inputs."""

    def is_observer(hook: object) -> bool:
        return isinstance(hook, TransientHook) and not hook.needed_to_run

    lifted = []
    for module in model.modules():
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(module).get(name)
            if isinstance(hooks, dict) and any(map(is_observer, hooks.values())):
                lifted.append((module, name, hooks))
                kept = ((key, hook) for key, hook in hooks.items() if not is_observer(hook))
                vars(module)[name] = OrderedDict(kept)
    try:
        yield
    finally:
        for module, name, hooks in lifted:
            vars(module)[name] = hooks


def position_ids(mask: torch.Tensor, first: int) -> torch.Tensor:
    """Number the real tokens of ``mask``, ``[..., S]``, from ``first``."""
    return (mask.ne(0).cumsum(-1) - 1).clamp(min=0) + first


def parameter_device(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the CPU if it has none."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the L2 norm of the difference, relative to that of ``expected``."""
    finite = expected.abs() < 1e30  # Some heads rule tokens out with -inf.
    return float((found - expected)[finite].norm() / expected[finite].norm().clamp(min=1e-30))


def _main_output(output: Any) -> torch.Tensor:
    """Return the logits in a model's output, or else its first tensor with an axis."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    if isinstance(output, list | tuple):
        output = next(item for item in output if isinstance(item, torch.Tensor) and item.ndim)
    result: torch.Tensor = output.float().cpu()
    return result


def _rounding_error(model: nn.Module) -> float:
    """Return the relative error that the model's arithmetic may have, as it runs now."""
    parameters = list(model.parameters())
    dtypes = {p.dtype for p in parameters if p.is_floating_point()}
    for device in {p.device for p in parameters}:
        one = torch.ones(1, 1, device=device)
        dtypes.add((one @ one).dtype)  # Shows autocast.
        if device.type == "cuda":  # Matmuls may be rounded to TF32.
            dtypes.add(torch.float16)
    coarse = [torch.finfo(dtype).eps for dtype in dtypes]
    return min(max([1.25e-5, *coarse]), torch.finfo(torch.bfloat16).eps)
