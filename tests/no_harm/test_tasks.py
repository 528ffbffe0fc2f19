"""transformers' own tasks, each with the collator that its example uses."""

import datasets
import peft
import pytest
import torch
import transformers

from tests.no_harm.runs import (
    IDS,
    SIZES,
    assert_exact_changes_nothing,
    assert_no_harm,
    settings,
    tokenizer,
    words,
)
from tests.no_harm.test_trl import four_bit, llama, lora


def encoded(i):
    return dict(tokenizer()(f"{words(i, 3 + i % 9)} </s>"))


def data(row):
    return datasets.Dataset.from_list([row(i) for i in range(24)])


def bert(kind, **more):
    return kind(transformers.BertConfig(**SIZES, **IDS, **more))


def with_text(model, row, collator=None):
    text = tokenizer()
    return {
        "model": model,
        "train_dataset": data(row),
        "processing_class": text,
        "data_collator": collator and collator(text),
    }


def labelled(i):
    return {**encoded(i), "label": i % 3}


def causal(text):
    return transformers.DataCollatorForLanguageModeling(text, mlm=False)


def classification():
    return with_text(bert(transformers.BertForSequenceClassification, num_labels=3), labelled)


def classification_by_a_decoder():
    return with_text(llama(transformers.LlamaForSequenceClassification, num_labels=3), labelled)


def token_classification():
    def row(i):
        fields = encoded(i)
        return {**fields, "labels": [-100, *(token % 5 for token in fields["input_ids"][1:])]}

    model = bert(transformers.BertForTokenClassification, num_labels=5)
    return with_text(model, row, transformers.DataCollatorForTokenClassification)


def question_answering():
    def row(i):
        return {**encoded(i), "start_positions": 1 + i % 2, "end_positions": 3}

    return with_text(bert(transformers.BertForQuestionAnswering), row)


def masked_lm():
    def collator(text):
        return transformers.DataCollatorForLanguageModeling(text, mlm_probability=0.4)

    return with_text(bert(transformers.BertForMaskedLM), encoded, collator)


def causal_lm():
    return with_text(llama(), encoded, causal)


def qlora():
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(four_bit()), lora())
    return with_text(model, encoded, causal)


def seq2seq():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, **IDS, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)

    def row(i):
        return {**encoded(i), "labels": encoded(2 * i + 5)["input_ids"][1:]}

    return with_text(model, row, lambda text: transformers.DataCollatorForSeq2Seq(text, model))


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()},
        **IDS,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )

    def row(i):
        return {"input_features": torch.randn(8, 20), "labels": encoded(i)["input_ids"][1:]}

    def collate(rows):
        labels = [torch.tensor(row["labels"]) for row in rows]
        return {
            "input_features": torch.tensor([row["input_features"] for row in rows]),
            "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100),
        }

    return with_text(transformers.WhisperForConditionalGeneration(config), row, lambda _: collate)


def vit():
    config = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=3)
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": i % 3} for i in range(24)]
    return {"model": transformers.ViTForImageClassification(config), "train_dataset": rows}


def vision_language():
    text = tokenizer()
    image = text.convert_tokens_to_ids("<image>")
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**SIZES, **IDS),
        image_token_index=image,
        vision_feature_layer=-1,
    )

    def row(i):
        return {
            "text": f"{'<image> ' * 4}{words(i, 3 + i % 9)} </s>",
            "image": torch.randn(3, 8, 8),
        }

    def collate(rows):
        batch = text([row["text"] for row in rows], padding=True, return_tensors="pt")
        ids = batch["input_ids"]
        batch["labels"] = ids.masked_fill((ids == image) | (ids == text.pad_token_id), -100)
        batch["pixel_values"] = torch.stack([row["image"] for row in rows])
        return batch

    return {
        "model": transformers.LlavaForConditionalGeneration(config),
        "train_dataset": [row(i) for i in range(24)],
        "processing_class": text,
        "data_collator": collate,
    }


TASKS = [
    classification,
    classification_by_a_decoder,
    token_classification,
    question_answering,
    masked_lm,
    causal_lm,
    qlora,
    seq2seq,
    whisper,
    vit,
    vision_language,
]


def builder(task, **changes):
    def build():
        changes["remove_unused_columns"] = task is not vision_language
        args = transformers.TrainingArguments(**settings(**changes))
        return transformers.Trainer(args=args, **task())

    return build


@pytest.mark.parametrize("task", TASKS)
def test_a_task(task):
    assert_no_harm(builder(task))


@pytest.mark.parametrize("task", TASKS)
def test_a_task_with_accumulation_in_exact_mode(task):
    assert_exact_changes_nothing(builder(task, gradient_accumulation_steps=2))
