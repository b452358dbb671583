"""Memory, scratch disk and time of `pipe quantize` beside what `pipe plan` says, on generated mixtures of experts.

    python benches/footprint.py qwen3-30b:1 qwen3-30b:10 deepseek-v3:1 --scratch FOLDER

A job names a model's shapes and a count of layers, or a checkpoint's folder. The weights are noise, and the tokenizer
is SmolLM2's. What follows `--` is passed to `pipe plan` and `pipe run`, as in `-- --scratch 2GB`.
"""

import argparse
import json
import math
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
from huggingface_hub import hf_hub_download

Shapes = dict[str, tuple[int, ...]]
FP8_BLOCK = 128

CONFIGS: dict[str, dict[str, object]] = {
    "qwen3-30b": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "norm_topk_prob": True, "vocab_size": 151936,
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0,
        "vocab_size": 129280, "quantization_config": {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK] * 2},
    },
}  # fmt: skip


def mlp(prefix: str, hidden: int, inner: int) -> Shapes:
    shapes: Shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def layer_shapes(model: str) -> Shapes:
    attention: Shapes
    if model == "qwen3-30b":
        hidden, inner, experts = 2048, 768, 128
        attention = {"q_proj": (4096, hidden), "k_proj": (512, hidden), "v_proj": (512, hidden)}
        attention |= {"o_proj": (hidden, 4096), "q_norm": (128,), "k_norm": (128,)}
        shapes: Shapes = {}
    else:
        hidden, inner, experts = 7168, 2048, 256
        attention = {"q_a_proj": (1536, hidden), "q_a_layernorm": (1536,), "q_b_proj": (24576, 1536)}
        attention |= {"kv_a_proj_with_mqa": (576, hidden), "kv_a_layernorm": (512,), "kv_b_proj": (32768, 512)}
        attention |= {"o_proj": (hidden, 16384)}
        shapes = mlp("mlp.shared_experts", hidden, inner) | {"mlp.gate.e_score_correction_bias": (experts,)}
    shapes |= {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    shapes |= {f"{name}_layernorm.weight": (hidden,) for name in ["input", "post_attention"]}
    for expert in range(experts):
        shapes |= mlp(f"mlp.experts.{expert}", hidden, inner)
    return shapes | {"mlp.gate.weight": (experts, hidden)}


def write_shard(path: Path, shapes: Shapes, is_fp8: bool) -> list[str]:
    """Returns the names of its tensors."""
    random = np.random.default_rng(0)
    bf16 = random.normal(0, 0.02, 1_000_003).astype(np.float32).view(np.uint16)[1::2]
    # E4M3 codes of either sign, up to 1.875.
    fp8 = (random.integers(32, 64, 1_000_003) + 128 * random.integers(0, 2, 1_000_003)).astype(np.uint8)
    tensors: dict[str, tuple[str, tuple[int, ...], np.ndarray]] = {}
    for name, shape in shapes.items():
        if "norm" in name:
            tensors[name] = "F32", shape, np.ones(1, np.float32)
        elif is_fp8 and "proj" in name:
            grid = tuple(math.ceil(it / FP8_BLOCK) for it in shape)
            tensors[name] = "F8_E4M3", shape, fp8
            tensors[f"{name}_scale_inv"] = "F32", grid, np.full(1, 0.02, np.float32)
        else:
            tensors[name] = "BF16", shape, bf16
    header, end = {}, 0
    for name, (dtype, shape, values) in tensors.items():
        start, end = end, end + values.itemsize * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, shape, values in tensors.values():
            np.resize(np.roll(values, random.integers(len(values))), shape).tofile(file)
    return list(tensors)


def generate(folder: Path, model: str, layers: int) -> None:
    config = CONFIGS[model] | {"num_hidden_layers": layers, "tie_word_embeddings": False}
    table = (int(str(config["vocab_size"])), int(str(config["hidden_size"])))
    shards: list[Shapes] = [{"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}]
    shards += [{f"model.layers.{at}.{name}": it for name, it in layer_shapes(model).items()} for at in range(layers)]
    folder.mkdir()
    shards.append({"lm_head.weight": table})
    files: dict[str, str] = {}
    for number, shapes in enumerate(shards):
        file = f"model-{number:05}.safetensors"
        files |= dict.fromkeys(write_shard(folder / file, shapes, "quantization_config" in config), file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(hf_hub_download(peers.SMALL, name), folder)


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(f"{parent}/{name}")
    return total


@dataclass
class Phase:
    seconds: float = 0
    processor_seconds: float = 0
    memory: int = 0

    def serial_share(self, threads: int) -> float:
        """By Amdahl's law, from seconds = work · (share + (1 − share) / threads). Waits count as serial."""
        return min(1, (threads * self.seconds / max(self.processor_seconds, 1e-9) - 1) / max(1, threads - 1))


def measure(command: list[str], cache: Path) -> tuple[dict[str, Phase], int, int]:
    """The phases, and the peaks of the resident bytes and of the cache. It needs Linux."""
    log = cache.with_name("log")
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=file)
    phases: dict[str, Phase] = defaultdict(Phase)
    memory, scratch, clock, used = 0, 0, time.perf_counter(), 0.0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        phase = phases[["planning", *re.findall(r"(?m)^(.*): \d+% of the run", log.read_text())][-1]]
        time.sleep(0.2)
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        now, busy = time.perf_counter(), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        phase.seconds += now - clock
        phase.processor_seconds += busy - used
        phase.memory = max(phase.memory, int(fields[21]) * os.sysconf("SC_PAGE_SIZE"))
        # The child's ru_maxrss would count this process too, from before the exec.
        peaks = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        memory = max([memory, *(1024 * int(it) for it in peaks)])
        scratch, clock, used = max(scratch, bytes_under(cache)), now, busy
    if ended[1]:
        raise SystemExit(log.read_text()[-2000:])
    return phases, memory, scratch


def main() -> None:
    split = [*sys.argv, "--"].index("--")
    own, passed = sys.argv[1:split], sys.argv[split + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--chunks", type=int, help="for calibrating and for evaluating, in place of the defaults")
    parser.add_argument("--phases", action="store_true", help="also each phase's time, memory and serial share")
    parser.add_argument("--scratch", type=Path, help="a folder on a disk, and not in memory as /tmp may be")
    args, pipe = parser.parse_args(own), str(peers.build_pipe())
    print("| Model | Memory, GB | Planned | Scratch, GB | Planned | Seconds | Planned |\n" + "|---" * 7 + "|")
    for job in args.jobs:
        with tempfile.TemporaryDirectory(dir=args.scratch) as name:
            folder, source = Path(name), Path(job).resolve()
            if not source.exists():
                source, (model, layers) = folder / "hf", job.split(":")
                generate(source, model, int(layers))
            recipe = peers.run(pipe, "init", source, "--out", folder)
            for kind in ['kind = "calibrate"', 'kind = "evaluate"'] if args.chunks else []:
                recipe = recipe.replace(kind, f"{kind}\nchunks = {args.chunks}")
            (folder / "recipe.toml").write_text(recipe)
            os.environ["PIPE_CACHE"] = str(folder / "cache")
            common = [str(folder / "recipe.toml"), "--out", str(folder / "dist"), *passed]
            plan = json.loads(peers.run(pipe, "plan", *common, "--json"))
            phases, memory, scratch = measure([pipe, "run", *common], folder / "cache")
        seconds = sum(phase.seconds for phase in phases.values())
        sizes = (f"{it / 1e9:.2f}" for it in [memory, plan["memory"], scratch, plan["cache"]])
        print("", job, *sizes, f"{seconds:.0f}", f"{plan['seconds']:.0f} |", sep=" | ", flush=True)
        for title, it in phases.items() if args.phases else []:
            print(f"{title}: {it.seconds:.0f} s, {it.processor_seconds:.0f} s of processor, {it.memory / 1e9:.2f} GB, "
                  f"{it.serial_share(plan['threads']):.0%} serial", flush=True)


if __name__ == "__main__":
    main()
