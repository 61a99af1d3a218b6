"""Small random checkpoints of every family, saved by transformers."""

import copy
import dataclasses
import json

import jax
import numpy as np
import torch
import transformers

from rljax import models

# Decoding compiles each layer apart, so a family has no more than it needs.
COMMON = dict(vocab_size=97, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, bos_token_id=1, eos_token_id=2)
GATED = COMMON | dict(intermediate_size=48, num_key_value_heads=2)
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
GEMMA_ROPE = dict(
    sliding_attention=dict(rope_type="default", rope_theta=100.0),
    full_attention=dict(rope_type="linear", rope_theta=5000.0, factor=4.0),
)
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=6)
DELTA |= dict(head_dim=16, layer_types=["linear_attention", "full_attention"])
EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16)
GEMMA4 = GATED | dict(head_dim=8, global_head_dim=16, sliding_window=6, vocab_size_per_layer_input=97)
TWO_KINDS = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=6)
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=16)
YARN |= dict(beta_fast=2.0, beta_slow=0.25)  # so that a small head has kept, blended and stretched waves
LONGROPE = dict(rope_type="longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[1.5, 3.0, 6.0])
CONFIGS = {
    "llama": ("llama", GATED | dict(attention_bias=True, mlp_bias=True)),
    "llama3": ("llama", GATED | dict(rope_parameters=LLAMA3, tie_word_embeddings=True, head_dim=16)),
    "mistral": ("mistral", GATED | dict(sliding_window=6)),
    "qwen2": ("qwen2", GATED | dict(use_sliding_window=True, sliding_window=6, max_window_layers=1)),
    "qwen3": ("qwen3", GATED | dict(head_dim=16, tie_word_embeddings=True, rope_parameters=YARN)),
    "gemma3": (
        "gemma3_text",
        GATED
        | dict(head_dim=16, sliding_window=6, query_pre_attn_scalar=24, final_logit_softcapping=3.0)
        | dict(layer_types=["sliding_attention", "full_attention"], rope_parameters=GEMMA_ROPE),
    ),
    "gpt2": ("gpt2", COMMON),
    "qwen3_moe": ("qwen3_moe", GATED | EXPERTS | dict(num_hidden_layers=3, head_dim=16, mlp_only_layers=[0])),
    "qwen3_5": (
        "qwen3_5_text",
        GATED | DELTA | dict(num_hidden_layers=3, layer_types=["linear_attention"] * 2 + ["full_attention"]),
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        COMMON | DELTA | EXPERTS | dict(num_key_value_heads=2, shared_expert_intermediate_size=24),
    ),
    "gemma4": (  # like E2B: the last two layers borrow keys and values
        "gemma4_text",
        GEMMA4
        | dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2)
        | dict(hidden_size_per_layer_input=4, use_double_wide_mlp=True, final_logit_softcapping=3.0),
    ),
    "gemma4_moe": (  # like 26B-A4B
        "gemma4_text",
        GEMMA4
        | TWO_KINDS
        | dict(hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=16),
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        GATED
        | TWO_KINDS
        | dict(head_dim=8, global_head_dim=16, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(final_logit_softcapping=3.0),
    ),
    "smollm3": ("smollm3", GATED | dict(no_rope_layers=[1, 0], pad_token_id=None)),
    "phi3": (  # TOKENS are longer than its original context
        "phi3",
        GATED
        | dict(pad_token_id=None, tie_word_embeddings=True, rope_parameters=LONGROPE)
        | dict(partial_rotary_factor=0.75, original_max_position_embeddings=32, max_position_embeddings=128),
    ),
    "olmo2": ("olmo2", GATED | dict(pad_token_id=None)),
    "olmo3": (
        "olmo3",
        GATED
        | TWO_KINDS
        | dict(pad_token_id=None, rope_scaling=YARN | dict(attention_factor=1.3, rope_theta=500000.0)),
    ),
    "ministral3": (
        "ministral3",
        GATED
        | dict(head_dim=16, pad_token_id=None)
        | dict(rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.3)),
    ),
    "gpt_oss": (
        "gpt_oss",
        GATED
        | TWO_KINDS
        | dict(head_dim=16, rope_parameters=YARN | dict(truncate=False))
        | dict(intermediate_size=64, num_local_experts=4, num_experts_per_tok=2, swiglu_limit=1.0),
    ),
}
VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
)
TOKENS = np.random.default_rng(0).integers(97, size=(3, 48))


def save_random(name, folder, **options):
    family, settings = CONFIGS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))  # it writes into the rope settings
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in (*model.parameters(), *(x for name, x in model.named_buffers() if "layer_scalar" in name)):
        parameter.data += 0.15 * torch.randn_like(parameter)
    for layer in (x for x in model.modules() if hasattr(x, "A_log")):  # or it would forget within a token or two
        layer.A_log.data -= 4
    model.to(options.pop("dtype", torch.float32)).save_pretrained(folder, **options)
    return folder


def save_wrapped(name, wrapper, folder, **towers):
    """A random text model inside one that also sees. `wrapper` begins the names of that one's classes."""
    text = torch_model(save_random(name, folder / "text"))
    if wrapper == "Gemma3":  # which has no cap on its logits
        text.config.final_logit_softcapping = None
    settings = dict(text_config=text.config.to_dict(), tie_word_embeddings=text.config.tie_word_embeddings)
    config = getattr(transformers, f"{wrapper}Config")(**settings, **towers)
    whole = getattr(transformers, f"{wrapper}ForConditionalGeneration")(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder / "whole")
    return folder / "whole", whole


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def torch_logprobs(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor(tokens)).logits.log_softmax(-1).numpy()


def torch_model(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def theirs(folder, tokens):
    return torch_logprobs(torch_model(folder), tokens)


def load_with_adapters(folder):
    """New adapters change nothing, so one compiled program serves all of a family's tests, with and without LoRA."""
    return models.load(folder, lora_rank=2, lora_alpha=5.0)[0]


def ours(model, tokens, mask=None):
    """Log-probabilities. The text of the config files is dropped, or JAX would compile anew for each copy of them."""
    model = jax.tree.map(np.asarray, model)
    architecture = dataclasses.replace(model.architecture, config_json="{}", generation_json="{}", stop_ids=())
    for module in (model, *model.blocks):
        module.architecture = architecture
    return np.asarray(jax.nn.log_softmax(model(tokens, mask)))
