"""llama.cpp reads the parts that `split` writes."""

import json

import peers


def test_llama_cpp_merges_the_parts_into_the_source(run_recipe, gpt2, tmp_path):
    source = gpt2 / "bf16.gguf"
    out = run_recipe(f"""
        version = 1
        [stages]
        model = {{ kind = "load", source = "{source}" }}
        parts = {{ kind = "encode", input = "model", format = "gguf", path = "m.gguf", split = "100MB" }}
    """)
    parts = sorted(out.glob("m-*.gguf"))
    assert len(parts) == 3 and all(part.stat().st_size <= 100e6 for part in parts)
    peers.run("sha256sum", "--check", "recipe.SHA256SUMS", cwd=out)
    peers.run(peers.LLAMA / "llama-gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    outputs = json.loads((out / "recipe.lock").read_text())["outputs"]
    data = sum(tensor["bytes"] for output in outputs for tensor in output["tensors"])
    assert data > 0.99 * source.stat().st_size
    same = (tmp_path / "merged.gguf").read_bytes()[-data:] == source.read_bytes()[-data:]
    assert same
