"""Downloads from a mock Hub: on a terminal, and into a cache that huggingface_hub reads."""

import hashlib
import http.server
import json
import os
import pty
import subprocess
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

COMMIT = "1" * 40
WEIGHTS = safetensors.numpy.save({"weight": np.ones((4, 32), np.float32)})
RECIPE = """
version = 1
[stages]
model = { kind = "load", source = "hf:owner/name/model.safetensors" }
copy = { kind = "encode", input = "model", format = "safetensors", path = "copy.safetensors" }
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        lfs = {"oid": hashlib.sha256(WEIGHTS).hexdigest(), "size": len(WEIGHTS)}
        tree = [{"type": "file", "path": "model.safetensors", "oid": COMMIT, "size": len(WEIGHTS), "lfs": lfs}]
        answer = tree if "/tree/" in self.path else {"sha": COMMIT}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(WEIGHTS if "/resolve/" in self.path else json.dumps(answer).encode())


@pytest.fixture
def download(pipe, tmp_path):
    """Runs the recipe with a terminal as standard error, and returns what that shows."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever).start()
    (tmp_path / "recipe.toml").write_text(RECIPE)

    def run(*arguments, **variables):
        variables |= dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(tmp_path), TERM="xterm")
        screen, terminal = pty.openpty()
        with open(screen, "rb", buffering=0) as screen, open(terminal, "wb", buffering=0) as terminal:
            command = [os.path.abspath(pipe), "run", "recipe.toml", *arguments]
            subprocess.run(command, cwd=tmp_path, env=variables, stderr=terminal, check=True)
            terminal.write(b"end")
            shown = b""
            while not shown.endswith(b"end"):
                shown += screen.read(4096)
            return shown

    yield run
    server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "variables", "is_drawn"),
    [([], {}, True), (["--quiet"], {}, False), ([], {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}, False)],
)
def test_the_bar_is_drawn_unless_it_is_turned_off(download, arguments, variables, is_drawn):
    assert (b"Downloading model.safetensors" in download(*arguments, **variables)) == is_drawn


def test_huggingface_hub_finds_the_download_in_its_cache(download, tmp_path):
    download()
    folder = huggingface_hub.snapshot_download("owner/name", cache_dir=tmp_path / "hub", local_files_only=True)
    assert (tmp_path / folder / "model.safetensors").read_bytes() == WEIGHTS
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings
