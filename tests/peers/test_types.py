"""Every type decodes as in ggml, and is written with no more weighted error than ggml's."""

import gguf
import numpy as np
import pytest
from ggml import Ggml, real_rows

WRITTEN = """F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S
    IQ3_XXS IQ3_S TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0""".split()
# ggml aborts on these without importance, so it gets ones.
NEED_IMPORTANCE = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"}
# id, values and bytes of a block. The last two are newer than the gguf package.
LAYOUTS = {
    kind.name: (int(kind), *gguf.GGML_QUANT_SIZES[kind])
    for kind in (gguf.GGMLQuantizationType[name] for name in [*WRITTEN, "Q8_K"])
} | {"Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)}


def write_gguf(path, tensors, imatrix=False):
    """`tensors` maps a name to a float32 array, or to a type's id, a shape and bytes."""
    writer = gguf.GGUFWriter(path, "test")
    if imatrix:
        writer.add_type("imatrix")
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            kind, shape, data = tensor
            writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(name, count):
    """Blocks of random bytes, without those that decode to NaN or infinity."""
    _, block, size = LAYOUTS[name]
    data = np.random.default_rng(1).integers(0, 256, (2 * count // block, size), np.uint8)
    finite = np.isfinite(Ggml().decode_flat(name, data, 2 * count).reshape(-1, block)).all(axis=1)
    return np.ascontiguousarray(data[finite][: count // block])


def test_any_bytes_decode_to_the_same_bits(run_recipe, tmp_path):
    shape = (512, 512)
    blocks = {name: random_blocks(name, np.prod(shape)) for name in LAYOUTS}
    tensors = {f"{name}.weight": (LAYOUTS[name][0], shape, data) for name, data in blocks.items()}
    write_gguf(tmp_path / "model.gguf", tensors)
    out = run_recipe("""
        version = 1
        stages.model = { kind = "load", source = "model.gguf" }
        stages.floats = { kind = "quantize", input = "model", type = "F32" }
        stages.file = { kind = "encode", input = "floats", format = "gguf", path = "out.gguf" }
    """)
    found = {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(out / "out.gguf").tensors}
    differing = [
        name
        for name, data in blocks.items()
        if found[f"{name}.weight"] != Ggml().decode_flat(name, data, np.prod(shape)).tobytes()
    ]
    assert differing == []


@pytest.mark.parametrize("weighted", [True, False])
def test_no_more_error_than_ggml(run_recipe, tmp_path, real_model, weighted):
    samples = real_rows(real_model, count=32, every=1)
    if not weighted:
        samples = [(rows, np.ones_like(importance)) for rows, importance in samples]
    write_gguf(tmp_path / "model.gguf", {f"{index}.weight": rows for index, (rows, _) in enumerate(samples)})
    entries = {f"{index}.weight.in_sum2": importance[None] for index, (_, importance) in enumerate(samples)}
    counts = {f"{index}.weight.counts": np.ones((1, 1), np.float32) for index in range(len(samples))}
    write_gguf(tmp_path / "imatrix.gguf", entries | counts, imatrix=True)
    # Importance of all ones is the same as none to pipe, and lets it write the types that demand some.
    out = run_recipe(f"""
        version = 1
        stages.model = {{ kind = "load", source = "model.gguf" }}
        stages.weighted = {{ kind = "imatrix-weight", input = "model", file = "imatrix.gguf" }}
        stages.rounded = {{ kind = "quantize", input = "weighted", for_each.type = {WRITTEN}, type = "${{type}}" }}
        stages.file = {{ kind = "encode", input = "rounded", format = "gguf", path = "${{type}}.gguf" }}
    """)
    ggml, worse = Ggml(), {}
    for kind in WRITTEN:
        for tensor, (rows, importance) in zip(gguf.GGUFReader(out / f"{kind}.gguf").tensors, samples, strict=True):
            assert tensor.tensor_type.name == kind
            theirs = ggml.encode(kind, rows, importance if weighted or kind in NEED_IMPORTANCE else None)
            ours, theirs = (
                (importance * (rows.astype(np.float64) - ggml.decode(kind, encoded)) ** 2).sum()
                for encoded in [np.ascontiguousarray(tensor.data).view(np.uint8), theirs]
            )
            if not ours <= theirs:
                worse[kind, tensor.name] = ours / theirs
    assert worse == {}


def test_f8_e4m3_is_rounded_as_ggml_rounds_it(run_recipe, tmp_path):
    """Every F16 below the type's limit, which includes every tie, and values between them."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.abs(halves) < 464].astype(np.float32)
    rows = np.resize(np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, 500)]), (600, 256))
    write_gguf(tmp_path / "model.gguf", {"0.weight": rows})
    out = run_recipe("""
        version = 1
        stages.model = { kind = "load", source = "model.gguf" }
        stages.rounded = { kind = "quantize", input = "model", type = "F8_E4M3" }
        stages.file = { kind = "encode", input = "rounded", format = "gguf", path = "out.gguf" }
    """)
    file = gguf.GGUFReader(out / "out.gguf")
    assert file.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_F8_E4M3
    assert file.tensors[0].data.tobytes() == Ggml().encode("F8_E4M3", rows, None).tobytes()


def test_q2_0_has_less_error_than_ggmls(run_recipe, tmp_path, gpt2):
    """The gguf package cannot read this type, so the one tensor is taken from the file's end."""
    (rows, _), (kind, block, size) = real_rows(gpt2, count=32, every=1)[0], LAYOUTS["Q2_0"]
    write_gguf(tmp_path / "model.gguf", {"0.weight": rows})
    out = run_recipe("""
        version = 1
        stages.model = { kind = "load", source = "model.gguf" }
        stages.rounded = { kind = "quantize", input = "model", type = "Q2_0" }
        stages.file = { kind = "encode", input = "rounded", format = "gguf", path = "out.gguf" }
    """)
    ggml, theirs = Ggml(), np.empty(rows.size // block * size, np.uint8)
    ggml.library.ggml_quantize_chunk(kind, rows.ctypes.data, theirs.ctypes.data, 0, *rows.shape, None)
    ours = np.frombuffer((out / "out.gguf").read_bytes()[-theirs.size :], np.uint8)
    ours, theirs = (((rows.ravel() - ggml.decode_flat("Q2_0", it, rows.size)) ** 2).sum() for it in (ours, theirs))
    assert ours < theirs
