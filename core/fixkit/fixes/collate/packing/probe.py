"""Runs a model on a few tokens, to find the inputs with which it keeps packed samples apart."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fixkit.common.rng import RngState
from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import IDS, POSITIONS
from fixkit.fixes.collate.model_info import ModelInfo, first_position, innermost
from fixkit.fixes.collate.packing.layout import CACHE, Isolation, PackedRows, PackingMethod
from fixkit.fixes.collate.probe import Probe, distance, parameter_device, preserving

_SAMPLES, _TOKENS = 5, 4
_GROUPS = [[0, 1, 2], [3, 4]]
_LEADERS, _FOLLOWERS = [0, 3], [1, 2, 4]
_EXACT = 1e-5
_RECURRENT = ("mamba", "conv", "linear_att", "recurrent")
_LEAKS = "one sample leaks into the next, as through a recurrent or convolutional layer"

NO_MASK = "no mask"
"""The error's topic if a model takes no mask over pairs of tokens, as before transformers 4.37."""


def attention_kernel(model: nn.Module) -> str:
    """Return the name that transformers gives the model's attention, such as ``sdpa``."""
    return str(getattr(_text_config(innermost(model)), "_attn_implementation", ""))


def cannot_pack(model: nn.Module, reason: str) -> FixkitError:
    """Return the error for a model whose samples must not be packed."""
    name = type(innermost(model)).__name__
    return FixkitError(f"Cannot pack samples for {name}: {reason}. Turn packing off.")


def looks_recurrent(model: nn.Module) -> bool:
    """Whether a model appears to mix tokens in recurrent or convolutional layers."""
    inner = innermost(model)
    kinds = str(getattr(_text_config(inner), "layer_types", ""))
    convolves = any(
        isinstance(module, nn.Conv1d) and "audio" not in name
        for name, module in inner.named_modules()
    )
    stateful = bool(getattr(inner, "_is_stateful", False))
    return stateful or convolves or any(kind in kinds for kind in _RECURRENT)


def refuse_compression(model: nn.Module) -> None:
    """Refuse attention that pools long runs of a row's tokens. The probe is too short to see it."""
    if "compressed" in str(getattr(_text_config(innermost(model)), "layer_types", "")):
        raise cannot_pack(
            model, "one sample would leak into the next through its compressed attention"
        )


def guess_isolation(model: nn.Module | None, info: ModelInfo) -> Isolation:
    """Return the method that suits most models, adjusted to this one's config, without a test."""
    version = str(getattr(sys.modules.get("transformers"), "__version__", ""))
    older = version.startswith("4.")  # There, few decoders detect packing from position ids.
    methods = (
        (PackingMethod.PAIRS, PackingMethod.ADDITIVE)
        if info.encoder_only
        else (PackingMethod.ADDITIVE, PackingMethod.POSITIONS)
    )
    guess = Isolation(
        methods[not older], bidirectional=info.encoder_only, max_width=info.max_positions
    )
    if model is None:
        return guess
    inner = innermost(model)
    config = _text_config(inner)
    kinds = inspect.signature(inner.forward).parameters.values()
    floats = (p.dtype for p in inner.parameters() if p.is_floating_point())
    local = getattr(config, "local_attention", None)  # Counts the tokens on both sides.
    kernel = attention_kernel(model)
    return dataclasses.replace(
        guess,
        method=PackingMethod.POSITIONS if "flash" in kernel or "flex" in kernel else guess.method,
        first_position=first_position(inner),
        dtype=next(floats, torch.float32),
        caches=any(p.name == CACHE or p.kind is p.VAR_KEYWORD for p in kinds),
        max_width=_least(
            info.max_positions, chunk := getattr(config, "attention_chunk_size", None)
        ),
        sliding_window=_least(getattr(config, "sliding_window", None), local and local // 2),
        one_row="flash" in kernel and not chunk,
    )


def probe_packing(
    model: nn.Module, info: ModelInfo, call: Callable[..., Any], device: Any, *, boundaries: bool
) -> Isolation:
    """Return a packing method that gives the outputs of the samples alone, or raise.

    ``call`` runs the model on inputs that are on ``device``. The model and the random state are
    left as they are. With ``boundaries``, FlashAttention's own arguments are tried too.
    """
    refuse_compression(model)
    with preserving(model):
        try:
            probe = _PackingProbe(model, info, call, device)
        except FixkitError:
            raise
        except Exception as error:  # Any model may be passed.
            reason = f"it could not be run on token ids alone ({type(error).__name__}: {error})"
            raise cannot_pack(model, reason) from error
        faults, refused = [], set()
        for isolation in probe.candidates(boundaries):
            try:
                faults.append(probe.fault(isolation))
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception:  # It takes no input of this form.
                refused.add(isolation.method)
                continue
            if not faults[-1]:
                return isolation
    takes_no_mask = refused >= {PackingMethod.ADDITIVE, PackingMethod.PAIRS}
    if faults and (set(faults) != {_LEAKS} or not takes_no_mask or looks_recurrent(model)):
        raise cannot_pack(model, min(faults))
    refusal = cannot_pack(model, "it takes no mask or positions that separate them")
    refusal.topic = NO_MASK
    raise refusal


def runs_on_ids(model: nn.Module, info: ModelInfo) -> bool:
    """Whether the model, where it is now, can run on token ids alone."""
    with preserving(model):
        try:
            _Reference(model, info, model, parameter_device(model))
        except Exception:  # Any model may be passed.
            return False
    return True


def trains_repeatably(
    model: nn.Module, info: ModelInfo, call: Callable[..., Any], device: torch.device
) -> bool:
    """Whether the model, in its present mode, draws no random number and acts as in the probe."""
    with preserving(model):
        reference = _Reference(model, info, call, device)
    with preserving(model, keep_mode=True):
        before = RngState([device, *(parameter.device for parameter in model.parameters())])
        try:
            is_same = reference.repeats()
        except Exception:  # In training mode it may need other inputs.
            return False
        return is_same and not before.torch_has_drawn()


class _Reference(Probe):
    """Runs a few short samples, and can run them again."""

    def __init__(
        self, model: nn.Module, info: ModelInfo, call: Callable[..., Any], device: Any
    ) -> None:
        super().__init__(model, info, call, device)
        ids = torch.tensor(self._ordinary_ids(_SAMPLES * _TOKENS), device=device)
        self._inputs = {IDS: ids.view(_SAMPLES, _TOKENS)}
        self._alone = self._forward(self._inputs)

    def repeats(self) -> bool:
        """Whether the model gives the same output now."""
        return self._matches_alone(self._forward(self._inputs))


class _PackingProbe(Probe):
    """Runs a few short samples alone, and then packed."""

    def __init__(
        self, model: nn.Module, info: ModelInfo, call: Callable[..., Any], device: Any
    ) -> None:
        super().__init__(model, info, call, device)
        ids = torch.tensor(self._ordinary_ids(2 * _SAMPLES * _TOKENS), device=device)
        self._ids, self._others = ids.view(2, _SAMPLES, _TOKENS)
        self._alone = self._run(self._ids)
        if self._alone.shape[:2] != self._ids.shape or self._alone.ndim != 3:
            raise cannot_pack(model, "it does not give one output for each token")

        # Equal shapes round alike, so a leak shows even in half precision. Not so where the other
        # tokens decide how many an expert gets, or how activations are quantised.
        self._noise = _EXACT
        if any(not parameter.is_floating_point() for parameter in model.parameters()):
            self._rounding = torch.finfo(torch.bfloat16).eps
            self._noise = 8 * self._rounding
        elif any("expert" in name for name, _ in model.named_modules()):
            self._noise = max(self._noise, 4 * self._rounding)
        # A weak leak can hide in that noise, so a recurrent model gets no allowance for it.
        self._leak = _EXACT if looks_recurrent(model) else self._noise

        later = self._run(torch.cat([self._ids[:, :-1], self._others[:, -1:]], dim=1))
        bidirectional = _worst(later[:, :-1], self._alone[:, :-1]) > self._noise
        self._guess = dataclasses.replace(guess_isolation(model, info), bidirectional=bidirectional)

    def candidates(self, boundaries: bool) -> Iterator[Isolation]:
        """Yield the methods to try, cheapest first. Fused kernels must not get a square mask."""
        kernel, first = attention_kernel(self._model), self._first_position()
        if boundaries and self._guess.one_row:
            yield dataclasses.replace(self._guess, first_position=first, takes_boundaries=True)
        for method in (
            [PackingMethod.POSITIONS] if "flash" in kernel or "flex" in kernel else PackingMethod
        ):
            yield dataclasses.replace(self._guess, method=method, first_position=first)

    def fault(self, isolation: Isolation) -> str:
        """Return why this method does not keep samples apart. Empty if it does."""
        groups = [list(range(_SAMPLES))] if isolation.one_row else _GROUPS
        rows = PackedRows(
            torch.ones_like(self._ids, dtype=torch.bool, device="cpu"), groups, self._device
        )
        changed = self._ids.clone()
        changed[_LEADERS] = self._others[_LEADERS]
        packed, other = (
            rows.unpack(self._run(rows.pack(ids), **isolation.inputs(rows)))
            for ids in (self._ids, changed)
        )
        if not _worst(other[_FOLLOWERS], packed[_FOLLOWERS]) <= self._leak:
            return _LEAKS
        if not self._matches_alone(packed):
            return "a sample's output depends on its place in the row"
        if self._rounding > 10 * _EXACT and self._ignores_positions(isolation.first_position):
            return f"it ignores {POSITIONS}, and its precision is too low to measure the effect"
        return ""

    def _ignores_positions(self, first: int) -> bool:
        steps = 2 * torch.arange(_TOKENS, device=self._device).expand(_SAMPLES, -1)
        return torch.equal(self._run(self._ids, **{POSITIONS: steps + first}), self._alone)

    def _first_position(self) -> int:
        """Return the position id that the model gives a first token by default."""
        steps = torch.arange(_TOKENS, device=self._device).expand(_SAMPLES, -1)
        found = None
        with contextlib.suppress(TypeError, ValueError):  # It takes no position ids.
            found = self._default_position(
                (self._guess.first_position, 0, 1, 2),
                lambda first: self._run(self._ids, **{POSITIONS: steps + first}),
            )
        return self._guess.first_position if found is None else found

    def _run(self, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
        return self._forward({IDS: ids, **inputs})


def _worst(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest distance between the outputs for one token."""
    pairs = zip(found.flatten(0, 1), expected.flatten(0, 1), strict=True)
    return float(torch.tensor([distance(*pair) for pair in pairs], device="cpu").max())


def _text_config(model: nn.Module) -> Any:
    config = getattr(model, "config", None)
    return getattr(config, "text_config", None) or config


def _least(*sizes: Any) -> int | None:
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)
