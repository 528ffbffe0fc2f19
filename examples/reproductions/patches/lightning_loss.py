"""Lightning: in training_step, let lm_head's logits wait for a cross-entropy, and run it in chunks.

Left to fixkit: other uses, which compute them in full in fp32; an autograd.Function on them; FSDP.
"""

from functools import cache, partial
from unittest import mock

from lightning.pytorch.strategies import Strategy
from torch import Tensor, nan, nn, utils
from torch.utils.checkpoint import checkpoint

unpatched, rerun = Strategy.training_step, partial(checkpoint, use_reentrant=False)


class Logits(Tensor):  # It has their shape, but holds only the hidden states.
    def __new__(cls, head, hidden):
        nans = hidden.new_full((), nan).float().expand(*hidden.shape[:-1], head.out_features)
        self, full = nans.as_subclass(cls), cache(lambda: nn.Linear.forward(head, hidden).float())
        self.parts, self.full = (head, hidden, nans), full
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs={}):  # noqa: B006
        if args and isinstance(args[0], cls) and not args[0].full.cache_info().currsize:
            (head, hidden, nans), rest, name = args[0].parts, args[1:], func.__name__
            if func in (Tensor.size, Tensor.shape.__get__, Tensor.device.__get__):
                return func(nans, *rest, **kwargs)
            if name in ("view", "reshape", "flatten", "__getitem__", "float", "contiguous"):
                shape = (nans if name == "contiguous" else func(nans, *rest, **kwargs)).shape
                if shape[-1:] == nans.shape[-1:]:  # Only the tokens' axes change.
                    hidden = hidden[rest[0]] if name == "__getitem__" else hidden
                    return cls(head, hidden.reshape(*shape[:-1], head.in_features))
            is_mean = name == "cross_entropy" and {*kwargs.values()} == {None, -100, "mean", 0.0}
            if is_mean and hidden.ndim == 2 and rest[0].ndim == 1:
                loss = partial(rerun, lambda x, y: func(cls(head, x).full(), y, reduction="sum"))
                total = sum(map(loss, hidden.split(256), rest[0].split(256)))
                return total / rest[0].ne(-100).sum().clamp(min=1)
        args, kwargs = utils._pytree.tree_map_only(cls, lambda one: one.full(), (args, kwargs))
        return func(*args, **kwargs)


def training_step(self, *args, **kwargs):
    layers = (item for item in self.model.named_modules() if type(item[1]) is nn.Linear)
    head = next((layer for name, layer in layers if name.endswith("lm_head")), nn.Identity())
    with mock.patch.object(head, "forward", partial(Logits, head)):
        return unpatched(self, *args, **kwargs)


PATCHES = [mock.patch.object(Strategy, "training_step", training_step)]
