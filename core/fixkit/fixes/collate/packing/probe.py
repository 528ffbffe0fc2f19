"""Finds out, by running a model on a few tokens, whether and how it keeps packed samples apart."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.collate.facts import Facts, first_position, innermost
from fixkit.fixes.collate.names import IDS, POSITIONS
from fixkit.fixes.collate.packing.isolation import CACHE, Isolation, Way
from fixkit.fixes.collate.packing.rows import Rows
from fixkit.fixes.collate.trial import distance, main_output, ordinary_ids, rounding, undisturbed

_SAMPLES, _TOKENS = 5, 4
_GROUPS = [[0, 1, 2], [3, 4]]
_LEADERS, _FOLLOWERS = [0, 3], [1, 2, 4]
_EXACT = 1e-5
_RECURRENT = ("mamba", "conv", "linear_att", "recurrent")


def refusal(model: nn.Module, reason: str) -> FixkitError:
    """Return the error for a model whose samples must not be packed."""
    name = type(innermost(model)).__name__
    return FixkitError(f"Cannot pack samples for {name}: {reason}. Turn packing off.")


def looks_recurrent(model: nn.Module) -> bool:
    """Whether a model shows layers that carry text along a row by other means than attention."""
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
        raise refusal(model, "one sample would leak into the next through its compressed attention")


def untested(model: nn.Module | None, facts: Facts) -> Isolation:
    """Return the way that suits most models, with what this one's config says."""
    version = str(getattr(sys.modules.get("transformers"), "__version__", ""))
    older = version.startswith("4.")  # There, only some decoders find packed samples themselves.
    ways = (Way.PAIRS, Way.ADDITIVE) if facts.encoder_only else (Way.ADDITIVE, Way.POSITIONS)
    guess = Isolation(ways[not older], looks_ahead=facts.encoder_only, widest=facts.context)
    if model is None:
        return guess
    inner = innermost(model)
    config = _text_config(inner)
    kinds = inspect.signature(inner.forward).parameters.values()
    floats = (p.dtype for p in inner.parameters() if p.is_floating_point())
    local = getattr(config, "local_attention", None)  # Counts the tokens on both sides.
    kernel = str(getattr(config, "_attn_implementation", ""))
    return dataclasses.replace(
        guess,
        way=Way.POSITIONS if "flash" in kernel or "flex" in kernel else guess.way,
        first_position=first_position(inner),
        dtype=next(floats, torch.float32),
        caches=any(p.name == CACHE or p.kind is p.VAR_KEYWORD for p in kinds),
        widest=_least(facts.context, chunk := getattr(config, "attention_chunk_size", None)),
        window=_least(getattr(config, "sliding_window", None), local and local // 2),
        one_row="flash" in kernel and not chunk,
    )


def probe(model: nn.Module, facts: Facts, call: Callable[..., Any], device: Any) -> Isolation:
    """Return a way to pack that gives the outputs of the samples alone, or raise.

    ``call`` runs the model on inputs that are on ``device``. The model and the random state are
    left as they are.
    """
    refuse_compression(model)
    with undisturbed(model):
        try:
            trial = _Trial(model, facts, call, device)
        except FixkitError:
            raise
        except Exception as error:  # Any model may be passed.
            reason = f"it could not be run on token ids alone ({type(error).__name__}: {error})"
            raise refusal(model, reason) from error
        faults = []
        for isolation in trial.candidates():
            try:
                faults.append(trial.fault(isolation))
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception:  # It takes no input of this form.
                continue
            if not faults[-1]:
                return isolation
    raise refusal(model, min(faults, default="it takes no mask or positions that part them"))


class _Trial:
    """A few short samples, run alone and then packed."""

    def __init__(
        self, model: nn.Module, facts: Facts, call: Callable[..., Any], device: Any
    ) -> None:
        self._model, self._call = model, call
        parameters = list(model.parameters())
        self._device = device
        ids = torch.tensor(ordinary_ids(model, facts, 2 * _SAMPLES * _TOKENS), device=self._device)
        self._ids, self._others = ids.view(2, _SAMPLES, _TOKENS)
        self._alone = self._run(self._ids)
        if self._alone.shape[:2] != self._ids.shape or self._alone.ndim != 3:
            raise refusal(model, "it does not give one output for each token")

        self._rounding = rounding(model)
        # Equal shapes round alike, so a leak shows even in half precision. Not so where the other
        # tokens decide how many an expert gets, or how activations are quantised.
        self._noise = _EXACT
        if any(not parameter.is_floating_point() for parameter in parameters):
            self._rounding = torch.finfo(torch.bfloat16).eps
            self._noise = 8 * self._rounding
        elif any("expert" in name for name, _ in model.named_modules()):
            self._noise = max(self._noise, 4 * self._rounding)
        # A weak leak can hide in that noise, so a model that is built to leak is allowed none.
        self._leak = _EXACT if looks_recurrent(model) else self._noise

        later = self._run(torch.cat([self._ids[:, :-1], self._others[:, -1:]], dim=1))
        looks_ahead = _worst(later[:, :-1], self._alone[:, :-1]) > self._noise
        self._guess = dataclasses.replace(untested(model, facts), looks_ahead=looks_ahead)

    def candidates(self) -> Iterator[Isolation]:
        """Yield the ways to try, the cheapest first. Fused kernels must not meet a square mask."""
        kernel = str(getattr(getattr(self._model, "config", None), "_attn_implementation", ""))
        first = self._first_position()
        for way in [Way.POSITIONS] if "flash" in kernel or "flex" in kernel else Way:
            yield dataclasses.replace(self._guess, way=way, first_position=first)

    def fault(self, isolation: Isolation) -> str:
        """Return what is wrong with packing this way, if anything is."""
        groups = [list(range(_SAMPLES))] if isolation.one_row else _GROUPS
        rows = Rows(torch.ones(_SAMPLES, _TOKENS, dtype=torch.bool), groups, self._device)
        changed = self._ids.clone()
        changed[_LEADERS] = self._others[_LEADERS]
        packed, other = (
            rows.unpack(self._run(rows.pack(ids), **isolation.inputs(rows)))
            for ids in (self._ids, changed)
        )
        if not _worst(other[_FOLLOWERS], packed[_FOLLOWERS]) <= self._leak:
            return "one sample leaks into the next, as through a recurrent or convolutional layer"
        if not distance(packed, self._alone) <= 8 * self._rounding:
            return "a sample's output depends on its place in the row"
        if self._rounding > 10 * _EXACT and self._ignores_positions(isolation.first_position):
            return f"it ignores {POSITIONS}, and at its precision the harm cannot be measured"
        return ""

    def _ignores_positions(self, first: int) -> bool:
        steps = 2 * torch.arange(_TOKENS, device=self._device).expand(_SAMPLES, -1)
        return torch.equal(self._run(self._ids, **{POSITIONS: steps + first}), self._alone)

    def _first_position(self) -> int:
        """Return the first of the position ids that the model gives itself."""
        steps = torch.arange(_TOKENS, device=self._device).expand(_SAMPLES, -1)
        for first in dict.fromkeys((self._guess.first_position, 0, 1, 2)):
            try:
                given = self._run(self._ids, **{POSITIONS: steps + first})
            except (TypeError, ValueError):
                break
            if distance(given, self._alone) < 1e-6:
                return first
        return self._guess.first_position

    def _run(self, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
        return main_output(self._call(**{IDS: ids, **inputs}))


def _worst(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest distance between the outputs for one token."""
    pairs = zip(found.flatten(0, 1), expected.flatten(0, 1), strict=True)
    return float(torch.tensor([distance(*pair) for pair in pairs]).max())


def _text_config(model: nn.Module) -> Any:
    config = getattr(model, "config", None)
    return getattr(config, "text_config", None) or config


def _least(*sizes: Any) -> int | None:
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)
