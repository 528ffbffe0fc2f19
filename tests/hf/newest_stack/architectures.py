"""Builds every causal-LM architecture of transformers tiny, and runs it with and without fixkit.

python -m tests.hf.newest_stack.architectures
"""

import collections
import copy
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fixkit

VOCAB, CHUNK, MOST_PARAMETERS = 131, 5, 15_000_000
SIZES = {
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_decoder_layers num_encoder_layers num_experts_per_tok moe_k moe_topk top_k_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "rotary_dim num_kv_heads linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups",
    8: "head_dim d_head dim_head d_kv v_head_dim qk_rope_head_dim qk_nope_head_dim state_size "
    "mamba_d_state ssm_state_size chunk_size mamba_chunk_size linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input mamba_n_heads mamba_d_head kv_channels",
    32: "hidden_size n_embd d_model embedding_size emb_dim dim embed_dim word_embed_proj_dim "
    "kv_lora_rank q_lora_rank attention_hidden_size lru_width embedding_dim "
    "input_embedding_size output_embedding_size",
    64: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff d_inner dff dim_ff "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size mamba_d_ssm "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size",
    VOCAB: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
PER_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type")


def shrunk(settings):
    small, layers = {}, settings.get("num_hidden_layers")
    for key, value in settings.items():
        if key == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = shrunk(value)
        elif key in TINY and (type(value) is int or (value is None and key in UNSET)):
            value = TINY[key]
        elif str(key).endswith("token_id") and type(value) is int and value >= VOCAB:
            value = 1
        elif isinstance(value, list) and (len(value) == layers or key in PER_LAYER):
            value = [TINY[key]] * 2 if key in TINY else [value[0], value[-1]]
        small[key] = {"is_decoder": True, "use_cache": False}.get(key, value)
    return small


def step(model):
    torch.manual_seed(0)
    ids = torch.randint(5, 100, (2, 16))
    labels = ids.masked_fill(torch.arange(16) < 4, -100)
    output = model(input_ids=ids, labels=labels)
    output.loss.backward()
    return output, [parameter.grad for parameter in model.parameters()]


def build(model_type):
    """Return a tiny model and its unpatched step. Raises if its config cannot be shrunk to one."""
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict()))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size <= MOST_PARAMETERS, f"{size:,} parameters"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().train()
    output, grads = step(copy.deepcopy(model))
    assert output.loss.isfinite(), "the unpatched loss is not finite"
    return model, output, grads


def check(model_type):
    """Return "not built", "wrong", "chunked" or "skipped", and why."""
    try:
        model, unpatched, unpatched_grads = build(model_type)
    except Exception as error:
        return "not built", repr(error)[:200]
    report = fixkit.apply(model, {"loss": {"chunk_tokens": CHUNK}, "report": False})
    output, grads = step(model)
    findings = [finding for finding in report.findings if finding.fix == "loss"]
    details = " ".join(finding.seen for finding in findings)
    try:
        torch.testing.assert_close((output.loss, output.logits), (unpatched.loss, unpatched.logits))
        torch.testing.assert_close(grads, unpatched_grads, rtol=1e-4, atol=1e-5)
    except AssertionError as error:
        return "wrong", str(error)
    # A finding names the chunk size only once a loss has run in chunks.
    chunked = all(f.status == "fixed" and str(CHUNK) in f.done.split() for f in findings)
    return ("chunked" if chunked else "skipped"), details


def sweep():
    """Return the architectures, with the loss fix's messages, by outcome."""
    found = collections.defaultdict(dict)
    with warnings.catch_warnings(action="ignore"):
        for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            outcome, details = check(model_type)
            found[outcome][model_type] = details
    return found


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    results = sweep()
    print(f"transformers {transformers.__version__}")
    for outcome, architectures in results.items():
        print(f"{outcome}: {len(architectures)}")
        for name, details in architectures.items() if outcome != "chunked" else ():
            print(f"  {name} {details}")
    sys.exit("wrong" in results)
