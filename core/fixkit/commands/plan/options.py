"""The run to plan, as the command line describes it."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fixkit.errors import FixkitError

if TYPE_CHECKING:
    from fixkit.config.schema import Config

GIB = 1 << 30
PRECISIONS = ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
OPTIMIZERS = ("adamw", "adamw-fused", "adamw-8bit", "adafactor", "sgd", "sgd-momentum")
SHARDINGS = ("ddp", "fsdp")
DEVICES = ("cuda", "cpu")

_MAXIMA = {"batch": 2**16, "length": 2**21, "accumulation": 2**20, "devices": 2**16, "lora": 2**14}
_UNITS = {"m": 1 << 20, "g": GIB, "": GIB, "t": 1 << 40}


@dataclass(frozen=True, kw_only=True)
class Fixes:
    """The settings that change a run's memory. The defaults describe a run without fixkit."""

    chunked: bool = False
    chunk_tokens: int | None = None
    upcast: bool = False
    bf16_updates: str = "keep"
    optimizer_state: str = "keep"

    @staticmethod
    def of(config: Config) -> Fixes:
        """Return what this config turns on."""
        precision = config.precision
        return Fixes(
            chunked=config.loss.enabled,
            chunk_tokens=config.loss.chunk_tokens,
            upcast=precision.enabled,
            bf16_updates=precision.bf16_updates if precision.enabled else "keep",
            optimizer_state=precision.optimizer_state if precision.enabled else "keep",
        )


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One field for each option of ``fixkit plan``. ``batch`` and ``memory`` are per device."""

    model: str
    batch: int = 1
    length: int = 1024
    accumulation: int = 1
    precision: str = "bf16-mixed"
    optimizer: str = "adamw"
    lora: int | None = None
    checkpointing: bool = False
    teacher: str | None = None
    device: str = "cuda"
    devices: int = 1
    memory: int = 80 * GIB
    sharding: str = "ddp"
    fixes: Fixes = Fixes()

    def __post_init__(self) -> None:
        for name, maximum in _MAXIMA.items():
            count = getattr(self, name)
            if count is not None and not 1 <= count <= maximum:
                raise FixkitError(f"--{name} is {count}. Give a number from 1 to {maximum:,}.")
        _check_choice("precision", self.precision, PRECISIONS)
        _check_choice("optimizer", self.optimizer, OPTIMIZERS)
        _check_choice("sharding", self.sharding, SHARDINGS)
        _check_choice("device", self.device, DEVICES)

    @property
    def shards(self) -> int:
        """The number of devices over which one copy of the weights is sharded."""
        return self.devices if self.sharding == "fsdp" else 1


def parse_size(text: str) -> int:
    """Return the bytes of ``80``, ``80GB`` or ``81559MiB``. Cards are sold in powers of 1,024."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(?:([mgt])(?:i?b)?)?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if not size:
        raise FixkitError(f"--memory is {text!r}. Give one device's size, as in 80GB or 23034MiB.")
    return size


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise FixkitError(f"--{name} is {value!r}. Choose one of: {', '.join(choices)}.")
