"""Tiny checkpoints that transformers saves, and what llama.cpp makes of them."""

import copy
import functools
import importlib
import io
import json
import math
import multiprocessing
import os
import struct
import sys
from pydoc_data.topics import topics
from unittest import mock

import gguf
import llama_cpp
import numpy as np
import peers
import published
import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers
from tiny_configs import ENCODERS, MODELS

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

TEXT = topics["formatstrings"].splitlines() + topics["specialnames"].splitlines()
VOCABULARY = 512
TOKENS = list(np.random.default_rng(0).integers(3, 500, 48))
# DeepSeek-V4 makes one key of 128 tokens.
MANY_TOKENS = list(np.random.default_rng(0).integers(3, 500, 150))
TEMPLATE = "{% for message in messages %}<|user|>{{ message.content }}{% endfor %}"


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


def auto_class(config):
    if config.model_type in ENCODERS:
        return transformers.AutoModelForSequenceClassification
    has_vision = getattr(config, "vision_config", None) is not None
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def random_model(model_type, settings, vocabulary=VOCABULARY):
    """A model whose weights, norms and biases all affect the logits, and are exact in BF16."""
    torch.manual_seed(0)
    settings = copy.deepcopy(settings)
    ids = dict(vocab_size=vocabulary, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    if "hidden_size_per_layer_input" in settings.get("text_config", settings):
        ids["vocab_size_per_layer_input"] = vocabulary
    if "text_config" in settings:
        settings["text_config"], ids = ids | settings["text_config"], {}
    config = transformers.AutoConfig.for_model(model_type, **ids | settings)
    model = auto_class(config).from_config(config, attn_implementation="eager")
    buffers = dict(model.named_buffers())
    learned = [buffers[name] for name in buffers if name.endswith(("correction_bias", "expert_bias", "layer_scalar"))]
    for parameter in [*model.parameters(), *learned]:
        is_vector = parameter.dim() == 1
        parameter.data = (parameter.data * is_vector + torch.randn_like(parameter) * 0.15).bfloat16().float()
    for name, parameter in model.named_parameters():
        # gpt-oss's clamp is fixed at 7.
        parameter.data *= 32 if name.endswith("gate_up_proj_bias") else 1
        if model_type in ("gpt_oss", "deepseek_v4") and parameter.dim() == 3:
            view = parameter.data.mT if model_type == "gpt_oss" else parameter.data
            view.copy_(published.random_mxfp4(view.shape))
    for table in [buffers[name] for name in buffers if name.endswith("tid2eid")]:
        table.copy_(torch.rand(len(table), config.num_local_experts).argsort()[:, : table.shape[1]])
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
    return model(torch.tensor([MANY_TOKENS if model.config.model_type == "deepseek_v4" else TOKENS])).logits[0].numpy()


def logits_of_weights(folder, source):
    """transformers' logits for a folder's model.safetensors, with the config beside it or else its source's."""
    config = transformers.AutoConfig.from_pretrained(
        folder if (folder / "config.json").exists() else source, attn_implementation="eager"
    )
    has_head = any(name.endswith("head.weight") for name in safetensors.torch.load_file(folder / "model.safetensors"))
    assert getattr(config, "tie_word_embeddings", False) != has_head
    model, report = auto_class(config).from_pretrained(
        folder, config=config, generation_config=transformers.GenerationConfig(), dtype=torch.float32,
        output_loading_info=True)  # fmt: skip
    assert not any(report.values())
    return transformers_logits(model)


def in_child(function):
    """llama.cpp aborts on some wrong files, and the converter's tables remember the last architecture."""

    def call(*arguments, **options):
        def work():
            os.environ["GGML_NO_BACKTRACE"] = "1"
            try:
                sender.send(function(*arguments, **options))
            except BaseException as error:
                sender.send(RuntimeError(repr(error)))

        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        sender.close()
        result = receiver.recv()
        child.join()
        if isinstance(result, RuntimeError):
            raise result
        return result

    return call


@in_child
def llama_cpp_logits(path):
    f32 = llama_cpp.GGML_TYPE_F32
    model = llama_cpp.Llama(
        str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, type_k=f32, type_v=f32,
        rope_freq_base=0, verbose=False)  # fmt: skip
    tokens = MANY_TOKENS if model.metadata["general.architecture"] == "deepseek4" else TOKENS
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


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


def convert(folder, output, outtype="bf16", options=(), has_tokenizer=True, merges=False):
    """convert_hf_to_gguf.py. It knows pre-tokenizers only by their published vocabularies, so it is told this one's,
    and transformers may not swap in the architecture's. Without `has_tokenizer` it reads config.json by itself."""
    main, base = converter()
    arguments = ["convert", str(folder), "--outfile", str(output), "--outtype", outtype, *options]

    @in_child
    def run():
        sys.argv = arguments
        base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
        transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
        if not has_tokenizer:
            base.TextModel.prepare_metadata = base.ModelBase.prepare_metadata
        if merges or not has_tokenizer:
            transformers.AutoConfig.from_pretrained = mock.Mock(side_effect=ValueError)
        # pipe keeps these matrices apart, as the converter does for a quantized checkpoint.
        for module, name in [("qwen", "Qwen3_5TextModel"), ("qwen4exp", "Qwen4ExpTextModel")]:
            getattr(importlib.import_module(f"conversion.{module}"), name)._SHARED_INPUT_MERGES *= merges
        # The converter skips the text model, and with it the row of [IMG_BREAK] that mtmd needs.
        llava = importlib.import_module("conversion.llava").LlavaVisionModel
        skip = llava.filter_tensors
        llava.filter_tensors = staticmethod(lambda item: item if "embed_tokens" in item[0] else skip(item))
        main.main()

    run()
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
