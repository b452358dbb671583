"""llama.cpp tokenizes with a converted tokenizer as transformers does, and pipe renders chats as transformers does."""

import ctypes
import json
import random
import re
import shutil
from datetime import datetime

import checkpoints
import llama_cpp
import peers
import pytest
import sentencepiece
import transformers
from random_tokenizers import PATTERNS, Draw, byte_level
from test_architectures import recipe

SAMPLE = "The format isn't camelCase!\n\n  1234567 objects: é 中文 🦙, {0:>30} __getattr__(self) returns"
TEXTS = [SAMPLE, "a zebra's  ﬁeld, the 1977\r\n\tKubernetes's Kubernetes   x ", *checkpoints.TEXT[520:540:5]]
CHAT = "<|user|>Hi <tool> there<tool>you</s>\n<|user|>\nnow a<tool>b <|stop1|>"
DRAWS = 120


def load(path):
    return llama_cpp.Llama(str(path), vocab_only=True, n_threads=1, verbose=False)


def converted_tokens(run_recipe):
    model = load(run_recipe(recipe("hf")) / "out.gguf")
    return model.metadata["tokenizer.ggml.pre"], model.tokenize(SAMPLE.encode())


# OLMo 2 and Granite 4 have DBRX's pattern, and remove what does not match it.
@pytest.mark.parametrize(("name", "behavior"), [*((name, "isolated") for name in PATTERNS), ("dbrx", "removed")])
def test_each_known_pre_tokenizer_has_the_right_name(name, behavior, run_recipe, tmp_path):
    checkpoints.save("qwen3", tmp_path / "hf")
    steps = byte_level(PATTERNS[name], behavior)
    tokenizer = checkpoints.save_bpe(tmp_path / "hf", steps, name in ("llama-bpe", "tekken"))
    assert converted_tokens(run_recipe) == (name, tokenizer.encode(SAMPLE).ids)


def test_llama_cpp_gives_back_the_text_that_it_tokenized(run_recipe, tmp_path):
    checkpoints.save("qwen3", tmp_path / "hf")
    model, text = load(run_recipe(recipe("hf")) / "out.gguf"), b"ls . ! it 's x , y"
    tokens, found = model.tokenize(text, add_bos=False), ctypes.create_string_buffer(64)
    ids = (llama_cpp.llama_token * len(tokens))(*tokens)
    length = llama_cpp.llama_detokenize(model._model.vocab, ids, len(tokens), found, len(found), False, False)
    assert found.raw[:length] == text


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


def assert_agree(model, tokenizer, draw):
    def expected(text):
        ids = tokenizer.encode(text)
        # For a chat model pipe drops the appended EOS, which its chats never get.
        return ids[:-1] if tokenizer.chat_template and ids[-1] == tokenizer.encode("x")[-1] != ids_of_x[-1] else ids

    ids_of_x = tokenizer.encode("x", add_special_tokens=False)
    for text in filter(None, map(str.lstrip, TEXTS)):
        assert model.tokenize(text.encode(), special=True) == expected(text), text
    # llama.cpp's space prefix follows every special token, unlike Metaspace's: the manual lists that.
    spaced = re.sub("(" + "|".join(map(re.escape, draw.markers)) + ")(?=[^<])", r"\1 ", CHAT)
    has_prefix = draw.is_pieces and model.metadata.get("tokenizer.ggml.add_space_prefix") != "false"
    assert model.tokenize(CHAT.encode(), special=True) in map(expected, [CHAT, spaced][: 1 + has_prefix])
    stops = {id for id in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(model._model.vocab, id)}
    assert stops == {*draw.stops, tokenizer.eos_token_id}


def test_a_random_tokenizer_agrees_with_transformers_or_is_refused(run_recipe, tmp_path):
    accepted, folder = 0, tmp_path / "hf"
    for family in ("llama", "mistral", "gemma2", "phi3", "qwen3"):
        checkpoints.save(family, tmp_path / family)
    for seed in range(DRAWS):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        draw = Draw(random.Random(seed), folder)
        shutil.copy(tmp_path / draw.family / "model.safetensors", folder)
        files = {"config.json": json.loads((tmp_path / draw.family / "config.json").read_text())}
        files[draw.stop_file] = files.get(draw.stop_file, {}) | dict(eos_token_id=draw.stops)
        for name, content in files.items():
            draw.write(name, content)
        try:
            output = run_recipe(recipe("hf")) / "out.gguf"
        except RuntimeError as refusal:
            assert any(setting in str(refusal) for setting in draw.awkward), f"seed {seed}: {draw.awkward}\n{refusal}"
            continue
        print("seed", seed)
        assert_agree(load(output), transformers.AutoTokenizer.from_pretrained(folder), draw)
        accepted += 1
    print(f"{accepted} of {DRAWS} were accepted")
    assert DRAWS // 2 < accepted < DRAWS


TOOL = dict(name="weather", description="Today's <weather>", parameters=dict(
    type="object", properties=dict(city=dict(type="string", description="Its name")), required=["city"]))  # fmt: skip
CALL = dict(id="abc123456", type="function", function=dict(name="weather", arguments=dict(city="Zürich", days=[1, 2])))
RECORD = dict(tools=[dict(type="function", function=TOOL)], messages=[
    dict(role="system", content="Be brief."), dict(role="user", content="Is it warm?"),
    dict(role="assistant", content="", tool_calls=[CALL]), dict(role="tool", tool_call_id="abc123456", content="21 °C"),
    dict(role="assistant", content="Yes."),
])  # fmt: skip
TEMPLATES = ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"]
TEMPLATES += ["HuggingFaceTB-SmolLM3-3B", "ibm-granite-granite-4.0", "deepseek-ai-DeepSeek-V3.1", "Qwen3-Coder"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_published_chat_template_renders_as_in_transformers(name, run_recipe, tmp_path):
    """A conversation must give the importance that transformers' rendering of it gives as plain text."""
    template = (peers.CONVERTER.parent / f"models/templates/{name}.jinja").read_text()
    template = "{% set bos_token, eos_token = '[bos]', '[eos]' %}" + template
    checkpoints.save("qwen3", tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    (tmp_path / "hf/chat_template.jinja").write_text(template)
    text = tokenizer.apply_chat_template(
        RECORD["messages"], RECORD["tools"], chat_template=template, tokenize=False,
        strftime_now=datetime(2025, 1, 15, 12).strftime)  # fmt: skip

    def importance(record):
        (tmp_path / "text.jsonl").write_text(json.dumps(record))
        calibrate = ("calibrate", 'text = "text.jsonl"\ncontext = 4\nsave = "imatrix.gguf"')
        return checkpoints.read(run_recipe(recipe("hf", calibrate)) / "imatrix.gguf")[1]

    assert importance(RECORD) == importance(dict(text=text))
