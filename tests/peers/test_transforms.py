"""Transformed models in real llama.cpp, and their keys in ferrum."""

import json
import os
import re
import subprocess

import checkpoints
import gguf
import peers
import pytest
from divergence import divergence, predictions
from recipes import Job
from texts import Text

PATH = peers.ROOT / "tests/peers/text/evaluation.txt"
TEXT = Text.named(str(PATH))
PROJECTIONS = """{ match = ["blk.*.attn_{q,k,v,output}.weight", "blk.*.ffn_{gate,up,down}.weight"], \
application = "before_matmul", signs = { seed = 1 } }"""
EMBEDDING = '{ match = "token_embd.weight", application = "after_embedding_lookup", signs = { seed = 1 } }'
VALUES = '{ application = { fused = "values" }, signs = { seed = 2 } }'
RESIDUAL = '{ application = { fused = "residual" }, signs = { seed = 3 } }'
MORE_SIZES = {"qwen3moe": dict(moe_intermediate_size=128)}


def generate(name, folder, tied):
    """A folder like a real model's. 64 is the largest block that divides its widths."""
    sizes = dict(hidden_size=192, intermediate_size=320, head_dim=48, tie_word_embeddings=tied)
    checkpoints.save(name, folder / "hf", sizes | MORE_SIZES.get(name, {}))
    checkpoints.convert(folder / "hf", folder / "bf16.gguf")
    peers.run(peers.LLAMA / "llama-imatrix", "-m", "bf16.gguf", "-f", PATH, "-c", 256, "--chunks", 4, "--no-ppl",
              "-o", "imatrix.gguf", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def generated_llama(tmp_path_factory):
    return generate("llama", tmp_path_factory.mktemp("llama"), tied=True)


@pytest.fixture(params=["generated_llama", "smollm2"])
def llama(request):
    return request.getfixturevalue(request.param)


def recipe(model, specs, runtime, kind="F32"):
    """Writes `plain.gguf`, and `changed.gguf`, which is equalized and then rotated."""
    return f"""version = 1
    [stages]
    model = {{ kind = "load", source = '{model}/bf16.gguf' }}
    wide = {{ kind = "quantize", input = "model", type = "{kind}" }}
    plain = {{ kind = "encode", input = "wide", format = "gguf", path = "plain.gguf" }}
    weighted = {{ kind = "imatrix-weight", input = "model", file = '{model}/imatrix.gguf' }}
    equalized = {{ kind = "equalize", input = "weighted" }}
    rotated = {{ kind = "rotate", input = "equalized", hadamard = [{", ".join(specs)}] }}
    typed = {{ kind = "quantize", input = "rotated", type = "{kind}" }}
    changed = {{ kind = "encode", input = "typed", format = "gguf", path = "changed.gguf", runtime = "{runtime}" }}
    """


@pytest.mark.parametrize("specs", [[VALUES], [VALUES, RESIDUAL]], ids=["values", "residual"])
def test_equalized_and_fused_files_compute_the_same_in_llama_cpp(run_recipe, llama, specs):
    out = run_recipe(recipe(llama, specs, "any"))
    common = [peers.LLAMA / "llama-perplexity", "-c", 256, "--chunks", 1, "--kl-divergence-base", out / "base"]
    peers.run(*common, "-m", out / "plain.gguf", "-f", PATH)
    printed = peers.run(*common, "-m", out / "changed.gguf", "--kl-divergence")
    assert abs(float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])) < 1e-4


@pytest.mark.parametrize("specs", [[PROJECTIONS], [PROJECTIONS, EMBEDDING]], ids=["version 1", "tied"])
def test_online_files_compute_the_same_in_a_hadamard_runtime(run_recipe, llama, specs):
    out, text = run_recipe(recipe(llama, specs, "hadamard")), TEXT
    assert divergence(list(predictions(out / "plain.gguf", text, 1)), out / "changed.gguf", text) < 1e-4


def loss_ratios(pipe, model, folder, names, chunks):
    """Each job's KL divergence divided by llama-quantize's. The jobs are of one type."""
    text, jobs = TEXT, [Job(name) for name in names]
    expected = list(predictions(model / "bf16.gguf", text, chunks))
    peers.run(*jobs[0].theirs(model, folder / "theirs.gguf", 2))
    theirs = divergence(expected, folder / "theirs.gguf", text)
    for index, job in enumerate(jobs):
        peers.run(*job.ours(pipe, model / "bf16.gguf", folder / str(index), 2))
        yield divergence(expected, next((folder / str(index)).glob("*.gguf")), text) / theirs


def test_the_shipped_recipes_lose_less_than_llama_quantize(pipe, smollm2, tmp_path):
    jobs = ["any-runtime:Q4_0", "hadamard-runtime:Q4_0", "hadamard-equalized:Q4_0"]
    anywhere, hadamard, equalized = loss_ratios(pipe, smollm2, tmp_path, jobs, 2)
    assert anywhere < 0.85 and hadamard < 0.7 and equalized < 0.7


@pytest.mark.parametrize(("name", "tied"), [("llama", False), ("qwen3", True), ("qwen3moe", False)])
def test_each_architecture_computes_the_same_after_the_equalized_hadamard_recipe(run_recipe, tmp_path, name, tied):
    model, text = generate(name, tmp_path, tied), TEXT
    peers.run(peers.LLAMA / "llama-quantize", model / "bf16.gguf", model / "f32.gguf", "F32")
    # On random weights, even Q8_0's rounding would hide a small fault in the transforms.
    unquantized = (peers.ROOT / "pipelines/hadamard-equalized.toml").read_text().replace('"Q8_0"', '"F32"')
    out = run_recipe(unquantized, "--set=model=bf16.gguf", "--set=type=F32")
    (path,) = out.glob("*.gguf")
    assert gguf.GGUFReader(path).fields["prism.hadamard.version"].contents() == (2 if tied else 1)
    assert divergence(list(predictions(model / "f32.gguf", text, 1)), path, text) < 1e-4


def test_two_bits_lose_less_at_the_chosen_strength_than_at_the_greatest(pipe, gpt2, tmp_path):
    chosen, greatest = loss_ratios(pipe, gpt2, tmp_path, ["any-runtime:Q2_K", "any-runtime:Q2_K:0.3"], 4)
    assert chosen < greatest < 1 and chosen < 0.92


def test_ferrum_reads_version_1_keys(run_recipe, llama):
    path = run_recipe(recipe(llama, [PROJECTIONS], "hadamard", "Q8_0"), "--only", "changed") / "changed.gguf"
    # Building through clippy lints the reader without a second pass over ferrum's dependencies.
    linted = {**os.environ, "RUSTC_WORKSPACE_WRAPPER": "clippy-driver"}
    printed = subprocess.check_output(["cargo", "run", "--locked", "-q", path], env=linted,
                                      cwd=peers.ROOT / "tests/peers/ferrum")
    read = json.loads(printed)
    config = json.loads((llama / "hf/config.json").read_text())
    assert (read["version"], read["block_size"], len(read["weights"])) == (1, 64, config["num_hidden_layers"] * 7)
    signs = read["signs"]["by_width"]
    ordered = signs[str(config["hidden_size"])] + signs[str(config["intermediate_size"])]
    assert ordered == gguf.GGUFReader(path).fields["prism.hadamard.sign_values"].contents()
