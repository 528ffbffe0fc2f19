"""The ``precision`` config section."""

from typing import Any, Literal

from fixkit.config.section import Section


class PrecisionConfig(Section):
    """Settings of the precision fix."""

    upcast: bool = True
    """Whether trainable fp16 parameters that need it become fp32. If written, all of them do."""

    exact_buffers: bool = True
    """Whether an upcast also recomputes the buffers that ``half()`` rounded, such as RoPE's."""

    bf16_updates: Literal["keep", "fp32", "stochastic"] = "keep"
    """What to do about updates that are too small to change a bf16 weight."""

    optimizer_state: Literal["keep", "8bit"] = "keep"
    """Whether Adam's two moments are stored in 8 bits."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # fixkit 0.1 pickled no `upcast`.
        super().__setstate__({**state, "__dict__": {"upcast": True, **state["__dict__"]}})
