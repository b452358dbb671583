"""A real file system that fills up, at many points of a run, or that is smaller than the source."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peers
import pytest
import torch
import transformers

RECIPE = """
version = 1
vars = { model = "", text = "", context = 32 }

[stages]
model = { kind = "load", source = "${model}" }
calibrated = { kind = "calibrate", input = "model", text = "${text}", chunks = 1, context = "${context}" }
quantized = { kind = "quantize", input = "calibrated", type = "Q4_0", effort = "fast" }
release = { kind = "encode", input = "quantized", format = "gguf", path = "m.gguf" }
report = { kind = "stats", input = "quantized", match = "blk.0.*", json = "stats.json" }
"""
FROM_THE_HUB = """
version = 1

[stages]
model = { kind = "load", source = "hf:owner/name" }
quantized = { kind = "quantize", input = "model", preset = "Q2_K" }

[stages.release]
kind = "encode"
input = "quantized"
format = "gguf"
path = "m.gguf"
metadata = { "tokenizer.ggml.model" = "none" }
"""
PAGE = 4096


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "pipe", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield folder
    peers.run("umount", folder)


def published(out):
    return {file.name: file.read_bytes() for file in out.iterdir() if file.is_file()}


def test_a_full_disk_leaves_the_earlier_release_and_the_next_run_succeeds(pipe, gpt2, disk, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    run = [pipe, "run", tmp_path / "recipe.toml", f"--set=model={gpt2 / 'bf16.gguf'}",
           f"--set=text={peers.ROOT / 'README.md'}", "--out"]
    peers.run(*run, tmp_path / "old", "--set=context=16")
    peers.run(*run, tmp_path / "new")
    old, new, out = published(tmp_path / "old"), published(tmp_path / "new"), disk / "dist"
    model = len(new["m.gguf"])
    needed = sum(file.stat().st_blocks * 512 for file in (tmp_path / "new").rglob("*") if file.is_file())
    causes = set()
    for room in [0, model // 2, model + PAGE, (model + needed) // 2, *(needed - PAGE * 2**n for n in range(3, 8))]:
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out, ignore=shutil.ignore_patterns(".pipe"))
        with open(disk / "filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - room)
        done = subprocess.run([*run, out], capture_output=True, text=True)
        if done.returncode:
            cause = "the outputs need" if room < model else "No space left"
            assert done.returncode == 1 and cause in done.stderr, done.stderr
            causes.add(done.stderr)
        assert published(out) == (old if done.returncode else new), done.stderr
        (disk / "filler").unlink()
        peers.run(*run, out)
        assert published(out) == new
    assert len(causes) >= 3, causes


def mock_hub(folder):
    files = {file.name: file.read_bytes() for file in folder.iterdir()}

    def entry(name):
        size, digest = len(files[name]), hashlib.sha256(files[name]).hexdigest()
        return {"type": "file", "path": name, "oid": digest[:40], "size": size, "lfs": {"oid": digest, "size": size}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "/resolve/" in self.path:
                body = files[self.path.rpartition("/")[2]]
            else:
                body = json.dumps([*map(entry, files)] if "/tree/" in self.path else {"sha": "0" * 40}).encode()
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                body = body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def test_a_source_three_times_the_free_disk_streams_to_the_bytes_of_a_plain_run(pipe, disk, tmp_path, monkeypatch):
    config = transformers.LlamaConfig(hidden_size=512, intermediate_size=2048, num_hidden_layers=24,
                                      num_attention_heads=8, vocab_size=4096, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(tmp_path / "hf", max_shard_size="11MB")
    source, server = sum(file.stat().st_size for file in (tmp_path / "hf").iterdir()), mock_hub(tmp_path / "hf")
    (tmp_path / "recipe.toml").write_text(FROM_THE_HUB)
    for name in [name for name in os.environ if name.startswith("HF_") or name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    run = [pipe, "run", tmp_path / "recipe.toml", "--out"]
    peers.run(*run, tmp_path / "plain")

    with open(disk / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - source // 3)
    monkeypatch.setenv("HF_HOME", str(disk / "home"))
    refused = subprocess.run([*run, disk / "dist"], capture_output=True, text=True)
    assert "the downloads need" in refused.stderr and "--stream" in refused.stderr
    peers.run(*run, disk / "dist", "--stream")
    server.shutdown()
    assert published(disk / "dist") == published(tmp_path / "plain")
