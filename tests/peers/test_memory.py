"""A run's resident memory does not grow with the model."""

import json
import struct
import sys

import checkpoints
import peers

# Measured from a small parent, because a child's peak starts at its parent's size.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""
RECIPE = """
version = 1
[stages]
model = { kind = "load", source = "large.safetensors" }
quantized = { kind = "quantize", input = "model", type = "Q4_0", effort = "fast" }
release = { kind = "encode", input = "quantized", format = "gguf", path = "large.gguf", bare = true }
"""


def write_sparse_model(folder, rows):
    size = rows * 4096 * 2
    entry = {"dtype": "BF16", "shape": [rows, 4096], "data_offsets": [0, size]}
    header = json.dumps({"blk.0.ffn_up.weight": entry}).encode()
    with open(folder / "large.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    (folder / "recipe.toml").write_text(RECIPE)


def peak_and_plan(pipe, folder):
    plan = json.loads(peers.run(pipe, "plan", "recipe.toml", "--json", cwd=folder))
    peak = int(peers.run(sys.executable, "-c", PEAK, pipe, "run", "recipe.toml", "--quiet", cwd=folder))
    return peak, plan["memory"]


def test_factoring_does_not_add_to_what_the_gradients_have_freed(pipe, tmp_path):
    checkpoints.save("llama", tmp_path / "hf", dict(intermediate_size=6144, num_hidden_layers=1))
    (tmp_path / "recipe.toml").write_text("""version = 1
    [stages]
    model = { kind = "load", source = "hf" }
    calibrated = { kind = "calibrate", input = "model", chunks = 4, context = 1024, covariance = true }
    quantized = { kind = "quantize", input = "calibrated", type = "Q4_0" }
    release = { kind = "encode", input = "quantized", format = "gguf", path = "out.gguf" }
    """)
    peak, planned = peak_and_plan(pipe, tmp_path)
    assert peak <= planned


def test_one_tensor_of_512_mib_takes_no_more_memory_than_the_plan_says(pipe, tmp_path):
    write_sparse_model(tmp_path, rows=2**16)
    peak, planned = peak_and_plan(pipe, tmp_path)
    assert peak <= planned < 512e6


def test_sizes_are_right_beyond_2_to_the_32_elements(pipe, tmp_path):
    write_sparse_model(tmp_path, rows=2**21)
    (output,) = json.loads(peers.run(pipe, "plan", "recipe.toml", "--json", cwd=tmp_path))["outputs"]
    assert output["tensors"][0]["bytes"] == 2**33 // 32 * 18 < output["bytes"]
