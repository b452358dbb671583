"""The README's command, and llama.cpp generating text from what it writes."""

import json
import re
import shlex
import subprocess

import peers


def test_the_readme_command_writes_models_that_llama_cpp_runs(tmp_path):
    command = re.search(r"^cargo run --release .*$", (peers.ROOT / "README.md").read_text(), re.MULTILINE)[0]
    done = subprocess.run([*shlex.split(command), "--out", tmp_path], cwd=peers.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\b(avx2|avx512|neon)\b", done.stdout), done.stdout
    models = sorted(tmp_path.glob("*.gguf"))
    assert len(models) == 3
    for model in models:
        answer = peers.run(peers.LLAMA / "llama-completion", "-m", model, "-no-cnv", "--temp", 0, "-n", 16,
                           "-c", 256, "-p", "The capital of France is")
        assert "Paris" in answer, answer


def test_the_ladder_is_one_pass_and_has_the_planned_sizes(pipe, small_model, tmp_path):
    arguments = [peers.ROOT / "pipelines/ladder.toml", "--set", f"model={small_model}/hf",
                 "--set", f"imatrix={small_model}/imatrix.gguf", "--out", tmp_path]
    plan = json.loads(peers.run(pipe, "plan", *arguments, "--json"))
    peers.run(pipe, "run", *arguments)
    assert plan["passes"] == 1
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("*.gguf")}
    assert len(sizes) == 5 and sizes == {output["path"]: output["bytes"] for output in plan["outputs"]}
