"""`pipe plan` on each family at full size: transformers' default config, which is a published model's, and a sparse
file with that model's tensors."""

import json
import math

import checkpoints
import peers
import pytest
import torch
import transformers
from test_architectures import recipe
from tiny_configs import MODELS
from transformers.core_model_loading import revert_weight_conversion

# Where the defaults are no published model's, values of the kind that the family publishes.
QWEN2_VL = dict(text_config=dict(rms_norm_eps=1e-6))
PUBLISHED = {
    "glm4": dict(eos_token_id=2),
    "glm4_moe": dict(head_dim=128),
    "lfm2_moe": dict(layer_types=["conv", "conv", "full_attention", "conv"] * 8),
    "nemotron_h": dict(
        layers_block_type=["linear_attention", "moe", "full_attention", "moe"] * 13,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
    ),
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": QWEN2_VL,
    "qwen3_moe": dict(norm_topk_prob=True),
    "qwen4_exp_text": dict(
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4,
        partial_rotary_factor=0.25,
        output_gate_type="sigmoid",
    ),
}


def write_sparse(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype, size = ("BF16", 2) if tensor.is_floating_point() else ("I64", 8)
        start, end = end, end + size * math.prod(tensor.shape)
        header[name] = dict(dtype=dtype, shape=list(tensor.shape), data_offsets=[start, end])
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, *_ in MODELS.values()}))
def test_a_published_model_is_planned(model_type, pipe, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, **PUBLISHED.get(model_type, {}))
    with torch.device("meta"):
        model = checkpoints.auto_class(config).from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(tmp_path / "hf")
    checkpoints.save_bpe(tmp_path / "hf")
    tensors = {name: it for name, it in model.state_dict().items() if name not in model.all_tied_weights_keys}
    write_sparse(tmp_path / "hf/model.safetensors", revert_weight_conversion(model, tensors))
    (tmp_path / "recipe.toml").write_text(recipe("hf", ("quantize", 'preset = "Q4_K_M"')))
    (output,) = json.loads(peers.run(pipe, "plan", "recipe.toml", "--json", cwd=tmp_path))["outputs"]
    assert 3 < 8 * output["bytes"] / model.num_parameters() < 8
