"""Measures whether a model's values derive from a source's.

Training, casts and merged adapters leave a matrix correlated with what it started from. A random
initialization is uncorrelated with any checkpoint.
"""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from fixkit.common import key_matching
from fixkit.common.checkpoint import Source
from fixkit.common.distributed import Groups, all_gather, raise_on_all_ranks
from fixkit.common.lazy_tensor import BLOCK, LazyTensor, ShardRegion
from fixkit.errors import FixkitError
from fixkit.fixes.init import lora, shards, state
from fixkit.fixes.init.load_plan import frozen_children, open_for
from fixkit.fixes.init.state import TensorState
from fixkit.fixes.init.tensor_refs import Submodule, TensorRef, by_tensor

_SAMPLE = 4096
# Thresholds of ``_evidence``. Chance reaches the first less than once in a million times.
_CERTAIN, _LIKELY = 14.0, 5.0
_TYPICAL = 0.5
"""A sample must be large enough to show this correlation before it can rule out a result."""


class Relation(enum.Enum):
    """How a model's values stand to a source's."""

    SAME = enum.auto()
    """Every value that the source has is the same, to a cast's rounding."""

    DERIVED = enum.auto()
    """They differ, but at least half of the matrices are correlated."""

    UNRELATED = enum.auto()
    """They are not correlated."""

    UNKNOWN = enum.auto()
    """There are too few values to tell, or the source may derive from them."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What a comparison has shown. All ranks get the same answers, apart from ``fingerprint``.

    Attributes:
        relation: How the model stands to the source.
        has_any_values: Whether a load would replace the values of any parameter.
        has_all_values: Whether the model could do without the load.
        fingerprint: A hash of this rank's sampled values, the same in fp32 and in bf16.
        seen_before: Whether each rank's fingerprint is among those given, and is not the source's.
    """

    relation: Relation
    has_any_values: bool
    has_all_values: bool
    fingerprint: int
    seen_before: bool


@dataclasses.dataclass(frozen=True)
class _Sample:
    """This rank's first values of one tensor, beside the source's."""

    name: str
    region: ShardRegion
    is_matrix: bool
    size: int
    correlation: float
    equal: bool
    ours: int
    theirs: int


@dataclasses.dataclass
class _RankView:
    """What one rank has of the model."""

    samples: list[_Sample] = dataclasses.field(default_factory=list)
    has_any_values: bool = False
    has_all_values: bool = False
    came_from_meta: bool = False
    identical: bool = True


def compare(
    part: Submodule, source: Source, groups: Groups, fingerprints: Collection[int] = ()
) -> Comparison:
    """Compare ``part`` with ``source``. Every rank of ``groups`` must call it."""
    with raise_on_all_ranks(groups), torch.no_grad():
        shards.reshard(part.root)
        own = _inspect(part, source)
    views = list(all_gather(groups, own).values())

    matrices = _merge_shards([sample for view in views for sample in view.samples])
    if related := _most_are_correlated(matrices):
        relation = Relation.SAME if all(view.identical for view in views) else Relation.DERIVED
    elif _most_are_correlated([(size, _TYPICAL) for size, _ in matrices]):
        relation = Relation.UNRELATED
    else:
        relation = Relation.UNKNOWN

    # Beside pretrained weights, a random head would make each build of a model look new.
    fingerprint = hash(tuple(s.ours if not related or _is_related(s) else 0 for s in own.samples))
    differs = fingerprint != hash(tuple(sample.theirs for sample in own.samples))
    known = all_gather(groups, (fingerprint in fingerprints, differs)).values()
    return Comparison(
        relation,
        has_any_values=related or any(view.has_any_values for view in views),
        # What has left the meta device holds an initialiser's values, unless they show otherwise.
        has_all_values=any(v.has_all_values and (related or not v.came_from_meta) for v in views),
        fingerprint=fingerprint,
        seen_before=all(seen for seen, _ in known) and any(differs for _, differs in known),
    )


def parameter_keys(part: Submodule, keys: Collection[str]) -> dict[TensorRef, str]:
    """Return the key for each parameter that has one. A teacher's count only if they fit better."""
    refs = part.refs()
    frozen = frozen_children(part, refs)
    parameters = [ref for ref in refs if ref.kind == "parameter"]
    options: list[dict[TensorRef, str]] = [{}]
    for some in ([r for r in parameters if part.child_of(r.name) not in frozen], parameters):
        for named in ({r.name: r for r in some}, {lora.base_name(r.name): r for r in some}):
            with contextlib.suppress(FixkitError):
                matched = key_matching.match_keys(keys, named, "", part.prefix)
                options.append({named[name]: key for name, key in matched.items()})
    return max(options, key=len)


def _inspect(part: Submodule, source: Source) -> _RankView:
    parameters = [ref for ref in part.refs() if ref.kind == "parameter"]
    if all(map(state.lacks_values, parameters)):
        return _RankView()
    stored: dict[TensorRef, LazyTensor] = {}
    with contextlib.suppress(FixkitError):  # What is wrong with the source is for the load to say.
        tensors = open_for(part, source)
        stored = {ref: tensors[key] for ref, key in parameter_keys(part, tensors).items()}

    # New memory can still hold an earlier model. Only one name of a tie may show it as new.
    groups = [g for g in by_tensor(parameters) if not stored or any(ref in stored for ref in g)]
    filled = [group for group in groups if not any(map(state.lacks_values, group))]
    from_meta = (TensorState.META, TensorState.EMPTY)
    view = _RankView(
        has_any_values=any(all(state.state_of(r) not in from_meta for r in g) for g in filled),
        has_all_values=len(filled) == len(groups),
        came_from_meta=any(r.tensor.is_meta or state.state_of(r) in from_meta for r in parameters),
    )
    if not view.has_all_values:
        return view
    pairs = []
    for ref in (next(r for r in group if r in stored) for group in groups if stored):
        resized = stored[ref].resized_to(ref.shape, ref.tensor.dtype)
        comparable = _is_comparable(ref, resized)
        view.identical &= comparable and resized is stored[ref]
        if comparable and ref.local.numel():
            pairs.append((ref, resized))
    with contextlib.suppress(FixkitError):
        view.samples = [_sample(ref, tensor) for ref, tensor in pairs]
        # Training may have changed only a few values, such as the embeddings of new tokens.
        view.identical = (
            view.identical
            and all(sample.equal for sample in view.samples)
            and all(_equal(*block) for pair in pairs for block in _blocks(*pair, BLOCK))
        )
    return view


def _is_comparable(ref: TensorRef, stored: LazyTensor) -> bool:
    floats = ref.tensor.is_floating_point() and stored.dtype.is_floating_point
    return floats and ref.loadable and ref.shape == stored.shape


def _blocks(ref: TensorRef, stored: LazyTensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield this rank's values and the source's, about ``size`` at a time, flat and on the CPU."""
    local, region = ref.local, ref.region
    flat = region.start is not None or (
        region.is_contiguous_in(stored.shape) and local.is_contiguous()
    )
    values = local.view(-1) if flat else local
    step = max(1, size // values[0].numel())
    for first in range(0, len(values), step):
        ours = values[first : first + step].cpu()
        if flat:
            piece = dataclasses.replace(region, start=(region.start or 0) + first)
        else:
            piece = ShardRegion((region.box[0][first : first + step], *region.box[1:]))
        theirs = torch.empty(ours.shape, dtype=stored.dtype, device="cpu")
        yield ours.flatten(), stored.read_region(piece, theirs).flatten()


def _sample(ref: TensorRef, stored: LazyTensor) -> _Sample:
    ours, theirs = (values[:_SAMPLE] for values in next(_blocks(ref, stored, _SAMPLE)))
    size, correlation = _correlation(ours.double(), theirs.double())
    equal = _equal(ours, theirs)
    return _Sample(
        ref.name, ref.region, ref.is_matrix, size, correlation, equal, _hash(ours), _hash(theirs)
    )


def _correlation(ours: Tensor, theirs: Tensor) -> tuple[int, float]:
    """Return how many values can tell anything, and Pearson's correlation over those."""
    telling = (ours != 0) | (theirs != 0)  # Zeros that both have by design, as for padding_idx.
    ours, theirs = ours[telling], theirs[telling]
    if not (theirs != theirs[:1]).any():
        return 0, 0.0
    ours, theirs = ours - ours.mean(), theirs - theirs.mean()
    correlation = float((ours @ theirs / (ours.norm() * theirs.norm())).nan_to_num(0, 0, 0))
    if _evidence(len(ours), correlation) > _CERTAIN and _may_be_the_start(ours, theirs):
        return 0, 0.0
    return len(ours), correlation


def _may_be_the_start(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the source looks trained from these values, as from a build with the same seed.

    Training adds to what it starts from, so the start is smaller, and far from the end.
    """
    norm = theirs.norm()
    return bool(ours.norm() < 0.85 * norm and (ours - theirs).norm() > 0.5 * norm)


def _equal(ours: Tensor, theirs: Tensor) -> bool:
    """Whether ``ours`` is ``theirs``, or is that after a cast."""
    dtypes = dict.fromkeys((ours.dtype, torch.float32, torch.bfloat16, torch.float16))
    return any(torch.equal(ours.double(), theirs.to(dtype).double()) for dtype in dtypes)


def _hash(values: Tensor) -> int:
    return hash(tuple(values.bfloat16().view(torch.int16).tolist()))


def _merge_shards(samples: Sequence[_Sample]) -> list[tuple[int, float]]:
    """Return each matrix's sample size and correlation over all ranks. Replicas count once."""
    pieces: dict[str, dict[ShardRegion, _Sample]] = {}
    for sample in samples:
        if sample.is_matrix and sample.size > 2:  # Any two values lie on a line.
            pieces.setdefault(sample.name, {}).setdefault(sample.region, sample)
    merged = []
    for matrix in pieces.values():
        size = sum(sample.size for sample in matrix.values())
        merged.append((size, sum(s.size * s.correlation for s in matrix.values()) / size))
    return merged


def _evidence(size: int, correlation: float) -> float:
    """Return ``e`` such that random values reach this correlation with probability below exp(-e).

    The bound on that probability is (1 - r²)^((n - 2) / 2), which holds for few values too.
    """
    return -(size - 2) / 2 * math.log(max(1 - max(correlation, 0.0) ** 2, 1e-30))


def _is_related(sample: _Sample) -> bool:
    return sample.equal or _evidence(sample.size, sample.correlation) > _CERTAIN


def _most_are_correlated(matrices: Sequence[tuple[int, float]]) -> bool:
    """Whether at least half of the matrices are correlated beyond chance.

    Fewer will not do: every build of a model has the same sinusoidal table, for example. The more
    matrices agree, the less evidence each needs.
    """
    ranked = sorted((_evidence(*matrix) for matrix in matrices), reverse=True)
    return any(
        2 * count >= len(ranked) and evidence > max(_CERTAIN / count, _LIKELY)
        for count, evidence in enumerate(ranked, 1)
    )
