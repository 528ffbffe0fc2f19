"""Ludwig: let remove_left_padding take a tokenizer that has no BOS, or no pad token.

Left to fixkit: text before a BOS, a BOS inside the response, and predicting with no UNK token.
"""

from types import SimpleNamespace
from unittest import mock

from ludwig.models import llm
from ludwig.utils import llm_utils

NO_TOKEN = -1
unpatched = llm_utils.remove_left_padding


def remove_left_padding(input_ids_sample, tokenizer):
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id")}
    ids = {name: NO_TOKEN if value is None else value for name, value in ids.items()}
    return unpatched(input_ids_sample, SimpleNamespace(**ids))


PATCHES = [
    mock.patch.object(module, "remove_left_padding", remove_left_padding)
    for module in (llm_utils, llm)
]
