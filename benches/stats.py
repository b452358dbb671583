"""Times the stats stage beside numpy computing the same measures in f64, and checks that they agree.

numpy has one thread, and pipe has one and then all. pipe's time is that of the whole process, with hashing the model
for the lock.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import gguf
import numpy as np
import peers

GROUP = 128
# numpy is quickest on pieces that fit the cache.
PIECE = 1 << 15


def summary(numbers: Any) -> dict[str, Any]:
    numbers = np.asarray(numbers).ravel()
    if not numbers.size:
        return {"count": 0} | dict.fromkeys(["min", "max", "mean", "stddev", "skewness", "kurtosis"])
    least, most = float(numbers.min()), float(numbers.max())
    mean = least if least == most else float(numbers.mean(dtype=np.float64))
    sums = np.zeros(3)
    for start in range(0, numbers.size, PIECE):
        deviations = numbers[start:start + PIECE].astype(np.float64) - mean
        squares = deviations * deviations
        sums += squares.sum(), squares @ deviations, squares @ squares
    variance, third, fourth = sums / numbers.size
    return {"count": numbers.size, "min": least, "max": most, "mean": mean, "stddev": variance**0.5,
            "skewness": third / variance**1.5 if variance else None,
            "kurtosis": fourth / variance**2 if variance else None}


def groups_of(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Matrices with a group of finite values in each row."""
    whole = rows.shape[1] // GROUP * GROUP
    for groups in rows[:, :whole].reshape(-1, GROUP), rows[:, whole:]:
        sound = np.isfinite(groups).all(axis=1)
        yield groups if sound.all() else groups[sound]
        yield from (group[np.isfinite(group)][None] for group in groups[~sound])


def group_measures(groups: np.ndarray) -> dict[str, np.ndarray]:
    magnitudes = np.abs(groups)
    least, most = np.where(magnitudes > 0, magnitudes, np.inf).min(axis=1), magnitudes.max(axis=1)
    low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    varied = (high > low)[:, 0]
    groups, low, span = groups[varied], low[varied], (high - low)[varied]
    deviations = groups - groups.mean(axis=1, keepdims=True)
    head, tail = deviations[:, :-1], deviations[:, 1:]
    levels = 255 * (groups - low) / span
    residues = levels - np.rint(levels)
    noise = np.vecdot(residues, residues) * (span[:, 0] / 255) ** 2
    return {"min": least[most > 0], "max": most, "range": most[most > 0] / least[most > 0],
            "int8_snr_db": 10 * np.log10(np.vecdot(groups, groups)[noise > 0] / noise[noise > 0]),
            "autocorrelation": np.vecdot(head, tail) / np.sqrt(np.vecdot(head, head) * np.vecdot(tail, tail))}


def measure(tensor: np.ndarray, sigma: float = 6) -> dict[str, Any]:
    """The fields of an entry of `tensors[]` that the f32 values alone decide."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    finite = np.isfinite(matrix)
    values, clean = (matrix.ravel(), matrix) if finite.all() else (matrix[finite], np.where(finite, matrix, 0))
    magnitudes = np.abs(clean)
    nonzero = magnitudes[magnitudes > 0]
    parts: dict[str, list[np.ndarray]] = {}
    energy, histogram = 0.0, np.zeros(256, int)
    step = max(1, PIECE // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows, wide = matrix[start:start + step], clean[start:start + step].astype(np.float64)
        histogram += np.bincount(rows.view(np.uint32).ravel() >> 23 & 255, minlength=256)
        energy += np.vdot(wide, wide)
        sums = wide.sum(axis=1)
        found = [group_measures(groups) for groups in groups_of(rows.astype(np.float64)) if groups.size]
        found.append({"condition": 2 * np.abs(wide).sum(axis=1)[sums != 0] / np.abs(sums[sums != 0])})
        for name, numbers in (item for measures in found for item in measures.items()):
            parts.setdefault(name, []).append(numbers)
    histogram[255] = 0
    bins = np.flatnonzero(histogram[1:]) + 1
    threshold = sigma * (energy / values.size) ** 0.5 if values.size else None

    def big(axis: int) -> list[int]:
        peaks = magnitudes.max(axis=axis).astype(np.float64)
        return np.flatnonzero((peaks > 0) & (peaks >= (threshold or 0))).tolist()

    def over(name: str) -> dict[str, Any]:
        return summary(np.concatenate(parts.get(name, [np.empty(0)])))

    zeros = values.size - nonzero.size
    return {
        "non_finite": matrix.size - values.size, "zeros": zeros, "frobenius": energy**0.5,
        "value": summary(values), "magnitude": summary(nonzero),
        "exponent": {"histogram": histogram.tolist(), "subnormals": int(histogram[0]) - zeros,
                     "min": int(bins[0]) if bins.size else None, "max": int(bins[-1]) if bins.size else None,
                     "mode": int(histogram[1:].argmax()) + 1 if bins.size else None},
        "big": {"threshold": threshold, "rows": big(1), "columns": big(0)},
        "condition": over("condition"), "autocorrelation": over("autocorrelation"),
        "group": {name: over(name) for name in ["min", "max", "range", "int8_snr_db"]},
    }


def differences(found: Any, expected: Any, path: str = "") -> Iterator[tuple[float, str]]:
    """The relative difference of each number that `expected` has. A skewness, often near 0, is judged against 1."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            yield from differences(found[key], value, f"{path}/{key}")
    elif isinstance(expected, float) and found is not None and found != expected:
        scale = max(abs(expected), abs(found), 1 if path.endswith("skewness") else 0)
        yield abs(found - expected) / scale, f"{path}: {found} and {expected}"
    else:
        yield (0, path) if found == expected else (np.inf, f"{path}: {found} and {expected}")


def ours(binary: Path, model: Path, glob: str, threads: int) -> tuple[float, int, dict[str, Any]]:
    """Seconds, peak resident bytes and the measures by name."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "stats.toml")
        recipe.write_text(f"version = 1\nstages.model = {{ kind = 'load', source = {json.dumps(str(model))} }}\n"
                          f"stages.all = {{ kind = 'stats', input = 'model', json = 'stats.json', match = '{glob}' }}")
        os.environ["PIPE_CACHE"] = folder
        start = time.perf_counter()
        child = subprocess.Popen([binary, "run", recipe, "--out", folder, "--threads", str(threads), "--quiet"])
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            raise SystemExit("pipe failed")
        tensors = json.loads(Path(folder, "stats.json").read_text())["tensors"]
    return seconds, 1024 * usage.ru_maxrss, {tensor["name"]: tensor for tensor in tensors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=peers.LARGE)
    parser.add_argument("--calibration", type=Path, help="text for the model's imatrix, the first time")
    parser.add_argument("--match", default="*", help="a glob over the tensors' names")
    args = parser.parse_args()

    model = peers.fixture(args.model, args.calibration) / "bf16.gguf"
    pipe = peers.build_pipe()
    runs = {threads: ours(pipe, model, args.match, threads) for threads in (1, os.cpu_count() or 1)}
    tensors = [tensor for tensor in gguf.GGUFReader(model).tensors if fnmatch.fnmatch(tensor.name, args.match)]
    start = time.perf_counter()
    expected = {it.name: measure(gguf.dequantize(it.data, it.tensor_type)) for it in tensors}
    their_time = time.perf_counter() - start
    nanoseconds = 1e9 / sum(tensor.n_elements for tensor in tensors)
    print(f"numpy {their_time:7.2f} s, {their_time * nanoseconds:5.2f} ns a value")
    for threads, (seconds, memory, _) in runs.items():
        print(f"pipe  {seconds:7.2f} s, {seconds * nanoseconds:5.2f} ns a value, {memory / 1e6:.0f} MB, "
              f"{their_time / seconds:.1f} times as fast with --threads {threads}")
    print("greatest relative difference: {:.1e} at {}".format(*max(differences(runs[1][2], expected))))


if __name__ == "__main__":
    main()
