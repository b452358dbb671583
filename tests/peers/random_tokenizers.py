"""Draws tokenizer folders at random over the options that transformers reads."""

import functools
import io
import json

import sentencepiece
import tokenizers
from checkpoints import TEMPLATE, TEXT
from tokenizers import Regex, normalizers, pre_tokenizers, processors

SIZE = 480
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
GPT4O = TEKKEN.replace(f"{LOWER}+|", f"{LOWER}+{CONTRACTIONS}?|").replace(f"{LOWER}*|", f"{LOWER}*{CONTRACTIONS}?|")
DEEPSEEK3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)

# By llama.cpp's name, the patterns of the published tokenizers.
PATTERNS = {
    "gpt-2": [GPT2],
    "smollm": [r"\p{N}", GPT2],
    "llama-bpe": [LLAMA3],
    "dbrx": [LLAMA3],
    "qwen2": [QWEN2],
    "qwen35": [QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")],
    "seed-coder": [QWEN2.replace(r"|\p{N}|", r"|\p{N}{1}|").replace(r"\p{N}]+[\r\n]*", r"\p{N}\r\n]+")],
    "tekken": [TEKKEN],
    "gpt-4o": [GPT4O.replace(r"|\p{N}|", r"|\p{N}{1,3}|")],
    "deepseek-v3": [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK3],
}
THREE_DIGITS, CJK = PATTERNS["deepseek-v3"][:2]
RIGHT_ALIGNED = r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|"
BLOOM = " ?[^(\\s|[.,!?…。，、।۔،])]+"
PATTERNS |= {
    "tekken-num3": [TEKKEN.replace(r"|\p{N}|", RIGHT_ALIGNED)],
    "spark2_5": [THREE_DIGITS, CJK, DEEPSEEK3.replace("[\r\n]*|\\s*[\r\n]+", "|[\r\n]"), r"\p{N}"],
    "minicpm5": [THREE_DIGITS, LLAMA3.replace("{1,3}", "+")],
    "k2-horizon": [LLAMA3.replace(r"?\p{L}+", r"?(?:\p{L}|\p{M}|\u200C|\u200D)+")],
    "ufakzeka": [QWEN2.removeprefix(CONTRACTIONS + "|")],
    "bloom": [BLOOM],
    "viking": [BLOOM, r"\p{N}"],
}
WHOLE_WORDS = ("llama-bpe", "tekken", "tekken-num3", "minicpm5")


def byte_level(patterns, behavior="isolated"):
    splits = [pre_tokenizers.Split(Regex(pattern), behavior, behavior == "removed") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@functools.cache
def trained_bpe():
    """It is trained on whole lines, so it has merges across every place where a pre-tokenizer may split."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level([])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet())  # fmt: skip
    tokenizer.train_from_iterator(TEXT + ["1234567 isn't camelCase!\n"] * 200, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@functools.cache
def trained_pieces(**options):
    usual = dict(model_type="bpe", byte_fallback=True, normalization_rule_name="identity")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT[:500]), model_writer=model, vocab_size=SIZE, hard_vocab_limit=False, num_threads=1,
        minloglevel=2, **usual | dict(remove_extra_whitespaces=False) | options)  # fmt: skip
    return model.getvalue()


class Draw:
    """Writes a tokenizer into a folder. `awkward` holds the settings that pipe may refuse it for."""

    def __init__(self, random, folder):
        self.random, self.folder, self.awkward = random, folder, set()
        self.settings = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>", pad_token=None, mask_token=None)
        self.is_pieces = random.random() < 0.55
        self.family = random.choice(["llama", "mistral", "gemma2", "phi3"] if self.is_pieces else ["llama", "qwen3"])
        self.has_json = random.random() < 0.65
        tokenizer = self.pieces() if self.is_pieces else self.bpe()
        self.add_tokens(tokenizer)
        self.frame(tokenizer)
        self.stop_tokens(tokenizer)
        if self.has_json:
            tokenizer.save(str(folder / "tokenizer.json"))
        self.write("tokenizer_config.json", self.settings)

    def write(self, name, content):
        (self.folder / name).write_text(json.dumps(content))

    def rarely(self, *settings):
        """Now and then turns on an option that llama.cpp may be unable to follow."""
        is_on = self.random.random() < 0.07
        self.awkward.update(settings * is_on)
        return is_on

    def bpe(self):
        vocab, merges = trained_bpe()
        name = self.random.choice(list(PATTERNS) if self.has_json else ["gpt-2", "qwen2"])
        own = {"gpt-2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer"}.get(name)
        is_generic = self.has_json and (not own or self.random.random() < 0.5)
        self.settings["tokenizer_class"] = "PreTrainedTokenizerFast" if is_generic else own
        if own and self.rarely("add_prefix_space"):
            self.settings["add_prefix_space"] = True
        ignore_merges = name in WHOLE_WORDS
        if is_generic and name != "gpt-4o" and self.rarely("ignore_merges"):
            ignore_merges, vocab = not ignore_merges, vocab | {"Ġzebra": len(vocab)}
        dropout = 0.5 if is_generic and self.rarely("dropout") else None
        model = tokenizers.models.BPE(vocab, merges, ignore_merges=ignore_merges, dropout=dropout)
        tokenizer = tokenizers.Tokenizer(model)
        patterns = [r"\p{Lu}", GPT2] if is_generic and self.rarely("pre_tokenizer") else PATTERNS[name]
        tokenizer.pre_tokenizer = byte_level(patterns)
        if is_generic and self.rarely("normalizer"):
            tokenizer.normalizer = self.random.choice([normalizers.NFKC(), normalizers.Replace("zebra", "horse")])
        if not self.has_json:
            tokenizer.model.save(str(self.folder))
        return tokenizer

    def pieces(self):
        choice, options = self.random.choice, {}
        options["add_dummy_prefix"] = has_prefix = self.family != "gemma2" and self.random.random() < 0.75
        options["user_defined_symbols"] = choice(["", "<turn>,\n,7"])
        for setting, option in [
            ("Unigram", dict(model_type="unigram")),
            ("byte_fallback", dict(byte_fallback=False)),
            ("normalizer", dict(normalization_rule_name="nmt_nfkc")),
            ("remove_extra_whitespaces", dict(remove_extra_whitespaces=True)),
        ]:
            options |= option if not self.has_json and self.rarely(setting) else {}
        own = "GemmaTokenizer" if self.family == "gemma2" else "LlamaTokenizer"
        self.settings |= dict(tokenizer_class=choice([own, own, "PreTrainedTokenizerFast"]))
        self.settings |= dict(legacy=choice([True, False]))
        if not self.rarely("add_prefix_space"):
            self.settings["add_prefix_space"] = has_prefix
        if self.settings["legacy"] and options["user_defined_symbols"] and not self.has_json:
            self.awkward.add("prepend_scheme")
        proto = trained_pieces(**options)
        pieces = sentencepiece.SentencePieceProcessor(model_proto=proto)
        vocab = {pieces.id_to_piece(id): id for id in range(pieces.get_piece_size())}
        merges = [(text[:at], text[at:]) for text in vocab for at in range(1, len(text))]
        merges = [pair for pair in merges if pair[0] in vocab and pair[1] in vocab]
        if self.has_json and self.rarely("merges", "pre_tokenizer"):
            merges = [pair for pair in merges if "".join(pair) != "▁the"]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
        self.prepends = self.has_json and choice([True, False])
        if self.prepends:
            steps = [normalizers.Prepend("▁")] * has_prefix + [normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
        else:
            scheme = choice(["first", "always"]) if has_prefix else "never"
            split = self.rarely("pre_tokenizer")
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
        if self.has_json:
            # The other file is absent, right or stale.
            proto = choice([None, proto, trained_pieces(add_dummy_prefix=not has_prefix, user_defined_symbols="<old>")])
        if proto:
            (self.folder / "tokenizer.model").write_bytes(proto)
        return tokenizer

    def add_tokens(self, tokenizer):
        """Lists the added tokens in tokenizer_config.json, or in the older files."""
        is_phi3 = self.family == "phi3" and self.prepends and tokenizer.normalizer.normalize_str("a") != "a"
        self.markers = ["<s>", "</s>", "<|user|>", "<tool>", "<|endoftext|>", *(f"<|stop{n}|>" for n in range(3))]
        stripping = set(self.markers[1:] * is_phi3) - {"<|endoftext|>"}
        special = functools.partial(tokenizers.AddedToken, special=True, normalized=False)
        tokens = [special(text, rstrip=text in stripping) for text in ["<unk>", *self.markers]]
        flags = {flag: self.rarely(flag) for flag in ("lstrip", "rstrip", "single_word", "normalized")}
        flags["rstrip"] |= is_phi3
        tokens[4] = tokenizers.AddedToken("<tool>", special=self.random.choice([True, False]), **flags)
        if not self.is_pieces or self.rarely("prepend_scheme", "rstrip"):
            tokens.append(tokenizers.AddedToken("Kubernetes", normalized=False))
        tokenizer.add_tokens(tokens)
        added = {tokenizer.token_to_id(token.content): token.__getstate__() for token in tokens}
        if self.random.random() < 0.7:
            self.settings["added_tokens_decoder"] = added
        else:
            self.write("added_tokens.json", {token["content"]: id for id, token in added.items() if id > 2})
            eos = self.random.choice(["</s>", "<|stop0|>"])
            self.write("special_tokens_map.json", dict(eos_token=eos, additional_special_tokens=["</s>"]))

    def frame(self, tokenizer):
        """Sets BOS and EOS in the post-processor, and in config keys that may disagree with it."""
        choice = self.random.choice
        before = ["<s>", "<|user|>"] if self.rarely("post_processor") else choice([[], ["<s>"]])
        after = ["</s>"] * self.rarely("add_eos_token")
        if before or after or choice([True, False]):
            ids = [(text, tokenizer.token_to_id(text)) for text in before + after]
            tokenizer.post_processor = processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=ids)
        self.settings |= choice([{}, dict(add_bos_token=True), dict(add_bos_token=False)])
        self.settings |= dict(add_eos_token=True) if self.rarely("add_eos_token") else {}
        self.settings |= choice([{}, dict(chat_template=TEMPLATE)])

    def stop_tokens(self, tokenizer):
        count = 4 if self.rarely("eos_token_id") else self.random.choice([0, 1, 2])
        texts = ["</s>", "<|endoftext|>", *["<|stop0|>", "<|stop1|>", "<|stop2|>", "<|user|>"][:count]]
        self.stops = [tokenizer.token_to_id(text) for text in texts]
        self.stop_file = self.random.choice(["config.json", "generation_config.json"])
