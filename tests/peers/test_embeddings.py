"""Embedding models and rerankers in llama.cpp, against transformers and llama-quantize."""

import json
from pathlib import Path

import checkpoints
import llama_cpp
import numpy as np
import peers
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from test_architectures import AS_F32, recipe

TEXT = peers.ROOT / "tests/peers/text"
LINES = [line[:400] for line in (TEXT / "evaluation.txt").read_text().splitlines() if len(line) > 150][:24]
QUERY = " ".join(LINES[3].split()[:8])
FILES = [
    "config.json",
    "model.safetensors",
    "tokenizer*.json",
    "special_tokens_map.json",
    "modules.json",
    "1_Pooling/*",
]
CALIBRATE = "calibrate", f"text = '{TEXT / 'calibration.txt'}'\ncontext = 128\nchunks = 16\ncovariance = true"


@checkpoints.in_child
def in_llama_cpp(path, inputs, width):
    """The pooled output for each list of tokens."""
    model = llama_cpp.Llama(str(path), embedding=True, n_ctx=512, n_ubatch=512, n_threads=2, verbose=False)
    found = []
    for tokens in inputs:
        model._batch.reset()
        model._batch.add_sequence(tokens, 0, True)
        model._ctx.kv_cache_clear()
        model._ctx.decode(model._batch)
        found.append(llama_cpp.llama_get_embeddings_seq(model.ctx, 0)[:width])
    return np.array(found)


def cosines(left, right):
    return (left * right).sum(1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


def q4_k_m(run_recipe, folder, f16, *more):
    """pipe's file, and llama-quantize's. llama-imatrix does not run these models."""
    ours = (
        run_recipe(recipe(folder, CALIBRATE, ("equalize", ""), ("quantize", 'preset = "Q4_K_M"'), *more)) / "out.gguf"
    )
    peers.run(peers.LLAMA / "llama-quantize", f16, f16.with_name("theirs.gguf"), "Q4_K_M")
    assert ours.stat().st_size < f16.with_name("theirs.gguf").stat().st_size + 4096
    return ours, f16.with_name("theirs.gguf")


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
@torch.no_grad()
def test_embeddings_are_those_of_transformers(name, run_recipe, tmp_path):
    folder = str(Path(snapshot_download(name, allow_patterns=FILES)))
    model, inputs = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder)(LINES).input_ids,
    )
    expected = np.array([model(torch.tensor([tokens])).last_hidden_state[0].mean(0).numpy() for tokens in inputs])
    f16 = (run_recipe(recipe(folder, ("quantize", 'type = "F16"'))) / "out.gguf").rename(tmp_path / "f16.gguf")
    found = in_llama_cpp(f16, inputs, 384)
    print("F16", cosines(found, expected).min())
    assert cosines(found, expected).min() >= 0.9999
    assert list(np.argsort(-cosines(found, found[3:4]))[:10]) == list(
        np.argsort(-cosines(expected, expected[3:4]))[:10]
    )
    evaluate = "evaluate", f"text = '{TEXT / 'evaluation.txt'}'\nchunks = 8\njson = 'scores.json'\nmin_cosine = 0.99"
    files = q4_k_m(run_recipe, folder, f16, evaluate)
    ours, theirs = (1 - cosines(in_llama_cpp(file, inputs, 384), expected).mean() for file in files)
    measured = 1 - json.loads((tmp_path / "dist/scores.json").read_text())["cosine"]
    print("Q4_K_M", ours, theirs, measured)
    assert ours < theirs and ours / 2 < measured < ours * 2


@torch.no_grad()
def test_a_reranker_ranks_as_in_transformers(run_recipe, tmp_path):
    folder = snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=FILES)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)([QUERY] * len(LINES), LINES).input_ids
    # llama.cpp gives every token the type 0.
    expected = np.array([model(torch.tensor([tokens])).logits.item() for tokens in inputs])
    f16 = (run_recipe(recipe(folder, ("quantize", 'type = "F16"'))) / "out.gguf").rename(tmp_path / "f16.gguf")
    found = in_llama_cpp(f16, inputs, 1)[:, 0]
    assert cosines(found[None], expected[None]) >= 0.9999 and list(np.argsort(-found)[:5]) == list(
        np.argsort(-expected)[:5]
    )
    files = q4_k_m(
        run_recipe, folder, f16, ("evaluate", f"text = '{TEXT / 'evaluation.txt'}'\nchunks = 8\njson = 'scores.json'")
    )
    ours, theirs = (np.std(in_llama_cpp(file, inputs, 1)[:, 0] - expected) for file in files)
    print("F16", np.abs(found - expected).max(), "Q4_K_M", ours, theirs)
    assert ours < theirs and json.loads((tmp_path / "dist/scores.json").read_text())["order_agreement"] > 0.8


@pytest.mark.parametrize("name", checkpoints.ENCODERS)
@torch.no_grad()
def test_a_classifier_gives_the_scores_of_transformers(name, run_recipe, tmp_path):
    model = checkpoints.random_model(*checkpoints.ENCODERS[name])
    model.save_pretrained(tmp_path / "hf")
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *(f"w{at}" for at in range(507))]
    (tmp_path / "hf/vocab.txt").write_text("\n".join(words))
    (tmp_path / "hf/tokenizer_config.json").write_text(json.dumps(dict(tokenizer_class="BertTokenizer")))
    tokens = list(map(int, checkpoints.TOKENS))
    found = in_llama_cpp(run_recipe(recipe("hf", AS_F32)) / "out.gguf", [tokens], 8)
    assert checkpoints.worst_error(found, model(torch.tensor([tokens])).logits.numpy()) < 3e-2


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("kind", ["embedding", "reranker"])
@torch.no_grad()
def test_qwen3_embeds_and_reranks_after_equalizing(kind, is_tied, run_recipe, tmp_path):
    folder, tokens = tmp_path / "hf", list(map(int, checkpoints.TOKENS))
    model = checkpoints.random_model("qwen3", checkpoints.MODELS["qwen3"][2] | dict(tie_word_embeddings=is_tied))
    model.save_pretrained(folder)
    checkpoints.save_bpe(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    if kind == "reranker":
        (folder / "README.md").write_text("# Qwen3-Reranker-Tiny\n")
        expected = (
            model(torch.tensor([tokens])).logits[:, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(-1)
        )
    else:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(dict(pooling_mode_lasttoken=True)))
        (folder / "modules.json").write_text(json.dumps([dict(path="1_Pooling", type="models.Pooling")]))
        expected = model.model(torch.tensor([tokens])).last_hidden_state[:, -1]
    calibrate = "calibrate", f"text = '{TEXT / 'calibration.txt'}'\ncontext = 256\nchunks = 2"
    file = run_recipe(recipe("hf", calibrate, ("equalize", "strength = 1"), AS_F32)) / "out.gguf"
    assert np.abs(in_llama_cpp(file, [tokens], expected.shape[1]) - expected.numpy()).max() < 1e-2
    assert np.isfinite(
        in_llama_cpp(
            run_recipe(recipe("hf", calibrate, ("quantize", "target = { bpw = 6 }"))) / "out.gguf", [tokens], 2
        )
    ).all()
