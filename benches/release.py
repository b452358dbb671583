"""`pipe quantize` beside llama.cpp's converter, llama-imatrix and llama-quantize: time, bytes and KL divergence.

The mode `own-types` runs the default's recipe with the preset's own types in place of a target.
llama.cpp is timed on as many tokens as pipe calibrates on. Its divergence is that of `divergence.py`'s file.
"""

import argparse
import os
import re
import shutil
import tempfile
from pathlib import Path

import peers
from divergence import judged
from recipes import Job
from speed import measure

# The tokens that pipe calibrates on, in llama-imatrix's chunks of 512.
CHUNKS = {"default": 64, "tune": 64, "own-types": 64, "fast": 5}


def their_seconds(fixture: Path, text: Path, chunks: int, preset: str, threads: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        floats, imatrix, quantized = (Path(name, it) for it in ("bf16.gguf", "imatrix.gguf", "quantized.gguf"))
        commands: list[list[object]] = [
            [peers.PYTHON, peers.CONVERTER, fixture / "hf", "--outtype", "bf16", "--outfile", floats],
            [peers.LLAMA / "llama-imatrix", "-m", floats, "-f", text, "--chunks", chunks, "-c", 512, "-t", threads,
             "--no-ppl", "-o", imatrix],
            [peers.LLAMA / "llama-quantize", "--imatrix", imatrix, floats, quantized, preset, threads],
        ]
        return sum(measure(command)[0] for command in commands)


def our_command(pipe: Path, source: Path, presets: list[str], folder: Path, mode: str) -> list[object]:
    arguments = [source, *presets, "--name", "ours", "--out", folder]
    if mode != "own-types":
        return [pipe, "quantize", *arguments, *[f"--{mode}"] * (mode != "default")]
    folder.mkdir()
    recipe = folder / "recipe.toml"
    recipe.write_text(re.sub(r"target = \{ size = (.*) \}", r"preset = \1", peers.run(pipe, "init", *arguments)))
    return [pipe, "run", recipe, "--out", folder]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["Q4_K_M"])
    parser.add_argument("--mode", action="append", choices=CHUNKS, help="may be repeated; by default, each")
    parser.add_argument("--time", action="store_true", help="also time llama.cpp, on the --calibration text")
    parser.add_argument("--same-text", action="store_true",
                        help="also compare with llama-quantize given the importance that pipe measured")
    judge, args = judged(parser)
    pipe, fixture = peers.build_pipe(), judge.fixture
    for mode in args.mode or CHUNKS:
        folder = fixture / f"release-{mode}"
        shutil.rmtree(folder, ignore_errors=True)
        os.environ["PIPE_CACHE"] = str(folder / "cache")
        command = our_command(pipe, fixture / "hf", args.presets, folder, mode)
        seconds, _ = measure([*command, "--threads", args.threads])
        # No later run reads the cache, which is several times the model's size.
        shutil.rmtree(folder / "cache")
        print(f"{mode}: {seconds:.1f} s", flush=True)
        for preset in args.presets:
            if args.time:
                theirs = their_seconds(fixture, args.calibration, CHUNKS[mode], preset, args.threads)
                print(f"{mode} {preset}: llama.cpp takes {theirs:.1f} s; ratio {seconds / theirs:.2f}", flush=True)
            job, ours = Job(preset), folder / f"ours-{preset}.gguf"
            baseline = job.made_by_them(fixture, args.threads)
            judge.compare(f"{mode} {preset}, {ours.stat().st_size / baseline.stat().st_size:.5f} of the bytes", ours,
                          baseline)
            if args.same_text:
                peers.run(*job.theirs(fixture, folder / "theirs.gguf", args.threads, folder / "ours.imatrix.gguf"))
                judge.compare(f"{mode} {preset}, same text", ours, folder / "theirs.gguf")


if __name__ == "__main__":
    main()
