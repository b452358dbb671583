"""llama.cpp cuts text with a converted tokenizer as the tokenizer's own library does."""

import re

import checkpoints
import llama_cpp
import peers
import pytest
import sentencepiece
import transformers
from test_architectures import recipe
from tokenizers import Regex, pre_tokenizers

SAMPLE = "The format isn't camelCase!\n\n  1234567 objects: é 中文 🦙, {0:>30} __getattr__(self) returns"

TABLE = (peers.ROOT / "src/tokenizer/splitting.rs").read_text()
PATTERNS = dict(re.findall(r'const (\w+): &str =\s+r"(.*)";', TABLE))
KNOWN = re.findall(r'\("([\w-]+)", &\[([\w, ]+)\], (\S+)\),', TABLE)
assert len(KNOWN) >= 9


def converted_tokens(run_recipe):
    model = llama_cpp.Llama(str(run_recipe(recipe("hf")) / "out.gguf"), vocab_only=True, verbose=False)
    return model.metadata["tokenizer.ggml.pre"], model.tokenize(SAMPLE.encode())


@pytest.mark.parametrize(("name", "patterns", "ignore_merges"), KNOWN)
def test_each_known_pre_tokenizer_has_the_right_name(name, patterns, ignore_merges, run_recipe, tmp_path):
    checkpoints.save("qwen3", tmp_path / "hf")
    splits = [pre_tokenizers.Split(Regex(PATTERNS[pattern]), "isolated") for pattern in patterns.split(", ")]
    steps = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer = checkpoints.save_bpe(tmp_path / "hf", steps, ignore_merges == "Some(true)")
    assert converted_tokens(run_recipe) == (name, tokenizer.encode(SAMPLE).ids)


def test_qwens_own_pre_tokenizer_is_recognised(run_recipe, tmp_path):
    checkpoints.save("qwen3", tmp_path / "hf")
    tokenizer = checkpoints.save_bpe(tmp_path / "hf", transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer)
    assert converted_tokens(run_recipe) == ("qwen2", tokenizer.encode(SAMPLE).ids)


def test_sentencepiece_works_from_either_of_its_files(run_recipe, tmp_path):
    folder = tmp_path / "hf"
    checkpoints.save("llama", folder)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=checkpoints.sentencepiece_model())
    expected = ("default", pieces.encode(SAMPLE, add_bos=True))
    assert converted_tokens(run_recipe) == expected

    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    assert converted_tokens(run_recipe) == expected
