"""Pairs the keys of a source with the names of a model's tensors."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from fixkit.common.modules import unwrapped_name
from fixkit.common.text import listed
from fixkit.errors import FixkitError

# Two spellings of one name, on either side.
_SPELLINGS = (
    (re.compile(r"(?<=\.)gamma$"), "weight"),
    (re.compile(r"(?<=\.)beta$"), "bias"),
    (re.compile(r"(?<=\.)weight_g$"), "parametrizations.weight.original0"),
    (re.compile(r"(?<=\.)weight_v$"), "parametrizations.weight.original1"),
    (re.compile(r"(?<![^.])embed_out(?=\.weight$)"), "lm_head"),
)

# Constants that older releases of transformers saved, and that models now compute.
_OBSOLETE = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")


def match_keys(
    keys: Collection[str], names: Collection[str], origin: str, prefix: str = ""
) -> dict[str, str]:
    """Return the key for each name that has one.

    Args:
        keys: The source's keys.
        names: The names of the model's tensors.
        origin: What an error calls the source.
        prefix: The submodule that all the names are in. The keys may have it or lack it.
    """
    relative = {name.removeprefix(prefix): name for name in names}
    # A checkpoint of the whole model may fit under several prefixes. The submodule's own wins.
    inside = {f".{unwrapped_name(key)}".partition(f".{prefix}")[2]: key for key in keys if prefix}
    matched = {name: inside[key] for name, key in _match(inside, relative, origin).items()}
    try:
        matched = max(matched, _match(keys, relative, origin), key=len)
    except FixkitError:
        if not matched:
            raise
    return {relative[name]: key for name, key in matched.items()}


def is_obsolete(key: str, ignored: Iterable[str] = ()) -> bool:
    """Whether ``key`` is an old constant, or matches a pattern that the model says to ignore."""
    return any(re.search(pattern, key) for pattern in (_OBSOLETE.pattern, *ignored))


def _match(keys: Iterable[str], names: Iterable[str], origin: str) -> dict[str, str]:
    """Drop one prefix from the keys and one from the names: the pair that matches the most."""
    key_of, name_of = _by_canonical_name(keys), _by_canonical_name(names)
    heads_of = defaultdict(list)
    for name in name_of:
        for head, tail in _splits(name):
            heads_of[tail].append(head)
    options: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key in key_of:
        for dropped, tail in _splits(key):
            for head in heads_of.get(tail, ()):
                options[dropped, head][head + tail] = key
    if not options:
        return {}

    most = max(map(len, options.values()))
    best = sorted((o for o in options if len(options[o]) == most), key=lambda o: len("".join(o)))
    dropped, head = best[0]
    pairs = options[dropped, head]
    ambiguous = [o[0] for o in best if options[o] != pairs and options[o].keys() == pairs.keys()]
    if dropped and ambiguous:
        raise FixkitError(
            f"The model fits {origin} equally well under the prefixes "
            f"{listed(map(repr, [dropped, *ambiguous]))}. Pass a state dict with only one of them."
        )

    # A head saved beside a base model that lacks its prefix.
    used = set(pairs.values())
    for key in key_of:
        for start, tail in _splits(key):
            unpaired = key not in used and tail in name_of and tail not in pairs
            if unpaired and dropped.startswith(start):
                pairs[tail] = key
                used.add(key)
    return {name_of[name]: key_of[key] for name, key in pairs.items()}


def _by_canonical_name(names: Iterable[str]) -> dict[str, str]:
    """Map each name, without wrappers and in its usual spelling, to the name as given."""
    unwrapped = {unwrapped_name(name): name for name in names}
    canonical = {}
    for name, given in unwrapped.items():
        usual = name
        for pattern, spelling in _SPELLINGS:
            usual = pattern.sub(spelling, usual)
        canonical[name if usual in unwrapped else usual] = given
    return canonical


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut ``name`` into a prefix, which holds no layer number, and a rest."""
    head = ""
    for part in name.split("."):
        yield head, name[len(head) :]
        if part.isdigit():
            return
        head += f"{part}."
