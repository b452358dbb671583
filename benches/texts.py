"""Texts as llama.cpp tokenizes them."""

import argparse
import difflib
import heapq
import inspect
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter


@dataclass(frozen=True)
class Text:
    name: str
    content: bytes

    @classmethod
    def named(cls, name: str) -> "Text":
        """A file, or for `code` the first 12,000 bytes of four modules of the running Python."""
        if name != "code":
            return cls(Path(name).name, Path(name).read_bytes())
        modules = argparse, difflib, statistics, heapq
        return cls(name, b"\n".join(inspect.getsource(it).encode()[:12000] for it in modules))

    def rendered(self, model: llama_cpp.Llama) -> bytes:
        """A `.jsonl` file holds conversations, which go through the model's template."""
        if not self.name.endswith(".jsonl"):
            return self.content
        bos, eos = (model.detokenize([it], special=True).decode() for it in (model.token_bos(), model.token_eos()))
        render = Jinja2ChatFormatter(model.metadata["tokenizer.chat_template"], eos, bos, add_generation_prompt=False)
        chats = (json.loads(line)["messages"] for line in self.content.splitlines())
        messages = ([{**it, "content": it.get("content") or ""} for it in chat] for chat in chats)
        return "".join(render(messages=it).prompt for it in messages).encode()  # type: ignore[arg-type]

    def tokens(self, model: llama_cpp.Llama) -> list[int]:
        return model.tokenize(self.rendered(model), add_bos=False, special=self.name.endswith(".jsonl"))
