"""Real MNN, the MiniLM test model, and a reader of `.mnn` weights that shares nothing with pipe's."""

import json
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peers

PYTHON = peers.PEERS / "mnn/bin/python"
SENTENCE = [[101, 7592, 2088, 2003, 1037, 3231, 102]]
# Common words in no order. One sentence's cosine varies in the third digit with any change of rounding.
SEQUENCES = [[101, *(1996 + (10 * row + at) * 769 % 2003 for at in range(10)), 102] for row in range(32)]
Q4_B64 = ["--weightQuantBits", "4", "--weightQuantBlock", "64"]


def call(*calls: tuple[Any, ...]) -> None:
    """Each call is the name of a function of `mnn_child`, and its arguments."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(calls, file, default=str)
        file.flush()
        peers.run(PYTHON, Path(__file__).with_name("mnn_child.py"), file.name)


def minilm() -> Path:
    """A folder with all-MiniLM-L6-v2 as `float.mnn`, and as the converter's 4-bit `hqq.mnn`."""
    folder = peers.PEERS / "fixtures/all-MiniLM-L6-v2"
    if not (folder / ".complete").exists():
        from huggingface_hub import hf_hub_download

        folder.mkdir(parents=True, exist_ok=True)
        source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        call(("convert", source, folder / "float.mnn", []),
             ("convert", folder / "float.mnn", folder / "hqq.mnn", [*Q4_B64, "--hqq"]))
        (folder / ".complete").touch()
    return folder


def cosines(exact: Path, rounded: list[Path], sentences: list[list[int]]) -> list[float]:
    """How like the exact MiniLM's flattened output each rounded one's is, for sentences of one length."""
    models = [exact, *rounded]
    ids = np.array(sentences, np.int32)
    with tempfile.TemporaryDirectory() as folder:
        inputs, name = Path(folder, "in.npz"), "last_hidden_state"
        np.savez(inputs, input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
        outputs = [Path(folder, f"{index}.npz") for index in range(len(models))]
        call(*(("run", model, inputs, [name], False, output) for model, output in zip(models, outputs, strict=True)))
        first, *others = (np.load(output)[name].ravel().astype(np.float64) for output in outputs)
    return [float(first @ other / np.linalg.norm(first) / np.linalg.norm(other)) for other in others]


def weight_error(exact: Path, rounded: Path) -> float:
    """The relative error, pooled over all convolutions."""
    a, b = (np.concatenate([layer.values() for layer in layers(path).values()], dtype=np.float64)
            for path in (exact, rounded))
    return float(np.linalg.norm(a - b) / np.linalg.norm(a))


@dataclass
class Table:
    """A FlatBuffers table."""

    data: bytes
    position: int

    def number(self, kind: str, position: int) -> Any:
        return struct.unpack_from("<" + kind, self.data, position)[0]

    def slot(self, field: int) -> int:
        vtable = self.position - self.number("i", self.position)
        offset = self.number("H", vtable + 4 + 2 * field) if 4 + 2 * field < self.number("H", vtable) else 0
        return offset and self.position + offset

    def scalar(self, field: int, kind: str = "i") -> Any:
        return self.number(kind, self.slot(field)) if self.slot(field) else 0

    def follow(self, slot: int) -> int:
        return slot + self.number("I", slot)

    def table(self, field: int) -> "Table":
        return Table(self.data, self.follow(self.slot(field)))

    def vector(self, field: int, item: int = 1) -> bytes:
        if not self.slot(field):
            return b""
        start = self.follow(self.slot(field))
        return self.data[start + 4:start + 4 + item * self.number("I", start)]

    def tables(self, field: int) -> Iterator["Table"]:
        start = self.follow(self.slot(field))
        return (Table(self.data, self.follow(start + 4 + 4 * index)) for index in range(self.number("I", start)))


def fields(stream: bytes, bits: int, count: int) -> Any:
    binary = np.unpackbits(np.frombuffer(stream, np.uint8), count=count * bits).reshape(count, bits)
    return np.packbits(binary, axis=1)[:, 0] >> (8 - bits)


@dataclass
class Layer:
    """Weights as IDSTQuan describes them. Type 0 stands for plain f32."""

    buffer: bytes
    alpha: bytes = b""
    type: int = 0
    quantScale: float = 0.0
    aMaxOrBits: int = 0
    aMin: int = 0
    readType: int = 0
    shapeInt32: bool = False
    scaleStorage: int = 0

    def values(self) -> Any:
        if self.type in (0, 3):
            return np.frombuffer(self.buffer, np.float16 if self.type else np.float32).astype(np.float32)
        alpha = np.frombuffer(self.alpha, np.float16 if self.scaleStorage else np.float32).astype(np.float32)
        if not self.readType:
            return (self.codes(np.zeros(len(alpha))) * alpha[:, None]).ravel() * self.quantScale
        least, scale = alpha[0::2], alpha[1::2]
        steps = -least / np.where(scale > 1e-6, scale, np.inf)
        background = np.trunc(steps.astype(np.float64) + np.copysign(0.5, steps)) + self.aMin
        return (least[:, None] + (self.codes(background) - self.aMin) * scale[:, None]).ravel() * self.quantScale

    def codes(self, background: Any) -> Any:
        """A row for each group."""
        shape, at = struct.unpack_from("<II" if self.shapeInt32 else "<HH", self.buffer, 1), 5 + 4 * self.shapeInt32
        codes = np.repeat(background.astype(np.float32), shape[1])
        positions = np.arange(len(codes))
        if self.type == 2:
            entries, step_bits = struct.unpack_from("<IB", self.buffer, at)
            positions = np.cumsum(fields(self.buffer[at + 5:], step_bits, entries), dtype=np.int64)
            at += 5 + -(-entries * step_bits // 8)
        table = np.frombuffer(self.buffer, np.int8, self.buffer[at] or 256, at + 1)
        codes[positions] = table[fields(self.buffer[at + 1 + len(table):], self.aMaxOrBits, len(positions))]
        return codes.reshape(shape)


def layers(path: Path) -> dict[str, Layer]:
    """The convolutions of a `.mnn` file, by name."""
    data, beside = path.read_bytes(), Path(f"{path}.weight")
    weights = beside.read_bytes() if beside.exists() else b""
    ops = Table(data, struct.unpack_from("<I", data)[0]).tables(3)
    return {op.vector(3).decode(): layer(op.table(2), weights) for op in ops if op.scalar(1, "B") == 9}


def layer(convolution: Table, weights: bytes) -> Layer:
    ends = np.cumsum(np.frombuffer(convolution.vector(6, 8), np.int64))
    parts = [weights[start:end] for start, end in zip(ends, ends[1:], strict=False)]
    if not convolution.slot(3):
        return Layer(parts[0] if parts else convolution.vector(1, 4))
    quan = convolution.table(3)
    buffer, alpha = parts[:2] or (quan.vector(0), quan.vector(1, 4) or quan.vector(14, 2))
    return Layer(buffer, alpha, quan.scalar(2), quan.scalar(4, "f"), quan.scalar(7), quan.scalar(8), quan.scalar(9),
                 bool(quan.scalar(11, "B")), quan.scalar(15, "B"))
