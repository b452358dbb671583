"""What vLLM 0.36 demands of a compressed-tensors folder, as its loader has it. vLLM itself needs a GPU."""

import collections
import json
import re

import safetensors.torch
import torch
from compressed_tensors import QuantizationConfig

# The last word of a module's name, and what vLLM joins it into. Parts follow each other in this order.
FUSED = dict.fromkeys(["q_proj", "k_proj", "v_proj", "query", "key", "value"], "qkv")
FUSED |= dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "gate_up")
FUSED |= dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], "qkv_a")
FUSED |= dict.fromkeys(["in_proj_qkv", "in_proj_z"], "qkvz") | dict.fromkeys(["in_proj_b", "in_proj_a"], "ba")
FORMATS = {("int", 128): "pack-quantized", ("int", 64): "pack-quantized", ("int", 32): "pack-quantized"}
FORMATS |= {("float", None): "float-quantized", ("float", 16): "nvfp4-pack-quantized"}
FORMATS |= {("float", 32): "mxfp4-pack-quantized"}


def read(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert {it.name for it in folder.glob("*.safetensors")} == set(index.values())
    files = {name: safetensors.torch.load_file(folder / name) for name in set(index.values())}
    assert sum(map(len, files.values())) == len(index)
    return json.loads((folder / "config.json").read_text()), {name: files[file][name] for name, file in index.items()}


def matches(module, targets):
    return any(re.match(it[3:], module) if it.startswith("re:") else it in (module, "Linear") for it in targets)


def group_of(module, config):
    """`None` if it is ignored. Older versions fail on a module that is neither ignored nor targeted."""
    if matches(module, config["ignore"]):
        return None
    [name] = [name for name, group in config["config_groups"].items() if matches(module, group["targets"])]
    return name


def check_module(module, tensors, group):
    weights, scale = group["weights"], tensors[f"{module}.weight_scale"]
    assert group["format"] == FORMATS[weights["type"], weights.get("group_size")]
    is_fp8 = group["format"] == "float-quantized"
    assert (group["input_activations"] is not None) == is_fp8
    codes = tensors[f"{module}.weight" if is_fp8 else f"{module}.weight_packed"]
    rows, width = len(codes), codes.shape[1] * codes.element_size() * 8 // weights["num_bits"]
    block = weights.get("block_structure", [1, weights.get("group_size", width)])
    assert width % block[1] == 0 and scale.shape == (-(-rows // block[0]), width // block[1])
    assert (scale.float() > 0).all() and codes.float().isfinite().all()
    assert (f"{module}.weight_zero_point" in tensors) != weights["symmetric"]
    if weights["type"] == "int":
        assert tensors[f"{module}.weight_shape"].tolist() == [rows, width]
    return rows


def check(folder):
    """Returns how many modules each group of the config has."""
    stated, tensors = read(folder)
    config = stated["quantization_config"]
    QuantizationConfig.model_validate(config)
    groups = config["config_groups"]
    formats = {group["format"] for group in groups.values()}
    assert config["format"] == (formats.pop() if len(formats) == 1 else "mixed-precision")
    assert len(groups) == 1 or not any("Linear" in group["targets"] for group in groups.values())
    assert group_of("lm_head", config) is None

    counts, fused, experts = collections.Counter(), collections.defaultdict(dict), collections.defaultdict(set)
    for name, tensor in tensors.items():
        module, _, ending = name.rpartition(".")
        is_table = re.search("embed|_emb", module.rpartition(".")[2])
        if ending not in ("weight", "weight_packed") or tensor.dim() != 2 or is_table:
            continue
        group = group_of(module, config)
        assert (group is not None) == (f"{module}.weight_scale" in tensors), module
        rows = group and check_module(module, tensors, groups[group])
        counts[group] += 1
        parent, _, last = module.rpartition(".")
        if last in FUSED:
            fused[parent, FUSED[last]][last] = group, rows, tensors.get(f"{module}.weight_global_scale", torch.ones(1))
        if found := re.match(r"(.*\.experts)\.\d+\.", module):
            experts[found[1]].add(group)

    for (parent, _), parts in fused.items():
        kinds, rows, scales = zip(*(parts[it] for it in FUSED if it in parts), strict=True)
        assert len(set(kinds)) == 1 and len({it.item() for it in scales}) == 1, parent
        if kinds[0] and groups[kinds[0]]["weights"]["strategy"] == "block":
            assert all(it % 128 == 0 for it in (rows if ".experts." in parent else rows[:-1])), parent
    assert all(len(kinds) == 1 for kinds in experts.values())
    return counts
