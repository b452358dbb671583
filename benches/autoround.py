"""pipe beside auto-round's GGUF export: time and KL divergence, on the same calibration text and in its file's bytes.

The first run installs auto-round beside the other peers.
"""

import argparse
import os
import shutil
from pathlib import Path

import peers
from divergence import judged
from speed import measure

PYTHON = peers.PEERS / "auto-round/bin/python"

RECIPE = """version = 1
vars = { model = "", text = "", chunks = 1, size = "" }

[stages]
model = { kind = "load", source = "${model}" }
calibrated = { kind = "calibrate", input = "model", text = "${text}", chunks = "${chunks}", covariance = true }
equalized = { kind = "equalize", input = "calibrated" }
sized = { kind = "quantize", input = "equalized", target = { size = "${size}" } }
release = { kind = "encode", input = "sized", format = "gguf", path = "ours.gguf" }
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="Q4_K_M")
    parser.add_argument("--calibration-chunks", type=int, default=32, help="of 512 tokens, for both")
    parser.add_argument("--iters", type=int, default=0, help="auto-round's steps of tuning for each block")
    judge, args = judged(parser)
    if not PYTHON.with_name("auto-round").exists():
        peers.run(peers.PYTHON, "-m", "venv", "--system-site-packages", PYTHON.parent.parent)
        peers.run(PYTHON, "-m", "pip", "install", "auto-round==0.16.1")
    pipe, source, folder = peers.build_pipe(), judge.fixture / "hf", judge.fixture / "auto-round"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    text, chunks = args.calibration.resolve(), args.calibration_chunks
    os.environ.update(PIPE_CACHE=str(folder / "cache"), OMP_NUM_THREADS=str(args.threads))
    child = Path(__file__).with_name("autoround_child.py")
    their_seconds, _ = measure([PYTHON, child, source, text, chunks, args.preset, args.iters, folder / "theirs"])
    (theirs,) = (folder / "theirs").rglob("*.gguf")
    print(f"auto-round: {their_seconds:.0f} s, {theirs.stat().st_size} bytes", flush=True)
    (folder / "recipe.toml").write_text(RECIPE)
    values = {"model": source, "text": text, "chunks": chunks, "size": f"{theirs.stat().st_size}B"}
    flags = [f"--set={name}={value}" for name, value in values.items()]
    seconds, _ = measure([pipe, "run", folder / "recipe.toml", *flags, "--out", folder, "--threads", args.threads])
    print(f"pipe: {seconds:.0f} s; ratio {seconds / their_seconds:.2f}", flush=True)
    judge.compare(args.preset, folder / "ours.gguf", theirs)


if __name__ == "__main__":
    main()
