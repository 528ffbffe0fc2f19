"""Composer: grow the embeddings for a tokenizer's added tokens, where it now refuses them.

A vocabulary that is too small even without them is another tokenizer's, and is still refused.

Left to fixkit: weights that are loaded later, an optimizer built earlier, a missing pad token.
"""

from unittest import mock

from composer.models import HuggingFaceModel

unpatched = HuggingFaceModel._check_tokenizer_and_maybe_resize_embeddings


def check_tokenizer(self, allow_embedding_resizing):
    if self.tokenizer is not None and self.config.vocab_size < len(self.tokenizer):
        beyond = set(range(self.config.vocab_size, len(self.tokenizer)))
        allow_embedding_resizing |= beyond <= set(self.tokenizer.get_added_vocab().values())
    unpatched(self, allow_embedding_resizing)


PATCHES = [mock.patch.object(HuggingFaceModel, unpatched.__name__, check_tokenizer)]
