"""pipe's compressed-tensors and MLX folders beside those of llm-compressor's GPTQ and of `mlx_lm.convert`.

It prints time, bytes and KL divergence, and pipe's own `evaluate` beside the divergence measured here. The runtime is
transformers in F32, on the weights as the compressed-tensors package or MLX unpacks them. MLX's own kernels take hours
for this on Linux. The first run installs llm-compressor beside the other peers.
"""

import argparse
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# torch comes first, so that the newer libstdc++ is loaded.
import torch

# isort: split
import llama_cpp
import numpy as np
import peers
import transformers
from divergence import CHUNK, SCORED, by_chunk, paired_ratio
from speed import measure
from texts import Text

COMPRESSOR = peers.PEERS / "llm-compressor/bin/python"

RECIPE = """version = 1
vars = {{ model = "" }}

[stages]
model = {{ kind = "load", source = "${{model}}" }}
calibrated = {{ kind = "calibrate", input = "model", covariance = true, {keys} }}
equalized = {{ kind = "equalize", input = "calibrated" }}
quantized = {{ kind = "quantize", input = "equalized", preset = "{preset}" }}
release = {{ kind = "encode", input = "quantized", format = "{format}", path = "ours" }}
checked = {{ kind = "evaluate", input = "quantized", text = {evaluation}, chunks = {chunks}, json = "scores.json" }}
"""


def in_transformers(folder: Path) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if hasattr(model, "hf_quantizer"):
        model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)


def from_mlx(folder: Path, source: Path) -> Any:
    import mlx.core as mx
    import mlx_lm.utils
    from mlx.utils import tree_flatten

    packed, _ = mlx_lm.utils.load_model(folder)
    packed.set_dtype(mx.float32)
    weights: Any = tree_flatten(mlx_lm.utils.dequantize_model(packed).parameters())
    model = in_transformers(source)
    report = model.load_state_dict({name: torch.from_numpy(np.array(it)) for name, it in weights}, strict=False)
    if report.unexpected_keys or set(report.missing_keys) - {"lm_head.weight"}:
        raise SystemExit(f"{folder} has other names than {source}: {report}")
    return model


@torch.no_grad()
def predictions(model: Any, chunks: np.ndarray) -> Iterator[np.ndarray]:
    for chunk in chunks:
        logits = model(torch.tensor(chunk[None, :-1]), logits_to_keep=len(SCORED)).logits[0]
        yield logits.log_softmax(-1).numpy()


def weight_bytes(folder: Path) -> int:
    return sum(it.stat().st_size for it in folder.glob("*.safetensors"))


def their_command(preset: str, source: Path, out: Path, text: Path, chunks: int) -> list[object]:
    if preset.startswith("MLX"):
        script = "import torch; from mlx_lm.convert import main; main()"
        return [peers.PYTHON, "-c", script, "--hf-path", source, "--mlx-path", out, "-q", "--q-bits", preset[4]]
    if not COMPRESSOR.exists():
        peers.run(peers.PYTHON, "-m", "venv", "--system-site-packages", COMPRESSOR.parent.parent)
        peers.run(COMPRESSOR, "-m", "pip", "install", "llmcompressor==0.15.0")
    return [COMPRESSOR, Path(__file__).with_name("folders_child.py"), source, text, chunks, preset, out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["W4A16", "MLX_4BIT"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", action="append", type=Text.named, required=True, help="`evaluate` reads the first")
    parser.add_argument("--chunks", type=int, default=16, help="of each text")
    parser.add_argument("--calibration", type=Path, required=True, help="the text that both calibrate on")
    parser.add_argument("--calibration-chunks", type=int, default=32)
    parser.add_argument("--no-gradients", action="store_true", help="feed errors back along rows alone, as GPTQ does")
    parser.add_argument("--resume", action="store_true", help="keep the folders that an earlier run finished")
    args = parser.parse_args()
    pipe, fixture = peers.build_pipe(), peers.fixture(args.model, args.calibration)
    source, text, root = fixture / "hf", args.calibration.resolve(), fixture / "folders"
    if not args.resume:
        shutil.rmtree(root, ignore_errors=True)
    # The presets share one calibration, so only the first one's time includes it.
    os.environ["PIPE_CACHE"] = str(root / "cache")

    for preset in args.presets:
        folder = root / preset
        if (folder / "theirs").exists():
            continue
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "evaluation.txt").write_bytes(args.text[0].content)
        gradients = json.dumps(not args.no_gradients)
        own = f"text = {json.dumps(str(text))}, chunks = {args.calibration_chunks}, gradients = {gradients}"
        kind = "mlx" if preset.startswith("MLX") else "compressed-tensors"
        keys = dict(keys=own, preset=preset, format=kind, evaluation='"evaluation.txt"', chunks=args.chunks)
        (folder / "recipe.toml").write_text(RECIPE.format(**keys))
        run: list[object] = [pipe, "run", folder / "recipe.toml", f"--set=model={source}", "--out", folder]
        ours, _ = measure([*run, "--only", "release"])
        theirs, _ = measure(their_command(preset, source, folder / "theirs", text, args.calibration_chunks))
        size = weight_bytes(folder / "ours") / weight_bytes(folder / "theirs")
        print(f"{preset}: {ours:.0f} s against {theirs:.0f} s; {size:.4f} of the bytes", flush=True)
        peers.run(*run)

    tokenizer = llama_cpp.Llama(str(fixture / "bf16.gguf"), vocab_only=True, verbose=False)
    chunks = [np.reshape(it.tokens(tokenizer)[: args.chunks * CHUNK], (-1, CHUNK)) for it in args.text]
    reference = in_transformers(source)
    expected = [list(predictions(reference, it)) for it in chunks]
    for preset in args.presets:
        found = []
        for folder in (root / preset / "ours", root / preset / "theirs"):
            model = from_mlx(folder, source) if preset.startswith("MLX") else in_transformers(folder)
            found.append([by_chunk(it, predictions(model, ids)) for it, ids in zip(expected, chunks, strict=True)])
        ratios = [paired_ratio(*pair) for pair in zip(*found, strict=True)]
        cells = (f"{it.name} {peer.mean():.5f}; {ratio:.3f} ± {error:.3f}"
                 for it, peer, (ratio, error) in zip(args.text, found[1], ratios, strict=True))
        print(preset, *cells, f"mean {np.mean([it[0] for it in ratios]):.3f}", sep=" | ", flush=True)
        stated = json.loads((root / preset / "scores.json").read_text())["kld"]
        print(f"{preset}: evaluate gives {stated:.5f}, and the runtime {found[0][0].mean():.5f}", flush=True)


if __name__ == "__main__":
    main()
