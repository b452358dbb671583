"""Times pipe and llama-quantize side by side, as whole processes, and prints the ratios."""

import argparse
import itertools
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import peers
from recipes import Job

SOURCES = ["bf16.gguf", "hf"]


def measure(command: list[object]) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-4000:])
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=Job.__doc__)
    parser.add_argument("jobs", nargs="*", type=Job, default=[Job("Q4_K_M")])
    parser.add_argument("--model", default=peers.LARGE)
    parser.add_argument("--calibration", type=Path, help="text for the model's imatrix, the first time")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3, help="runs of pipe, of which the median counts")
    parser.add_argument("--simd", action="append", help="a value of PIPE_SIMD to time; may be repeated")
    parser.add_argument("--source", action="append", choices=SOURCES, help="what pipe reads; by default, each")
    args = parser.parse_args()

    pipe, fixture = peers.build_pipe(), peers.fixture(args.model, args.calibration)
    theirs: dict[tuple[str, ...], tuple[float, float]] = {}
    print(f"{'job':28} source     simd    llama.cpp s     MB   pipe s    MB  times as fast  second run, s")
    sources = [fixture / name for name in args.source or SOURCES]
    for job, source, simd in itertools.product(args.jobs, sources, args.simd or [""]):
        os.environ["PIPE_SIMD"], runs = simd, []
        for _ in range(args.repeats):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["PIPE_CACHE"] = f"{folder}/cache"
                command = job.ours(pipe, source, Path(folder), args.threads)
                runs.append(measure(command))
                unchanged, _ = measure(command)
        if job.their_arguments not in theirs:
            theirs[job.their_arguments] = measure(job.theirs(fixture, fixture / "partial.gguf", args.threads))
            (fixture / "partial.gguf").rename(job.their_file(fixture))
        their_seconds, their_memory = theirs[job.their_arguments]
        seconds, memory = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
        print(f"{job.name:28} {source.name:10} {simd:7} {their_seconds:11.1f} {their_memory:6.0f} {seconds:8.2f} "
              f"{memory:5.0f} {their_seconds / seconds:14.1f} {unchanged:14.2f}", flush=True)


if __name__ == "__main__":
    main()
