"""Where the peers that `.ci/install-peers` installs are, and the models that they prepare."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PEERS = Path(os.environ.get("PEERS", Path.home() / ".cache/pipe-peers"))
LLAMA = PEERS / "llama.cpp/build/bin"
TOOLS = PEERS / "tools/bin"
PYTHON = PEERS / "python/bin/python"
CONVERTER = PEERS / "llama.cpp/convert_hf_to_gguf.py"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def run(*command: object, cwd: Path | None = None) -> str:
    """Runs a command and returns what it printed. A failure shows the end of its error output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout


def build_pipe() -> Path:
    """Builds the binary, unless $PIPE names one."""
    if "PIPE" in os.environ:
        return Path(os.environ["PIPE"]).resolve()
    run("cargo", "build", "--locked", "--release", cwd=ROOT)
    return ROOT / "target/release/pipe"


@contextmanager
def partial(path: Path) -> Iterator[Path]:
    """Gives a temporary name to write to, so that an interrupted run leaves nothing at `path`."""
    temporary = path.with_name(f"partial-{os.getpid()}{path.suffix}")
    yield temporary
    temporary.rename(path)


def drop_masks(path: Path) -> None:
    """llama.cpp's converter fails on the attention masks that GPT-2 stores among its weights."""
    from safetensors.numpy import load_file, save_file

    save_file({name: it for name, it in load_file(path).items() if not name.endswith(".attn.bias")}, path)


def fixture(model: str, text: Path | None = None, chunks: int = 32) -> Path:
    """A folder with the checkpoint in `hf/`, llama.cpp's `bf16.gguf` of it and its `imatrix.gguf`.

    Each is made only if it is missing. `text` is what the imatrix is then measured on.
    """
    folder = PEERS / "fixtures" / f"{model.split('/')[1]}-{chunks}"
    converted, imatrix = folder / "bf16.gguf", folder / "imatrix.gguf"
    if not converted.exists():
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.txt", "*.jinja", "model*.safetensors", "README.md"]
        snapshot_download(model, local_dir=folder / "hf", allow_patterns=wanted, ignore_patterns=["*/*"])
        if model in (GPT2, DISTILGPT2):
            drop_masks(folder / "hf/model.safetensors")
        with partial(converted) as path:
            run(PYTHON, CONVERTER, folder / "hf", "--outtype", "bf16", "--outfile", path)
    if not imatrix.exists():
        if text is None:
            raise SystemExit(f"{imatrix} is not there yet: pass --calibration with a text to measure it on")
        with partial(imatrix) as path:
            run(LLAMA / "llama-imatrix", "-m", converted, "-f", text, "--chunks", chunks, "-c", 512, "--no-ppl",
                "-o", path)
    return folder
