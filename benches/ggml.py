"""ggml's own encoders and decoders, and real rows to try them on."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
from peers import LLAMA


class Ggml:
    def __init__(self, library: Path = LLAMA / "libggml-base.so") -> None:
        self.library = ctypes.CDLL(str(library))
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self.library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]

    def encode(self, kind: str, rows: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        number = gguf.GGMLQuantizationType[kind]
        encoded = np.ones(gguf.quant_shape_to_byte_shape(rows.shape, number), np.uint8)
        weights = None if importance is None else importance.ctypes.data
        self.library.ggml_quantize_chunk(int(number), rows.ctypes.data, encoded.ctypes.data, 0, *rows.shape, weights)
        return encoded

    def decode(self, kind: str, encoded: np.ndarray) -> np.ndarray:
        shape = gguf.quant_shape_from_byte_shape(encoded.shape, gguf.GGMLQuantizationType[kind])
        return self.decode_flat(kind, encoded, int(np.prod(shape))).reshape(shape)

    def decode_flat(self, kind: str, encoded: np.ndarray, count: int) -> np.ndarray:
        """`count` values. The type may be newer than the gguf package."""
        values = np.empty(count, np.float32)
        special = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}
        function = getattr(self.library, special.get(kind, "dequantize_row_" + kind.lower().replace("_k", "_K")))
        function(ctypes.c_void_p(encoded.ctypes.data), ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(count))
        return values


def real_rows(folder: Path, count: int, every: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """`count` rows, and their importance, of every `every`th matrix of a fixture whose width suits all types."""
    sums = {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder / "imatrix.gguf").tensors}
    tensors = gguf.GGUFReader(folder / "bf16.gguf").tensors
    samples = []
    for tensor in [t for t in tensors if t.name + ".in_sum2" in sums and t.shape[0] % 256 == 0][::every]:
        spread = np.linspace(0, len(tensor.data) - 1, count).astype(int)
        rows = gguf.dequantize(tensor.data[spread], tensor.tensor_type)
        importance = sums[tensor.name + ".in_sum2"].ravel()
        samples.append((np.ascontiguousarray(rows, np.float32), (importance / importance.mean()).astype(np.float32)))
    return samples
