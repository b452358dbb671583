"""KL divergence of pipe's files and of llama-quantize's from the unquantized model, as llama.cpp runs them.

Text is cut into chunks of 512 tokens and the second half of each is scored, as llama-perplexity does.
The runtime is llama-cpp-python's, which applies Hadamard transforms. The ratio's standard error is paired by chunk.
The reference's predictions, llama-quantize's files and their divergences stay in the model's fixture.
"""

import argparse
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import llama_cpp
import numpy as np
import peers
from recipes import Job

CHUNK = 512
SCORED = range(CHUNK // 2, CHUNK - 1)


def predictions(path: Path, text: bytes, chunks: int, threads: int = 1) -> Iterator[np.ndarray]:
    """For each chunk, the log-probabilities of every token at each scored position."""
    model = llama_cpp.Llama(str(path), n_ctx=CHUNK, n_batch=CHUNK, n_threads_batch=threads, verbose=False)
    bos, tokens = model.tokenize(b"", add_bos=True), model.tokenize(text, add_bos=False)
    if len(tokens) < chunks * CHUNK:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {chunks} chunks need {chunks * CHUNK}")
    # `Llama.eval` gives the logits of the last position or of all, and the head is much of a small model's work.
    batch = llama_cpp.llama_batch_init(CHUNK, 0, 1)
    batch.n_tokens = CHUNK
    for chunk in np.reshape(tokens[: chunks * CHUNK], (chunks, CHUNK)).tolist():
        for at, token in enumerate(bos + chunk[len(bos) :]):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, at in SCORED
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
        if llama_cpp.llama_decode(model.ctx, batch):
            raise RuntimeError(f"llama.cpp cannot run {path}")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (len(SCORED), model.n_vocab()))
        logits = logits - logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    llama_cpp.llama_batch_free(batch)


def by_chunk(expected: Iterable[np.ndarray], found: Iterable[np.ndarray]) -> np.ndarray:
    """The mean KL divergence in each chunk."""
    pairs = zip(expected, found, strict=True)
    return np.array([(np.exp(p) * (p - q)).sum(axis=1).mean(dtype=np.float64) for p, q in pairs])


def divergence(expected: list[np.ndarray], path: Path, text: bytes) -> float:
    return float(by_chunk(expected, predictions(path, text, len(expected))).mean())


def paired_ratio(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The ratio of the means, and its standard error by the delta method. Chunks are the independent samples."""
    ratio = ours.mean() / theirs.mean()
    return ratio, (ours - ratio * theirs).std(ddof=1) / np.sqrt(len(ours)) / theirs.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=Job.__doc__)
    parser.add_argument("text", type=Path, help="text that calibration never saw")
    parser.add_argument("jobs", nargs="*", type=Job, default=[Job("Q4_K_M")])
    parser.add_argument("--model", default=peers.LARGE)
    parser.add_argument("--calibration", type=Path, help="text for `sized` jobs, and for the imatrix the first time")
    parser.add_argument("--chunks", type=int, default=32)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()

    pipe, fixture, text = peers.build_pipe(), peers.fixture(args.model, args.calibration), args.text.read_bytes()
    source, key = fixture / "bf16.gguf", f"{hashlib.sha256(text).hexdigest()[:12]}-{args.chunks}"

    def predict(path: Path) -> Iterator[np.ndarray]:
        return predictions(path, text, args.chunks, args.threads)

    reference = fixture / f"predictions-{key}.npy"
    if not reference.exists():
        with peers.partial(reference) as path:
            np.save(path, list(predict(source)))
    expected = np.load(reference, mmap_mode="r")
    print(f"{'job':28} llama.cpp     pipe  ratio")
    for job in args.jobs:
        their_file = job.their_file(fixture)
        their_figures = their_file.with_suffix(f".{key}.npy")
        if not their_file.exists():
            with peers.partial(their_file) as path:
                peers.run(*job.theirs(fixture, path, args.threads))
        if not their_figures.exists():
            np.save(their_figures, by_chunk(expected, predict(their_file)))
        with tempfile.TemporaryDirectory() as name:
            peers.run(*job.ours(pipe, source, Path(name), args.threads, args.calibration))
            ours = by_chunk(expected, predict(next(Path(name).glob("*.gguf"))))
        theirs = np.load(their_figures)
        ratio, error = paired_ratio(ours, theirs)
        print(f"{job.name:28} {theirs.mean():9.5f} {ours.mean():8.5f} {ratio:6.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
