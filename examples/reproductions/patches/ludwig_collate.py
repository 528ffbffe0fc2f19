"""Ludwig: take only the leading pad tokens for padding, so that an EOS inside a text is kept.

Left to fixkit: a text that starts with the pad token, a second EOS after a response that has one,
and a prompt that leaves no room for the response.
"""

from unittest import mock

from ludwig.models import llm
from ludwig.utils import llm_utils


def create_attention_mask(input_ids, tokenizer):
    return (input_ids != tokenizer.pad_token_id).cumsum(-1).clamp(max=1)


def remove_left_padding(input_ids_sample, tokenizer):
    return input_ids_sample[create_attention_mask(input_ids_sample, tokenizer).bool()][None]


PATCHES = [
    mock.patch.object(llm_utils, "create_attention_mask", create_attention_mask),
    mock.patch.object(llm_utils, "remove_left_padding", remove_left_padding),
    mock.patch.object(llm, "remove_left_padding", remove_left_padding),
]
