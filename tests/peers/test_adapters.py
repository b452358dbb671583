"""Adapters that peft saves, merged by pipe and by peft."""

import checkpoints
import peft
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import relative_error, transformers_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RECIPE = """
version = 1
[stages]
model = { kind = "load", source = "base", adapter = "adapter" }
merged = { kind = "encode", input = "model", format = "safetensors", path = "model.safetensors" }
"""
ALL = dict(target_modules="all-linear")
PATTERNS = dict(rank_pattern={"k_proj": 2, r"1\.mlp\..*": 6}, alpha_pattern={"^model.layers.0.self_attn.q_proj": 3})
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TIED = dict(ensure_weight_tying=True)

# One of `checkpoints.MODELS`, and a `LoraConfig`. `tokens` resizes the embeddings first.
CASES = {
    "patterns": ("llama", ALL | PATTERNS | dict(use_rslora=True, modules_to_save=["norm", "lm_head"])),
    "biases": ("llama", ALL | dict(lora_bias=True, bias="all")),
    "dora": ("llama", dict(use_dora=True, target_modules=["q_proj", "down_proj", "embed_tokens", "lm_head"])),
    "conv1d": ("gpt2", ALL | dict(use_dora=True, bias="lora_only")),
    "fused": ("phi3", ALL | dict(tokens=520)),
    "router and experts": ("mixtral", dict(target_modules=["q_proj", "gate", "w1", "w2", "w3"])),
    "experts": ("qwen3moe", dict(target_modules=[], target_parameters=EXPERTS)),
    "one expert matrix": ("qwen3moe", dict(target_modules=["v_proj"], target_parameters=EXPERTS[:1])),
    "tied resized": ("qwen3", dict(target_modules=["v_proj"], tokens=520)),
    "tied by peft": ("qwen3", TIED | dict(target_modules=["embed_tokens", "lm_head"])),
    "tied copy": ("qwen3", TIED | dict(target_modules=["v_proj"], modules_to_save=["embed_tokens"])),
    "untied embedding": ("gemma3", dict(target_modules=["embed_tokens"], tokens=520)),
    "untied head": ("qwen3", dict(target_modules=["lm_head"], tokens=520)),
    "untied copy": ("qwen3", dict(target_modules=["v_proj"], modules_to_save=["embed_tokens"])),
}


def trained(folder, tokens=None, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_computes_what_peft_does(case, run_recipe, tmp_path):
    name, settings = CASES[case]
    checkpoints.save(name, tmp_path / "base")
    adapted = trained(tmp_path / "base", **settings)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = transformers_logits(adapted)

    out = run_recipe(RECIPE)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base", attn_implementation="eager")
    config.vocab_size = settings.get("tokens", config.vocab_size)
    has_head = "lm_head.weight" in safetensors.torch.load_file(out / "model.safetensors")
    assert has_head == (case.startswith("untied") or not config.tie_word_embeddings)
    config.tie_word_embeddings = not has_head
    config.save_pretrained(out)
    ours = transformers.AutoModelForCausalLM.from_pretrained(out, config=config, dtype=torch.float32)
    assert relative_error(transformers_logits(ours), expected) < 1e-4

    # peft's merge adds an update of either tied matrix to both, and so changes the logits.
    if "tied" not in case:
        torch.testing.assert_close(ours.state_dict(), adapted.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-6)
