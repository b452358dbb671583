"""Every preset gives every tensor the type that llama-quantize gives it."""

import json
import re
import subprocess
from dataclasses import dataclass

import checkpoints
import gguf
import numpy as np
import peers
import pytest
from test_architectures import recipe

QUANTIZE = peers.LLAMA / "llama-quantize"


@dataclass
class Model:
    architecture: str = "llama"
    layers: int = 17
    width: int = 256
    down_width: int = 256
    kv_heads: int = 8
    experts: int = 0
    tied: bool = False
    attention: tuple = ("attn_q", "attn_k", "attn_v", "attn_output")
    shared_expert: bool = False
    stacked: tuple = ()
    keys: tuple = ()

    def shapes(self):
        matrix = (2, self.width)
        yield from [("token_embd", matrix), ("output_norm", (self.width,)), ("position_embd", matrix)]
        if not self.tied:
            yield "output", matrix
        layer = {name: matrix for name in self.attention} | {"attn_q_norm": matrix, "attn_rel_b": matrix}
        layer |= {name: (8, *matrix) for name in self.stacked}
        for name in ["ffn_gate", "ffn_up", "ffn_down"]:
            shape = (2, self.down_width) if name == "ffn_down" else matrix
            if self.experts:
                layer |= {f"{name}_exps": (self.experts, *shape), "ffn_gate_inp": matrix}
            if self.shared_expert or not self.experts:
                layer[name + "_shexp" * self.shared_expert] = shape
        # Sorted as text, so that layer 10 comes before layer 2 in the file.
        yield from sorted((f"blk.{i}.{name}", shape) for i in range(self.layers) for name, shape in layer.items())

    def write(self, folder):
        model = gguf.GGUFWriter(folder / "model.gguf", self.architecture)
        model.add_block_count(self.layers)
        model.add_context_length(128)
        model.add_embedding_length(self.width)
        model.add_feed_forward_length(self.width)
        model.add_head_count(8)
        model.add_head_count_kv(self.kv_heads)
        model.add_layer_norm_eps(1e-5)
        model.add_layer_norm_rms_eps(1e-5)
        for key, value in self.keys:
            add = {list: model.add_array, int: model.add_uint32, float: model.add_float32, bool: model.add_bool}
            add[type(value)](f"{self.architecture}.{key}", value)
        if self.experts:
            model.add_expert_count(self.experts)
            model.add_expert_used_count(2)
        imatrix = gguf.GGUFWriter(folder / "imatrix.gguf", "llama")
        imatrix.add_type("imatrix")
        imatrix.add_array("imatrix.datasets", ["text"])
        imatrix.add_uint32("imatrix.chunk_count", 1)
        imatrix.add_uint32("imatrix.chunk_size", 512)
        for name, shape in self.shapes():
            model.add_tensor(f"{name}.weight", np.ones(shape, np.float16))
            matrices = shape[0] if len(shape) == 3 else 1
            if name.startswith("blk."):
                imatrix.add_tensor(f"{name}.weight.in_sum2", np.ones((matrices, shape[-1]), np.float32))
                imatrix.add_tensor(f"{name}.weight.counts", np.ones((matrices, 1), np.float32))
        for writer in [model, imatrix]:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()


# The keys without which llama.cpp does not load these architectures.
GLM5 = {
    "attention.key_length_mla": 32, "attention.value_length_mla": 32, "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32, "ssm.conv_kernel": 4, "kda.head_dim": 32, "expert_feed_forward_length": 32,
    "expert_shared_count": 1, "attention.indexer.head_count": 1, "attention.indexer.key_length": 32,
    "attention.indexer.top_k": 4, "attention.indexer.kpool": 2, "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 1, "hyper_connection.epsilon": 1e-6,
}
MUSE = {
    "post_norm_epsilon": 1e-5, "attention.sliding_window": 64, "rope.freq_base_swa": 1e4, "logit_scale": 1.0,
    "final_logit_softcapping": 30.0, "moe_latent_size": 32, "expert_weights_scale": 1.0, "expert_gating_func": 1,
    "expert_weights_norm": True, "attention.sliding_window_pattern": [True, False],
}
MODELS = {
    "dense": Model(),
    "tied, shared heads": Model(layers=30, kv_heads=2, tied=True),
    "narrow": Model(layers=3, width=288, tied=True),
    "odd": Model(layers=2, down_width=40),
    "70B": Model(layers=80, kv_heads=1),
    "8 experts": Model(experts=8, kv_heads=2),
    "shared expert": Model("qwen2moe", experts=4, shared_expert=True),
    "falcon": Model("falcon", attention=("attn_qkv", "attn_output")),
    "fused attention": Model("gpt2", layers=9, attention=("attn_qkv", "attn_output"), tied=True),
    "fused gate": Model(layers=9, attention=("attn_qkv_gate", "attn_output", "engram_gate", "conv_dw", "hc_attn_fn")),
    "stacked, yet no experts": Model(layers=2, experts=4, stacked=("attn_k_b",)),
    "72B with vision": Model("qwen2vl", layers=80, kv_heads=1, keys=[("rope.dimension_sections", [4, 4, 8, 0])]),
    "glm5-next": Model("glm5-next", layers=2, experts=4, keys=GLM5.items(),
                       attention=("attn_q_a", "nextn.eh_proj", "attn_k_b", "hc_attn_fn", "attn_output")),
    "muse-spark": Model("muse-spark", layers=2, experts=4, keys=MUSE.items(),
                        attention=("attn_gate", "ffn_latent_down", "attn_output")),
}


@pytest.fixture(scope="module")
def presets():
    usage = subprocess.run([QUANTIZE, "--help"], capture_output=True, text=True).stdout
    found = re.findall(r"^ +\d+ +or +(\w+) +:", usage, re.MULTILINE)
    assert len(found) > 30
    return found


def their_types(folder, preset, weighted):
    """Each tensor's type, or nothing if llama-quantize has no fallback; and whether it demands an imatrix."""
    imatrix = ["--imatrix", "imatrix.gguf"] if weighted else []
    command = [QUANTIZE, "--dry-run", *imatrix, "model.gguf", preset, "1"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    if "no tensor type fallback" in log:
        return None, False
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", log, re.MULTILINE)
    assert lines, log[-2000:]
    return {name: (new or old).upper() for name, old, new in lines}, "require an imatrix" in log


def plan(pipe, folder, presets, weighted):
    weigh = '[stages.weighted]\nkind = "imatrix-weight"\ninput = "model"\nfile = "imatrix.gguf"'
    (folder / "recipe.toml").write_text(f"""
        version = 1
        [stages.model]
        kind = "load"
        source = "model.gguf"
        {weigh if weighted else ""}
        [stages.quantized]
        kind = "quantize"
        input = "{"weighted" if weighted else "model"}"
        for_each = {{ preset = {json.dumps(presets)} }}
        preset = "${{preset}}"
        [stages.file]
        kind = "encode"
        input = "quantized"
        format = "gguf"
        path = "${{preset}}"
    """)
    outputs = json.loads(peers.run(pipe, "plan", "recipe.toml", "--json", cwd=folder))["outputs"]
    return {output["path"]: {tensor["name"]: tensor["type"] for tensor in output["tensors"]} for output in outputs}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_types_agree(pipe, presets, tmp_path, name, weighted):
    MODELS[name].write(tmp_path)
    theirs = {preset: their_types(tmp_path, preset, weighted) for preset in presets}
    possible = {preset: types for preset, (types, demands) in theirs.items() if types and not demands}
    assert len(possible) > 15
    assert plan(pipe, tmp_path, list(possible), weighted) == possible
    for preset in (preset for preset, (_, demands) in theirs.items() if demands):
        with pytest.raises(RuntimeError, match="needs an importance matrix"):
            plan(pipe, tmp_path, [preset], weighted)


@pytest.mark.parametrize("name", checkpoints.MODELS)
def test_types_agree_for_each_architecture(pipe, run_recipe, tmp_path, name):
    model_type, _, settings = checkpoints.MODELS[name]
    wide = {"hidden_size": 256} if "hidden_size" in settings and model_type not in ("phi3", "qwen4_exp_text") else {}
    checkpoints.save(name, tmp_path / "hf", wide)
    (run_recipe(recipe("hf")) / "out.gguf").rename(tmp_path / "model.gguf")
    theirs = {preset: their_types(tmp_path, preset, False)[0] for preset in ["Q3_K_M", "Q4_K_M", "IQ4_XS", "Q8_0"]}
    for preset, ours in plan(pipe, tmp_path, [preset for preset in theirs if theirs[preset]], False).items():
        # pipe keeps DeepSeek-V4's position biases in F32.
        assert {it: ours[it] for it in ours if ours[it] != theirs[preset][it] and "compressor_ape" not in it} == {}
