"""What the report says about each change to what Ludwig does. Each has a topic of its own."""

from __future__ import annotations

from typing import Literal

from fixkit import Finding

WOULD: dict[str, str] = {}
"""Each change as a verb phrase, by topic, for the warning of a mode that does not make it."""


def _fixed(
    setting: str,
    topic: str,
    seen: str,
    done: str,
    would: str,
    effect: Literal["rescued", "changed_result"] = "changed_result",
) -> Finding:
    WOULD[topic] = would
    return Finding(setting.partition(".")[0], "fixed", seen, done, setting, topic, effect)


def _unchecked(setting: str, topic: str, seen: str, done: str) -> Finding:
    return Finding(setting.partition(".")[0], "not_needed", seen, done, setting, topic)


def _warning(setting: str, topic: str, seen: str, done: str) -> Finding:
    return Finding(setting.partition(".")[0], "warning", seen, done, setting, topic)


NULL_ADAPTERS = _fixed(
    "init",
    "null adapters",
    "Ludwig's schema rejects the 'adapters: null' or 'merge: null' that Ludwig itself saved.",
    "It is read as not set.",
    "read it as not set",
    "rescued",
)
SECOND_ADAPTER = _fixed(
    "init",
    "second adapter",
    "When it trains a model that has an adapter, Ludwig replaces that with a new one.",
    "Training continues from the existing adapter.",
    "train on from the existing adapter",
)
FROZEN_ADAPTER = _fixed(
    "init",
    "frozen adapter",
    "The adapter is frozen when Ludwig trains it again, which leaves nothing to train.",
    "It is trainable again.",
    "make it trainable",
    "rescued",
)
MERGED_ADAPTER = _warning(
    "init",
    "merged adapter",
    "The adapter is merged, and Ludwig trains a new one, which it will load without the first.",
    "Continue with model_resume_path, or save the merged weights and name them as base_model.",
)
ORPHANED_SCALES = _fixed(
    "init",
    "quantization scales",
    "Ludwig's checkpoint has the scales of the quantized weights but not the weights, and "
    "bitsandbytes cannot load the scales alone.",
    "The model keeps its own, which are the same.",
    "keep the model's own",
    "rescued",
)
ADAPTER_NEEDS_WEIGHTS = _warning(
    "init.weights",
    "base of the adapter",
    "Ludwig will load the saved adapter onto base_model, even if it is merged.",
    "Give the same init.weights whenever you load this model.",
)
KEPT_TRAINED_WEIGHTS = Finding(
    "init",
    "not_needed",
    "The model has the weights that Ludwig trained, so init.weights is not read.",
    setting="init.weights",
    topic="trained by Ludwig",
)

NO_BOS = _fixed(
    "tokenizer",
    "no BOS",
    "The tokenizer has no BOS, and Ludwig fails looking for it.",
    "None is needed.",
    "read the samples without one",
    "rescued",
)
BEFORE_BOS = _fixed(
    "tokenizer",
    "text before BOS",
    "Ludwig drops the text before a sample's first BOS.",
    "It is kept.",
    "keep it",
)
DOUBLE_BOS = _fixed(
    "tokenizer",
    "double BOS in prompt",
    "The tokenizer adds a BOS to a prompt that has one.",
    "It has one.",
    "leave one",
)
BOS_IN_RESPONSE = _fixed(
    "tokenizer",
    "BOS in response",
    "The tokenizer puts a BOS before the response, and Ludwig trains on it.",
    "It is left out.",
    "leave it out",
)
EOS_IN_PROMPT = _fixed(
    "tokenizer",
    "EOS after prompt",
    "The tokenizer puts EOS between the prompt and the response.",
    "It is left out.",
    "leave it out",
)
DOUBLE_EOS = _fixed(
    "tokenizer",
    "double EOS in response",
    "A response ends in EOS, and Ludwig adds another.",
    "It has one.",
    "leave one",
)
EMPTY_PROMPT = _fixed(
    "tokenizer",
    "empty prompt",
    "A prompt had no token from which to predict the response.",
    "It is now BOS, or else EOS.",
    "give it a BOS, or else an EOS",
)
NO_UNK = _fixed(
    "tokenizer",
    "no UNK",
    "The tokenizer has no UNK, which leaves Ludwig no fill value when it predicts.",
    "The one used in training is kept.",
    "keep the one used in training",
    "rescued",
)
WORD_AS_PAD = _fixed(
    "tokenizer",
    "ordinary token as pad",
    "Ludwig made an ordinary token the pad token.",
    "It is an ordinary token again.",
    "make it an ordinary token again",
)
EOS_IDS_LOST = _fixed(
    "tokenizer.align_ids",
    "EOS ids lost on save",
    "Saving makes Ludwig forget the EOS ids, so that generation runs on past the response.",
    "They are kept.",
    "keep them",
)

PAD_IN_PROMPT = _fixed(
    "collate",
    "pad token in prompt",
    "A prompt holds the pad token, and Ludwig cuts everything up to the last one.",
    "Only padding is removed, so the prompt is whole.",
    "keep the prompt whole",
)
PAD_IN_RESPONSE = _fixed(
    "collate",
    "pad token in response",
    "A response holds the pad token, and Ludwig cuts everything up to the last one.",
    "Only padding is removed, so the response is whole.",
    "keep the response whole",
)
UNMASKED_PADDING = _fixed(
    "collate",
    "unmasked padding",
    "Ludwig pads batches with id 0, which is not the pad id, and so masks none of it.",
    "Padding is masked by position.",
    "mask it",
)
SHIFTED_POSITIONS = _fixed(
    "collate",
    "shifted positions",
    "Left padding shifts this model's positions away from those that it generates with.",
    "Each sample gets the position_ids that it would have without padding.",
    "pass position_ids",
)
RIGHT_PADDING = _fixed(
    "collate",
    "right padding",
    "Ludwig pads on the left, which changes this model's output.",
    "Batches are padded on the right.",
    "pad on the right",
)
LONG_PROMPT = _fixed(
    "collate",
    "long prompt",
    "A prompt fills global_max_sequence_length, or the context, and leaves no label token.",
    "Such a prompt loses its start, and the response is trained.",
    "cut the prompt's start, and train the response",
)
BLANK_IN_PROMPT = _fixed(
    "collate",
    "blank in prompt",
    "Ludwig writes a blank cell into the prompt template as the word 'nan' or 'None'.",
    "It is left empty.",
    "leave it empty",
)
WORD_IN_PROMPT = _fixed(
    "collate",
    "missing word in prompt",
    "Ludwig writes a cell such as 'None' or 'N/A' into the prompt template as the word 'nan'.",
    "It keeps its text.",
    "keep its text",
)
CUT_TO_TRAINING_LENGTH = _fixed(
    "collate",
    "longer than in training",
    "Ludwig cuts the end off a text that is longer than any in training, or than the tokenizer's "
    "limit.",
    "It is kept whole.",
    "keep it whole",
)
CUT_TO_GENERATE = _fixed(
    "collate",
    "prompt cut to generate",
    "To make room for max_new_tokens, Ludwig cuts the start off a prompt, with its BOS.",
    "The prompt keeps its BOS, and at least half of the context.",
    "keep its BOS, and at least half of the context",
)
GENERATED_PADDING = _fixed(
    "collate",
    "padding of generated text",
    "Ludwig pads a short generated response with id 0, which is decoded as text.",
    "It is padded with EOS.",
    "pad it with EOS",
)
MISALIGNED_LABELS = _fixed(
    "collate",
    "misaligned labels",
    "Ludwig compares generated responses with labels that are padded on the other side.",
    "Both start at the first token.",
    "align them",
)
LONG_RESPONSE = _warning(
    "collate",
    "long response",
    "A response does not fit in global_max_sequence_length, or in the context.",
    "Such a response loses its end and its EOS. Raise the limit, or shorten the samples.",
)
TRAINED_ON_CUT_PROMPTS = _warning(
    "collate",
    "trained on cut prompts",
    "This model was trained on prompts as Ludwig alters them, so it gets those now.",
    "For whole prompts, train it with `mode: fix`.",
)
NO_ROOM_TO_GENERATE = _warning(
    "collate",
    "max_new_tokens",
    "A prompt and generation.max_new_tokens together exceed the model's context.",
    "Such a prompt loses its start, or its response has fewer tokens. Lower max_new_tokens.",
)
GENERATE_UNCHECKED = _unchecked(
    "collate",
    "LudwigModel.generate",
    "LudwigModel.generate tokenizes and pads its strings by itself.",
    "They are not checked. predict gives the model the prompts that it trained on.",
)
ON_RAY = _warning(
    "collate",
    "Ray",
    "On Ray the fixes go to the workers with the pickled model. That has not run on a cluster.",
    "Install fixkit on every node. What the workers find is in their own logs.",
)

PROMPT_TOPICS = frozenset(
    finding.topic
    for finding in (BEFORE_BOS, DOUBLE_BOS, EOS_IN_PROMPT, EMPTY_PROMPT, PAD_IN_PROMPT)
) | {BLANK_IN_PROMPT.topic, WORD_IN_PROMPT.topic}
"""The changes to a prompt, on which training and prediction must agree."""

DROPPED_GRADIENTS = _fixed(
    "loss.weigh_by_tokens",
    "end of epoch",
    "Ludwig drops the gradients that it is still accumulating when an epoch ends.",
    "They make an optimizer step.",
    "make an optimizer step of them",
)
LBFGS_UNCHECKED = _unchecked(
    "health",
    "LBFGS",
    "LBFGS runs its own backward passes, which fixkit does not see.",
    "The steps are not checked.",
)
