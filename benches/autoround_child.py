"""One export by auto-round, in its own environment. `autoround.py` times it."""

import sys
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoTokenizer


def main(source: str, text: str, chunks: str, preset: str, iters: str, out: str) -> None:
    tokens = AutoTokenizer.from_pretrained(source)(Path(text).read_text(), return_tensors="pt").input_ids
    dataset = list(tokens.split(512, dim=1)[: int(chunks)])
    job = AutoRound(source, scheme=f"GGUF:{preset}", dataset=dataset, nsamples=len(dataset), seqlen=512,
                    iters=int(iters), device_map="cpu")
    job.quantize_and_save(out, format=f"gguf:{preset.lower()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
