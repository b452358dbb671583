"""Time and peak memory on generated checkpoints that are N times the size of SmolLM2-1.7B.

    python benches/scale.py 1 10 --scratch FOLDER

Each checkpoint is a sharded Hugging Face folder with SmolLM2-1.7B's layers, and N times as many of them. It takes
3.2 GB of disk for each N, and its output 1 GB. With --sparse the weights are zeros, which take no disk.
"""

import argparse
import json
import math
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peers

HIDDEN, INNER, LAYERS, VOCABULARY = 2048, 8192, 24, 49152
LAYERS_A_SHARD = 24

Shapes = dict[str, tuple[int, ...]]

RECIPE = """version = 1
stages.model = {{ kind = "load", source = "hf" }}
stages.quantized = {{ kind = "quantize", input = "model", preset = "{preset}" }}

[stages.release]
kind = "encode"
input = "quantized"
format = "gguf"
path = "model.gguf"
metadata = {{ "tokenizer.ggml.model" = "none" }}
"""


def layer_shapes(layer: int) -> Shapes:
    shapes: Shapes = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    shapes |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    return {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}


def write_shard(path: Path, shapes: Shapes, sparse: bool) -> int:
    """Writes BF16 tensors, and returns their bytes."""
    header, end = {}, 0
    for name, shape in sorted(shapes.items()):
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32).view(np.uint16)[1::2].tobytes()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _ in range(0, 0 if sparse else end, len(noise)):
            file.write(noise)
        file.truncate(8 + len(text) + end)
    return end


def generate(folder: Path, layers: int, sparse: bool) -> int:
    """Writes the checkpoint, and returns the bytes of its weights."""
    shards: list[Shapes] = [{"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)}]
    for first in range(0, layers, LAYERS_A_SHARD):
        numbers = range(first, min(layers, first + LAYERS_A_SHARD))
        shards.append({name: shape for layer in numbers for name, shape in layer_shapes(layer).items()})
    files = {f"model-{number:05}.safetensors": shapes for number, shapes in enumerate(shards)}
    documents = {
        "model.safetensors.index.json": {"weight_map": {name: file for file in files for name in files[file]}},
        "config.json": {
            "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": layers,
            "num_attention_heads": 32, "vocab_size": VOCABULARY, "tie_word_embeddings": True,
        },
    }  # fmt: skip
    folder.mkdir()
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return sum(write_shard(folder / name, shapes, sparse) for name, shapes in files.items())


def measure(pipe: Path, folder: Path) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    os.environ["PIPE_CACHE"] = str(folder / "cache")
    start = time.perf_counter()
    process = subprocess.Popen([pipe, "run", "recipe.toml", "--quiet"], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("pipe failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", metavar="N", type=float, nargs="+")
    parser.add_argument("--preset", default="Q4_K_M")
    parser.add_argument("--sparse", action="store_true")
    parser.add_argument("--scratch", type=Path, help="a folder on a disk, and not in memory as /tmp may be")
    arguments = parser.parse_args()
    pipe = peers.build_pipe()
    print("| Times 1.7B | Source, GB | Seconds | Seconds a GB | Peak memory, MB |\n|---|---|---|---|---|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            folder = Path(scratch)
            gigabytes = generate(folder / "hf", max(1, round(size * LAYERS)), arguments.sparse) / 1e9
            (folder / "recipe.toml").write_text(RECIPE.format(preset=arguments.preset))
            seconds, megabytes = measure(pipe, folder)
        print(f"| {size:g} | {gigabytes:.1f} | {seconds:.1f} | {seconds / gigabytes:.2f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
