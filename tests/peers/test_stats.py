"""The stats stage against numpy in f64."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from stats import differences, measure, summary

TOLERANCE = 1e-5


def assert_agrees(found, expected):
    difference, where = max(differences(found, expected))
    assert difference <= TOLERANCE, where


def by_name(path):
    return {tensor["name"]: tensor for tensor in json.loads(path.read_text())["tensors"]}


def hard_cases():
    normal = np.random.default_rng(1).standard_normal
    damaged, first_is_huge, sparse = normal((40, 300)), normal((600, 1024)), normal((20, 256))
    damaged[0, 0], damaged[5, 128:256], damaged[7], damaged[39, 299] = np.nan, np.inf, np.nan, -np.inf
    first_is_huge[0, 0] = 1e12
    sparse[sparse < 1.5], sparse[3], sparse[4, :2] = 0, 0, (1, -1)
    cases = {
        "heavy tails": normal((70, 512)) / normal((70, 512)),
        "large mean": 1e4 + 0.01 * normal((300, 1024)),
        "constant": np.full((20, 200), 0.1),
        "zeros": np.zeros((17, 130)),
        "damaged": damaged,
        "only NaN": np.full((2, 8), np.nan),
        "subnormal": 1e-41 * normal((33, 256)),
        "huge": 1e37 * normal((33, 256)),
        "first is huge": first_is_huge,
        "sparse": sparse,
        "one row": normal(1000),
        "one column": normal((50, 1)),
        "odd width": normal((19, 129 + 128)),
        "wide": normal((18, 9001)),
        "experts": normal((3, 7, 160)),
    }
    return {name: values.astype(np.float32) for name, values in cases.items()}


def test_hard_cases_agree_and_are_dumped_as_they_are(run_recipe, tmp_path):
    cases = hard_cases()
    save_file(cases, tmp_path / "cases.safetensors")
    out = run_recipe("""version = 1
        stages.model = { kind = "load", source = "cases.safetensors" }
        stages.stats = { kind = "stats", input = "model", json = "stats.json", dump = "dump.safetensors" }""")
    assert_agrees(by_name(out / "stats.json"), {name: measure(values) for name, values in cases.items()})
    dumped = load_file(out / "dump.safetensors")
    for name, values in cases.items():
        np.testing.assert_array_equal(dumped[name], values, strict=True)


@pytest.fixture
def weighted(gpt2):
    return f"""version = 1
        stages.model = {{ kind = "load", source = '{gpt2 / "bf16.gguf"}' }}
        stages.weighted = {{ kind = "imatrix-weight", input = "model", file = '{gpt2 / "imatrix.gguf"}' }}
        """


def read_gguf(path, prefix):
    tensors = gguf.GGUFReader(path).tensors
    return {it.name: gguf.dequantize(it.data, it.tensor_type) for it in tensors if it.name.startswith(prefix)}


def error_between(exact, found, importance):
    exact, found = exact.astype(np.float64), found.astype(np.float64)
    squares = (exact - found) ** 2
    return {"rmse": squares.mean() ** 0.5, "max": squares.max() ** 0.5,
            "relative": (squares.sum() / (exact**2).sum()) ** 0.5,
            "snr_db": 10 * np.log10((exact**2).sum() / squares.sum()),
            "weighted_relative": ((importance * squares).sum() / (importance * exact**2).sum()) ** 0.5}


def test_a_quantized_model_agrees_with_its_errors_and_across_layers(run_recipe, weighted, gpt2):
    out = run_recipe(weighted + """stages.quantized = { kind = "quantize", input = "weighted", type = "Q4_0" }
        [stages.stats]
        kind = "stats"
        input = "quantized"
        match = "blk.[0-3].ffn_{down,up}.weight"
        json = "stats.json"
        dump = "dump.safetensors"
        """)
    found, rounded = by_name(out / "stats.json"), load_file(out / "dump.safetensors")
    prefixes = tuple(found)
    exact, sums = read_gguf(gpt2 / "bf16.gguf", prefixes), read_gguf(gpt2 / "imatrix.gguf", prefixes)
    assert len(found) == 8
    expected = {}
    for name, values in rounded.items():
        importance = sums[f"{name}.in_sum2"].astype(np.float64)
        expected[name] = measure(values) | {"type": "Q4_0", "importance": summary(importance / importance.mean()),
                                            "error": error_between(exact[name], values, importance)}
    assert_agrees(found, expected)

    across = {entry["name"]: entry for entry in json.loads((out / "stats.json").read_text())["across_layers"]}
    layers = [expected[f"blk.{layer}.ffn_down.weight"] for layer in range(4)]
    columns, counts = np.unique([column for it in layers for column in it["big"]["columns"]], return_counts=True)
    assert across["blk.*.ffn_down.weight"]["big_columns"] == dict(zip(map(str, columns), counts, strict=True))
    assert_agrees(across["blk.*.ffn_down.weight"], {
        "layers": 4,
        "value_kurtosis": summary([it["value"]["kurtosis"] for it in layers]),
        "group_range_mean": summary([it["group"]["range"]["mean"] for it in layers]),
        "relative_error": summary([it["error"]["relative"] for it in layers]),
    })
