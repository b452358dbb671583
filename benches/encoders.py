"""Times pipe's encoders beside ggml's, on one thread and on real rows, and compares their errors."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import peers
from ggml import Ggml, real_rows

TYPES = """F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S
    IQ3_XXS IQ3_S TQ1_0 TQ2_0 MXFP4 NVFP4 Q2_0 Q1_0""".split()
NEED_IMPORTANCE = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"}


def build() -> Path:
    printed = peers.run("cargo", "bench", "--bench", "kernels", "--no-run", "--message-format=json", cwd=peers.ROOT)
    built = [json.loads(line) for line in printed.splitlines()]
    return next(Path(item["executable"]) for item in built if item.get("target", {}).get("kind") == ["bench"])


def theirs(ggml: Ggml, kind: str, rows: np.ndarray, importance: np.ndarray | None) -> tuple[float, float]:
    ggml.encode(kind, rows[:1], importance)  # builds the type's tables
    start = time.thread_time()
    encoded = ggml.encode(kind, rows, importance)
    seconds = time.thread_time() - start
    squares = (rows.astype(np.float64) - ggml.decode(kind, encoded)) ** 2
    return seconds, float((squares * (1 if importance is None else importance)).sum())


def ours(binary: Path, kind: str, effort: str, rows: np.ndarray, importance: np.ndarray | None) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        arrays = [rows] if importance is None else [rows, importance]
        files = [Path(folder, str(index)) for index in range(len(arrays))]
        for array, file in zip(arrays, files, strict=True):
            array.tofile(file)
        result = json.loads(peers.run(binary, kind, effort, rows.shape[1], *files))
    return result["seconds"], result["error"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--model", default=peers.LARGE)
    parser.add_argument("--calibration", type=Path, help="text for the model's imatrix, the first time")
    parser.add_argument("--efforts", nargs="+", default=["default"])
    parser.add_argument("--rows", type=int, default=64, help="of each sampled matrix")
    parser.add_argument("--binary", type=Path, help="a build of benches/kernels.rs")
    args = parser.parse_args()

    binary, ggml = args.binary or build(), Ggml()
    samples = real_rows(peers.fixture(args.model, args.calibration), args.rows, every=13)
    nanoseconds = 1e9 / sum(rows.size for rows, _ in samples)
    print("type     importance effort   ggml ns  pipe ns  times as fast  squared error over ggml's: mean, worst matrix")
    for kind in args.types:
        for weighted in [True] if kind in NEED_IMPORTANCE else [True, False]:
            inputs = [(rows, importance if weighted else None) for rows, importance in samples]
            their_time, their_error = np.array([theirs(ggml, kind, *pair) for pair in inputs]).T
            for effort in args.efforts:
                our_time, our_error = np.array([ours(binary, kind, effort, *pair) for pair in inputs]).T
                ratios = np.divide(our_error, their_error, out=np.ones(len(inputs)), where=our_error != their_error)
                print(f"{kind:8} {'yes' if weighted else 'no':10} {effort:7} {their_time.sum() * nanoseconds:8.2f} "
                      f"{our_time.sum() * nanoseconds:8.2f} {their_time.sum() / our_time.sum():14.1f}  "
                      f"{ratios.mean():.4f} {ratios.max():.4f}", flush=True)


if __name__ == "__main__":
    main()
