"""Makes tests/samples/logits/: transformers' logits for tiny models whose weights follow from their names.

`cargo test` rebuilds those weights and checks pipe's forward pass. Run this file after adding an architecture.
"""

import json
import math
import re
import sys
import tempfile
import zlib
from pathlib import Path

import checkpoints
import numpy as np
import safetensors.numpy
import torch

FOLDER = Path(__file__).resolve().parent.parent / "samples/logits"
VOCABULARY = 32
TOWERS = re.compile("visual|vision|projector")

# More than the 64 queries that pipe's attention takes at a time.
TOKENS = [(7 * at * at + 3 * at) % 29 + 3 for at in range(72)]
MANY_TOKENS = [(7 * at * at + 3 * at) % 29 + 3 for at in range(144)]

# The norms of these add 1 to their weights.
CENTRED = ("gemma2", "gemma3", "qwen35", "qwen3next", "qwen4exp", "muse")
NAMES = [*checkpoints.MODELS, *checkpoints.ENCODERS]


def weights(name, shape, gain):
    """SplitMix64 from the name's CRC-32, over ±0.125, or ±0.25 for a vector. A norm's gains lie around `gain`."""
    steps = np.arange(1, math.prod(shape) + 1, dtype=np.uint64)
    mixed = np.uint64(zlib.crc32(name.encode())) + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    uniform = (mixed >> np.uint64(40)).astype(np.float32) / np.float32(1 << 24)
    # The delta rule's own norm never adds 1.
    gain = 1 if name.endswith("linear_attn.norm.weight") else gain
    centre = np.float32(gain if len(shape) == 1 and name.endswith((".weight", "scale", "scalar")) else 0)
    return (centre + (uniform - np.float32(0.5)) * np.float32(0.5 if len(shape) == 1 else 0.25)).reshape(shape)


@torch.no_grad()
def sample(name):
    model_type, *_, settings = (checkpoints.MODELS | checkpoints.ENCODERS)[name]
    gain, tokens = int(not name.startswith(CENTRED)), MANY_TOKENS if name == "deepseek4" else TOKENS
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = checkpoints.random_model(model_type, settings, VOCABULARY)
        model.save_pretrained(folder)
        file = folder / "model.safetensors"
        saved = {name: it for name, it in sorted(safetensors.numpy.load_file(file).items()) if not TOWERS.search(name)}
        integers = {name: tensor for name, tensor in saved.items() if tensor.dtype == np.int64}
        shapes = {name: list(tensor.shape) for name, tensor in saved.items()}
        floats = {name: weights(name, shape, gain) for name, shape in shapes.items()}
        safetensors.numpy.save_file(floats | integers, file)
        model = type(model).from_pretrained(folder, attn_implementation="eager")
        logits = model(torch.tensor([tokens])).logits.flatten(0, -2)
        config = json.loads((folder / "config.json").read_text())
    positions = range(len(logits) - 1, -1, -len(tokens) // 12)[::-1]
    rows = {str(at): [round(logit, 5) for logit in logits[at].tolist()] for at in positions}
    extra = dict(integers={name: it.flatten().tolist() for name, it in integers.items()}) if integers else {}
    # The error of pipe's 16-bit products grows with the depth, and with Gemma 4's unscaled attention scores.
    tolerance = 2e-3 if name == "gemma3" else 4e-3 if name.startswith("gemma4") else 1e-3
    return dict(config=config, shapes=shapes, **extra, gain=gain, tokens=tokens, tolerance=tolerance, logits=rows)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or NAMES:
        lines = (f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in sample(name).items())
        (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
