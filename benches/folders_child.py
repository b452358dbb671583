"""llm-compressor's GPTQ with its own defaults, on the chunks of a text that pipe reads. `folders.py` runs it."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

CHUNK = 512


def main(source: str, text: str, chunks: str, preset: str, out: str) -> None:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(Path(text).read_text())["input_ids"][: int(chunks) * CHUNK]
    rows = [tokens[at : at + CHUNK] for at in range(0, len(tokens), CHUNK)]
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(it) for it in rows]})
    # It refuses a group that does not divide a matrix, so those get pipe's fallback.
    targets: dict[int, list[str]] = {}
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            targets.setdefault(next(it for it in (128, 64, 32) if module.in_features % it == 0), []).append(name)
    groups = {f"group_{size}": preset_name_to_scheme(preset, names) for size, names in targets.items()}
    for size, scheme in zip(targets, groups.values(), strict=True):
        if scheme.weights is not None and scheme.weights.group_size == 128:
            scheme.weights.group_size = size
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
    oneshot(model=model, dataset=data, recipe=recipe, max_seq_length=CHUNK, num_calibration_samples=len(rows))
    model.save_pretrained(out, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
