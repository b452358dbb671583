"""The README's command, and llama.cpp generating text from what it writes."""

import json
import re
import shlex
import subprocess

import peers
import pytest


def assert_the_readme_command_works(out, arguments, prompt, expected):
    command = re.search(r"^cargo run --release .*$", (peers.ROOT / "README.md").read_text(), re.MULTILINE)[0]
    words = [*shlex.split(command), "--out", out, *arguments]
    done = subprocess.run(words, cwd=peers.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\b(avx2|avx512|neon)\b", done.stdout), done.stdout
    models = sorted(out.glob("*.gguf"))
    assert len(models) == 3
    for model in models:
        answer = peers.run(peers.LLAMA / "llama-completion", "-m", model, "-no-cnv", "--temp", 0, "-n", 16,
                           "-c", 256, "-p", prompt)
        assert expected in answer, answer


@pytest.mark.usefixtures("smollm2")
def test_the_readme_command_writes_models_that_llama_cpp_runs(tmp_path):
    assert_the_readme_command_works(tmp_path, [], "The capital of France is", "Paris")


def test_the_readme_command_takes_another_model(tmp_path):
    arguments = ["--set", f"model=hf:{peers.GPT2}"]
    assert_the_readme_command_works(tmp_path, arguments, "Monday, Tuesday, Wednesday,", "Thursday, Friday")


def test_the_ladder_is_one_pass_and_has_the_planned_sizes(pipe, gpt2, tmp_path):
    arguments = [peers.ROOT / "pipelines/ladder.toml", "--set", f"model={gpt2}/hf",
                 "--set", f"imatrix={gpt2}/imatrix.gguf", "--out", tmp_path]
    plan = json.loads(peers.run(pipe, "plan", *arguments, "--json"))
    peers.run(pipe, "run", *arguments)
    assert plan["passes"] == 1
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("*.gguf")}
    assert len(sizes) == 5 and sizes == {output["path"]: output["bytes"] for output in plan["outputs"]}
