"""KL divergence of pipe's files and of llama-quantize's from the unquantized model, as llama.cpp runs them.

Text is cut into chunks of 512 tokens and the second half of each is scored, as llama-perplexity does.
The runtime is llama-cpp-python's, which applies Hadamard transforms. The ratio's standard error is paired by chunk.
The reference's predictions, llama-quantize's files and all divergences stay in the model's fixture.
"""

import argparse
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
import peers
from numpy.typing import ArrayLike
from recipes import Job
from speed import measure
from texts import Text

CHUNK = 512
SCORED = range(CHUNK // 2, CHUNK - 1)


def predictions(path: Path, text: Text, chunks: int, threads: int = 1) -> Iterator[np.ndarray]:
    """For each chunk, the log-probabilities of every token at each scored position."""
    model = llama_cpp.Llama(str(path), n_ctx=CHUNK, n_batch=CHUNK, n_threads_batch=threads, verbose=False)
    bos, tokens = model.tokenize(b"", add_bos=True), text.tokens(model)
    if len(tokens) < chunks * CHUNK:
        raise SystemExit(f"{text.name} has {len(tokens)} tokens, and {chunks} chunks need {chunks * CHUNK}")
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


def divergence(expected: list[np.ndarray], path: Path, text: Text) -> float:
    return float(by_chunk(expected, predictions(path, text, len(expected))).mean())


def paired_ratio(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The ratio of the means, and its standard error by the delta method. Chunks are the independent samples."""
    ratio = ours.mean() / theirs.mean()
    return ratio, (ours - ratio * theirs).std(ddof=1) / np.sqrt(len(ours)) / theirs.mean()


@dataclass
class Judge:
    """Measures files of one model on some texts, and remembers the figures by each file's hash."""

    fixture: Path
    texts: list[Text]
    chunks: int
    threads: int

    def remembered(self, name: str, text: Text, compute: Callable[[Text], ArrayLike]) -> np.ndarray:
        path = self.fixture / f"{name}-{hashlib.sha256(text.content).hexdigest()[:12]}-{self.chunks}.npy"
        if not path.exists():
            with peers.partial(path) as partial:
                np.save(partial, compute(text))
        return np.load(path, mmap_mode="r")

    def by_text(self, path: Path) -> list[np.ndarray]:
        def reference(text: Text) -> ArrayLike:
            return list(predictions(self.fixture / "bf16.gguf", text, self.chunks, self.threads))

        def measure(text: Text) -> ArrayLike:
            expected = self.remembered("predictions", text, reference)
            return by_chunk(expected, predictions(path, text, self.chunks, self.threads))

        with path.open("rb") as file:
            name = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        return [self.remembered(name, text, measure) for text in self.texts]

    def compare(self, label: str, ours: Path, theirs: Path) -> None:
        """Prints, for each text, the peer's divergence and the ratio. The last figure is the mean of the ratios."""
        baselines = self.by_text(theirs)
        ratios = [paired_ratio(*pair) for pair in zip(self.by_text(ours), baselines, strict=True)]
        cells = (f"{text.name} {baseline.mean():.5f}; {ratio:.3f} ± {error:.3f}"
                 for text, baseline, (ratio, error) in zip(self.texts, baselines, ratios, strict=True))
        print(label, *cells, f"mean {np.mean([it[0] for it in ratios]):.3f}", sep=" | ", flush=True)


def judged(parser: argparse.ArgumentParser) -> tuple[Judge, argparse.Namespace]:
    """Adds the options that choose the model and the texts, and parses the command line."""
    parser.add_argument("--text", action="append", type=Text.named, required=True,
                        help="a file that calibration never saw, or `code`; may be repeated")
    parser.add_argument("--model", default=peers.LARGE)
    parser.add_argument("--calibration", type=Path, help="text for the model's imatrix, the first time")
    parser.add_argument("--chunks", type=int, default=16, help="of each text")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    return Judge(peers.fixture(args.model, args.calibration), args.text, args.chunks, args.threads), args


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=Job.__doc__)
    parser.add_argument("jobs", nargs="*", type=Job, default=[Job("Q4_K_M")])
    parser.add_argument("--same-text", action="store_true",
                        help="also compare with llama-quantize given the importance that pipe measured")
    judge, args = judged(parser)
    pipe, fixture = peers.build_pipe(), judge.fixture
    # The jobs share their calibration.
    os.environ["PIPE_CACHE"] = str(fixture / "pipe/cache")
    for job in args.jobs:
        job.made_by_them(fixture, args.threads)
        folder = fixture / "pipe"
        for stale in folder.glob("ours*.gguf"):
            stale.unlink()
        seconds, _ = measure(job.ours(pipe, fixture / "bf16.gguf", folder, args.threads))
        ours = next(folder.glob("ours*.gguf"))
        judge.compare(f"{job.name}, {seconds:.0f} s", ours, job.their_file(fixture))
        if args.same_text and job.calibrates:
            peers.run(*job.theirs(fixture, folder / "theirs.gguf", args.threads, folder / "imatrix.gguf"))
            judge.compare(f"{job.name}, same text", ours, folder / "theirs.gguf")


if __name__ == "__main__":
    main()
