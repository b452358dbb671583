"""KL divergence of pipe's files and of llama-quantize's from the unquantized model, as llama.cpp runs them.

Text is cut into chunks of 512 tokens and the second half of each is scored, as llama-perplexity does.
The runtime is llama-cpp-python's, which applies Hadamard transforms.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import peers
from llama_cpp import Llama
from recipes import Job

CHUNK = 512
THREADS = os.cpu_count() or 1


def predictions(path: Path, text: bytes, chunks: int) -> Iterator[np.ndarray]:
    """For each chunk, the log-probabilities of every token at each scored position."""
    model = Llama(str(path), n_ctx=CHUNK, n_batch=CHUNK, n_threads_batch=THREADS, logits_all=True, verbose=False)
    opening, tokens = model.tokenize(b"", add_bos=True), model.tokenize(text, add_bos=False)
    if len(tokens) < chunks * CHUNK:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {chunks} chunks need {chunks * CHUNK}")
    for chunk in np.reshape(tokens[: chunks * CHUNK], (chunks, CHUNK)).tolist():
        model.reset()
        model.eval(opening + chunk[len(opening) :])
        scores = model.scores[CHUNK // 2 : CHUNK - 1]
        scores = scores - scores.max(axis=1, keepdims=True)
        yield scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))


def divergence(expected: list[np.ndarray], path: Path, text: bytes) -> float:
    pairs = zip(expected, predictions(path, text, len(expected)), strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64) for p, q in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=Job.__doc__)
    parser.add_argument("text", type=Path, help="text that calibration never saw")
    parser.add_argument("jobs", nargs="*", type=Job, default=[Job("Q4_K_M")])
    parser.add_argument("--model", default=peers.LARGE)
    parser.add_argument("--calibration", type=Path, help="text for `sized` jobs, and for the imatrix the first time")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()

    pipe, fixture, text = peers.build_pipe(), peers.fixture(args.model, args.calibration), args.text.read_bytes()
    expected = list(predictions(fixture / "bf16.gguf", text, args.chunks))
    theirs: dict[tuple[str, ...], float] = {}
    print(f"{'job':28} llama.cpp     pipe  ratio")
    for job in args.jobs:
        if not job.their_file(fixture).exists():
            peers.run(*job.theirs(fixture, fixture / "partial.gguf", THREADS))
            (fixture / "partial.gguf").rename(job.their_file(fixture))
        if job.their_arguments not in theirs:
            theirs[job.their_arguments] = divergence(expected, job.their_file(fixture), text)
        with tempfile.TemporaryDirectory() as name:
            peers.run(*job.ours(pipe, fixture / "bf16.gguf", Path(name), THREADS, args.calibration))
            ours = divergence(expected, next(Path(name).glob("*.gguf")), text)
        baseline = theirs[job.their_arguments]
        print(f"{job.name:28} {baseline:9.5f} {ours:8.5f} {ours / baseline:6.3f}", flush=True)


if __name__ == "__main__":
    main()
