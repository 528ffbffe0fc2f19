"""Pairs the keys of a source with the names of a model's tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from fixkit.errors import FixkitError
from fixkit.fixes.init.shards import plain_name
from fixkit.fixes.init.wording import listed

# Two spellings of one name, on either side.
_SPELLINGS = (
    (re.compile(r"(?<=\.)gamma$"), "weight"),
    (re.compile(r"(?<=\.)beta$"), "bias"),
    (re.compile(r"(?<=\.)weight_g$"), "parametrizations.weight.original0"),
    (re.compile(r"(?<=\.)weight_v$"), "parametrizations.weight.original1"),
    (re.compile(r"(?<![^.])embed_out(?=\.weight$)"), "lm_head"),
)

# Constants that older releases of transformers saved, and that models now compute.
_STALE = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")


def match(keys: Iterable[str], names: Iterable[str], origin: str) -> dict[str, str]:
    """Return the key for each name that has one.

    One prefix may be dropped from the keys and one from the names: the pair that matches most.
    """
    key_of, name_of = _by_plain_name(keys), _by_plain_name(names)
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
    rivals = [o[0] for o in best if options[o] != pairs and options[o].keys() == pairs.keys()]
    if dropped and rivals:
        raise FixkitError(
            f"The model fits {origin} equally well under the prefixes "
            f"{listed(map(repr, [dropped, *rivals]))}. Pass a state dict with only one of them."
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


def is_stale(key: str, dropped: Iterable[str]) -> bool:
    """Whether ``key`` is an old constant, or matches a pattern that the model says it dropped."""
    return any(re.search(pattern, key) for pattern in (_STALE.pattern, *dropped))


def _by_plain_name(names: Iterable[str]) -> dict[str, str]:
    """Map each name, without wrappers and in its usual spelling, to the name as given."""
    unwrapped = {plain_name(name): name for name in names}
    plain = {}
    for name, given in unwrapped.items():
        usual = name
        for pattern, spelling in _SPELLINGS:
            usual = pattern.sub(spelling, usual)
        plain[name if usual in unwrapped else usual] = given
    return plain


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut ``name`` into a prefix, which holds no layer number, and a rest."""
    head = ""
    for part in name.split("."):
        yield head, name[len(head) :]
        if part.isdigit():
            return
        head += f"{part}."
