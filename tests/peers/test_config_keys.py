"""Changes one key of an architecture's config at a time, whichever keys transformers has for it. If that changes what
the model computes, llama.cpp follows or pipe refuses and names the key. KEYS=0 tries them all."""

import os
import random
import subprocess

import checkpoints
import numpy as np
import pytest
import test_random_configs
from checkpoints import MODELS, llama_cpp_logits, worst_error
from test_architectures import AS_F32, recipe
from tiny_configs import YARN

KEYS = int(os.environ.get("KEYS", 2))
DRAWN = {MODELS[name][0] for name in test_random_configs.CHOICES}
# Shapes check these.
SIZES = ("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers", "max_position_embeddings")
# The keys that transformers derives from these, or that go with them.
NAMED_AS = dict(rope_parameters="rope", no_rope_layer_interval="no_rope_layers", num_local_experts="experts_per_tok")
WHEN_UNSET = dict(sliding_window=24, clip_qkv=0.5, softcapping=1.0, attention_chunk_size=16, limit=1.5)


def another(key, value):
    """Another value for the key, or None."""
    if key.endswith(SIZES) or key.endswith(("_id", "_index", "initializer_range", "return_dict")):
        return None
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return 1e-2 if "eps" in key else 0.6 * value if value else 0.3
    if isinstance(value, int):
        return 2 * value or 1
    if isinstance(value, str) and "act" in key:
        return "relu"
    if key == "rope_parameters" and value and "rope_type" in value:
        return value | YARN | dict(factor=2.0)
    return next((new for end, new in WHEN_UNSET.items() if key.endswith(end) and value is None), None)


def changed_models(name):
    """Each key, and the model with another value for it, where that changes the logits."""
    model_type, _, settings = MODELS[name]
    plain = checkpoints.random_model(model_type, settings)
    before, keys = checkpoints.transformers_logits(plain), list(plain.config.get_text_config().to_dict().items())
    random.Random(name).shuffle(keys)
    for key, value in keys:
        if (value := another(key, value)) is None:
            continue
        changes = {"text_config": settings["text_config"] | {key: value}} if "text_config" in settings else {key: value}
        try:
            after = checkpoints.transformers_logits(checkpoints.random_model(model_type, settings | changes))
        except Exception:  # transformers cannot build or run it.
            continue
        if np.isfinite(after).all() and not np.array_equal(before, after):
            yield key, changes


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name][0] not in DRAWN])
def test_llama_cpp_follows_a_key_or_pipe_names_it(name, pipe, tmp_path):
    wrong, tried = {}, 0
    for tried, (key, changes) in enumerate(changed_models(name), 1):
        expected = checkpoints.save(name, tmp_path / key / "hf", changes)
        (tmp_path / key / "recipe.toml").write_text(recipe("hf", AS_F32))
        done = subprocess.run([pipe, "run", "recipe.toml"], cwd=tmp_path / key, capture_output=True, text=True)
        if done.returncode:
            if done.returncode != 1 or not (key in done.stderr or NAMED_AS.get(key, key) in done.stderr):
                wrong[key] = done.stderr[:200]
        else:
            file = tmp_path / key / "dist/out.gguf"
            stated = checkpoints.read(file)[0].items()
            context = next(it for name, (_, it) in stated if name.endswith(".context_length"))
            # A window that llama.cpp ignores cuts the context.
            context = context if key == "sliding_window" else None
            try:
                error = worst_error(llama_cpp_logits(file)[:context], expected[:context])
            except (EOFError, RuntimeError):
                error = np.inf
            if not error < checkpoints.tolerance(name):
                wrong[key] = float(error)
        if tried == KEYS:
            break
    assert tried and not wrong, "\n".join(map(str, wrong.items()))
