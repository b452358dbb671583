"""The README's command, and the programs that take what it writes."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import gguf
import peers
import pytest
from huggingface_hub import ModelCard

COMMAND = shlex.split(re.search(r"^cargo run --release .*$", (peers.ROOT / "README.md").read_text(), re.MULTILINE)[0])
NAME = peers.SMALL.split("/")[1]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def release(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    peers.run("env", f"PIPE_CACHE={folder}/cache", *COMMAND, "--out", folder / "dist", cwd=peers.ROOT)
    peers.run("rm", "-r", folder / "cache")
    return folder / "dist"


def keys(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items() if "general." in name}


def completion(model, prompt):
    return peers.run(peers.LLAMA / "llama-completion", "-m", model, "-no-cnv", "--temp", 0, "-n", 16, "-c", 256,
                     "-p", prompt)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def request(url, body=None):
    data = json.dumps(body).encode() if body else None
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data, timeout=120) as answer:
        return json.load(answer)


@contextmanager
def serving(command, ready, cwd):
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                try:
                    request(ready)
                    break
                except OSError:
                    time.sleep(0.2)
            yield
        finally:
            server.terminate()


def card_lines(release, start):
    lines = (release / "README.md").read_text().splitlines()
    return [line.strip() for line in lines if line.startswith("    ") and line.strip().startswith(start)]


def test_the_file_has_the_bytes_the_label_and_the_keys_of_llama_cpps(release, smollm2, tmp_path):
    ours, theirs = release / f"{NAME}-Q4_K_M.gguf", tmp_path / "theirs.gguf"
    peers.run(peers.LLAMA / "llama-quantize", "--imatrix", release / f"{NAME}.imatrix.gguf", smollm2 / "bf16.gguf",
              theirs, "Q4_K_M")
    assert 0.99 * theirs.stat().st_size < ours.stat().st_size <= theirs.stat().st_size
    # The converter names a model after its folder.
    found, expected = keys(ours), {key: it for key, it in keys(theirs).items() if key != "general.name"}
    assert {key: found.get(key) for key in expected} == expected
    assert (found["general.name"], found["general.license"]) == (NAME, "apache-2.0")
    peers.run("sha256sum", "-c", "SHA256SUMS", cwd=release)


def test_the_card_parses_as_the_hub_does_it(release):
    card = ModelCard.load(release / "README.md").data
    assert (card.license, card.base_model, card.language) == ("apache-2.0", peers.SMALL, ["en"])
    assert "gguf" in card.tags and card.base_model_relation == "quantized"


def test_the_cards_command_for_llama_server_answers_and_stops(release):
    address, (line,) = free_address(), card_lines(release, "llama-server")
    command = [peers.TOOLS / "llama-server", *shlex.split(line)[1:], "--port", address.split(":")[1], "-c", "512"]
    with serving(command, f"http://{address}/health", release):
        answer = request(f"http://{address}/v1/chat/completions",
                         {"messages": QUESTION, "temperature": 0, "max_tokens": 300})["choices"][0]
    assert answer["finish_reason"] == "stop" and "Paris" in answer["message"]["content"], answer


def test_the_cards_commands_for_ollama_answer_and_stop(release, tmp_path, monkeypatch):
    address = free_address()
    for name, value in {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path),
                        "PATH": f"{peers.PEERS}/ollama/bin:{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, value)
    os.link(release / f"{NAME}-Q4_K_M.gguf", tmp_path / f"{NAME}-Q4_K_M.gguf")
    with serving(["ollama", "serve"], f"http://{address}/api/version", tmp_path):
        peers.run("sh", "-ec", "\n".join(card_lines(release, ("echo", "ollama create"))), cwd=tmp_path)
        details = request(f"http://{address}/api/show", {"model": "quantized"})["details"]
        answer = request(f"http://{address}/api/chat", {"model": "quantized", "messages": QUESTION, "stream": False,
                                                        "options": {"temperature": 0, "num_predict": 300}})
    assert details["quantization_level"] == "Q4_K_M"
    assert answer["done_reason"] == "stop" and "Paris" in answer["message"]["content"], answer


@pytest.mark.usefixtures("gpt2")
def test_the_wheel_runs_the_command_on_another_model_without_cargo(tmp_path):
    peers.run(sys.executable, "-m", "maturin", "build", "--release", "--out", tmp_path, cwd=peers.ROOT)
    peers.run(sys.executable, "-m", "venv", tmp_path / "new")
    peers.run(tmp_path / "new/bin/pip", "install", "--no-index", *tmp_path.glob("*.whl"))
    arguments = [it.replace(peers.SMALL, peers.GPT2) for it in COMMAND[COMMAND.index("--") + 1 :]]
    printed = peers.run("env", f"PATH={tmp_path}/new/bin", "pipe", *arguments, "--fast", cwd=tmp_path)
    assert re.search(r"\b(avx2|avx512|neon)\b", printed), printed
    assert "Thursday, Friday" in completion(tmp_path / "dist/gpt2-Q4_K_M.gguf", "Monday, Tuesday, Wednesday,")


def test_the_ladder_is_one_pass_and_has_the_planned_sizes(pipe, gpt2, tmp_path):
    arguments = [peers.ROOT / "pipelines/ladder.toml", "--set", f"model={gpt2}/hf",
                 "--set", f"imatrix={gpt2}/imatrix.gguf", "--out", tmp_path]
    plan = json.loads(peers.run(pipe, "plan", *arguments, "--json"))
    peers.run(pipe, "run", *arguments)
    assert plan["passes"] == 1
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("*.gguf")}
    assert len(sizes) == 5 and sizes == {output["path"]: output["bytes"] for output in plan["outputs"]}
