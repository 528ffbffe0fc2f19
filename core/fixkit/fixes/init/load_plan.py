"""Decides where each tensor of a model gets its values, and finds every fault before any write."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from fixkit.common import key_matching
from fixkit.common.checkpoint import Source, open_source
from fixkit.common.conversion import converted
from fixkit.common.lazy_tensor import LazyTensor
from fixkit.common.modules import is_trainable, unwrapped_name, wrapped_module
from fixkit.common.text import listed, plural
from fixkit.errors import FixkitError
from fixkit.fixes.init import buffers, lora, rules, state, tied_weights
from fixkit.fixes.init.replica import Replica
from fixkit.fixes.init.tensor_refs import Submodule, TensorRef, by_tensor, tensor_refs
from fixkit.report.finding import Finding, Status

Group = list[TensorRef]


@dataclass
class LoadPlan:
    """What a load will write. A group is all the names of one tensor.

    Attributes:
        loads: Each group that comes from the source, and its tensor there.
        computed: Each group that the model's own code made, and its values.
        findings: What the user should know, once it is done.
        unexpected: The keys of the source that have no place in the model.
    """

    loads: list[tuple[Group, LazyTensor]] = field(default_factory=list)
    computed: list[tuple[Group, torch.Tensor]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def report(self, status: Status, seen: str, done: str, topic: str) -> None:
        """Add a finding about ``init.weights``."""
        self.findings.append(Finding("init", status, seen, done, "init.weights", topic))


def open_for(part: Submodule, source: Source) -> dict[str, LazyTensor]:
    """Return the tensors of ``source``, renamed and fused as the model's library would."""
    stored = open_source(source)
    try:
        from fixkit.plugins import find_plugins
    except ImportError:  # This fix has been lifted out of fixkit.
        return stored
    return converted(stored, part.module, find_plugins()[0].hook.fixkit_convert_weights)


def make_plan(
    part: Submodule,
    source: Mapping[str, LazyTensor],
    origin: str,
    initialize: Sequence[str],
    early: bool = False,
) -> LoadPlan:
    """Plan the load of ``source`` into ``part``, or raise ``FixkitError``. Changes nothing.

    An ``early`` plan is a check before sharding. It leaves out what needs every value read, and
    the buffers, which the framework's initialiser may yet set.
    """
    refs = part.refs()
    try:
        return _Planner(part, source, origin, initialize, early).plan(refs)
    except FixkitError as error:
        if not (frozen := frozen_children(part, refs)):
            raise
        rest = [ref for ref in refs if part.child_of(ref.name) not in frozen]
        try:
            plan = _Planner(part, source, origin, initialize, early).plan(rest)
        except FixkitError:
            raise error from error.__cause__
        if plan.unexpected:  # The source is more likely the frozen part's.
            raise
    seen = f"{origin} fits the model without its frozen {listed(frozen)}."
    done = "That keeps its own weights. Check them, and name the part to load in init.module."
    plan.report("warning", seen, done, f"frozen: {listed(frozen)}")
    return plan


def frozen_children(part: Submodule, refs: Sequence[TensorRef]) -> list[str]:
    """Return the children that may be a teacher: they have values, and only others are trained."""
    if not is_trainable(part.module):
        return []
    empty = {part.child_of(ref.name) for ref in refs if ref.persistent and state.lacks_values(ref)}
    return [
        part.prefix + name
        for name, child in wrapped_module(part.module).named_children()
        if part.prefix + name not in empty and not is_trainable(child)
        if any(child.children()) and next(child.parameters(), None) is not None
    ]


class _Planner:
    """Makes one plan."""

    def __init__(
        self,
        part: Submodule,
        source: Mapping[str, LazyTensor],
        origin: str,
        initialize: Sequence[str],
        early: bool,
    ) -> None:
        self._part, self._source, self._origin = part, source, origin
        self._initialize, self._early = initialize, early
        self._replica = Replica(part.root)
        self._plan = LoadPlan()
        self._stored: dict[str, LazyTensor] = {}  # By the name of the model's tensor.

    def plan(self, refs: Sequence[TensorRef]) -> LoadPlan:
        plan, origin, model = self._plan, self._origin, self._part.module
        base_names = lora.base_names(self._part, refs, self._source, self._early)
        refs = [ref for ref in refs if ref.name in base_names]
        self._match_keys(refs, base_names)
        missing = self._plan_loads(refs, base_names)
        if not plan.loads:
            raise FixkitError(
                f"No key of {origin} ({listed(self._source)}) matches a tensor of the model "
                f"({listed(ref.name for ref in refs)}). Check that it is this model's checkpoint."
            )
        if missing:
            self._check_missing(missing)
            self._plan_initializers(missing)
        if not self._early:
            self._plan_buffers(refs)
        if lora.has_adapters(model) and any(name != base for name, base in base_names.items()):
            seen = f"The model has adapters, and {origin} is a base model's."
            done = "Loaded the base weights, and left the adapters as they are."
            plan.report("fixed", seen, done, f"adapters: {origin}")
        else:
            self._report_lost_ties()
        if keys := plan.unexpected:
            seen = f"The model has no place for {plural(len(keys), 'tensor')} of {origin}"
            done = "They were left out. Check that the model is built as the saved one was."
            topic = f"unexpected keys: {listed(keys)}"
            plan.report("warning", f"{seen}: {listed(keys)}.", done, topic)
        return plan

    def _match_keys(self, refs: Sequence[TensorRef], base_names: Mapping[str, str]) -> None:
        """Find each tensor in the source, and check that it fits."""
        names = dict.fromkeys(base_names.values())
        keys = key_matching.match_keys(self._source, names, self._origin, self._part.prefix)
        for ref in refs:
            if (key := keys.get(base_names[ref.name])) is not None:
                stored = self._source[key]
                # The tokenizer fix may have resized it while the model waited on the meta device.
                fitted = state.record(ref).first_shape == stored.shape
                self._stored[ref.name] = (
                    stored.resized_to(ref.shape, ref.tensor.dtype) if fitted else stored
                )
        pairs = [(r, self._stored[r.name]) for r in refs if r.persistent and r.name in self._stored]
        _check_dtypes(pairs, self._origin)
        _check_shapes(pairs, self._origin)
        if not self._early:
            _check_fp16_range(pairs, self._origin)
        used = {*keys.values(), *self._keys_of_other_parts(keys)}
        ignored = getattr(self._part.module, "_keys_to_ignore_on_load_unexpected", None) or ()
        self._plan.unexpected = [
            key
            for key in self._source
            if key not in used and not key_matching.is_obsolete(key, ignored)
        ]

    def _keys_of_other_parts(self, keys: Mapping[str, str]) -> Iterable[str]:
        """Return the keys for the rest of the root, if the source is the whole model's."""
        part = self._part
        if not part.prefix or not all(part.prefix in unwrapped_name(k) for k in keys.values()):
            return ()
        names = [ref.name for ref in tensor_refs(part.root)]
        try:
            return key_matching.match_keys(self._source, names, self._origin).values()
        except FixkitError:  # Ambiguous, which is no reason to refuse the part that fits.
            return ()

    def _plan_loads(self, refs: Sequence[TensorRef], base_names: Mapping[str, str]) -> list[Group]:
        """Plan the persistent tensors that the source has, with their ties. Return the others."""
        plan = self._plan
        with_adapters = {lora.base_name(name): name for name in base_names}
        declared = [[with_adapters.get(n, n) for n in names] for names in self._replica.ties()]
        missing, retied = [], []
        for tie_group in tied_weights.tie_groups(refs, [*declared, *state.known_ties(refs)]):
            for group, stored in self._split(tie_group):
                if stored is None:
                    missing.append(group)
                else:
                    plan.loads.append((group, stored))
                if len(by_tensor(group)) > 1:
                    retied.append(tied_weights.tie_name(group))
        plan.findings += tied_weights.retied(retied, "rescued", "init.weights")
        # PEFT's copy of a tied head has no key, as the head has none.
        loaded = {ref.name: stored for group, stored in plan.loads for ref in group}
        copies = [(group, loaded.get(lora.original_name(group[0].name))) for group in missing]
        plan.loads += [(group, stored) for group, stored in copies if stored is not None]
        return [group for group, stored in copies if stored is None]

    def _split(self, tie_group: Group) -> list[tuple[Group, LazyTensor | None]]:
        """Split a tie group into the tensors that it will be, each with its source tensor."""

        def stored(group: Group) -> list[LazyTensor]:
            return [self._stored[ref.name] for ref in group if ref.name in self._stored]

        first = next(iter(stored(tie_group)), None)
        same = _all_equal(stored(tie_group))
        if same and tied_weights.can_tie(tie_group):
            return [(tie_group, first)]
        for group in by_tensor(tie_group):
            if not same and not _all_equal(stored(group)):
                raise FixkitError(
                    f"The model ties {listed(ref.name for ref in group)}, but {self._origin} has "
                    "different values for them. Build the model untied "
                    "(tie_word_embeddings=False), or drop one."
                )
        self._plan.findings.append(tied_weights.left_untied(tie_group, same, "init.weights"))
        return [(group, next(iter(stored(group)), first)) for group in by_tensor(tie_group)]

    def _check_missing(self, missing: Sequence[Group]) -> None:
        """Raise ``FixkitError`` unless the source may lack these tensors."""
        part, origin, unexpected = self._part, self._origin, self._plan.unexpected
        # An adapter must start as a no-op, which the initialisers of its layers know nothing of.
        if lora.has_adapters(part.module):
            raise FixkitError(
                f"The model has adapters, and {origin} lacks {listed(g[0].name for g in missing)}. "
                "Load the weights before adding adapters."
            )
        refused = [group[0].name for group in missing if not any(map(self._may_be_missing, group))]
        if not refused:
            return
        problem = f"{plural(len(refused), 'tensor')} of the model cannot be found in {origin}"
        reached = {part.child_of(ref.name) for group, _ in self._plan.loads for ref in group}
        others = set(map(part.child_of, refused))
        if len(refused) > 2 and len(reached) == 1 and not unexpected and not others & reached:
            raise FixkitError(
                f"{problem}, which has nothing for {listed(sorted(others))}: {listed(refused)}. "
                "If that is a teacher, give it its own weights first, and freeze it with "
                f"requires_grad_(False) or set `init.module: {min(reached)}`. Tensors that are new "
                "can be named in `initialize`."
            )
        layout = (
            f" It has {listed(unexpected)}, which the model has no place for. If those are the "
            "same weights in another layout, load them with the library that saved them."
        )
        raise FixkitError(
            f"{problem}: {listed(refused)}.{layout if unexpected else ''} Tensors that are new, "
            "such as a task head, can be named in `initialize`. One that is tied to another needs "
            "the tie made before loading."
        )

    def _may_be_missing(self, ref: TensorRef) -> bool:
        optional = getattr(self._part.module, "_keys_to_ignore_on_load_missing", None) or ()
        relative = ref.name.removeprefix(self._part.prefix)
        if ref.kind == "buffer" and any(re.search(pattern, relative) for pattern in optional):
            return True
        return any(fnmatchcase(n, p) for n in (ref.name, relative) for p in self._initialize)

    def _plan_initializers(self, missing: Sequence[Group]) -> None:
        made = [(group, self._replica.initial_values(group[0])) for group in missing]
        if skipped := [group[0].name for group, values in made if values is None]:
            raise FixkitError(
                f"{listed(skipped)} cannot be found in {self._origin}, and no initialiser sets all "
                "the values. Give the module a reset_parameters() that does, or add them to the "
                "source."
            )
        self._plan.computed += [(group, values) for group, values in made if values is not None]
        seen = f"{listed(group[0].name for group in missing)} had no values in {self._origin}."
        done = "Set them with their module's initialiser."
        self._plan.findings.append(Finding("init", "fixed", seen, done, "init.initialize"))

    def _plan_buffers(self, refs: Sequence[TensorRef]) -> None:
        plan = self._plan
        # to_empty() skips no parameter, so a real buffer beside a meta one was really computed.
        trusted = any(ref.kind == "parameter" and ref.tensor.is_meta for ref in refs)
        recomputed: list[str] = []
        on_meta: list[str] = []
        unknown: list[str] = []
        own: list[str] = []
        for group in by_tensor(refs):
            ref = group[0]
            is_set = not ref.tensor.is_meta and (trusted or _survived_framework(ref))
            if is_set or any(alias.persistent for alias in group):
                continue
            stored = self._stored.get(ref.name)
            if (values := self._replica.buffer_values(ref)) is not None:
                comparable = ref.is_plain and not ref.tensor.is_meta
                # Where to_empty() is watched, what it did not empty is the script's own.
                if comparable and rules.is_patched() and not _was_emptied(ref):
                    own += [] if buffers.is_close(ref.tensor, values) else [ref.name]
                elif not (comparable and torch.equal(ref.tensor.cpu(), values)):
                    plan.computed.append((group, values))
                    recomputed.append(ref.name)
            elif stored is not None and stored.shape == ref.shape:
                plan.loads.append((group, stored))
            elif ref.tensor.is_meta:
                on_meta.append(ref.name)
            elif _was_emptied(ref) or not rules.is_patched():
                unknown.append(ref.name)
        if on_meta:
            raise FixkitError(
                f"{listed(on_meta)} is on the meta device, no checkpoint holds it, and it could "
                f"not be computed again. {buffers.REMEDY}"
            )
        plan.findings += buffers.recomputed(recomputed, "init.weights")
        plan.findings += buffers.unknown(unknown, "init.weights") + buffers.differ(own)

    def _report_lost_ties(self) -> None:
        sharing: dict[object, list[str]] = {}
        for group, stored in self._plan.loads:
            if group[0].kind == "parameter":
                sharing.setdefault(stored.identity, []).append(group[0].name)
        reported = " ".join(f.seen for f in self._plan.findings if f.status == "warning")
        lost = listed(" = ".join(n) for n in sharing.values() if n[1:] and n[0] not in reported)
        if lost:
            seen = f"Weights that are tied in {self._origin} are separate in the model: {lost}."
            done = "Each got a copy. If to_empty() broke the tie, give the model a tie_weights()."
            self._plan.report("warning", seen, done, f"tie lost: {lost}")


def _was_emptied(ref: TensorRef) -> bool:
    stamp = state.untouched_stamp(ref)
    from_meta = state.is_emptied(ref) or state.state_of(ref) is state.TensorState.META
    return from_meta or (stamp is not None and not stamp.filled)


def _survived_framework(ref: TensorRef) -> bool:
    """Whether a buffer is known to have kept its values, or got them, in the framework's init."""
    record = state.record(ref)
    has_sentinel = state.is_emptied(ref) and ref.tensor.is_floating_point()
    return record.preserve or (has_sentinel and not state.is_unwritten(ref))


def _all_equal(tensors: Sequence[LazyTensor]) -> bool:
    others = [tensor for tensor in tensors if tensor.identity != tensors[0].identity]
    return all(
        torch.equal(ours, theirs.to(ours.dtype))
        for other in others
        for ours, theirs in zip(tensors[0].blocks(), other.blocks(), strict=True)
    )


def _check_dtypes(pairs: Sequence[tuple[TensorRef, LazyTensor]], origin: str) -> None:
    for ref, stored in pairs:
        old, new = stored.dtype, ref.tensor.dtype
        quantised = ref.kind == "parameter" and (
            min(old.itemsize, new.itemsize) == 1 or old.is_floating_point != new.is_floating_point
        )
        if old != new and (quantised or old.is_complex != new.is_complex):
            raise FixkitError(
                f"{stored.key} is {old} in {origin} and {new} in the model. One of them is "
                "quantised, so a cast would give wrong weights. Use the quantiser's own loader."
            )


def _check_shapes(pairs: Sequence[tuple[TensorRef, LazyTensor]], origin: str) -> None:
    if wrong := [
        f"{ref.name} ({list(stored.shape)} saved, {list(ref.shape)} in the model)"
        for ref, stored in pairs
        if stored.shape != ref.shape
    ]:
        raise FixkitError(
            f"Shapes in {origin} do not fit the model: {listed(wrong)}. Build the model from the "
            "checkpoint's config, and resize embeddings only after loading."
        )


def _check_fp16_range(pairs: Sequence[tuple[TensorRef, LazyTensor]], origin: str) -> None:
    for ref, stored in pairs:
        narrows = ref.tensor.dtype == torch.float16 and stored.dtype != torch.float16
        if not (narrows and ref.kind == "parameter" and ref.local.numel()):
            continue
        values = torch.empty(ref.local.shape, dtype=stored.dtype, device="cpu")
        stored.read_region(ref.region, values)
        if any(end.isfinite() and end.half().isinf() for end in torch.aminmax(values)):
            raise FixkitError(
                f"{stored.key} in {origin} has values beyond 65,504, which float16 cannot hold. "
                "Build the model in bfloat16 or float32."
            )
