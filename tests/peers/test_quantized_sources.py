"""Checkpoints that are shipped quantized, against the programs that pack and unpack them."""

import json
import shutil

import checkpoints
import gguf
import pytest
import safetensors.torch
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn
MXFP4 = gguf.GGMLQuantizationType.MXFP4


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3moe")
    checkpoints.save("qwen3moe", folder)
    return folder


@pytest.fixture
def write(original, tmp_path):
    """Saves the model with each projection replaced by the tensors that `pack(module, weight)` names."""

    def write(name, settings, pack):
        torch.manual_seed(0)
        folder, weights = shutil.copytree(original, tmp_path / name), {}
        for key, weight in safetensors.torch.load_file(original / "model.safetensors").items():
            module = key.removesuffix(".weight")
            parts = pack(module, weight.float()) if module.endswith("_proj") else {"weight": weight}
            weights |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config |= {"quantization_config": settings} if settings else {}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.fixture
def convert(run_recipe):
    def convert(folder, keys='type = "F32"'):
        out = run_recipe(f"""
            version = 1
            stages.model = {{ kind = "load", source = "{folder.name}" }}
            stages.typed = {{ kind = "quantize", input = "model", {keys} }}
            stages.file = {{ kind = "encode", input = "typed", format = "gguf", path = "{folder.name}.gguf" }}
        """)
        return checkpoints.read(out / f"{folder.name}.gguf")[1]

    return convert


def assert_same_values(ours, theirs):
    def values(tensor):
        return torch.frombuffer(bytearray(tensor[2]), dtype=torch.float32)

    assert {name: tensor[:2] for name, tensor in ours.items()} == {name: it[:2] for name, it in theirs.items()}
    assert [name for name in ours if not torch.equal(values(ours[name]), values(theirs[name]))] == []


@pytest.fixture
def check(write, convert):
    """`pack` gives a module's tensors, and the weight that a peer makes of them."""

    def check(settings, pack):
        weights = {}

        def parts(module, weight):
            tensors, weights[module] = pack(module, weight)
            return tensors

        ours = convert(write("packed", settings, parts))
        assert_same_values(ours, convert(write("floats", None, lambda module, _: {"weight": weights[module].float()})))

    return check


def group(form, targets=("Linear",), **weights):
    return quantization.QuantizationScheme(targets=list(targets), format=form, weights=weights)


def compress(scheme, weight):
    """The library's own scales, packing and unpacking."""
    args, (rows, columns) = scheme.weights, weight.shape
    height, width = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or columns)
    blocks = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high, state = blocks.amin((1, 3)), blocks.amax((1, 3)), {"weight": weight}
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        low, high, args, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    packed = compressor.compress(state, scheme)
    return packed, compressor.decompress(packed, scheme)["weight"]


def settings_of(*groups):
    return dict(
        quant_method="compressed-tensors",
        format="mixed-precision" if len(groups) > 1 else groups[0].model_dump(mode="json")["format"],
        config_groups={f"group_{at}": it.model_dump(mode="json") for at, it in enumerate(groups)},
    )


GROUPS = dict(strategy="group", group_size=32)
FLOAT8 = dict(num_bits=8, type="float")
MX = dict(**GROUPS, type="float", scale_dtype=torch.uint8, zp_dtype=torch.uint8)
NVFP4 = group("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16, scale_dtype=FP8)
SCHEMES = {
    **{f"{bits} bits": group("pack-quantized", num_bits=bits, **GROUPS, symmetric=False) for bits in range(2, 9)},
    "4 bits, symmetric": group("pack-quantized", num_bits=4, **GROUPS),
    "3 bits by channel": group("pack-quantized", num_bits=3, strategy="channel", symmetric=False),
    "8 bits by tensor": group("pack-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "int8": group("int-quantized", num_bits=8, strategy="channel"),
    "naive": group("naive-quantized", num_bits=4, **GROUPS, symmetric=False),
    "fp8 by tensor": group("float-quantized", **FLOAT8, strategy="tensor"),
    "fp8 by channel": group("float-quantized", **FLOAT8, strategy="channel"),
    "fp8 by block": group("float-quantized", **FLOAT8, strategy="block", block_structure=[24, 16]),
    "mxfp8": group("mxfp8-quantized", num_bits=8, **MX),
    "mxfp4": group("mxfp4-pack-quantized", num_bits=4, **MX),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors_unpack_as_in_their_library(check, name):
    check(settings_of(SCHEMES[name]), lambda _, weight: compress(SCHEMES[name], weight))


def test_a_module_takes_the_group_that_names_it_most_closely(check):
    query = "model.layers.1.self_attn.q_proj"
    rest = group("pack-quantized", num_bits=4, **GROUPS)
    attention = group("pack-quantized", ["re:.*self_attn"], num_bits=8, strategy="channel")
    named = group("float-quantized", [query], **FLOAT8, strategy="block", block_structure=[48, 32])

    def pack(module, weight):
        return compress(named if module == query else attention if "attn" in module else rest, weight)

    check(settings_of(rest, attention, named), pack)


@pytest.mark.parametrize("method", ["compressed-tensors", "modelopt"])
def test_nvfp4_is_what_ggml_makes_of_the_converters_blocks(check, method):
    def pack(_, weight):
        parts, rounded = compress(NVFP4, torch.nn.functional.pad(weight, (0, -weight.shape[1] % 64)))
        codes, scales, inverse = (parts[f"weight_{it}"] for it in ["packed", "scale", "global_scale"])
        # A power of two makes the result exact in any order of operations.
        factor, width = torch.exp2(-inverse.log2().round()), weight.shape[1]
        blocks, _ = checkpoints.converter()[1].ModelBase._nvfp4_pack(codes, scales)
        values = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4))
        # The library unpacks to BF16.
        assert torch.allclose(values / inverse, rounded.float(), rtol=0.02)
        codes, parts = codes[:, : width // 2], dict(weight_scale=scales[:, : width // 16])
        if method == "modelopt":
            parts |= dict(weight=codes, weight_scale_2=factor[0], input_scale=torch.rand(()))
        else:
            parts |= dict(weight_packed=codes, weight_global_scale=1 / factor, input_global_scale=torch.rand(1))
        return parts, values[:, :width] * factor

    check(settings_of(NVFP4) if method != "modelopt" else dict(quant_method=method, quant_algo="NVFP4"), pack)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def test_awq_unpacks_as_compressed_tensors_converts_it(check):
    scheme = SCHEMES["4 bits"]

    def pack(_, weight):
        rows, columns = weight.shape
        parts = dict(qweight=words(columns, rows // 8), qzeros=words(columns // 32, rows // 8))
        parts["scales"] = torch.rand(columns // 32, rows).half()
        theirs = AutoAWQConverter(group_size=32).process({f"m.{part}": it for part, it in parts.items()})
        theirs = {name.removeprefix("m."): it for name, it in theirs.items()}
        theirs["weight_scale"] = theirs["weight_scale"].float()
        return parts, BaseCompressor.get_value_from_registry("pack-quantized").decompress(theirs, scheme)["weight"]

    check(dict(quant_method="awq", bits=4, group_size=32, version="gemm", zero_point=True), pack)


def gptq(bits):
    def pack(_, weight):
        (rows, columns), middle = weight.shape, 1 << bits - 1
        # The converter does not wrap the largest stored zero point around.
        zeros = torch.randint(-middle, middle - 1, (columns // 16, rows), dtype=torch.int8)
        parts = dict(qweight=words(columns * bits // 32, rows), qzeros=pack_to_int32(zeros, bits))
        return parts | dict(scales=torch.rand(zeros.shape).half(), g_idx=torch.randperm(columns).int() // 16)

    return pack


def fp8(scale_name, scale_shape, activation):
    def pack(_, weight):
        scale = torch.rand(scale_shape(*weight.shape)) / 50
        return {"weight": (weight * 100).to(FP8), scale_name: scale, activation: torch.rand(())}

    return pack


GPTQ = dict(quant_method="gptq", group_size=16, desc_act=True)
CONVERTED = {
    **{f"gptq, {bits} bits": (GPTQ | dict(bits=bits), gptq(bits)) for bits in [2, 4, 8]},
    "gptq v2": (GPTQ | dict(bits=4, checkpoint_format="gptq_v2"), gptq(4)),
    "mistral": (dict(quant_method="fp8"), fp8("qscale_weight", lambda rows, _: (rows, 1), "qscale_act")),
    "modelopt by block": (
        dict(quant_method="modelopt", quant_algo="FP8_PB_WO"),
        fp8("weight_scale", lambda rows, columns: (rows // 16, 1, columns // 16, 1), "input_scale"),
    ),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_weights_unpack_as_in_llama_cpps_converter(write, convert, tmp_path, name):
    folder = write("packed", *CONVERTED[name])
    theirs = checkpoints.convert(folder, tmp_path / "theirs.gguf", "f32")
    assert_same_values(convert(folder), checkpoints.read(theirs)[1])


def test_deepseek_v4s_spelling_unpacks_as_in_transformers(check):
    def pack(module, weight):
        rows, columns = weight.shape
        if "experts" in module:
            codes, grid = words(rows, columns // 8).view(torch.int8), (rows, columns // 32)
        else:
            codes, grid = (weight * 100).to(FP8), (rows // 32, columns // 32)
        scale = torch.randint(115, 125, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        return dict(weight=codes, scale=scale), Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)

    check(dict(quant_method="fp8", scale_fmt="ue8m0", weight_block_size=[32, 32]), pack)


def test_gpt_osss_blocks_reach_the_file_as_the_converter_repacks_them(write, convert):
    """A Qwen that stacks its experts as gpt-oss does, but with the gate's rows first."""
    folder = write("packed", dict(quant_method="mxfp4"), lambda name, it: {} if "experts" in name else {"weight": it})
    weights, expected = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for layer in range(2):
        for name, shape in dict(gate_up=(4, 64, 2), down=(4, 64, 1)).items():
            blocks, scales = words(*shape, 4).view(torch.uint8), torch.randint(115, 125, shape, dtype=torch.uint8)
            stem = f"model.layers.{layer}.mlp.experts.{name}_proj"
            weights |= {f"{stem}_blocks": blocks, f"{stem}_scales": scales}
            repacked = checkpoints.converter()[1].ModelBase.repack_mxfp4_blocks(
                blocks.reshape(256, -1), scales.reshape(256, -1)
            )
            repacked = repacked.reshape(4, 64, -1)
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
            assert torch.equal(torch.from_numpy(gguf.dequantize(repacked, MXFP4)), values)
            parts = dict(down=repacked) if name == "down" else dict(gate=repacked[:, :32], up=repacked[:, 32:])
            expected |= {f"blk.{layer}.ffn_{part}_exps.weight": (MXFP4, it.tobytes()) for part, it in parts.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    for preset in ["MXFP4_MOE", "Q4_K_M"]:
        found = convert(folder, f'preset = "{preset}"')
        assert {name: (found[name][0], found[name][2]) for name in expected} == expected
