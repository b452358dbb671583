"""Quantizes all-MiniLM-L6-v2 to 4 bits in blocks of 64 with pipe and with MNN's converter, and prints the ratios."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mnn_peer
import peers


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the best time of this many counts")
    repeats = parser.parse_args().repeats
    pipe, source = peers.build_pipe(), mnn_peer.minilm() / "float.mnn"
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "model-4bit.mnn"), Path(folder, "hqq.mnn")
        recipe = peers.ROOT / "pipelines/mnn.toml"
        runs: list[Callable[[], object]] = [
            lambda: peers.run(pipe, "run", recipe, "--set", f"model={source}", "--out", folder, "--quiet"),
            lambda: mnn_peer.call(("convert", source, theirs, [*mnn_peer.Q4_B64, "--hqq"])),
        ]
        rounds = []
        for _ in range(repeats):
            # Or pipe would find its output unchanged.
            os.environ["PIPE_CACHE"] = tempfile.mkdtemp(dir=folder)
            rounds.append([seconds(run) for run in runs])
        figures = {
            "seconds, whole process": [min(times) for times in zip(*rounds, strict=True)],
            "weight error, %": [100 * mnn_peer.weight_error(source, model) for model in (ours, theirs)],
            "output cosine": mnn_peer.cosines(source, [ours, theirs], mnn_peer.SENTENCE),
            "the same, 32 sequences": mnn_peer.cosines(source, [ours, theirs], mnn_peer.SEQUENCES),
            "bytes": [model.stat().st_size for model in (ours, theirs)],
        }
    print(f"{'':24}{'pipe':>14}{'--hqq':>14}{'--hqq / pipe':>14}")
    for name, (mine, peer) in figures.items():
        digits = 0 if name == "bytes" else 4
        print(f"{name:24}{mine:14.{digits}f}{peer:14.{digits}f}{peer / mine:14.4f}")


if __name__ == "__main__":
    main()
