"""Each architecture's GGUF against llama.cpp's converter, and its logits against transformers."""

import json
import shutil

import checkpoints
import gguf
import numpy as np
import peers
import pytest
import safetensors.torch
import stored_logits
import torch
import transformers
from checkpoints import MODELS, llama_cpp_logits, read, relative_error, tolerance, worst_error
from huggingface_hub import snapshot_download

# ggml looks GELU up in a table of F16 values, which alone gives about 1e-3.
SAME_LOGITS = 3e-3

# The converter also takes general keys from the folder's name and the model card, and pipe does not.
GENERAL_KEYS = ["architecture", "type", "file_type", "quantization_version", "sampling."]


def recipe(source, *stages, encode='format = "gguf"\npath = "out.gguf"'):
    """Each stage is its kind and its keys, and feeds the next."""
    text, previous = f'version = 1\n[stages.load]\nkind = "load"\nsource = {json.dumps(str(source))}\n', "load"
    for kind, keys in [*stages, ("encode", encode)]:
        text += f'[stages.{kind}]\nkind = "{kind}"\ninput = "{previous}"\n{keys}\n'
        previous = kind
    return text


AS_F32 = ("quantize", 'type = "F32"')
AS_SAFETENSORS = 'format = "safetensors"\npath = "model.safetensors"'


def comparable(keys):
    general = tuple(f"general.{key}" for key in GENERAL_KEYS)
    left_out = ("pipe.", "general.")
    return {key: value for key, value in keys.items() if key.startswith(general) or not key.startswith(left_out)}


def departures(keys):
    """The keys that the manual lists as pipe's own: the value that it writes, or None if it writes none."""
    architecture, is_bpe = keys["general.architecture"][1], keys["tokenizer.ggml.model"][1] == b"gpt2"
    found = {"tokenizer.ggml.clean_spaces": False} if is_bpe else {}
    if architecture.startswith(b"gemma"):
        # These checkpoints have Llama's tokenizer, with its space prefix.
        found["tokenizer.ggml.add_space_prefix"] = None
    if keys.get("llama.vocab_size", (0, 0))[1] == 49152:
        found["tokenizer.ggml.add_bos_token"] = None
    if architecture == b"deepseek2":
        found["deepseek2.expert_gating_func"] = 2
    if architecture == b"deepseek2" and keys["deepseek2.attention.q_lora_rank"][1] == 0:
        lite = {"attention.q_lora_rank": 0, "expert_weights_norm": False}
        lite |= {"expert_group_count": None, "expert_group_used_count": None}
        found |= {f"deepseek2.{key}": value for key, value in lite.items()}
    return found


def assert_same_model(ours, theirs):
    (our_keys, our_tensors), (their_keys, their_tensors) = read(ours), read(theirs)
    our_keys, their_keys = comparable(our_keys), comparable(their_keys)
    for key, value in departures(our_keys).items():
        assert our_keys.pop(key, (None, None))[1] == value, key
        their_keys.pop(key, None)
    # The converter takes a user-defined piece for a normal one, which llama.cpp then never produces.
    tokens, scores, kinds = (their_keys.get(f"tokenizer.ggml.{key}") for key in ("tokens", "scores", "token_type"))
    if b"<turn>" in tokens[1][1]:
        piece = tokens[1][1].index(b"<turn>")
        scores[1][1][piece], kinds[1][1][piece] = -1000, gguf.TokenType.USER_DEFINED
    assert sorted(our_keys) == sorted(their_keys)
    assert [key for key in our_keys if our_keys[key] != their_keys[key]] == []
    assert sorted(our_tensors) == sorted(their_tensors)
    assert [name for name in our_tensors if our_tensors[name] != their_tensors[name]] == []


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    """A checkpoint's name in MODELS, its folder, and transformers' logits."""
    folder = tmp_path_factory.mktemp(request.param)
    return request.param, folder, checkpoints.save(request.param, folder, max_shard_size="100KB")


def test_tensors_and_keys_are_the_converters(saved, run_recipe, tmp_path, monkeypatch):
    name, folder, _ = saved
    if name == "phi3-long":
        # The converter finds LongRoPE only under transformers 4's names, and otherwise drops it.
        config = json.loads((folder / "config.json").read_text())
        config |= config["rope_parameters"] | dict(rope_scaling=config["rope_parameters"])
        monkeypatch.setattr(checkpoints.converter()[1].ModelBase, "load_hparams", lambda *_: config)
    assert_same_model(run_recipe(recipe(folder)) / "out.gguf", checkpoints.convert(folder, tmp_path / "theirs.gguf"))


def test_llama_cpp_computes_what_transformers_does(saved, run_recipe):
    name, folder, expected = saved
    found = llama_cpp_logits(run_recipe(recipe(folder, AS_F32)) / "out.gguf")
    assert relative_error(found, expected) < SAME_LOGITS
    assert worst_error(found, expected) < tolerance(name)


@pytest.mark.parametrize("name", MODELS)
def test_the_stored_logits_are_those_of_transformers(name):
    stored, fresh = json.loads((stored_logits.FOLDER / f"{name}.json").read_text()), stored_logits.sample(name)
    assert stored["shapes"] == fresh["shapes"]
    assert worst_error(*(np.array(list(it["logits"].values())) for it in (stored, fresh))) < 1e-4


def test_transformers_loads_a_quantized_checkpoint(saved, run_recipe):
    _, folder, _ = saved
    quantize = ("quantize", 'type = "Q8_0"')
    dist = run_recipe(recipe(folder, quantize, encode=AS_SAFETENSORS))
    found = checkpoints.logits_of_weights(dist, folder)
    rounded = shutil.copy(run_recipe(recipe(folder, quantize)) / "out.gguf", dist.parent / "rounded.gguf")
    expected = llama_cpp_logits(run_recipe(recipe(rounded, AS_F32)) / "out.gguf")
    assert relative_error(found, expected) < SAME_LOGITS


def fused(space):
    spec = f'application = {{ fused = "{space}" }}, block_size = "auto", signs = {{ seed = 1 }}'
    return "rotate", f"hadamard = [{{ {spec} }}]"


ONLINE = 'match = "blk.*.{attn_q,attn_qkv,attn_output,ffn_down*}.weight", application = "before_matmul"'
GEMMAS = {"gemma2", "gemma3"}

# Each transform, and the models for which it is refused.
TRANSFORMS = {
    "equalize": (("equalize", "strength = 1"), set()),
    "values": (fused("values"), set()),
    "residual": (fused("residual"), GEMMAS | {"gpt2", "olmo2"}),
    "online": (
        ("rotate", f"hadamard = [{{ {ONLINE}, block_size = 32, signs = {{ seed = 1 }} }}]"),
        {name for name in MODELS if not name.startswith(("llama", "mistral", "mixtral", "qwen3"))},
    ),
}


@pytest.fixture(scope="module")
def weighted(saved, pipe, tmp_path_factory):
    """The stage that attaches what llama-imatrix measures on a checkpoint."""
    work = tmp_path_factory.mktemp("imatrix")
    (work / "recipe.toml").write_text(recipe(saved[1]))
    (work / "text.txt").write_text("\n".join(checkpoints.TEXT[:60]))
    peers.run(pipe, "run", "recipe.toml", cwd=work)
    options = ["-f", "text.txt", "-c", 64, "--chunks", 4, "--no-ppl", "-t", 1, "-o", "imatrix.gguf"]
    peers.run(peers.LLAMA / "llama-imatrix", "-m", "dist/out.gguf", *options, cwd=work)
    return "imatrix-weight", f"file = {json.dumps(str(work / 'imatrix.gguf'))}"


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_keeps_the_logits_or_is_refused(saved, weighted, transform, run_recipe):
    (name, folder, expected), (stage, refused) = saved, TRANSFORMS[transform]
    text = recipe(folder, weighted, stage, AS_F32) + ('runtime = "hadamard"' if transform == "online" else "")
    if name in refused:
        with pytest.raises(RuntimeError, match=r"exited with 1(?s:.*)(cannot state|norm|Norm)"):
            run_recipe(text)
        return
    output = run_recipe(text) / "out.gguf"
    found = llama_cpp_logits(output)
    assert relative_error(found, expected) < SAME_LOGITS and worst_error(found, expected) < tolerance(name)
    changed, plain = read(output)[1], read(run_recipe(recipe(folder, AS_F32)) / "out.gguf")[1]
    assert changed["blk.0.attn_output.weight"] != plain["blk.0.attn_output.weight"]


def test_transformers_runs_a_transformed_checkpoint(saved, weighted, run_recipe):
    name, folder, expected = saved
    rotation = fused("values" if name in TRANSFORMS["residual"][1] else "residual")
    dist = run_recipe(recipe(folder, weighted, TRANSFORMS["equalize"][0], rotation, encode=AS_SAFETENSORS))
    assert relative_error(checkpoints.logits_of_weights(dist, folder), expected) < 1e-4


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "deepseek-v3"])
def test_experts_may_be_saved_stacked(name, run_recipe, tmp_path):
    expected = checkpoints.save(name, tmp_path / "hf", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in safetensors.torch.load_file(tmp_path / "hf/model.safetensors")
    assert relative_error(llama_cpp_logits(run_recipe(recipe("hf", AS_F32)) / "out.gguf"), expected) < SAME_LOGITS


def test_gemma3_may_have_another_pattern_of_windows(run_recipe, tmp_path):
    expected = checkpoints.save("gemma3", tmp_path / "hf", dict(sliding_window_pattern=2))
    assert relative_error(llama_cpp_logits(run_recipe(recipe("hf", AS_F32)) / "out.gguf"), expected) < SAME_LOGITS


def test_gemma3_leaves_its_image_encoder_behind(run_recipe, tmp_path):
    text = checkpoints.random_model("gemma3_text", MODELS["gemma3"][2])
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.bfloat16().save_pretrained(tmp_path / "hf")
    checkpoints.save_pieces(tmp_path / "hf")
    theirs = checkpoints.convert(tmp_path / "hf", tmp_path / "theirs.gguf")
    assert_same_model(run_recipe(recipe("hf")) / "out.gguf", theirs)


def test_fp8_is_scaled_as_the_converter_scales_it(run_recipe, tmp_path):
    folder = tmp_path / "hf"
    checkpoints.save("qwen3moe", folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        weights[name] = (weights[name] * 100).to(torch.float8_e4m3fn)
        weights[name + "_scale_inv"] = torch.rand(-(-rows // 24), -(-columns // 40)) / 50
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = dict(quant_method="fp8", weight_block_size=[24, 40])
    (folder / "config.json").write_text(json.dumps(config))
    theirs = checkpoints.convert(folder, tmp_path / "theirs.gguf", "f32")
    assert_same_model(run_recipe(recipe(folder, AS_F32)) / "out.gguf", theirs)


def test_a_real_model_is_converted_as_the_converter_does(real_model, run_recipe):
    # GPT-2 is published in F32, which pipe would keep.
    stages = [("quantize", 'type = "BF16"')] if real_model.name == "gpt2" else []
    assert_same_model(run_recipe(recipe(real_model / "hf", *stages)) / "out.gguf", real_model / "bf16.gguf")


def test_gpt2_comes_from_the_hub_into_the_cache_that_python_uses(run_recipe):
    name = "distilbert/distilgpt2"
    ours = run_recipe(recipe(f"hf:{name}")) / "out.gguf"
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"], local_files_only=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = checkpoints.transformers_logits(model)
    found = llama_cpp_logits(ours)
    assert relative_error(found - found.mean(1)[:, None], expected - expected.mean(1)[:, None]) < SAME_LOGITS
