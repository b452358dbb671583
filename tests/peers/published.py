"""Respells a checkpoint that transformers has saved as its family publishes it, draft layers included."""

import json
import re
import shutil

import safetensors.torch
import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def exponents(shape):
    """The power of two of each block of 32 in these tests' MXFP4 weights."""
    return -4 - (torch.arange(shape[-2])[:, None] + torch.arange(shape[-1] // 32)).expand(*shape[:-1], -1) % 2


def random_mxfp4(shape):
    return FP4[torch.randint(16, shape)] * 2.0 ** exponents(shape).repeat_interleave(32, -1)


def packed_mxfp4(weight):
    """Two codes a byte, the first in the low bits, and a biased exponent for each block."""
    values = weight.float() / 2.0 ** exponents(weight.shape).repeat_interleave(32, -1)
    codes = (values[..., None] == FP4).int().argmax(-1).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponents(weight.shape) + 127).to(torch.uint8).contiguous()


def noise(*shape):
    return (torch.randn(*shape) * 0.15).bfloat16()


def copy_layer(weights, source, target, without="(?!)"):
    """Adds tensors like those whose names start with `source`, with other values."""
    for name in [name for name in weights if name.startswith(source) and not re.search(without, name)]:
        weights[target + name.removeprefix(source)] = weights[name].flip(-1)


def joint(weights, prefix, names=("eh_proj", "enorm", "hnorm", "shared_head.norm")):
    weights |= {f"{prefix}{name}.weight": noise(64, 128) if name == names[0] else noise(64) for name in names}


def qwen(config, text, weights, layers):
    copy_layer(weights, f"{layers}1.", "mtp.layers.0.")
    joint(weights, "mtp.", ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"])


def qwen4exp(config, text, weights, layers):
    text["layer_types"] = [kind.replace("indexed", "full") for kind in text["layer_types"]]
    copy_layer(weights, f"{layers}1.", "mtp.layers.0.")
    copy_layer(weights, "model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    shapes = dict(fc_embedding=(64, 64), fc_hidden=(64, 64), pre_fc_norm_embedding=(64,), pre_fc_norm_hidden=(192,))
    weights |= {f"mtp.{name}.weight": noise(*shape) for name, shape in shapes.items()}


def qwen3vlmoe(config, text, weights, layers):
    weights |= {name: tensor.mT.contiguous() for name, tensor in weights.items() if ".experts." in name}


def gemma4(config, text, weights, layers):
    full = next(iter(text.pop("per_layer_config").values()))
    text |= dict(global_head_dim=full["head_dim"], num_global_key_value_heads=full.get("num_key_value_heads"))


def gpt_oss(config, text, weights, layers):
    text["quantization_config"] = dict(quant_method="mxfp4")
    for name in [name for name in weights if name.endswith("_proj")]:
        codes, weights[name + "_scales"] = packed_mxfp4(weights.pop(name).mT)
        weights[name + "_blocks"] = codes.unflatten(-1, (-1, 16)).contiguous()


def glm(config, text, weights, layers, source=1):
    last = text["num_hidden_layers"]
    text["num_nextn_predict_layers"] = 1
    copy_layer(weights, f"{layers}{source}.", f"{layers}{last}.", without="hc_")
    joint(weights, f"{layers}{last}.")


def glm5_next(config, text, weights, layers):
    glm(config, text, weights, layers)
    names = dict(head_dim="head_dim", num_heads="num_heads", short_conv_kernel_size="conv_kernel_dim")
    names |= dict(gate_lower_bound="lower_bound")
    text["linear_attn_config"] = {name: text.pop(f"linear_{flat}") for name, flat in names.items()}
    text["mla_use_nope"] = True
    text["first_k_dense_replace"] = text.pop("mlp_layer_types").count("dense")


def deepseek4(config, text, weights, layers):
    rope = text.pop("rope_parameters")["compress"]
    text["rope_scaling"] = {key: rope[key] for key in ("rope_type", "factor", "original_max_position_embeddings")}
    ratios = dict(sliding_attention=0, compressed_sparse_attention=4, heavily_compressed_attention=128)
    text["compress_ratios"] = [ratios[kind] for kind in text.pop("layer_types")] + [0]
    text["num_hash_layers"] = text.pop("mlp_layer_types").count("hash_moe")
    text["qk_rope_head_dim"] = int(text.pop("partial_rotary_factor") * text["head_dim"])
    text["quantization_config"] = dict(quant_method="fp8", weight_block_size=[128, 128])
    for name in list(weights):
        new = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
        weights[new.replace("attn.norm", "attn.kv_norm")] = weights.pop(name)
    for name in [name for name in weights if ".experts." in name]:
        codes, weights[name.replace("weight", "scale")] = packed_mxfp4(weights[name])
        weights[name] = codes.view(torch.int8)
    copy_layer(weights, "layers.2.", "mtp.0.", without="compressor")
    copy_layer(weights, "hc_head", "mtp.0.hc_head")
    weights |= {f"mtp.0.{name}.weight": noise(64, 64) for name in ("e_proj", "h_proj")}
    weights |= {f"mtp.0.{name}.weight": noise(64) for name in ("enorm", "hnorm", "norm")}


def nemotron(config, text, weights, layers):
    letters = dict(linear_attention="M", full_attention="*", mlp="-", moe="E")
    text["hybrid_override_pattern"] = "".join(letters[kind] for kind in text.pop("layers_block_type"))
    text |= dict(num_hidden_layers=3, time_step_limit=[0.0, float("inf")])
    if "E" not in text["hybrid_override_pattern"]:
        for key in [key for key in text if re.search("expert|moe_|n_group$|topk", key)]:
            del text[key]
        return
    text["num_nextn_predict_layers"] = 1
    copy_layer(weights, f"{layers}0.", "mtp.layers.0.")
    copy_layer(weights, f"{layers}2.", "mtp.layers.1.")
    joint(weights, "mtp.layers.", ["0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"])


def granite(config, text, weights, layers):
    text["layer_types"] = [dict(linear_attention="mamba").get(kind, "attention") for kind in text["layer_types"]]


def lfm2(config, text, weights, layers):
    text["block_ff_dim"] = text.pop("intermediate_size")


def cohere2(config, text, weights, layers):
    text["rotary_pct"] = 1.0


RESPELL = {
    "qwen35": qwen, "qwen35moe": qwen, "qwen3next": qwen, "qwen4exp": qwen4exp, "qwen3vlmoe": qwen3vlmoe,
    "gemma4": gemma4, "gemma4-moe": gemma4, "gpt-oss": gpt_oss, "glm4moe": glm,
    "glm-dsa": lambda *parts: glm(*parts, source=2), "glm5-next": glm5_next, "deepseek4": deepseek4,
    "nemotron-h": nemotron, "nemotron-h-moe": nemotron, "granitehybrid": granite, "granitehybrid-dense": granite,
    "granite-micro": granite, "lfm2": lfm2, "cohere2": cohere2,
}  # fmt: skip
WITH_DRAFTS = ["qwen35", "qwen3next", "qwen4exp", "glm4moe", "glm-dsa", "glm5-next", "deepseek4", "nemotron-h-moe"]


def respell(name, saved, folder):
    """Copies the folder `saved`, in the publisher's spelling."""
    shutil.copytree(saved, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    config, weights = json.loads((folder / "config.json").read_text()), {}
    for shard in saved.glob("model*.safetensors"):
        weights |= safetensors.torch.load_file(shard)
    layers = next(name for name in weights if ".layers.0." in name and "vis" not in name).split("0.")[0]
    torch.manual_seed(1)
    RESPELL[name](config, config.get("text_config", config), weights, layers)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
