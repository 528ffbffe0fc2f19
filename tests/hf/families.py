"""Chat templates in the styles of the common model families, and a tokenizer for each."""

import string

import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
)
LLAMA2 = SYSTEM + (
    "{% for m in rest %}{% if m.role == 'user' %}"
    "{% set head = '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if system and loop.first else '' %}"
    "{{ '<s>[INST] ' + (head + m.content).strip() + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content.strip() + ' </s>' }}{% endif %}{% endfor %}"
)
MISTRAL = SYSTEM + (  # It writes the system message only into a question that comes last.
    "<s>{% for m in rest %}{% if m.role == 'user' %}"
    "{{ '[INST] ' + (system + '\n\n' if system and loop.last else '') + m.content + '[/INST]' }}"
    "{% elif m.tool_calls %}"
    "{{ '[CALLS] ' + m.tool_calls | map(attribute='function') | list | tojson + '</s>' }}"
    "{% elif m.role == 'tool' %}{{ '[RESULT] ' + m.content + '[/RESULT]' }}"
    "{% else %}{{ ' ' + m.content | trim + '</s>' }}{% endif %}{% endfor %}"
)
LLAMA3 = (
    "<s>{% for m in messages %}"
    "{{ '<|head|>' + ('ipython' if m.role == 'tool' else m.role) + '<|/head|>\n\n' }}"
    "{% if 'tool_calls' in m %}{{ '<|python|>' + m.tool_calls[0].function | tojson + '<|eom|>' }}"
    "{% else %}{{ (m.content | tojson if m.role == 'tool' else m.content | trim) + '<|eot|>' }}"
    "{% endif %}{% endfor %}{{ '<|head|>assistant<|/head|>\n\n' if add_generation_prompt }}"
)
GEMMA = SYSTEM + (
    "<s>{% for m in rest %}"
    "{{ '<start>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}"
    "{{ (system + '\n\n' if system and loop.first else '') + m.content | trim + '<end>\n' }}"
    "{% endfor %}{{ '<start>model\n' if add_generation_prompt }}"
)
QWEN = (  # Results of tools share one turn of the user's, and only the last answer has reasoning.
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ '<|im_start|>user' if messages[loop.index0 - 1].role != 'tool' }}"
    "{{ '\n<result>\n' + m.content + '\n</result>' }}"
    "{{ '<|im_end|>\n' if loop.last or messages[loop.index].role != 'tool' }}"
    "{% else %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' and loop.last %}"
    "{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ '<call>' + c.function | tojson }}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endif %}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
HARMONY = (  # Text before a tool call is a message of its own, inside the assistant's turn.
    "{% for m in messages %}{{ '<|start|>' + m.role }}{% if m.tool_calls %}"
    "{{ '<|channel|>analysis<|message|>' + m.content + '<|end|><|start|>assistant' if m.content }}"
    "{% set f = m.tool_calls[0].function %}"
    "{{ ' to=' + f.name + '<|message|>' + f.arguments | tojson + '<|call|>' }}"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}{{ '<|message|>' + m.content }}"
    "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
COMMAND = (  # Two special tokens close an answer.
    "<s>{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ '<|turn|><|bot|><|reply|>' + m.content + '<|/reply|></s>' }}"
    "{% else %}{{ '<|turn|><|' + m.role + '|>' + m.content + '</s>' }}{% endif %}{% endfor %}"
    "{{ '<|turn|><|bot|>' if add_generation_prompt }}"
)
FAMILIES = {
    "llama 2": (LLAMA2, ""),
    "mistral": (MISTRAL, "[INST] [/INST] [CALLS] [RESULT] [/RESULT]"),
    "llama 3": (LLAMA3, "<|head|> <|/head|> <|eot|> <|eom|> <|python|>"),
    "gemma": (GEMMA, "<start> <end>"),
    "qwen": (QWEN, "<|im_start|> <|im_end|> <think> </think> <call>"),
    "harmony": (HARMONY, "<|start|> <|channel|> <|message|> <|end|> <|call|>"),
    "command": (COMMAND, "<|turn|> <|bot|> <|user|> <|system|> <|reply|> <|/reply|>"),
}


def tokenizer(family):
    """The first two families tokenize like SentencePiece; the others trim their tokens' offsets."""
    template, markers = FAMILIES[family]
    special = ["<pad>", "</s>", "<s>", *markers.split()]
    if family in ("llama 2", "mistral"):
        letters = ["▁", *string.ascii_letters, *(f"<0x{byte:02X}>" for byte in range(256))]
        merges = [("▁", "a"), ("▁a", "b")]
    else:
        letters, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [("Ġ", "a")]
    tokens = [*special, *letters, *map("".join, merges)]
    vocabulary = {token: n for n, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback="▁" in letters))
    if "▁" in letters:
        backend.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(token, special=True) for token in special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        eos_token="</s>",
        pad_token="<pad>",
        bos_token="<s>",
    )
