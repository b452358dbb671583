"""llama.cpp tokenizes with a converted tokenizer as transformers does, and pipe renders chats as transformers does."""

import ctypes
import itertools
import json
import random
import re
import shutil
import subprocess
from datetime import datetime
from types import SimpleNamespace

import checkpoints
import llama_cpp
import peers
import pytest
import sentencepiece
import transformers
from random_tokenizers import PATTERNS, WHOLE_WORDS, Draw, byte_level
from test_architectures import recipe
from transformers.utils.chat_template_utils import render_jinja_template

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
    tokenizer = checkpoints.save_bpe(tmp_path / "hf", steps, name in WHOLE_WORDS)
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
    dict(role="assistant", content="", tool_calls=[CALL], reasoning_content="I must look.", thinking="I must look."),
    dict(role="tool", tool_call_id="abc123456", content="21 °C"),
    dict(role="assistant", content="Yes.", reasoning_content="That is warm.", thinking="That is warm."),
])  # fmt: skip
TEMPLATES = ["Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"]
TEMPLATES += ["HuggingFaceTB-SmolLM3-3B", "ibm-granite-granite-4.0", "deepseek-ai-DeepSeek-V3.1", "Qwen3-Coder"]
TEMPLATES += ["Qwen3.5-4B", "openai-gpt-oss-120b", "GLM-4.6", "GLM-4.7-Flash", "NVIDIA-Nemotron-Nano-v2", "MiniMax-M2"]
TEMPLATES += ["NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "LFM2-8B-A1B", "LFM2.5-8B-A1B", "LFM2.5-Instruct", "muse-glimmer"]
TEMPLATES += ["mistralai-Ministral-3-14B-Reasoning-2512", "ibm-granite-granite-4.1", "deepseek-ai-DeepSeek-V4"]
TEMPLATES += ["google-gemma-4-31B-it", "ByteDance-Seed-OSS", "Kimi-K2-Instruct", "Kimi-K2-Thinking", "Kimi-K3"]
TEMPLATES += ["CohereForAI-c4ai-command-r7b-12-2024-tool_use", "CohereForAI-c4ai-command-r-plus-tool_use"]
DEEPSEEK4 = peers.ROOT / "src/tokenizer/keys/deepseek4.jinja"


def published(name):
    return (peers.CONVERTER.parent / f"models/templates/{name}.jinja").read_text()


def test_our_template_for_deepseek_4_renders_what_the_converters_does():
    system, user, call, result, answer = RECORD["messages"]
    bare = dict(role="assistant", content=None, tool_calls=[CALL, dict(function=dict(name="now", arguments={}))])
    chats = [[user], [system, user, answer, user, answer], [system, system, user, user, call, result, result, answer]]
    chats += [[dict(role="developer", content="Hi"), bare]]
    options = dict(tools=RECORD["tools"], add_generation_prompt=True, enable_thinking=True, thinking=False)
    options |= dict(drop_thinking=False, reasoning_effort="max", response_format=dict(type="object"))
    theirs, ours = published("deepseek-ai-DeepSeek-V4"), DEEPSEEK4.read_text()
    for chosen in itertools.product([False, True], repeat=len(options)):
        settings = dict(itertools.compress(options.items(), chosen), bos_token="[bos]")
        found, expected = (render_jinja_template(chats, chat_template=it, **settings)[0] for it in (ours, theirs))
        assert found == expected, settings


@pytest.mark.parametrize("name", [*TEMPLATES, "ours"])
def test_a_published_chat_template_renders_as_in_transformers(name, run_recipe, tmp_path, monkeypatch):
    """A conversation must give the importance that transformers' rendering of it gives as plain text."""
    template = DEEPSEEK4.read_text() if name == "ours" else published(name)
    # Plain text has no control tokens, so the template may print none of the tokenizer's.
    template = "{% set bos_token, eos_token = '[bos]', '[eos]' %}" + template.replace("<|user|>", "<|human|>")
    noon = SimpleNamespace(now=lambda: datetime(2025, 1, 15, 12))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", noon)
    # llama.cpp's copies of Kimi's templates change a list, which transformers forbids.
    monkeypatch.setattr("jinja2.sandbox.modifies_known_mutable", lambda *_: False)
    checkpoints.save("qwen3", tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    (tmp_path / "hf/chat_template.jinja").write_text(template)
    text = tokenizer.apply_chat_template(RECORD["messages"], RECORD["tools"], chat_template=template, tokenize=False)

    def importance(record):
        (tmp_path / "text.jsonl").write_text(json.dumps(record))
        calibrate = ("calibrate", 'text = "text.jsonl"\ncontext = 4\nsave = "imatrix.gguf"')
        return checkpoints.read(run_recipe(recipe("hf", calibrate)) / "imatrix.gguf")[1]

    assert importance(RECORD) == importance(dict(text=text))


def test_the_check_passes_each_template_of_llama_cpp_that_transformers_renders(pipe, gpt2, tmp_path):
    (tmp_path / "recipe.toml").write_text(f"""version = 1
stages.model = {{ kind = "load", source = "{gpt2}/bf16.gguf" }}
[stages.release]
kind = "encode"
input = "model"
format = "gguf"
path = "model.gguf"
metadata = {{ "tokenizer.chat_template" = {{ file = "template.jinja" }} }}
""")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2 / "hf")
    chat = [{"role": role, "content": "Text"} for role in ["user", "assistant"] * 2]
    rendered, refused = 0, {}
    for path in (peers.PEERS / "llama.cpp/models/templates").glob("*.jinja"):
        try:
            tokenizer.apply_chat_template(chat, chat_template=path.read_text(), tokenize=False)
        except Exception:
            continue
        (tmp_path / "template.jinja").write_bytes(path.read_bytes())
        done = subprocess.run([pipe, "plan", "recipe.toml"], cwd=tmp_path, capture_output=True, text=True)
        rendered += 1
        if done.stderr:
            refused[path.name] = done.stderr.splitlines()[0]
    assert rendered > 60 and not refused, refused
