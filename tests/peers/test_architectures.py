"""Each architecture's GGUF against llama.cpp's converter, and its logits against transformers."""

import json
import re
import shutil

import checkpoints
import gguf
import numpy as np
import peers
import published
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


def recipe(source, *stages, load="", encode='format = "gguf"\npath = "out.gguf"'):
    """Each stage is its kind and its keys, and feeds the next."""
    text, previous = f'version = 1\n[stages.load]\nkind = "load"\nsource = {json.dumps(str(source))}\n', "load"
    text += load + "\n"
    for kind, keys in [*stages, ("encode", encode)]:
        text += f'[stages.{kind}]\nkind = "{kind}"\ninput = "{previous}"\n{keys}\n'
        previous = kind
    return text


AS_F32 = ("quantize", 'type = "F32"')
AS_SAFETENSORS = 'format = "safetensors"\npath = "model.safetensors"'


def transformed(folder):
    """The stages that calibrate and equalize."""
    (folder / "text.txt").write_text("\n".join(checkpoints.TEXT[:60]))
    return ("calibrate", 'text = "text.txt"\ncontext = 160\nchunks = 2\ncovariance = true'), (
        "equalize",
        "strength = 1",
    )


def comparable(keys):
    general = tuple(f"general.{key}" for key in GENERAL_KEYS)
    left_out = ("pipe.", "general.")
    return {key: value for key, value in keys.items() if key.startswith(general) or not key.startswith(left_out)}


NO_GROUPS = {"expert_group_count": None, "expert_group_used_count": None}
SIGMOID = {"expert_gating_func": 2}
NEMOTRON = {"rope.dimension_count": None, "attention.layer_norm_rms_epsilon": np.float32(1e-5)}
DEPARTURES = {
    "deepseek2": SIGMOID,
    "minimax-m2": SIGMOID,
    "glm4moe": NO_GROUPS,
    "glm-dsa": NO_GROUPS | SIGMOID,
    "glm5-next": NO_GROUPS | SIGMOID,
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": NEMOTRON | NO_GROUPS | SIGMOID,
    "cohere2": {"attention.sliding_window_pattern": (gguf.GGUFValueType.BOOL, [True, False])},
}

# The small tensors that pipe keeps in F32, and the converter in the checkpoint's type.
WIDENED = r"ple_conv1d|hc_\w*fn|compressor_ape|ffn_gate_inp|indexer.proj"


def departures(keys):
    """The keys that the manual lists as pipe's own: the value that it writes, or None if it writes none."""
    architecture = keys["general.architecture"][1].decode()
    is_bpe = keys.get("tokenizer.ggml.model", (0, 0))[1] == b"gpt2"
    found = {"tokenizer.ggml.clean_spaces": False} if is_bpe else {}
    if architecture.startswith("gemma"):
        # These checkpoints have Llama's tokenizer, with its space prefix.
        found["tokenizer.ggml.add_space_prefix"] = None
    if keys.get("llama.vocab_size", (0, 0))[1] == 49152:
        found["tokenizer.ggml.add_bos_token"] = None
    own = dict(DEPARTURES.get(architecture, {}))
    if architecture == "deepseek2" and keys["deepseek2.attention.q_lora_rank"][1] == 0:
        own |= {"attention.q_lora_rank": 0, "expert_weights_norm": False} | NO_GROUPS
    if architecture.startswith("granite") and f"{architecture}.expert_count" not in keys:
        own |= dict.fromkeys(["expert_count", "expert_used_count", "expert_shared_feed_forward_length"])
    if architecture == "granite":
        own |= dict.fromkeys(
            f"ssm.{key}" for key in "conv_kernel state_size group_count inner_size time_step_rank".split()
        )
        own["attention.head_count_kv"] = 2
    return found | {f"{architecture}.{key}": value for key, value in own.items()}


def same_tensor(name, ours, theirs):
    """torch's exp and softplus may be a bit off in the last place."""
    if name.endswith(("ssm_a", "per_dim_scale.weight")) and ours[:2] == theirs[:2]:
        return np.allclose(*(np.frombuffer(it[2], np.float32) for it in (ours, theirs)), rtol=3e-7, atol=0)
    if ours[0] == gguf.GGMLQuantizationType.F32 != theirs[0] and re.search(WIDENED, name):
        return ours[1:] == (theirs[1], (np.frombuffer(theirs[2], np.uint16).astype(np.uint32) << 16).tobytes())
    if name.endswith("eh_proj.weight") and theirs[0] == gguf.GGMLQuantizationType.Q8_0:
        wide = (np.frombuffer(ours[2], np.uint16).astype(np.uint32) << 16).view(np.float32)
        return gguf.quantize(wide, theirs[0]).tobytes() == theirs[2]
    # Without a tokenizer of the embedding's size, the converter cuts Gemma 4's padding off.
    if name == "token_embd.weight" and theirs[1][1] == 505:
        return ours[2].startswith(theirs[2])
    # pipe gives this stack its three axes, so that llama-imatrix's entry fits it.
    return ours == theirs or name.endswith("attn_output_a.weight") and ours[::2] == theirs[::2]


def assert_same_model(ours, theirs):
    (our_keys, our_tensors), (their_keys, their_tensors) = read(ours), read(theirs)
    our_keys, their_keys = comparable(our_keys), comparable(their_keys)
    if "tokenizer.ggml.tokens" not in their_keys:
        our_keys = {key: value for key, value in our_keys.items() if not key.startswith("tokenizer.")}
        their_keys.pop("tokenizer.chat_template", None)
    for key, value in departures(our_keys).items():
        assert our_keys.pop(key, (None, None))[1] == value, key
        their_keys.pop(key, None)
    # The converter takes a user-defined piece for a normal one, which llama.cpp then never produces.
    tokens, scores, kinds = (their_keys.get(f"tokenizer.ggml.{key}") for key in ("tokens", "scores", "token_type"))
    if tokens and b"<turn>" in tokens[1][1]:
        piece = tokens[1][1].index(b"<turn>")
        scores[1][1][piece], kinds[1][1][piece] = -1000, gguf.TokenType.USER_DEFINED
    pairs = {key: (our_keys.get(key), their_keys.get(key)) for key in our_keys | their_keys}
    assert {key: pair for key, pair in pairs.items() if pair[0] != pair[1]} == {}
    assert our_tensors.keys() ^ their_tensors.keys() == set()
    assert [name for name in our_tensors if not same_tensor(name, our_tensors[name], their_tensors[name])] == []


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
    if name in published.RESPELL:
        folder = published.respell(name, folder, tmp_path / "published")
    # test_vocabularies.py has the tokenizers that these families' converters insist on.
    has_tokenizer = name not in published.RESPELL and name not in ("glm4", "olmoe")
    theirs = checkpoints.convert(folder, tmp_path / "theirs.gguf", has_tokenizer=has_tokenizer)
    assert_same_model(run_recipe(recipe(folder)) / "out.gguf", theirs)


def test_llama_cpp_computes_what_transformers_does(saved, run_recipe):
    name, folder, expected = saved
    found = llama_cpp_logits(run_recipe(recipe(folder, AS_F32)) / "out.gguf")
    assert relative_error(found, expected) < SAME_LOGITS
    assert worst_error(found, expected) < tolerance(name)


@pytest.mark.parametrize("name", published.RESPELL)
def test_the_publishers_spelling_gives_the_same_logits(name, run_recipe, tmp_path):
    expected = checkpoints.save(name, tmp_path / "saved")
    folder = published.respell(name, tmp_path / "saved", tmp_path / "published")
    found = llama_cpp_logits(run_recipe(recipe(folder, *transformed(tmp_path), AS_F32)) / "out.gguf")
    assert worst_error(found, expected) < tolerance(name)
    if name in published.WITH_DRAFTS:
        # Draft layers have no importance, and this preset's types need it.
        small = run_recipe(recipe(folder, *transformed(tmp_path), ("quantize", 'preset = "IQ2_XS"'))) / "out.gguf"
        assert np.isfinite(llama_cpp_logits(small)).all()
        sized = run_recipe(recipe(folder, *transformed(tmp_path), ("quantize", 'target = { size = "Q4_K_M" }')))
        assert np.isfinite(llama_cpp_logits(sized / "out.gguf")).all()
        ours = run_recipe(recipe(folder, load='part = "mtp"')) / "out.gguf"
        assert_same_model(
            ours, checkpoints.convert(folder, tmp_path / "mtp.gguf", options=["--mtp"], has_tokenizer=False)
        )


def test_a_model_is_calibrated_equalized_sized_and_evaluated(saved, run_recipe, tmp_path):
    name, folder, expected = saved
    stages = transformed(tmp_path)
    assert worst_error(
        llama_cpp_logits(run_recipe(recipe(folder, *stages, AS_F32)) / "out.gguf"), expected
    ) < tolerance(name)
    (tmp_path / "other.txt").write_text("\n".join(checkpoints.TEXT[-60:]))
    evaluate = "evaluate", 'text = "other.txt"\nchunks = 2\ncontext = 160\njson = "scores.json"'
    # Most of this tiny model is matrices that llama.cpp keeps in floats.
    bits = 16 if name == "glm5-next" else 9
    dist = run_recipe(recipe(folder, *stages, ("quantize", f"target = {{ bpw = {bits} }}"), evaluate))
    # A token that changes its experts has a large error, so the median stands for the rest.
    errors = np.abs(llama_cpp_logits(dist / "out.gguf") - expected).max(1) / expected.std()
    assert 0 < np.median(errors) < 1.5 and 0 < json.loads((dist / "scores.json").read_text())["kld"] < 0.2


def test_mxfp4_experts_are_not_written_as_floats_that_transformers_would_pass_over(run_recipe, tmp_path):
    checkpoints.save("gpt-oss", tmp_path / "saved")
    folder = published.respell("gpt-oss", tmp_path / "saved", tmp_path / "published")
    with pytest.raises(RuntimeError, match="a stack of MXFP4 experts"):
        run_recipe(recipe(folder, AS_F32, encode=AS_SAFETENSORS))


@pytest.mark.parametrize("name", ["qwen35", "qwen4exp", "deepseek4"])
def test_the_converters_own_file_is_equalized_too(name, run_recipe, tmp_path):
    """It joins some matrices that pipe keeps apart, and flattens one stack."""
    expected = checkpoints.save(name, tmp_path / "saved")
    folder = published.respell(name, tmp_path / "saved", tmp_path / "published")
    theirs = checkpoints.convert(folder, tmp_path / "theirs.gguf", "f32", merges=True)
    found = llama_cpp_logits(run_recipe(recipe(theirs, *transformed(tmp_path), AS_F32)) / "out.gguf")
    assert worst_error(found, expected) < tolerance(name)


@pytest.mark.parametrize("name", stored_logits.NAMES)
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
HADAMARD = {"llama", "llama3", "mistral", "mixtral", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"}
NORM_AFTER = {"gemma2", "gemma3", "gemma4", "gemma4-moe", "olmo2", "olmo3", "glm4", "muse-glimmer"}
WITH_TOWERS = {name for name, (*_, settings) in MODELS.items() if "vision_config" in settings}
FIXED_STREAM = NORM_AFTER | WITH_TOWERS | {"gpt2", "command-r", "cohere2", "gpt-oss", "qwen4exp", "deepseek4"}

# These have a gate or a norm on the values, or take the keys as values.
FIXED_VALUES = {"qwen35", "qwen35moe", "qwen3next", "qwen4exp", "muse-glimmer", "gemma4", "gemma4-moe", "deepseek4"}

# Each transform, and the models for which it is refused.
TRANSFORMS = {
    "values": (fused("values"), set()),
    "residual": (fused("residual"), FIXED_STREAM),
    "online": (
        ("rotate", f"hadamard = [{{ {ONLINE}, block_size = 32, signs = {{ seed = 1 }} }}]"),
        set(MODELS) - HADAMARD,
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
        with pytest.raises(RuntimeError, match=r"exited with 1(?s:.*)(cannot state|cannot be rotated)"):
            run_recipe(text)
        return
    output = run_recipe(text) / "out.gguf"
    found = llama_cpp_logits(output)
    assert relative_error(found, expected) < SAME_LOGITS and worst_error(found, expected) < tolerance(name)
    changed, plain = read(output)[1], read(run_recipe(recipe(folder, AS_F32)) / "out.gguf")[1]
    is_kept = transform == "values" and name in FIXED_VALUES
    assert (changed == plain) == is_kept


def test_transformers_runs_a_transformed_checkpoint(saved, weighted, run_recipe):
    name, folder, expected = saved
    rotation = fused("values" if name in TRANSFORMS["residual"][1] else "residual")
    dist = run_recipe(recipe(folder, weighted, ("equalize", "strength = 1"), rotation, encode=AS_SAFETENSORS))
    assert relative_error(checkpoints.logits_of_weights(dist, folder), expected) < 1e-4


@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "deepseek-v3", "qwen35moe", "glm4moe", "minimax-m2"])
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
    stages = [("quantize", 'type = "BF16"')] if real_model.name.startswith("gpt2") else []
    assert_same_model(run_recipe(recipe(real_model / "hf", *stages)) / "out.gguf", real_model / "bf16.gguf")


def test_gpt2_comes_from_the_hub_into_the_cache_that_python_uses(run_recipe):
    name = "distilbert/distilgpt2"
    ours = run_recipe(recipe(f"hf:{name}")) / "out.gguf"
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"], local_files_only=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = checkpoints.transformers_logits(model)
    found = llama_cpp_logits(ours)
    assert relative_error(found - found.mean(1)[:, None], expected - expected.mean(1)[:, None]) < SAME_LOGITS
