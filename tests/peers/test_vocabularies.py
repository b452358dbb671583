"""For each kind of vocabulary, pipe's keys give llama.cpp the folder's tokens, and pipe runs them as llama.cpp does."""

import base64
import itertools
import json
import re
import shutil
from pathlib import Path

import checkpoints
import huggingface_hub
import numpy as np
import peers
import pytest
import safetensors.numpy
import tokenizers
from random_tokenizers import CONTRACTIONS, LEAD, LOWER, PATTERNS, SPACES, TEKKEN, UPPER, byte_level
from test_architectures import recipe
from test_tokenizers import load
from transformers.convert_slow_tokenizer import bytes_to_unicode

WIDTH = 32
TEXTS = [
    "The river isn't wide; WE'LL need camelCase,  two   spaces\tand O'Neil's 1234567 or 12 at $3.50!!",
    'def f(x):\n    return {"a": [x**2, `y`|~z]}  # ok\n\n\n\t\tif (p->q) { s += "/a/b"; }/\n \n  end',
    "Über die Straße, où l'été naît: ¿qué año? Tiếng Việt İstanbul ½ ﬁn Ａ１ ™ a\u00a0b\u3000c  \u2003d",
    "Привет, мир! Καλημέρα. שלום עולם. مرحبا ٣٤٥٦ 今天天气很好，我们去。日本語のテキストです。 สวัสดี 🦙 👍🏽",
]
# llama.cpp strips more than accents from these, and knows neither their marks nor their case in some patterns.
HARD = "안녕하세요 세계 नमस्ते दुनिया приВет e\u0301 [\u200cx <\u200cy a\u200db \x07 IMGIMGABZ"
LETTERS = bytes_to_unicode()


def embedding(rows):
    return np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32).astype(np.float16)


def save_weights(folder, rows, is_pooled=False, **settings):
    """One block of a Llama, whose chat template prints a message as it is."""
    folder.mkdir(exist_ok=True)
    config = dict(model_type="llama", vocab_size=rows, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1)
    config |= dict(num_attention_heads=1, max_position_embeddings=4096, tie_word_embeddings=True, rms_norm_eps=1e-9)
    (folder / "config.json").write_text(json.dumps(config | settings))
    matrices = [f"self_attn.{it}" for it in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    weights = {f"layers.0.{it}_proj": np.eye(WIDTH, dtype=np.float16) for it in matrices}
    weights |= {it: np.ones(WIDTH, np.float16) for it in norms} | dict(embed_tokens=embedding(rows))
    safetensors.numpy.save_file({f"model.{k}.weight": v for k, v in weights.items()}, folder / "model.safetensors")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    if is_pooled:
        (folder / "modules.json").write_text(json.dumps([dict(path="pool", type="Pooling")]))
        (folder / "pool").mkdir()
        (folder / "pool/config.json").write_text(json.dumps(dict(pooling_mode="mean")))


@pytest.fixture
def assert_runs_alike(run_recipe, tmp_path):
    """pipe prints no tokens. But the first matrix's importance is a sum over their rows of the embedding."""

    def check(path, model, text):
        bos = [] if model.tokenize(b"", special=True) == [] else model.tokenize(b"")[:1]
        tokens = bos + model.tokenize(text.encode(), add_bos=False, special=True)
        (tmp_path / "text.jsonl").write_text(json.dumps(dict(messages=[dict(role="user", content=text)])))
        source = shutil.copy(path, tmp_path / "source.gguf")
        calibrate = ("calibrate", f'text = "text.jsonl"\ncontext = {len(tokens)}\nsave = "imatrix.gguf"')
        tensors = checkpoints.read(run_recipe(recipe(source, calibrate)) / "imatrix.gguf")[1]
        if "llama.pooling_type" in model.metadata:
            # An input to embed has both its special tokens, which take the place of the chunk's first two.
            tokens = [*bos, *tokens[2:], model.tokenize(b"")[-1]]
        squares = embedding(model.n_vocab())[tokens].astype(np.float64) ** 2
        expected = (squares / squares.mean(1, keepdims=True)).sum(0)
        assert np.frombuffer(tensors["blk.0.attn_q.weight.in_sum2"][2], np.float32) == pytest.approx(expected, rel=1e-4)

    return check


def spelled(text):
    return "".join(LETTERS[byte] for byte in text.encode())


def every_merge(text, spell):
    """Merges that make each character, and any two or three in a row. So each split changes some token."""
    merges = [(spell(it)[:at], spell(it)[at]) for it in text for at in range(1, len(spell(it)))]
    merges += [(spell(a), spell(b)) for a, b in itertools.pairwise(text)]
    for at in range(len(text) - 2):
        merges += [(spell(text[at:][:cut]), spell(text[at:][cut:3])) for cut in (1, 2)]
    return list(dict.fromkeys(merges))


def save_merges(folder, merges, alphabet, pre_tokenizer, ignore_merges=False):
    # No merge makes the river.
    tokens = dict.fromkeys(["<unk>", "<s>", "</s>", *alphabet, *map("".join, merges), *["Ġriver"] * ignore_merges])
    model = tokenizers.models.BPE(dict(zip(tokens, itertools.count())), merges, ignore_merges=ignore_merges)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<mask>"])
    save_weights(folder, tokenizer.get_vocab_size(), bos_token_id=1, eos_token_id=2)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def names_in_llama_cpp():
    source = (peers.CONVERTER.parent / "src/llama-vocab.cpp").read_text()
    return sorted(set(re.findall(r'tokenizer_pre == "([^"]+)"', source)))


def test_every_pre_tokenizer_runs_as_in_llama_cpp(run_recipe, assert_runs_alike, tmp_path):
    text = " ".join([*TEXTS, HARD, "x <mask> y</s>\n\nz 123456789 "])
    merges = every_merge(text, spelled) + every_merge(text.replace(" ", "▁") + text.lower(), str)
    merges = [pair for pair in dict.fromkeys(merges) if " " not in "".join(pair)]
    alphabet = [*LETTERS.values(), *text.replace(" ", "▁"), *text.lower(), *(f"<0x{it:02X}>" for it in range(256))]
    save_merges(tmp_path / "hf", merges, alphabet, byte_level(PATTERNS["llama-bpe"]), True)
    stages = recipe("hf").split("[stages.encode]")[0]
    keys = {name: f'"tokenizer.ggml.pre" = "{name}"' for name in names_in_llama_cpp()}
    keys["gemma4-model"] = '"tokenizer.ggml.model" = "gemma4"'
    keys["whitespace"] += ', "tokenizer.ggml.model" = "whitespace"'
    keys["prefixed"] = keys["sarvam-moe"] + ', "tokenizer.ggml.metaspace.prepend_scheme" = "first"'
    for at, (name, key) in enumerate(keys.items()):
        stages += f'[stages.n{at}]\nkind = "encode"\ninput = "load"\nformat = "gguf"\npath = "{name}.gguf"\n'
        stages += f"metadata = {{ {key} }}\n"
    files = run_recipe(stages).rename(tmp_path / "named")
    assert len(keys) > 100
    wrong = []
    for name in keys:
        try:
            assert_runs_alike(files / f"{name}.gguf", load(files / f"{name}.gguf"), text)
        except (AssertionError, RuntimeError):
            wrong.append(name)
    assert wrong == []


STEPS = tokenizers.pre_tokenizers
BYTES = STEPS.ByteLevel(add_prefix_space=False)
NOT_HAN = [it[:-1] + r"&&[^\p{Han}]]" for it in (UPPER, LOWER)]
KIMI = r"[\p{Han}]+|" + "".join(f"{LEAD}{NOT_HAN[0]}{a}{NOT_HAN[1]}{b}{CONTRACTIONS}?|" for a, b in ("*+", "+*"))
KIMI += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
TRINITY = [r"\p{N}+", r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}"]
TRINITY += [r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)", r"\A\p{Nd}{3}|\G\p{Nd}{3}"]
TRINITY += [r"(?:[\u4E00-\u9FFF\u3040-\u309F\u30A0-\u30FF\u3400-\u4DBF\uf900-\uFAFF\uFF65-\uFF9F\u2F00-\u2FDF]+"
            r"|[\u0E00-\u0E7F]+|[\u0E80-\u0EFF]+|[\u1780-\u17FF]+|[\u1000-\u109F\uAA60-\uAA7F\uA9E0-\uA9FF]+"
            r"|[\uAC00-\uD7AF\u1100-\u11FF]+)", PATTERNS["deepseek-v3"][2]]  # fmt: skip
NEWLINES = STEPS.Split(tokenizers.Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next")
APPROXIMATE = {
    "kimi-k2": byte_level([KIMI]),
    "afmoe": byte_level(TRINITY),
    "tiny_aya": byte_level([r"\d{1,3}(?=(?:\d{3})*\b)", *PATTERNS["gpt-4o"]]),
    "laguna": STEPS.Sequence([NEWLINES, byte_level(PATTERNS["qwen2"])]),
    "falcon3": STEPS.Sequence([STEPS.Punctuation("contiguous"), BYTES, STEPS.Digits(True)]),
}


@pytest.mark.parametrize("name", APPROXIMATE)
def test_a_pattern_that_llama_cpp_approximates_is_refused_where_a_token_changes(name, run_recipe, tmp_path):
    save_merges(tmp_path / "hf", [], LETTERS.values(), APPROXIMATE[name])
    assert load(run_recipe(recipe("hf")) / "out.gguf").metadata["tokenizer.ggml.pre"] == name
    merges = every_merge("parseHTTP(self, three \n\n 1234567 x2  42 four\r\n\r\n", spelled)
    save_merges(tmp_path / "hf", merges, LETTERS.values(), APPROXIMATE[name])
    with pytest.raises(RuntimeError, match="pre_tokenizer"):
        run_recipe(recipe("hf"))


@pytest.mark.parametrize("file", ["tekken.json", "tiktoken.model"])
def test_a_ranked_vocabulary_gives_the_tokens_of_its_ranks(file, run_recipe, tmp_path):
    is_tekken, folder = file == "tekken.json", tmp_path / "hf"
    pattern, first = (TEKKEN, 24) if is_tekken else (KIMI, 0)
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = byte_level([pattern])
    options = dict(vocab_size=600, initial_alphabet=list(LETTERS.values()), show_progress=False)
    trained.train_from_iterator(checkpoints.TEXT, tokenizers.trainers.BpeTrainer(**options))
    bytes_of = {letter: byte for byte, letter in LETTERS.items()}
    ranks = [base64.b64encode(bytes(map(bytes_of.get, trained.id_to_token(id)))).decode() for id in range(600)]
    save_weights(folder, 856)
    if is_tekken:
        config = dict(pattern=pattern, default_vocab_size=624, default_num_special_tokens=first)
        vocab = [dict(rank=rank, token_bytes=token) for rank, token in enumerate(ranks)]
        (folder / file).write_text(json.dumps(dict(config=config, vocab=vocab)))
    else:
        (folder / file).write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(ranks)))
        settings = dict(auto_map=dict(AutoTokenizer=["tokenization_kimi.TikTokenTokenizer", None]), eos_token="[EOS]")
        settings["added_tokens_decoder"] = {601: dict(content="[EOS]", special=True)}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model = load(run_recipe(recipe("hf")) / "out.gguf")
    assert model.metadata["tokenizer.ggml.pre"] == ("tekken" if is_tekken else "kimi-k2")
    for text in [*TEXTS, *checkpoints.TEXT[100:140]]:
        assert model.tokenize(text.encode()) == [1] * is_tekken + [first + id for id in trained.encode(text).ids]
    control, expected = (b"[INST]</s>", [3, 2]) if is_tekken else (b"[EOS]<|reserved_token_602|>", [601, 602])
    assert model.tokenize(control, add_bos=False, special=True) == expected


MINILM, XLMR = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"


@pytest.mark.parametrize(
    ("repository", "file", "tokenizer_class"),
    [
        (MINILM, "tokenizer.json", None),
        ("google-bert/bert-base-cased", "vocab.txt", "BertTokenizer"),
        (XLMR, "tokenizer.json", None),
        (XLMR, "sentencepiece.bpe.model", "XLMRobertaTokenizer"),
        ("FacebookAI/roberta-base", "tokenizer.json", None),
    ],
)
def test_a_published_encoders_tokenizer(repository, file, tokenizer_class, run_recipe, assert_runs_alike, tmp_path):
    def download(name):
        return Path(huggingface_hub.hf_hub_download(repository, name))

    tokenizer, folder = tokenizers.Tokenizer.from_file(str(download("tokenizer.json"))), tmp_path / "hf"
    tokenizer.no_padding(), tokenizer.no_truncation()
    save_weights(folder, tokenizer.get_vocab_size(), is_pooled=True, type_vocab_size=2)
    shutil.copy(download(file), folder / file)
    settings = json.loads(download("tokenizer_config.json").read_text())
    settings |= dict(tokenizer_class=tokenizer_class) if tokenizer_class else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    path = run_recipe(recipe("hf")) / "out.gguf"
    model, controls = load(path), "a[SEP] b [MASK]c</s> d <s>e"
    assert model.metadata["tokenizer.ggml.token_type_count"] == "2"
    assert model.metadata["tokenizer.ggml.add_sep_token"] == str("roberta" in repository).lower()
    for text in [*TEXTS, controls, *[HARD] * (repository != MINILM), *checkpoints.TEXT[:100]]:
        assert model.tokenize(text.encode(), special=True) == tokenizer.encode(text).ids, text
    assert_runs_alike(path, model, " ".join([*TEXTS, HARD, controls]))
