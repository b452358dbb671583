"""Tiny checkpoints that transformers saves, and what llama.cpp makes of them."""

import copy
import functools
import importlib
import io
import json
import math
import struct
import sys
from pydoc_data.topics import topics
from unittest import mock

import gguf
import llama_cpp
import numpy as np
import peers
import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

TEXT = topics["formatstrings"].splitlines() + topics["specialnames"].splitlines()
VOCABULARY = 512
TOKENS = list(np.random.default_rng(0).integers(3, 500, 48))
TEMPLATE = "{% for message in messages %}<|user|>{{ message.content }}{% endfor %}"

SIZES = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
SIZES |= dict(max_position_embeddings=256)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, rope_theta=1e3)
LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=5e5)
LLAMA3 |= dict(original_max_position_embeddings=8192)
LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75)
LONG_ROPE |= dict(short_factor=[1.0, 1.1, 1.3, 1.6, 2.0, 2.5], long_factor=[1.0, 2.0, 4.0, 8.0, 16.0, 32.0])
GEMMA = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=16)
GEMMA3_ROPE = dict(
    full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
    sliding_attention=dict(rope_type="default", rope_theta=1e3),
)
QWEN3_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, head_dim=32, norm_topk_prob=True)
GRANITE = dict(attention_multiplier=0.2, embedding_multiplier=3.0, residual_multiplier=0.6, logits_scaling=2.0)
DEEPSEEK = dict(num_key_value_heads=4, q_lora_rank=96, kv_lora_rank=32, qk_nope_head_dim=32, qk_rope_head_dim=16)
DEEPSEEK |= dict(v_head_dim=32, first_k_dense_replace=1, moe_intermediate_size=32, n_shared_experts=2)
DEEPSEEK |= dict(n_routed_experts=12, n_group=3, topk_group=2, num_experts_per_tok=3)
DEEPSEEK_YARN = YARN | dict(mscale=0.7, mscale_all_dim=0.7, beta_fast=32.0, beta_slow=1.0)

# A name, then transformers' `model_type`, the kind of tokenizer and the config.
MODELS = {
    "llama": ("llama", "pieces", SIZES | dict(attention_bias=True, mlp_bias=True)),
    "llama3": ("llama", "bpe", SIZES | dict(
        rope_parameters=LLAMA3, head_dim=128, max_position_embeddings=131072, tie_word_embeddings=True)),
    "mistral": ("mistral", "pieces", SIZES | dict(head_dim=32)),
    "mixtral": ("mixtral", "pieces", SIZES | dict(num_local_experts=4)),
    "qwen2": ("qwen2", "bpe", SIZES | dict(rope_parameters=YARN)),
    "qwen3": ("qwen3", "bpe", SIZES | dict(head_dim=32, tie_word_embeddings=True)),
    "qwen3moe": ("qwen3_moe", "bpe", SIZES | QWEN3_MOE),
    "gemma2": ("gemma2", "pieces", SIZES | GEMMA),
    "gemma3": ("gemma3_text", "pieces", SIZES | GEMMA | dict(num_hidden_layers=6, rope_parameters=GEMMA3_ROPE)),
    "phi3": ("phi3", "pieces", SIZES | dict(original_max_position_embeddings=256)),
    "phi3-long": ("phi3", "pieces", SIZES | dict(original_max_position_embeddings=32, rope_parameters=LONG_ROPE)),
    "gpt2": ("gpt2", "bpe", dict(n_embd=64, n_layer=2, n_head=4, n_positions=256, n_ctx=256)),
    "olmo2": ("olmo2", "bpe", SIZES),
    "smollm3": ("smollm3", "bpe", SIZES | dict(num_hidden_layers=4)),
    "granite": ("granite", "bpe", SIZES | GRANITE | dict(attention_bias=True, tie_word_embeddings=True)),
    "deepseek-v3": ("deepseek_v3", "bpe", SIZES | DEEPSEEK | dict(rope_parameters=DEEPSEEK_YARN)),
    "deepseek-v3-lite": ("deepseek_v3", "bpe", SIZES | DEEPSEEK | dict(
        q_lora_rank=None, v_head_dim=16, n_group=1, topk_group=1, norm_topk_prob=False)),
}  # fmt: skip


def save_bpe(folder, pre_tokenizer=None, ignore_merges=False):
    """A byte-level tokenizer that starts each text with a BOS. It is trained on whole lines,
    so that it has merges across every place where a pre-tokenizer may split."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<pad>", "<s>", "</s>"], initial_alphabet=byte_level.alphabet(),
        show_progress=False)  # fmt: skip
    tokenizer.train_from_iterator(TEXT + ["1234567 isn't camelCase!\n"] * 200, trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_tokens(["<|user|>", "<tool>"])
    roles = dict(bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)
    return tokenizer


@functools.cache
def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=model, model_type="bpe", vocab_size=500, byte_fallback=True,
        user_defined_symbols=["<turn>"], normalization_rule_name="identity", remove_extra_whitespaces=False,
        num_threads=1, minloglevel=2)  # fmt: skip
    return model.getvalue()


def save_pieces(folder):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    added = {0: ("<unk>", True), 1: ("<s>", True), 2: ("</s>", True), 500: ("<|user|>", True), 501: ("<tool>", False)}
    settings = dict(tokenizer_class="LlamaTokenizer", add_bos_token=True, add_eos_token=False, chat_template=TEMPLATE)
    settings["added_tokens_decoder"] = {id: dict(content=text, special=flag) for id, (text, flag) in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def random_model(model_type, settings):
    """A model whose weights, norms and biases all affect the logits, and are exact in BF16."""
    torch.manual_seed(0)
    ids = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    config = transformers.AutoConfig.for_model(model_type, **ids | copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    selection_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for parameter in [*model.parameters(), *selection_biases]:
        is_vector = parameter.dim() == 1
        parameter.data = (parameter.data * is_vector + torch.randn_like(parameter) * 0.15).bfloat16().float()
    return model.eval()


def save(name, folder, changes=None, **how):
    """Saves one of MODELS, and returns transformers' logits for TOKENS."""
    model_type, tokenizer, settings = MODELS[name]
    model = random_model(model_type, settings | (changes or {}))
    logits = transformers_logits(model)
    model.bfloat16().save_pretrained(folder, **how)
    (save_bpe if tokenizer == "bpe" else save_pieces)(folder)
    return logits


@torch.no_grad()
def transformers_logits(model):
    return model(torch.tensor([TOKENS])).logits[0].numpy()


def logits_of_weights(folder, source):
    """transformers' logits for a folder's model.safetensors, with the config beside it or else its source's."""
    config = transformers.AutoConfig.from_pretrained(
        folder if (folder / "config.json").exists() else source, attn_implementation="eager"
    )
    assert config.tie_word_embeddings != ("lm_head.weight" in safetensors.torch.load_file(folder / "model.safetensors"))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, generation_config=transformers.GenerationConfig(), dtype=torch.float32,
        output_loading_info=True)  # fmt: skip
    assert not any(report.values())
    return transformers_logits(model)


def llama_cpp_logits(path):
    f32 = llama_cpp.GGML_TYPE_F32
    model = llama_cpp.Llama(
        str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, type_k=f32, type_v=f32,
        rope_freq_base=0, verbose=False)  # fmt: skip
    model.eval(TOKENS)
    return np.array(model.scores[: len(TOKENS)])


def worst_error(found, expected):
    """The largest error, in standard deviations of the expected logits."""
    return np.abs(found - expected).max() / expected.std()


def tolerance(name):
    """The bound on `worst_error`. ggml looks GELU up in a table of F16 values."""
    return 3e-2 if name.startswith(("gemma", "gpt2")) else 1e-3


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@functools.cache
def converter():
    """convert_hf_to_gguf.py, and the package beside it that holds its models."""
    sys.path.append(str(peers.CONVERTER.parent))
    return importlib.import_module(peers.CONVERTER.stem), importlib.import_module("conversion.base")


def convert(folder, output, outtype="bf16"):
    """convert_hf_to_gguf.py, in this process. It knows pre-tokenizers only by their published
    vocabularies, so it is told this one's, and transformers may not swap in the architecture's."""
    with (
        mock.patch.object(sys, "argv", ["convert", str(folder), "--outfile", str(output), "--outtype", outtype]),
        mock.patch.object(converter()[1].TextModel, "get_vocab_base_pre", return_value="gpt-2"),
        mock.patch("transformers.AutoTokenizer.from_pretrained", transformers.PreTrainedTokenizerFast.from_pretrained),
    ):
        converter()[0].main()
    return output


def read(path):
    """A GGUF file's keys, each with its type, and its tensors. The gguf package takes
    ten seconds over a real vocabulary."""
    file = io.BytesIO(path.read_bytes())

    def take(layout):
        return struct.unpack("<" + layout, file.read(struct.calcsize("<" + layout)))

    def value(kind):
        if kind == gguf.GGUFValueType.ARRAY:
            kind, count = take("IQ")
            return kind, [value(kind) for _ in range(count)]
        return file.read(*take("Q")) if kind == gguf.GGUFValueType.STRING else take("BbHhIif?..Qqd"[kind])[0]

    def named(entry, count):
        return {value(gguf.GGUFValueType.STRING).decode(): entry(*take("I")) for _ in range(count)}

    *_, tensor_count, key_count = take("IIQQ")
    keys = named(lambda kind: (kind, value(kind)), key_count)
    entries = named(lambda axes: take(f"{axes}QIQ"), tensor_count)
    data = file.getbuffer()[file.tell() + -file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT :]
    tensors = {}
    for name, (*shape, kind, offset) in entries.items():
        block, size = gguf.GGML_QUANT_SIZES[kind]
        tensors[name] = kind, shape, bytes(data[offset:][: math.prod(shape) // block * size])
    return keys, tensors
