"""The stages of a run, in the one order in which every adapter first calls them.

A stage is a hook that any plugin may implement. The built-in plugin that does has its name.
"""

MODEL_STAGES = {
    "init": "fixkit_load_weights",
    "tokenizer": "fixkit_normalize_tokenizer",
    "precision": "fixkit_set_precision",
    "loss": "fixkit_chunk_loss",
}
STAGES = {**MODEL_STAGES, "collate": "fixkit_wrap_collator", "health": "fixkit_check_health"}

INIT, TOKENIZER, PRECISION, LOSS, COLLATE, HEALTH = STAGES


def stage_index(name: str) -> int:
    """Return a sort key that puts the stages in order, and any other name after them."""
    return list(STAGES).index(name) if name in STAGES else len(STAGES)
