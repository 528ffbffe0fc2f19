"""A small byte-level tokenizer, and chat templates with the quirks of the real ones."""

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "</s>", "<s>", "<|open|>", "<|end|>", "<|more|>", "<|user|>", "<|bot|>"]
MERGES = [("Ġ", "a"), ("a", "b"), ("Ċ", "Ċ"), ("Ġa", "b")]
VOCAB = len(SPECIAL) + 256 + len(MERGES)

PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def turns(content="{{ m.content }}", before="", end="<|end|>", prompt=PROMPT):
    turn = "<|open|>{{ m.role + '\n' }}" + content + end + "{{ '\n' }}"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


CALLS = (
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
)
TEMPLATES = {
    "plain": turns(),
    "trims": turns("{{ m.content | trim }}", before="{{ bos_token }}"),
    "shouts": turns("{{ m.content | upper | replace('\n\n', '\n') }}"),
    "capitalises": turns("{{ m.content | capitalize }}"),
    "system": turns(
        before="{% if messages[0].role != 'system' %}<|open|>system\nab yes<|end|>\n{% endif %}"
    ),
    "no prompt": turns(prompt=""),
    "parts": turns("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "forgets": turns("{{ m.content if loop.last else m.content.split('</think>')[-1] }}"),
    "opens reasoning": turns(prompt=PROMPT.replace("\n", "\n<think>")),
    "tools": turns(CALLS, before="{{ tools | tojson if tools }}"),
    "tools end apart": turns(CALLS, end="{{ '<|more|>' if m.tool_calls else '<|end|>' }}"),
    "brackets": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} "
        "[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "words": (
        "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}"
        "{{ 'assistant:\n' if add_generation_prompt }}"
    ),
}


def tokenizer(template="plain", *, adds_bos=False, **more):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(token, special=True) for token in SPECIAL])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=TEMPLATES.get(template, template),
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **{"eos_token": "</s>", "pad_token": "<pad>", "bos_token": "<s>", **more},
    )


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def trained(tokenizer, batch, row=0):
    """Return the spans of text in the labels of one row of the batch."""
    spans = [[]]
    for label in batch["labels"][row].tolist():
        if label != -100:
            spans[-1].append(label)
        elif spans[-1]:
            spans.append([])
    return [tokenizer.decode(ids) for ids in spans if ids]


def seen(tokenizer, batch, row=0):
    """Return the text of the input ids of one row of the batch."""
    return tokenizer.decode(batch["input_ids"][row][batch["attention_mask"][row] == 1])
