"""Folders in compressed-tensors, MLX and floats, as transformers and mlx-lm run them.

Each is compared with the same quantized weights as F32, so that a wrong layout is not lost in the rounding error.
"""

import json

import checkpoints
import numpy as np
import peers
import published
import pytest
import torch
import transformers
import vllm_rules
from checkpoints import MODELS, TOKENS, worst_error
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from huggingface_hub import ModelCard
from tiny_configs import HALF_M_ROPE

# isort: split
# MLX comes after torch, so that the newer libstdc++ is loaded.
import mlx.core as mx
import mlx_lm

VLLM = ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"]
MLX = ["MLX_2BIT", "MLX_3BIT", "MLX_4BIT", "MLX_5BIT", "MLX_6BIT", "MLX_8BIT", "MLX_MXFP4"]

# A dense, an expert and a hybrid model, wide enough for every group and block.
WIDE = dict(hidden_size=256, intermediate_size=384)
HYBRID = dict(linear_key_head_dim=128, linear_value_head_dim=128, linear_num_value_heads=4, head_dim=64)
HYBRID["rope_parameters"] = HALF_M_ROPE | dict(partial_rotary_factor=0.25)
KINDS = {
    "llama3": WIDE | dict(head_dim=256),
    "qwen3moe": WIDE | dict(head_dim=64, moe_intermediate_size=128),
    "qwen35": dict(text_config=MODELS["qwen35"][2]["text_config"] | WIDE | HYBRID),
}


def recipe(source, format, quantize, calibrated=True, more=""):
    text = f"""version = 1
        [stages]
        model = {{ kind = "load", source = {json.dumps(str(source))} }}
        quantized = {{ kind = "quantize", input = "{"equalized" if calibrated else "model"}", {quantize} }}
        folder = {{ kind = "encode", input = "quantized", format = "{format}", path = "folder", split = "150KB" }}
        exact = {{ kind = "encode", input = "quantized", format = "safetensors", path = "exact/" }}
        {more}
    """
    if calibrated:
        text += """
            calibrated = { kind = "calibrate", input = "model", context = 160, chunks = 2 }
            equalized = { kind = "equalize", input = "calibrated", strength = 0.3 }
        """
    return text


def in_transformers(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = checkpoints.auto_class(config).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


def logits(folder):
    return checkpoints.transformers_logits(in_transformers(folder))


@torch.no_grad()
def error_in_transformers(out):
    found, expected = in_transformers(out / "folder"), in_transformers(out / "exact")
    found.hf_quantizer.compressor.decompress_model(found)
    # It unpacks FP4 and experts to BF16, whatever the model's type.
    for name, parameter in expected.named_parameters():
        if ".experts." in name and expected.config.model_type != "llama4_text":
            parameter.copy_(parameter.bfloat16())
    return worst_error(*map(checkpoints.transformers_logits, [torch.nn.Module.float(found), expected]))


def mlx_logits(folder, tokens=TOKENS):
    model, _ = mlx_lm.load(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([list(map(int, tokens))]))[0])


def unpacked(folder):
    """Each weight as the compressed-tensors package decodes it."""
    config, tensors = vllm_rules.read(folder)
    config = config["quantization_config"]
    for module in [it.removesuffix(".weight_scale") for it in tensors if it.endswith(".weight_scale")]:
        scheme = QuantizationScheme.model_validate(config["config_groups"][vllm_rules.group_of(module, config)])
        own = {it.rpartition(".")[2]: tensors.pop(it) for it in list(tensors) if it.startswith(f"{module}.weight")}
        if own["weight_scale"].dtype == torch.bfloat16:
            own["weight_scale"] = own["weight_scale"].float()
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        tensors[f"{module}.weight"] = compressor.decompress(own, scheme)["weight"]
    return tensors


def assert_same_weights(out):
    found, expected = unpacked(out / "folder"), vllm_rules.read(out / "exact")[1]
    for name in [it for it in expected if it not in found]:
        stack, (experts, part) = expected.pop(name), stacked(name)
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        for number, matrix in enumerate(stack):
            halves = zip(parts, matrix.chunk(len(parts)), strict=True)
            expected |= {f"{experts}.{number}.{part}.weight": half for part, half in halves}
    assert found.keys() == expected.keys()
    assert [it for it in found if not torch.allclose(found[it].float(), expected[it].float(), 1e-6, 1e-7)] == []


def stacked(name):
    for old, new in [("input_linear.weight", "gate_up_proj"), ("output_linear.weight", "down_proj")]:
        name = name.replace(old, f"experts.{new}")
    return name.rsplit(".", 1)


@pytest.fixture(scope="module", params=KINDS)
def wide(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    checkpoints.save(request.param, folder, KINDS[request.param])
    return request.param, folder


@pytest.mark.parametrize("preset", VLLM)
def test_each_scheme_loads_in_transformers_and_keeps_vllms_rules(wide, preset, run_recipe):
    name, source = wide
    out = run_recipe(recipe(source, "compressed-tensors", f'preset = "{preset}", fallback = "error"'))
    assert vllm_rules.check(out / "folder")["group_0"] >= 12
    assert_same_weights(out)
    if name == "qwen3moe" and preset in ("W4A16_ASYM", "FP8_BLOCK", "NVFP4A16"):
        return  # transformers unpacks experts without their zero points, blocks or global scales.
    if not preset.startswith("FP8"):
        assert error_in_transformers(out) < 1e-3
    model = in_transformers(out / "folder", "auto")
    assert model.generate(torch.tensor([TOKENS[:4]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 6)


@pytest.mark.parametrize("preset", MLX)
def test_each_mlx_preset_runs_in_mlx_lm(wide, preset, run_recipe):
    out = run_recipe(recipe(wide[1], "mlx", f'preset = "{preset}", fallback = "error"'))
    assert worst_error(mlx_logits(out / "folder"), logits(out / "exact")) < 2e-2
    assert len(list(mlx_lm.stream_generate(*mlx_lm.load(out / "folder"), "Hello", max_tokens=2))) > 0


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    checkpoints.save(request.param, folder)
    return request.param, folder


NOT_COMPRESSED = {"gpt2": "Conv1D", "gpt-oss": "layouts of its own", "deepseek4": "published FP8 and FP4"}
# transformers takes the experts of the first four only as stacks of floats. In the others it loses float tensors that
# it joins while loading.
ONLY_IN_VLLM = ["qwen3vlmoe", "gemma4-moe", "granitemoe", "granitehybrid", "qwen4exp", "glm5-next"]
NOT_IN_MLX = dict.fromkeys(["qwen4exp", "glm5-next", "deepseek4"], "mlx-lm does not know") | {"glm-dsa": "indexer"}


def test_each_architecture_as_compressed_tensors(saved, run_recipe):
    name, source = saved
    text = recipe(source, "compressed-tensors", 'preset = "W4A16"')
    if name in NOT_COMPRESSED:
        with pytest.raises(RuntimeError, match=NOT_COMPRESSED[name]):
            run_recipe(text)
        return
    out = run_recipe(text)
    assert vllm_rules.check(out / "folder").keys() - {None}
    if name in ONLY_IN_VLLM:
        assert_same_weights(out)
        again = 'version = 1\nstages.a = { kind = "load", source = "dist/folder" }\n'
        run_recipe(again + 'stages.b = { kind = "stats", input = "a" }', "--out", "again")
    else:
        assert error_in_transformers(out) < 1e-3


def test_each_architecture_in_mlx(saved, run_recipe):
    name, source = saved
    text = recipe(source, "mlx", 'preset = "MLX_4BIT"')
    if name in NOT_IN_MLX:
        with pytest.raises(RuntimeError, match=NOT_IN_MLX[name]):
            run_recipe(text)
        return
    out = run_recipe(text)
    # mlx-lm has no sliding window for Gemma 2.
    length = 16 if name == "gemma2" else len(TOKENS)
    assert worst_error(mlx_logits(out / "folder")[:length], logits(out / "exact")[:length]) < 2e-2


@pytest.mark.parametrize("name", sorted(published.RESPELL.keys() - NOT_IN_MLX.keys()))
def test_published_spellings_give_the_same_mlx_model(name, run_recipe, tmp_path):
    expected = checkpoints.save(name, tmp_path / "saved")
    source = published.respell(name, tmp_path / "saved", tmp_path / "published")

    def run(source):
        return run_recipe(recipe(source, "mlx", 'preset = "MLX_8BIT"', calibrated=False), "--only", "folder") / "folder"

    if name == "gpt-oss":
        quantization = json.loads((run(source) / "config.json").read_text())["quantization"]
        assert quantization["model.layers.0.mlp.experts.down_proj"]["mode"] == "mxfp4"
        assert checkpoints.relative_error(mlx_logits(run(source)), expected) < 0.1
    else:
        assert worst_error(mlx_logits(run(source)), mlx_logits(run(tmp_path / "saved"))) < 1e-4


@pytest.mark.parametrize("format", ["compressed-tensors", "mlx"])
def test_a_target_chooses_a_mix_that_loads(wide, format, run_recipe):
    out = run_recipe(recipe(wide[1], format, "target = { bpw = 7 }"))
    config = json.loads((out / "folder/config.json").read_text())["quantization_config"]
    if format == "mlx":
        assert len(config) > 3
        assert worst_error(mlx_logits(out / "folder"), logits(out / "exact")) < 2e-2
    else:
        assert len(vllm_rules.check(out / "folder")) > 2
        assert error_in_transformers(out) < 1e-3


@pytest.mark.parametrize("format", ["compressed-tensors", "mlx"])
def test_a_fused_rotation_gives_the_folder_a_head_of_its_own(format, run_recipe, tmp_path):
    checkpoints.save("llama3", tmp_path / "hf", WIDE)
    rotations = '[{ application = { fused = "residual" } }, { application = { fused = "values" } }]'
    rotate = f'rotated = {{ kind = "rotate", input = "equalized", hadamard = {rotations} }}'
    text = recipe("hf", format, f'preset = "{"MLX_8BIT" if format == "mlx" else "W8A16"}"', more=rotate)
    out = run_recipe(text.replace('"quantize", input = "equalized"', '"quantize", input = "rotated"'))
    found = (mlx_logits if format == "mlx" else logits)(out / "folder")
    assert worst_error(found, logits(out / "exact")) < 2e-2
    assert checkpoints.relative_error(found, logits(tmp_path / "hf")) < 0.2


def test_an_embedding_model_keeps_its_pooling(run_recipe):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    out = run_recipe(recipe(f"hf:{name}", "compressed-tensors", 'preset = "W8A16"', calibrated=False))
    assert vllm_rules.check(out / "folder")["group_0"] == 36
    assert ModelCard.load(out / "folder/README.md").data.base_model == name
    assert json.loads((out / "folder/1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    model, report = transformers.AutoModel.from_pretrained(out / "folder", output_loading_info=True)
    assert not any(report.values())
    tokens = transformers.AutoTokenizer.from_pretrained(out / "folder")("A line of text", return_tensors="pt")
    found, expected = (it(**tokens)[0].mean(1) for it in (model, transformers.AutoModel.from_pretrained(name)))
    assert torch.cosine_similarity(found, expected) > 0.999


def test_the_shipped_recipe_writes_all_three(pipe, tmp_path):
    checkpoints.save("llama3", tmp_path / "hf", WIDE)
    shipped = peers.ROOT / "pipelines/every-runtime.toml"
    peers.run(pipe, "run", shipped, "--set=model=hf", "--set=name=tiny", "--set=chunks=2", cwd=tmp_path)
    out = tmp_path / "dist"
    found = [checkpoints.llama_cpp_logits(out / "tiny-Q4_K_M.gguf"), logits(out / "tiny-W4A16")]
    for each in [*found, mlx_logits(out / "tiny-MLX_4BIT")]:
        assert np.corrcoef(each.ravel(), logits(tmp_path / "hf").ravel())[0, 1] > 0.5


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC", "FP8_BLOCK", "MLX_4BIT"])
def test_evaluate_gives_the_runtimes_divergence(preset, run_recipe, tmp_path):
    checkpoints.save("llama3", tmp_path / "hf", WIDE)
    text = "\n".join(checkpoints.TEXT)
    (tmp_path / "text.txt").write_text(text)
    scores = 'j = { kind = "evaluate", input = "quantized", text = "text.txt", context = 64, chunks = 24, json = "j" }'
    format = "mlx" if preset in MLX else "compressed-tensors"
    out = run_recipe(recipe("hf", format, f'preset = "{preset}"', more=scores))
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(text)["input_ids"]
    chunks = torch.tensor(tokens[: 24 * 64]).view(24, 64)
    chunks[:, 0] = tokens[0]
    with torch.no_grad():
        expected = in_transformers(tmp_path / "hf")(chunks).logits
        if preset in MLX:
            found = torch.tensor(np.array([mlx_logits(out / "folder", it) for it in chunks]))
        else:
            found = in_transformers(out / "folder")(chunks).logits
    p, q = (it[:, 32:63].log_softmax(-1) for it in (expected, found))
    measured = (p.exp() * (p - q)).sum(-1).mean().item()
    assert json.loads((out / "j").read_text())["kld"] == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma3", "mixtral"])
def test_a_float_folder_is_a_whole_checkpoint(name, run_recipe, tmp_path):
    expected = checkpoints.save(name, tmp_path / "hf")
    out = run_recipe(recipe("hf", "safetensors", 'type = "F32"'))
    assert worst_error(logits(out / "folder"), expected) < 1e-4
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(it) for it in (out / "folder", tmp_path / "hf"))
    chat = [dict(role="user", content="Hello there")]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
