"""What the report says about each change to what Ludwig does."""

from __future__ import annotations

from fixkit import Finding


def _tokenizer(seen: str, done: str) -> Finding:
    return Finding("tokenizer", "fixed", seen, done, "tokenizer")


def _collate(seen: str, done: str) -> Finding:
    return Finding("collate", "fixed", seen, done, "collate")


NO_BOS = _tokenizer("The tokenizer has no BOS, and Ludwig fails looking for it.", "None is needed.")
BEFORE_BOS = _tokenizer("Ludwig drops the text before a row's first BOS.", "It is kept.")
DOUBLE_BOS = _tokenizer("A prompt began with BOS twice.", "It has one.")
BOS_IN_TARGET = _tokenizer(
    "The target began with a BOS of its own, which Ludwig trains on.", "It is left out."
)
EOS_IN_PROMPT = _tokenizer(
    "The tokenizer puts EOS between the prompt and the target.", "It is left out."
)
DOUBLE_EOS = _tokenizer("A target ends in EOS, and Ludwig adds another.", "It has one.")
EMPTY_PROMPT = _tokenizer("A prompt had no token.", "It is BOS, or else EOS.")
NO_UNK = _tokenizer(
    "The tokenizer has no UNK, which leaves Ludwig no fill value when it predicts.",
    "The one used in training is kept.",
)
WORD_AS_PAD = _tokenizer(
    "Ludwig made an ordinary token the pad token.", "It is an ordinary token again."
)
NO_STOP = Finding(
    "tokenizer",
    "fixed",
    "Saving makes Ludwig forget the EOS ids, so that generation runs on past the answer.",
    "They are kept.",
    "tokenizer.align_ids",
)

PAD_IN_PROMPT = _collate(
    "A prompt holds the pad token, and Ludwig cuts everything up to the last one.",
    "Only padding is removed, so the prompt is whole.",
)
PAD_IN_TARGET = _collate(
    "A target holds the pad token, and Ludwig erases the answer up to it.",
    "Only padding is removed, so the target is whole.",
)
UNMASKED = _collate(
    "Ludwig pads batches with id 0, which is not the pad id, and so masks none of it.",
    "Padding is masked by position.",
)
SHIFTED = _collate(
    "Padding moves this model's positions away from those that it predicts with.",
    "Each row has the positions that it has alone.",
)
ON_THE_RIGHT = _collate(
    "Ludwig pads on the left, which was not shown to leave this model's output alone.",
    "Batches are padded on the right.",
)
CROWDED = _collate(
    "A prompt left its target too little of global_max_sequence_length, or of the context.",
    "Such a prompt loses its start, and the target is trained.",
)
CUT_TO_TRAINING = _collate(
    "Ludwig cuts the end off a text that is longer than any in training, or than the tokenizer's "
    "limit.",
    "It is kept whole.",
)
GENERATED_PADDING = _collate(
    "Ludwig pads a short answer with id 0, which is decoded as text.", "It is padded with EOS."
)
MISALIGNED = _collate(
    "Ludwig compares answers with targets that are padded on the other side.",
    "Both start at the first token.",
)

NULL_ADAPTERS = Finding(
    "init",
    "fixed",
    "Ludwig's schema rejects the 'adapters: null' or 'merge: null' that Ludwig itself saved.",
    "It is read as not set.",
    "init",
)
SECOND_ADAPTER = Finding(
    "init",
    "fixed",
    "Ludwig replaces the adapter that a model has with a new one when it trains.",
    "Training goes on from the one that it has.",
    "init",
)
ORPHANED_SCALES = Finding(
    "init",
    "fixed",
    "Ludwig's checkpoint has the scales of the quantised weights but not the weights, and "
    "bitsandbytes does not take them alone.",
    "The model keeps its own, which are the same.",
    "init",
)

NO_ROOM = Finding(
    "collate",
    "warning",
    "A prompt and generation.max_new_tokens together pass the model's context.",
    "Such a prompt loses its start, or its answer has fewer tokens. Lower max_new_tokens.",
    "collate",
)
LONG_TARGET = Finding(
    "collate",
    "warning",
    "A target does not fit in global_max_sequence_length, or in the context.",
    "Such a target loses its end and its EOS. Raise the limit, or shorten the rows.",
    "collate",
)
