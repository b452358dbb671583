"""`part = "mmproj"` against llama.cpp's converter and mtmd."""

import json
import os
import subprocess

import checkpoints
import numpy as np
import peers
import pytest
import safetensors.torch
from test_architectures import AS_F32, assert_same_model, recipe
from tiny_configs import MODELS

SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
GEMMA3 = dict(text_config=MODELS["gemma3"][2], mm_tokens_per_image=4, vision_config=SIZES | dict(image_size=32))
GEMMA4 = dict(text_config=MODELS["gemma4"][2], vision_config=SIZES | dict(
    num_key_value_heads=2, head_dim=16, position_embedding_size=64, use_clipped_linears=True, standardize=True),
    audio_config=dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=48,
                      subsampling_conv_channels=[128, 8]))  # fmt: skip
TOWERS = {name: MODELS[name] for name in ("qwen3vl", "qwen3vlmoe", "qwen35", "mistral3")}
TOWERS |= {"gemma3": ("gemma3", "pieces", GEMMA3), "gemma4": ("gemma4", "bpe", GEMMA4)}
MMPROJ = 'part = "mmproj"'


def save(name, folder):
    model_type, tokenizer, settings = TOWERS[name]
    if name == "qwen3vlmoe":
        # llama.cpp cannot add an image's features to the last block.
        settings = settings | dict(text_config=settings["text_config"] | dict(num_hidden_layers=3))
    model = checkpoints.random_model(model_type, settings)
    for key, buffer in model.named_buffers():
        if key.endswith(("_min", "_max", "std_bias", "std_scale")):
            buffer.uniform_(1, 2).mul_(-1 if key.endswith("_min") else 1)
    model.bfloat16().save_pretrained(folder)
    (checkpoints.save_bpe if tokenizer == "bpe" else checkpoints.save_pieces)(folder)
    images = dict(image_mean=[0.5, 0.4, 0.3], image_std=[0.2, 0.3, 0.4])
    (folder / "processor_config.json").write_text(json.dumps(dict(image_processor=images, image_seq_length=4)))
    if name == "mistral3":
        for file in folder.glob("tokenizer*.json"):
            file.write_text(file.read_text().replace("<tool>", "[IMG_BREAK]"))


def as_published(folder):
    """The converter needs the module that transformers 5 leaves out of Gemma 3's names."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): it for name, it in weights.items()}
    safetensors.torch.save_file(renamed, folder / "model.safetensors")


def embedding(text, mmproj, *medium):
    """What mtmd makes of a generated picture."""
    dump = mmproj.with_suffix(".bin")
    command = [peers.LLAMA / "llama-mtmd-debug", "-m", text, "--mmproj", mmproj, "-p", "encode", "-t", "1", *medium]
    done = subprocess.run(command, env=os.environ | dict(MTMD_DEBUG_EMBEDDINGS=str(dump), GGML_NO_BACKTRACE="1"),
                          capture_output=True, text=True, errors="replace")  # fmt: skip
    assert done.returncode == 0, done.stderr[-2000:]
    return np.fromfile(dump, np.float32)[2:]


@pytest.mark.parametrize("name", TOWERS)
def test_mtmd_gives_the_embedding_that_it_gives_with_the_converters_file(name, run_recipe, tmp_path):
    save(name, tmp_path / "hf")
    text = (run_recipe(recipe("hf")) / "out.gguf").rename(tmp_path / "text.gguf")
    ours = (run_recipe(recipe("hf", AS_F32, load=MMPROJ)) / "out.gguf").rename(tmp_path / "ours.gguf")
    if name == "gemma3":
        as_published(tmp_path / "hf")
    theirs = checkpoints.convert(tmp_path / "hf", tmp_path / "theirs.gguf", "f32", ["--mmproj"])
    # llama-mtmd-debug aborts on sound, whatever the file. It does load the audio tower and warm it up.
    medium = "--image", "rainbow", "-n", "32" if name == "gemma3" else "48"
    found, expected = (embedding(text, file, *medium) for file in (ours, theirs))
    # The converter rounds Gemma 3's projection to F16, and ggml then rounds its input.
    bound = 2e-3 if name == "gemma3" else 1e-5
    assert expected.std() > 0 and np.abs(found - expected).max() <= bound * expected.std()
    if name != "gemma3":
        theirs = checkpoints.convert(tmp_path / "hf", tmp_path / "theirs.gguf", "bf16", ["--mmproj"])
        assert_same_model(run_recipe(recipe("hf", load=MMPROJ)) / "out.gguf", theirs)
    small = run_recipe(recipe("hf", ("quantize", 'type = "Q8_0"'), load=MMPROJ)) / "out.gguf"
    assert checkpoints.relative_error(embedding(text, small, *medium), expected) < 0.1


def test_a_plan_says_when_the_towers_are_left_out(pipe, tmp_path):
    save("qwen3vl", tmp_path / "hf")
    towers = f'[stages.towers]\nkind = "load"\nsource = "hf"\n{MMPROJ}\n'
    towers += '[stages.mmproj]\nkind = "encode"\ninput = "towers"\nformat = "gguf"\npath = "mmproj.gguf"\n'
    for more in "", towers:
        (tmp_path / "recipe.toml").write_text(recipe("hf") + more)
        done = subprocess.run([pipe, "plan", "recipe.toml"], cwd=tmp_path, capture_output=True, text=True, check=True)
        assert ("towers of hf are left out" in done.stdout + done.stderr) == (not more)
