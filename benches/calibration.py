"""Times `calibrate` and llama-imatrix side by side, as whole processes, and prints the ratios."""

import argparse
import os
import tempfile
from pathlib import Path

import peers
from speed import measure

RECIPE = """version = 1
vars = { model = "", text = "", chunks = 1 }

[stages]
model = { kind = "load", source = "${model}" }
calibrated = { kind = "calibrate", input = "model", text = "${text}", chunks = "${chunks}", save = "ours.gguf" }
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=peers.LARGE)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--simd", action="append", help="a value of PIPE_SIMD to time; may be repeated")
    args = parser.parse_args()

    pipe, model = peers.build_pipe(), peers.fixture(args.model, args.text) / "bf16.gguf"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "recipe.toml").write_text(RECIPE)
        their_seconds, their_memory = measure([peers.LLAMA / "llama-imatrix", "-m", model, "-f", args.text, "-c", 512,
                                               "--chunks", args.chunks, "-t", args.threads, "--no-ppl",
                                               "-o", folder / "theirs.gguf"])
        print("simd    llama.cpp s     MB   pipe s    MB  times as fast")
        for simd in args.simd or [""]:
            os.environ.update(PIPE_SIMD=simd, PIPE_CACHE=str(folder / f"cache-{simd}"))
            flags = [f"--set=model={model}", f"--set=text={args.text}", f"--set=chunks={args.chunks}"]
            seconds, memory = measure([pipe, "run", folder / "recipe.toml", *flags, "--threads", args.threads,
                                       "--out", folder / f"out-{simd}"])
            print(f"{simd:7} {their_seconds:11.1f} {their_memory:6.0f} {seconds:8.2f} {memory:5.0f} "
                  f"{their_seconds / seconds:14.2f}", flush=True)


if __name__ == "__main__":
    main()
