"""The one rule for whether ``init.weights`` replaces the values that a model has.

``init.weights`` is loaded into every new model, once. It never replaces what may be its own result:
after the process has loaded the source, a later model keeps its values if they derive from the
source or, once a model has been trained from it, if this one is not going to be trained.
``init.overwrite`` settles it either way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fixkit.common import key_matching
from fixkit.common.checkpoint import Source, model_tensors, source_name
from fixkit.common.distributed import Groups, all_gather, raise_on_all_ranks
from fixkit.common.modules import has_shards, is_trainable, wrapped_module
from fixkit.common.tensors import is_plain
from fixkit.errors import FixkitError
from fixkit.fixes.init import shards, state
from fixkit.fixes.init.compare import Comparison, Relation, compare, parameter_keys
from fixkit.fixes.init.load import load_into, with_effect
from fixkit.fixes.init.load_plan import open_for
from fixkit.fixes.init.tensor_refs import Submodule, tensor_refs
from fixkit.report.finding import Effect, Finding

if TYPE_CHECKING:
    from fixkit.run import Run

_TOPIC = "weights left"


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What is known about a new model and the source. It is the same on every rank.

    Attributes:
        has_any_values: Whether a load would replace the values of any parameter.
        has_all_values: Whether the model could do without the load.
        source_loaded: Whether this process has loaded the source before.
        source_trained: Whether a model has been trained from it, or may have been.
        disposable: Whether the values are the source's own, or those that an earlier load replaced.
        derived: Whether the values derive from the source's, and a load would lose something.
        will_train: Whether the model is going to be trained, or resumed from a checkpoint.
    """

    has_any_values: bool
    has_all_values: bool
    source_loaded: bool
    source_trained: bool
    disposable: bool
    derived: bool
    will_train: bool


def should_load(overwrite: bool | None, model: Situation) -> bool:
    """Whether a new model gets ``init.weights``, given the value of ``init.overwrite``."""
    if not model.has_any_values:
        return True
    if overwrite is not None:
        return overwrite
    if not model.has_all_values or not model.source_loaded or model.disposable:
        return True
    return not model.derived and (model.will_train or not model.source_trained)


@dataclass
class _History:
    """What this process has done with one source.

    Attributes:
        replaced: The fingerprints of the values that its loads replaced. Empty until the first.
        trained: Whether a trainer has trained a model from it.
    """

    replaced: set[int] = field(default_factory=set)
    trained: bool = False


_file_histories: dict[str, _History] = {}
_state_dict_histories = WeakIdKeyDictionary()


def _history_of(source: Source) -> _History:
    if not isinstance(source, Mapping):
        return _file_histories.setdefault(source_name(source), _History())
    # A dict takes no weak reference, and its id is used again, so its first tensor stands for it.
    first = next(iter(model_tensors(source).values()), None)
    return _History() if first is None else _state_dict_histories.setdefault(first, _History())


def part_to_load(run: Run, last_call: bool = False) -> Submodule | None:
    """Return what ``init.weights`` is for, or None if there is nothing to load at this call.

    Raises:
        FixkitError: ``init.module`` names no submodule, and none is still to be built.
    """
    model, settings = run.model, run.config.init
    if settings.weights is None:
        return None
    if settings.module is None:
        return Submodule.whole(model)
    try:
        return Submodule.named(model, settings.module)
    except FixkitError:
        wrapped_since = any(r.selected_as == settings.module for r in state.module_records(model))
        unbuilt = _awaits_student(run) or next(model.parameters(), None) is None
        if wrapped_since or (unbuilt and not last_call):
            return None
        if _history_of(settings.source).replaced and not _will_train(run):  # So it is no typo.
            seen = f"This model has no {settings.module}, and is not being trained."
            done = "Kept its weights, as a teacher's or a result's."
            run.report.add(Finding("init", "warning", seen, done, "init.module", _TOPIC))
            return None
        raise


def load_once(run: Run, part: Submodule, groups: Groups | None, just_materialized: bool) -> None:
    """Apply the rule to ``part`` if it is new, or else to the new models inside it.

    Args:
        run: The run.
        part: What ``part_to_load`` returned.
        groups: The ranks that are known to be making this call, or None for the model's own.
        just_materialized: Whether the framework has materialized the model since the last call.
    """
    if _awaits_student(run):
        return
    settings = run.config.init
    origin = source_name(settings.source)
    groups = shards.process_groups(part.root) if groups is None else groups
    records = state.module_records(part.module)
    earlier = {record.source for record in records if record.source}
    # One that kept its values is still loaded if the user then asks for it.
    if not earlier or (settings.overwrite and not any(record.loaded for record in records)):
        _decide(run, part, groups, just_materialized)
    elif not _decide_for_added(run, part, groups, just_materialized) and origin not in earlier:
        seen = f"The model was already loaded from {min(earlier)}, and may have been trained since."
        done = f"Did not load {origin}. Call fixkit.load_weights to overwrite the weights."
        run.report.add(Finding("init", "warning", seen, done, "init.weights", f"source: {origin}"))
    state.module_record(part.module).selected_as = settings.module
    if run.training:
        _history_of(settings.source).trained = True


def kept_on_request(run: Run) -> list[Finding]:
    """Return the finding for a model that ``init.overwrite: false`` has left as it was."""
    settings, records = run.config.init, state.module_records(run.model)
    kept = any(r.source for r in records) and not any(r.loaded for r in records)
    if not kept or settings.weights is None or settings.overwrite is not False:
        return []
    seen = "The model has values, and init.overwrite is false."
    done = f"Kept them, and did not load {source_name(settings.source)}."
    return [Finding("init", "not_needed", seen, done, "init.overwrite", _TOPIC)]


def _awaits_student(run: Run) -> bool:
    """Whether there may be only the teacher so far. The adapter then calls again."""
    return run.materializes and not is_trainable(run.model)


def _decide(run: Run, part: Submodule, groups: Groups, just_materialized: bool) -> None:
    """Load a new model or keep its values, and report which."""
    settings = run.config.init
    origin, history = source_name(settings.source), _history_of(settings.source)
    comparison = compare(part, settings.source, groups, history.replaced)
    situation = _situation(run, comparison, history, groups)
    if not should_load(settings.overwrite, situation):
        if settings.overwrite is None:
            run.report.add(_kept(run, origin, situation))
        # One that was kept only because it is not being trained is looked at again if it is.
        if settings.overwrite is False or situation.derived:
            _set_source(part.module, origin)
        return

    effect: Effect = "changed_result" if situation.has_all_values else "rescued"
    if not run.policy.allows(effect):
        if comparison.relation is not Relation.SAME:
            run.report.add(not_loaded(run, effect))
        return

    copies = list(_copies_among_companions(run, part))
    _load(run, part, groups, just_materialized, effect)
    for copy in copies:
        _load(run, copy, [], False, effect)
    history.replaced.add(comparison.fingerprint)
    doubt = _doubt(origin, situation, comparison) if settings.overwrite is None else None
    if doubt is None or (run.resuming and not situation.derived):
        run.report.add(Finding("init", "not_needed", "The model has its weights.", topic=_TOPIC))
    else:
        done = "It was overwritten. To keep a trained model's values, set `init.overwrite: false`."
        run.report.add(Finding("init", "warning", doubt, done, "init.overwrite", _TOPIC))
    if copies:
        seen, done = "Another model of the run was a copy of this one.", "It got the weights too."
        finding = Finding("init", "warning", seen, done, "init.weights", f"copy: {origin}")
        if not (doubt and comparison.relation is Relation.DERIVED):  # Else it may be a teacher.
            finding = replace(finding, status="fixed", effect=effect)
        run.report.add(finding)


def not_loaded(run: Run, effect: Effect) -> Finding:
    """Return the warning for ``init.weights`` in a mode that does not allow this effect."""
    origin = source_name(run.config.init.source)
    seen = f"init.weights names {origin}, which was not loaded."
    load = Finding("init", "fixed", seen, "", "init.weights", _TOPIC, effect)
    return run.policy.decide(load, "load it")


def _will_train(run: Run) -> bool:
    """Only its mode and ``requires_grad`` can tell of a module that no trainer has."""
    if run.training is None:
        return run.model.training and is_trainable(run.model)
    return run.training


def _situation(run: Run, comparison: Comparison, history: _History, groups: Groups) -> Situation:
    is_source = comparison.relation is Relation.SAME
    # Where only a new head was trained, everything that the source has is still the same.
    has_new_head = is_source and bool(run.config.init.initialize)
    # One rank may have loaded or evaluated a model alone.
    facts = all_gather(groups, (bool(history.replaced), history.trained, _will_train(run))).values()
    loaded, trained, will_train = map(any, zip(*facts, strict=True))
    return Situation(
        has_any_values=comparison.has_any_values,
        has_all_values=comparison.has_all_values,
        source_loaded=loaded,
        source_trained=trained or (run.training is None and loaded),  # A bare loop is not seen.
        disposable=not has_new_head if is_source else comparison.seen_before,
        derived=comparison.relation is Relation.DERIVED or has_new_head,
        will_train=will_train or run.resuming,
    )


def _kept(run: Run, origin: str, model: Situation) -> Finding:
    remedy = "To load it all the same, set `init.overwrite: true`."
    if model.derived:
        seen = f"{origin} was loaded before, and this model's weights derive from it."
        done = f"Kept them, as they may be a trained result. {remedy}"
    elif run.training is None:
        seen = f"{origin} went into another model, and this one is frozen or in eval mode."
        done = f"Kept its weights. If it is to be trained, call train() before apply. {remedy}"
    else:
        seen = f"{origin} went into another model, and this one is not being trained."
        done = f"Kept its weights, as a teacher's or a result's, until it is trained. {remedy}"
    return Finding("init", "warning", seen, done, "init.overwrite", _TOPIC)


def _doubt(origin: str, model: Situation, comparison: Comparison) -> str | None:
    """Say why the values that were overwritten may have been a trained result, if they may."""
    if comparison.relation is Relation.DERIVED:
        return f"The model's weights were related to {origin}: one was trained from the other."
    untested = comparison.relation is Relation.UNKNOWN and model.has_all_values
    if untested and model.source_trained and not model.disposable:
        return f"{origin} was loaded before, and this model may be its result."
    return None


def _load(
    run: Run, part: Submodule, groups: Groups, just_materialized: bool, effect: Effect
) -> None:
    weights, initialize = run.config.init.source, run.config.init.initialize
    findings: list[Finding] = []
    if just_materialized and not has_shards(part.root):
        # The framework shards after it has read a checkpoint on rank 0, and sends from there.
        on_meta = any(parameter.is_meta for parameter in part.module.parameters())
        first_on_meta = next(iter(all_gather(groups, on_meta).values()))
        with raise_on_all_ranks(groups):
            if first_on_meta or not on_meta:
                findings = load_into(part, weights, initialize, [])
    else:
        findings = load_into(part, weights, initialize, groups)
    state.add_findings(part.module, with_effect(findings, effect))
    _set_source(part.module, source_name(weights))
    for record in state.module_records(part.module):
        record.loaded = record.repaired = True


def _set_source(model: nn.Module, origin: str) -> None:
    for module in model.modules():
        state.module_record(module).source = origin


def _copies_among_companions(run: Run, part: Submodule) -> Iterator[Submodule]:
    """Yield the reference models that were copied before the load, and need the weights too."""
    for _, other in run.companions:
        if _is_copy(other, part.module):
            yield Submodule.whole(other)
        elif part.prefix and _is_copy(other, part.root):
            yield Submodule.named(other, part.prefix[:-1])


def _is_copy(other: nn.Module, model: nn.Module) -> bool:
    ours, theirs = dict(model.named_parameters()), dict(other.named_parameters())
    return ours.keys() == theirs.keys() and all(
        is_plain(a)
        and is_plain(b)
        and (a.shape, a.is_meta) == (b.shape, b.is_meta)
        # Uninitialized memory can hold NaN.
        and (a.is_meta or a.detach().allclose(b.detach().to(a), rtol=0, atol=0, equal_nan=True))
        for a, b in ((ours[name], theirs[name]) for name in ours)
    )


def _decide_for_added(run: Run, part: Submodule, groups: Groups, just_materialized: bool) -> bool:
    """Deal with the submodules that were added since the load. Return whether one was a new model.

    A second student beside the first one's teacher is. An average of the weights is not.
    """
    weights, found = run.config.init.source, False
    for name, added in _added_models(part, weights, groups).items():
        own = set(added.module.parameters())
        alone = not any(p.requires_grad and p not in own for p in part.module.parameters())
        empty = any(state.lacks_values(ref) for ref in added.refs() if ref.kind == "parameter")
        if any(all_gather(groups, alone or empty).values()):
            _decide(run, added, groups, just_materialized)
            found = True
            continue
        _set_source(added.module, source_name(weights))
        if compare(added, weights, groups).relation not in (Relation.SAME, Relation.DERIVED):
            seen = f"{name} joined the model after init.weights was loaded, and has other values."
            done = "Kept them. If it is meant to have the weights, call fixkit.load_weights on it."
            finding = Finding("init", "warning", seen, done, "init.weights", f"added: {name}")
            state.add_findings(added.module, [finding])
    return found


def _added_models(part: Submodule, source: Source, groups: Groups) -> dict[str, Submodule]:
    """Return, by name, the new trainable submodules that most keys of ``source`` fit."""
    old = {
        ref.module
        for ref in part.refs()
        if ref.kind == "parameter" and state.module_record(ref.module).source
    }
    added = {
        name: Submodule.whole(module)
        for name, module in _subtrees_without(old, part.module, part.prefix[:-1])
        if _may_be_a_model(module)
    }
    if not added:  # As at almost every call, which then reads and sends nothing.
        return {}
    with raise_on_all_ranks(groups):
        return {name: new for name, new in added.items() if _most_keys_fit(new, source)}


def _most_keys_fit(part: Submodule, source: Source) -> bool:
    keys = [key for key in open_for(part, source) if not key_matching.is_obsolete(key)]
    return 2 * len(parameter_keys(part, keys)) > len(keys)


def _subtrees_without(
    old: Collection[nn.Module], module: nn.Module, name: str
) -> Iterator[tuple[str, nn.Module]]:
    if not any(inner in old for inner in module.modules()):
        yield name, module
        return
    for label, child in wrapped_module(module).named_children():
        yield from _subtrees_without(old, child, f"{name}.{label}".lstrip("."))


def _may_be_a_model(module: nn.Module) -> bool:
    """A new head, or half of an adapter, has only one matrix."""
    matrices = sum(ref.is_matrix for ref in tensor_refs(module))
    supported = Submodule.whole(module).unsupported_reason() is None
    return matrices > 1 and is_trainable(module) and supported
