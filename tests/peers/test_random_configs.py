"""Checkpoints drawn at random over each architecture's config keys: llama.cpp computes what transformers does, or
pipe refuses and names the key."""

import json
import os
import random
import re
import subprocess

import checkpoints
import pytest
from checkpoints import llama_cpp_logits, worst_error
from test_architectures import AS_F32, recipe
from tiny_configs import LLAMA3, LONG_ROPE, YARN

DRAWS = int(os.environ.get("DRAWS", 8))

LINEAR = dict(rope_type="linear", factor=3.0, rope_theta=2e3)
ROPES = [
    dict(rope_type="default", rope_theta=300.0),
    LINEAR,
    YARN,
    YARN | dict(attention_factor=1.4),
    YARN | dict(mscale=1.0, mscale_all_dim=0.5),
    YARN | dict(mscale=1.0, mscale_all_dim=1.0),
    YARN | dict(beta_fast=2.0),
    YARN | dict(beta_slow=0.1),
    YARN | dict(truncate=False),
    LLAMA3 | dict(original_max_position_embeddings=32),
    dict(rope_type="dynamic", factor=2.0, rope_theta=1e4),
]
ON_OFF = [True, False]
COMMON = dict(tie_word_embeddings=ON_OFF, is_causal=ON_OFF)
DECODER = COMMON | dict(num_key_value_heads=[1, 4], rms_norm_eps=[1e-5, 1e-2], head_dim=[16, 32])
DECODER |= dict(hidden_act=["swish", "silu", "gelu"], rope_parameters=ROPES)
BIASES = dict(attention_bias=ON_OFF, mlp_bias=ON_OFF)
WINDOW = dict(sliding_window=[None, 24, 1000])
QWEN = DECODER | dict(sliding_window=[24], use_sliding_window=ON_OFF, max_window_layers=[0, 1, 2])
GEMMA = COMMON | dict(attention_bias=ON_OFF, num_key_value_heads=[1, 4], sliding_window=[5, 100])
GEMMA |= dict(query_pre_attn_scalar=[32, 32, 20], final_logit_softcapping=[None, 2.0])
GEMMA |= dict(hidden_activation=["gelu_new", "gelu_fast", "silu"], use_bidirectional_attention=ON_OFF)
SLIDING, FULL = "sliding_attention", "full_attention"

# By model in MODELS, the values that each key may take.
CHOICES = {
    "llama": DECODER | BIASES | dict(partial_rotary_factor=[1.0]),
    "mistral": DECODER | WINDOW,
    "mixtral": DECODER | WINDOW | dict(num_experts_per_tok=[1, 3, 4], num_local_experts=[4, 6]),
    "qwen2": QWEN,
    "qwen3": QWEN | dict(attention_bias=ON_OFF),
    "qwen3moe": QWEN | dict(attention_bias=ON_OFF, norm_topk_prob=ON_OFF, mlp_only_layers=[[], [], [0]]),
    "gemma2": GEMMA | dict(
        attn_logit_softcapping=[None, 1.0, 3.0], rope_parameters=ROPES,
        layer_types=[[SLIDING, SLIDING], [FULL, FULL], [FULL, SLIDING]]),
    "gemma3": GEMMA | dict(
        attn_logit_softcapping=[1.0], sliding_window_pattern=[1, 2, 3],
        rope_parameters=[{FULL: rope, SLIDING: local} for rope in ROPES[:4] for local in (ROPES[0], ROPES[0], LINEAR)]),
    "phi3": DECODER | WINDOW | dict(rope_parameters=[ROPES[0], ROPES[0] | dict(partial_rotary_factor=0.5)]),
    "phi3-long": WINDOW | dict(
        original_max_position_embeddings=[16, 256],
        rope_parameters=[LONG_ROPE | extra for extra in (dict(factor=3.0), dict(attention_factor=1.3))]),
    "gpt2": COMMON | dict(
        n_inner=[96], layer_norm_epsilon=[1e-2], activation_function=["gelu_pytorch_tanh", "gelu", "relu"],
        scale_attn_weights=ON_OFF, scale_attn_by_inverse_layer_idx=ON_OFF, reorder_and_upcast_attn=ON_OFF),
    "olmo2": DECODER | dict(attention_bias=ON_OFF),
    "smollm3": DECODER | BIASES | WINDOW | dict(use_sliding_window=ON_OFF, no_rope_layers=[[1, 0] * 2, [1, 1, 1, 0]]),
    "granite": DECODER | BIASES | dict(attention_multiplier=[0.05, 0.4], logits_scaling=[0.5, 8.0]),
    "deepseek-v3": COMMON | dict(
        rope_parameters=ROPES, attention_bias=ON_OFF, q_lora_rank=[None, 24], rope_interleave=ON_OFF,
        first_k_dense_replace=[0, 2], n_group=[2, 4, 6], topk_group=[1, 2], num_experts_per_tok=[1, 2],
        norm_topk_prob=ON_OFF, routed_scaling_factor=[1.0, 0.5], hidden_act=["gelu"], n_shared_experts=[1, 3]),
}  # fmt: skip


def draw(name, seed):
    """Changes about three keys, so that a refused one does not hide too many others."""
    chance, choices = random.Random(f"{name} {seed}"), CHOICES[name]
    changes = {key: chance.choice(values) for key, values in choices.items() if chance.random() < 3 / len(choices)}
    if "use_sliding_window" in changes:
        changes.setdefault("sliding_window", 24)
    # transformers cannot build Mixtral's YaRN without it.
    if name == "mixtral" and "rope_parameters" in changes:
        changes.setdefault("head_dim", 16)
    if name == "deepseek-v3" and changes.get("topk_group") == 1:
        changes.setdefault("num_experts_per_tok", 2)
    return changes, chance.random() < 0.5


def respell(folder):
    """Rewrites the rope settings as transformers 4 saved them."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        outer = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        scaling = None if rope["rope_type"] == "default" else {"type": rope.pop("rope_type")} | rope
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config | outer | dict(rope_scaling=scaling)))


def keys_in(value):
    items = value.items() if isinstance(value, dict) else []
    return {name for key, inner in items for name in (key, *keys_in(inner))}


@pytest.mark.parametrize("name", CHOICES)
def test_llama_cpp_agrees_with_transformers_or_pipe_names_the_key(name, pipe, tmp_path):
    converted = 0
    for seed in range(DRAWS):
        (changes, old_spelling), folder = draw(name, seed), tmp_path / str(seed)
        expected = checkpoints.save(name, folder / "hf", changes)
        if old_spelling:
            respell(folder / "hf")
        (folder / "recipe.toml").write_text(recipe("hf", AS_F32))
        done = subprocess.run([pipe, "run", "recipe.toml"], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            named = set(re.findall(r"`(\w+)`", done.stderr))
            # llama.cpp's DeepSeek needs a key that a plain YaRN lacks.
            drawn = keys_in(changes) | ({"mscale_all_dim"} if "rope_parameters" in changes else set())
            assert done.returncode == 1 and named & drawn, (changes, done.stderr)
            assert not (folder / "dist/out.gguf").exists()
            continue
        keys = checkpoints.read(folder / "dist/out.gguf")[0]
        context = next(value for key, (_, value) in keys.items() if key.endswith(".context_length"))
        # A causal model's first logits do not depend on the tokens that lie past a cut context.
        if context < len(expected) and changes.get("is_causal") is False:
            continue
        found = llama_cpp_logits(folder / "dist/out.gguf")
        assert worst_error(found[:context], expected[:context]) < checkpoints.tolerance(name), changes
        converted += 1
    assert converted >= DRAWS // 4
