"""`calibrate`, `target` and `evaluate` compared with llama.cpp."""

import json
import re

import checkpoints
import gguf
import numpy as np
import peers
import pytest
from divergence import divergence, predictions
from texts import Text

CALIBRATION, EVALUATION = (peers.ROOT / f"tests/peers/text/{name}.txt" for name in ("calibration", "evaluation"))


def worst_difference(ours, theirs):
    """The greatest relative difference of any number of two imatrices. For the heads of latent attention,
    llama-imatrix stores one count, which is compared with each of ours."""
    ours, theirs = ({it.name: it.data.ravel() for it in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    # llama-imatrix also stores statistics for its own reports, which llama-quantize does not read.
    theirs = {name: it for name, it in theirs.items() if not name.endswith((".in_sum", ".stats"))}
    # llama-imatrix sees only the products of the blocks and the head.
    assert {name for name in ours if not name.startswith("output_hc")} == theirs.keys()
    return max(np.max(np.abs(ours[name] - expected) / (expected + 1e-30)) for name, expected in theirs.items())


def imatrices(run_recipe, source, text, context, chunks):
    """pipe's imatrix and llama-imatrix's, both measured on the model in F32."""
    out = run_recipe(f"""version = 1
    [stages]
    model = {{ kind = "load", source = '{source}' }}
    wide = {{ kind = "quantize", input = "model", type = "F32" }}
    file = {{ kind = "encode", input = "wide", format = "gguf", path = "model.gguf" }}
    [stages.calibrated]
    kind = "calibrate"
    input = "model"
    text = '{text}'
    context = {context}
    chunks = {chunks}
    save = "ours.gguf"
    """)
    peers.run(peers.LLAMA / "llama-imatrix", "-m", out / "model.gguf", "-f", text, "-c", context, "-b", context,
              "--chunks", chunks, "--no-ppl", "--process-output", "-fa", "off", "-ctk", "f32", "-ctv", "f32",
              "-o", out / "theirs.gguf")
    return out / "ours.gguf", out / "theirs.gguf"


@pytest.mark.parametrize("name", checkpoints.MODELS)
def test_importance_is_llama_imatrixs_for_each_architecture(name, run_recipe, tmp_path):
    # Among hundreds of tokens, an indexer breaks some near tie the other way. Here it keeps every key.
    checkpoints.save(name, tmp_path / "hf", dict(index_topk=256) if name in ("glm-dsa", "deepseek4") else None)
    # A router's near tie may send one token to another expert, depending on the processor. The next text then serves.
    for start in range(0, 240, 30):
        (tmp_path / "text.txt").write_text("Größe <tool> 日本語 <s>\n" + "\n".join(checkpoints.TEXT[start:][:90]))
        paths = imatrices(run_recipe, tmp_path / "hf", tmp_path / "text.txt", 256, 2)
        ours, theirs = ({it.name: it.data.ravel() for it in gguf.GGUFReader(path).tensors} for path in paths)
        if max(np.abs(ours[name] - it).max() for name, it in theirs.items() if name.endswith(".counts")) != 1:
            break
    assert worst_difference(*paths) < 0.02


def test_llama_quantize_takes_the_imatrix_of_a_real_model(run_recipe, real_model, tmp_path):
    ours, theirs = imatrices(run_recipe, real_model / "hf", CALIBRATION, 512, 2)
    assert worst_difference(ours, theirs) < 0.02
    found = []
    for options in [], ["--imatrix", ours]:
        peers.run(peers.LLAMA / "llama-quantize", *options, real_model / "bf16.gguf", tmp_path / "small.gguf", "Q4_0")
        found.append(checkpoints.read(tmp_path / "small.gguf")[1]["blk.9.ffn_up.weight"])
    assert found[0] != found[1]


def test_evaluate_gives_the_divergence_of_llama_perplexity(run_recipe, real_model):
    source = real_model / "bf16.gguf"
    out = run_recipe(f"""version = 1
    [stages]
    model = {{ kind = "load", source = '{source}' }}
    weighted = {{ kind = "imatrix-weight", input = "model", file = '{real_model}/imatrix.gguf' }}
    small = {{ kind = "quantize", input = "weighted", preset = "Q4_K_M" }}
    release = {{ kind = "encode", input = "small", format = "gguf", path = "ours.gguf" }}
    checked = {{ kind = "evaluate", input = "small", text = '{EVALUATION}', chunks = 6, json = "ours.json" }}
    """)
    common = [peers.LLAMA / "llama-perplexity", "-c", 512, "--chunks", 6, "--kl-divergence-base", out / "base"]
    peers.run(*common, "-m", source, "-f", EVALUATION)
    printed = peers.run(*common, "-m", out / "ours.gguf", "--kl-divergence")
    theirs = float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])
    assert json.loads((out / "ours.json").read_text())["kld"] == pytest.approx(theirs, rel=0.05)


def test_a_sized_model_beats_the_preset_and_evaluate_agrees_with_llama_cpp(run_recipe, real_model, tmp_path):
    theirs, source = tmp_path / "theirs.gguf", real_model / "bf16.gguf"
    peers.run(peers.LLAMA / "llama-quantize", "--imatrix", real_model / "imatrix.gguf", source, theirs, "Q4_K_M")
    out = run_recipe(f"""version = 1
    [stages]
    model = {{ kind = "load", source = '{source}' }}
    calibrated = {{ kind = "calibrate", input = "model", text = '{CALIBRATION}', chunks = 8, covariance = true }}
    equalized = {{ kind = "equalize", input = "calibrated" }}
    sized = {{ kind = "quantize", input = "equalized", target.size = "{theirs.stat().st_size}B" }}
    release = {{ kind = "encode", input = "sized", format = "gguf", path = "ours.gguf" }}
    checked = {{ kind = "evaluate", input = "sized", text = '{EVALUATION}', chunks = 4, json = "ours.json" }}
    """)
    text = Text.named(str(EVALUATION))
    expected = list(predictions(source, text, 4))
    ours = divergence(expected, out / "ours.gguf", text)
    assert ours < 0.8 * divergence(expected, theirs, text)
    assert json.loads((out / "ours.json").read_text())["kld"] == pytest.approx(ours, rel=0.1)


def test_llama_cpp_finds_what_tuning_gains(run_recipe, tmp_path):
    checkpoints.save("llama", tmp_path / "hf")
    rungs = "for_each = { tune = [false, true] }, tune = '${tune}'"
    out = run_recipe(f"""version = 1
    [stages]
    model = {{ kind = "load", source = '{tmp_path / "hf"}' }}
    floats = {{ kind = "encode", input = "model", format = "gguf", path = "floats.gguf" }}
    calibrated = {{ kind = "calibrate", input = "model", chunks = 40, context = 128, gradients = false }}
    small = {{ kind = "quantize", input = "calibrated", type = "Q4_0", {rungs} }}
    release = {{ kind = "encode", input = "small", format = "gguf", path = "${{tune}}.gguf" }}
    """)
    text = Text.named(str(EVALUATION))
    expected = list(predictions(out / "floats.gguf", text, 8))
    plain, tuned = (divergence(expected, out / f"{tune}.gguf", text) for tune in ("false", "true"))
    assert tuned < 0.97 * plain, (tuned, plain)
