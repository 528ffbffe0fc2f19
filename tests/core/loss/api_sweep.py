"""Calls every function that torch lets a subclass override, on deferred and on ordinary logits.

It prints each difference. Run it as a module for all 4,000 calls; the tests make a fixed sample.
"""

import operator
import sys
import warnings
import zlib

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.core.loss.support import BATCH, LENGTH, VOCAB, batch, pair

IDS, LABELS = batch()
OTHER = torch.linspace(0.1, 0.9, BATCH * LENGTH * VOCAB).view(BATCH, LENGTH, VOCAB).double()
ARGUMENTS = {
    "z": lambda z: (z,),
    "z, -1": lambda z: (z, -1),
    "z, 1": lambda z: (z, 1),
    "z, 0, 1": lambda z: (z, 0, 1),
    "z, other": lambda z: (z, OTHER.clone()),
    "other, z": lambda z: (OTHER.clone(), z),
    "z, z, z": lambda z: (z, z * 2, z.sigmoid()),
    "[z, z]": lambda z: ([z, z * 2],),
    "z, -1, index": lambda z: (z, -1, IDS[..., None]),
    "z, mask, 2": lambda z: (z, OTHER > 0.5, 2.0),
    "matrix, labels": lambda z: (z.flatten(0, 1), LABELS.flatten()),
}
# Their results are addresses, new memory or autograd's own objects.
NOT_COMPARABLE = (
    "empty",
    "data_ptr",
    "_cdata",
    "_base",
    "__hash__",
    "_version",
    "__dir__",
    "resize",
    "lstsq",
)
# torch itself crashes, hangs or starts threads on the arguments above.
UNSAFE = ("batch_norm", "quantize", "fbgemm", "ctc_loss", "lobpcg", "share_memory", "lu_", "ldl_")


def functions():
    for func in torch.overrides.get_testing_overrides():
        name = torch.overrides.resolve_name(func) or repr(func)
        if name.endswith(".__get__"):
            yield name, operator.attrgetter(name.split(".")[-2])
        elif not any(word in name for word in UNSAFE):
            yield name, func


def outcome(model, func, arguments, with_grad):
    """Return the result, the logits afterwards, and the gradient of the weight."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(with_grad):
        logits = model(IDS)
        leaves = tree_leaves(func(*arguments(logits)))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_meta]
    numbers = [leaf for leaf in leaves if type(leaf) in (bool, int, float)]
    terms = [
        t.sin().sum()
        for t in tensors
        if t.requires_grad and t.is_floating_point() and t.layout == torch.strided
    ]
    grad = torch.autograd.grad(sum(terms), model.head.weight, allow_unused=True) if terms else None
    flags = [(t.requires_grad, t.layout == torch.strided and t.is_contiguous()) for t in tensors]
    return [t.detach() for t in tensors], numbers, flags, logits.detach(), grad


def differences(every):
    unpatched, fixed, _ = pair()
    count = 0
    for name, func in functions():
        for label, arguments in ARGUMENTS.items():
            for with_grad in (True, False):
                if zlib.crc32(f"{name}{label}{with_grad}".encode()) % every:
                    continue
                try:
                    expected = outcome(unpatched, func, arguments, with_grad)
                except Exception:
                    continue
                count += 1
                print(name, label, with_grad, file=sys.stderr)
                try:
                    found = outcome(fixed, func, arguments, with_grad)
                    if not any(word in name for word in NOT_COMPARABLE):
                        assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=1e-6)
                except Exception as error:
                    yield f"{name}({label}), grad={with_grad}: {' '.join(str(error).split())[:160]}"
    assert count > 2000 / every


def main(every=1):
    warnings.simplefilter("ignore")
    for line in differences(every):
        print(line, flush=True)


if __name__ == "__main__":
    main()
