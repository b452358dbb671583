"""A real file system that fills up, at many points of a run."""

import os
import shutil
import subprocess

import peers
import pytest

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
            assert done.returncode == 1 and "No space left" in done.stderr, done.stderr
            causes.add(done.stderr)
        assert published(out) == (old if done.returncode else new), done.stderr
        (disk / "filler").unlink()
        peers.run(*run, out)
        assert published(out) == new
    assert len(causes) >= 3, causes
