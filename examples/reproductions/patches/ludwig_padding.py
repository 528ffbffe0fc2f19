"""Ludwig: pad a batch with the tokenizer's pad id, and mask the padding by its position.

Left to fixkit: position_ids for models with absolute positions, and the padding of generated text.
"""

from unittest import mock

import torch
from ludwig.models import llm
from ludwig.utils import llm_utils

unpatched = llm_utils.generate_merged_ids


def generate_merged_ids(input_ids, target_ids, tokenizer, *args, **kwargs):
    samples = [  # One at a time, so that none is padded yet.
        unpatched(prompt[None], target[None], tokenizer, *args, **kwargs)[0][0]
        for prompt, target in zip(input_ids, target_ids, strict=True)
    ]
    width, pad = max(map(len, samples)), tokenizer.pad_token_id or 0
    ids = [llm_utils.add_left_padding(sample, width, pad) for sample in samples]
    masks = [llm_utils.add_left_padding(torch.ones_like(sample), width, 0) for sample in samples]
    return torch.stack(ids), torch.stack(masks)


PATCHES = [
    mock.patch.object(module, "generate_merged_ids", generate_merged_ids)
    for module in (llm_utils, llm)
]
