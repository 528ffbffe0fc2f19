import bitsandbytes
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import summary
from tests.hf import tiny

IDS = torch.tensor([sample["input_ids"] for sample in tiny.rows(4)])


def distil(skip_modules):
    """Distil a 4-bit teacher without and with fixkit, and return the teacher and its report."""
    tiny.llama(seed=1, hidden_size=64, intermediate_size=64).save_pretrained("teacher")
    four_bit = transformers.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=skip_modules
    )
    outcomes = []
    for fixed in (False, True):
        student = tiny.llama()
        teacher = transformers.AutoModelForCausalLM.from_pretrained(
            "teacher", quantization_config=four_bit, device_map="cpu"
        )
        reports = [fixkit.apply(model, tiny.CHUNKED) for model in (student, teacher) if fixed]
        output = student(IDS, labels=IDS)
        with torch.no_grad():
            teacher_probs = F.softmax(teacher(IDS).logits / 2, dim=-1)
        terms = F.kl_div(F.log_softmax(output.logits / 2, dim=-1), teacher_probs, reduction="none")
        mask = (IDS > 9).unsqueeze(-1)
        loss = output.loss + (terms * mask).sum() / mask.sum()
        loss.backward()
        outcomes.append((loss, [parameter.grad for parameter in student.parameters()]))
    assert_close(*outcomes)
    assert tiny.statuses(reports[0])["loss"] == {"fixed"}
    return teacher, reports[1]


def test_a_four_bit_teacher_with_a_float_head_is_chunked():
    assert tiny.statuses(distil(None)[1])["loss"] == {"fixed"}


def test_a_quantised_head_is_skipped():
    teacher, report = distil(["nothing"])
    assert isinstance(teacher.lm_head, bitsandbytes.nn.Linear4bit)
    assert summary(report) == [("not_needed", "loss.head", "lm_head")]
    assert "Linear4bit" in str(report)
