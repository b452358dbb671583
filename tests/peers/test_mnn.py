"""MNN 3.6.1 runs what pipe writes, and its converter writes the same bytes at `effort = "fast"`."""

import itertools
import json

import mnn_peer
import numpy as np
import peers
import pytest
import torch
from mnn_peer import Layer, layers
from safetensors import safe_open
from safetensors.numpy import save_file

# name: op, the weights' shape, input channels, attributes, the share of zeros
LAYERS = {
    "pointwise": ("Conv", (40, 128, 1, 1), 128, {}, 0),
    "pruned": ("Conv", (72, 128, 1, 1), 128, {}, 0.9),
    "square": ("Conv", (24, 64, 3, 3), 64, {}, 0),
    "pruned_square": ("Conv", (24, 64, 3, 3), 64, {}, 0.99),
    "odd": ("Conv", (7, 19, 1, 1), 19, {}, 0),
    "depthwise": ("Conv", (20, 1, 3, 3), 20, {"group": 20}, 0),
    "transposed": ("ConvTranspose", (64, 8, 2, 2), 64, {}, 0),
}
WIDE = {
    "wide": ("Conv", (4100, 256, 1, 1), 256, {}, 0),
    "pruned_wide": ("Conv", (4100, 256, 1, 1), 256, {}, 0.9),
}


class Model:
    """Unconnected layers, as `inline.mnn` and `external.mnn` from the real converter."""

    def __init__(self, folder, specs):
        self.folder, self.specs, self.arrays = folder, specs, {}
        random = np.random.default_rng(1)
        for name, (op, shape, channels, _, zeros) in specs.items():
            weights = random.normal(0, 0.05, shape) * (random.random(shape) >= zeros)
            weights[1], weights[2] = 0, 0.03  # dead scales
            weights[3] = np.abs(weights[3]) + 0.1  # zero is off the grid
            bias = random.normal(0, 0.05, shape[0 if op == "Conv" else 1])
            parts = {"w": weights, "b": bias, "x": random.normal(0, 1, (1, channels, 4, 4))}
            self.arrays |= {f"{name}.{part}": array.astype(np.float32) for part, array in parts.items()}
        np.savez(folder / "arrays.npz", **self.arrays)
        np.savez(folder / "inputs.npz", **{name: self.arrays[name] for name in self.arrays if name.endswith(".x")})
        described = [{"name": name, "op": spec[0], "attributes": {"kernel_shape": spec[1][2:], **spec[3]}}
                     for name, spec in specs.items()]
        mnn_peer.call(("build", folder / "arrays.npz", described, folder / "model.onnx"),
                      ("convert", folder / "model.onnx", folder / "inline.mnn", []),
                      ("convert", folder / "model.onnx", folder / "external.mnn", ["--saveExternalData"]))

    def expected(self, name, weights):
        op, shape, _, attributes, _ = self.specs[name]
        function = torch.conv2d if op == "Conv" else torch.conv_transpose2d
        arrays = self.arrays[f"{name}.x"], weights.reshape(shape), self.arrays[f"{name}.b"]
        return function(*map(torch.tensor, arrays), groups=attributes.get("group", 1)).numpy()

    def check_in_runtime(self, paths):
        """Both memory modes agree with float arithmetic on the decoded weights. The low one rounds activations."""
        modes = {False: 1e-4, True: 2e-2}
        mnn_peer.call(*(("run", path, self.folder / "inputs.npz", list(self.specs), low, f"{path}.{low}.npz")
                        for path in paths for low in modes))
        for path in paths:
            expected = {name: self.expected(name, layer.values()) for name, layer in layers(path).items()}
            assert expected.keys() == self.specs.keys()
            for low, tolerance in modes.items():
                for name, found in np.load(f"{path}.{low}.npz").items():
                    assert error(expected[name], found) < tolerance, (path.name, name, low)


def error(exact, found):
    return np.linalg.norm(found.ravel() - exact.ravel()) / np.linalg.norm(exact)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.set_num_threads(1)
    return Model(tmp_path_factory.mktemp("mnn"), LAYERS)


def recipe(source, branches, kind="mnn"):
    """`branches` maps a file's name to the keys of its quantize stage, if it has one, and its `sparse`."""
    text = f"version = 1\n[stages.model]\nkind = 'load'\nsource = '{source}'\n"
    for name, (quantize, sparse) in branches.items():
        if quantize:
            text += f"[stages.q-{name}]\nkind = 'quantize'\ninput = 'model'\n{quantize}\n"
        text += (f"[stages.e-{name}]\nkind = 'encode'\ninput = '{f'q-{name}' if quantize else 'model'}'\n"
                 f"format = '{kind}'\npath = '{name}.{kind}'\nsparse = '{sparse}'\n")
    return text


def grid(bits, symmetric, block, scales="f32"):
    block = f", block = {block}" if block else ""
    return f"type = {{ bits = {bits}, symmetric = {json.dumps(symmetric)}, scales = '{scales}'{block} }}"


def label(setting):
    return "-".join(map(str, setting)).lower()


def test_fast_effort_gives_the_converters_bytes(model, run_recipe, tmp_path):
    settings = list(itertools.product(range(2, 9), [False, True], [0, 32], ["never", "auto"]))
    source = model.folder / "inline.mnn"
    dist = run_recipe(recipe(source, {label(s): (grid(*s[:3]) + "\neffort = 'fast'", s[3]) for s in settings}))

    def flags(bits, symmetric, block, sparse):
        return ["--weightQuantBits", str(bits), f"--weightQuantAsymmetric={int(not symmetric)}",
                *["--weightQuantBlock", str(block)] * bool(block), *["--detectSparseSpeedUp"] * (sparse == "auto")]

    mnn_peer.call(*(("convert", source, tmp_path / f"{label(s)}.mnn", flags(*s)) for s in settings))
    for setting in settings:
        ours, theirs = (layers(folder / f"{label(setting)}.mnn") for folder in (dist, tmp_path))
        assert (theirs["pruned"].type == 2) == (setting[3] == "auto")
        for name in LAYERS:
            assert ours[name] == theirs[name], (setting, name)


@pytest.mark.parametrize("source", ["inline", "external"])
def test_the_runtime_runs_every_combination(model, run_recipe, source):
    settings = itertools.product(range(1, 9), [False, True], [0, 32], ["f32", "f16"], ["never", "auto"])
    branches = {label(s): (grid(*s[:4]), s[4]) for s in settings}
    branches |= {"copy": (None, "never"), "halves": ("type = 'F16'", "never")}
    ready = "type = 'F32'\nrules = [{{ match = '{{pointwise,pruned}}.weight', type = '{}' }}]"
    branches |= {kind.lower(): (ready.format(kind), "auto") for kind in ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1"]}
    dist = run_recipe(recipe(model.folder / f"{source}.mnn", branches))
    assert (dist / "copy.mnn.weight").exists() == (source == "external")
    for name, layer in layers(dist / "8-false-32-f16-auto.mnn").items():
        assert error(model.arrays[f"{name}.w"], layer.values()) < 0.02
        assert (layer.type == 2) == name.startswith("pruned")
    model.check_in_runtime([dist / f"{name}.mnn" for name in branches])


def test_the_runtime_reads_32_bit_shapes(run_recipe, tmp_path):
    model = Model(tmp_path, WIDE)
    dist = run_recipe(recipe(tmp_path / "external.mnn", {"wide": (grid(3, False, 16), "auto")}))
    assert [(layer.type, layer.shapeInt32) for layer in layers(dist / "wide.mnn").values()] == [(1, True), (2, True)]
    model.check_in_runtime([dist / "wide.mnn"])


@pytest.mark.parametrize("flags", [
    ["--weightQuantBits", "3", "--weightQuantBlock", "32", "--detectSparseSpeedUp"],
    ["--weightQuantBits", "8", "--weightQuantAsymmetric=0", "--weightQuantScaleBit", "16", "--saveExternalData"],
    ["--fp16"],
])
def test_the_converters_quantized_models_load_without_loss(model, run_recipe, tmp_path, flags):
    mnn_peer.call(("convert", model.folder / "inline.mnn", tmp_path / "theirs.mnn", flags))
    dist = run_recipe(recipe(tmp_path / "theirs.mnn", {"ours": (None, "auto" if "3" in flags else "never")}))
    assert layers(dist / "ours.mnn") == layers(tmp_path / "theirs.mnn")
    model.check_in_runtime([dist / "ours.mnn"])


def test_the_idst_container_holds_the_buffers_of_the_model(model, run_recipe, tmp_path):
    weights = {f"{name}.weight": model.arrays[f"{name}.w"][:, :, 0, 0] for name in ["pointwise", "pruned"]}
    save_file(weights | {"bias": model.arrays["odd.b"]}, tmp_path / "bare.safetensors")
    branches = {"out": (grid(3, False, 32, "f16"), "auto")}
    expected = layers(run_recipe(recipe(model.folder / "inline.mnn", branches)) / "out.mnn")
    with safe_open(run_recipe(recipe("bare.safetensors", branches, "idst")) / "out.idst", "numpy") as file:
        described = json.loads(file.metadata()["idst"])["tensors"]
        for name, exact in weights.items():
            parts = [file.get_tensor(f"{name}.{part}").tobytes() for part in ["buffer", "alpha"]]
            assert Layer(*parts, **described[name]["quan"]) == expected[name.removesuffix(".weight")]
            assert tuple(described[name]["shape"]) == exact.shape
        assert np.array_equal(file.get_tensor("bias"), model.arrays["odd.b"])


def test_minilm_loses_less_than_with_hqq(pipe, tmp_path):
    exact, theirs = (mnn_peer.minilm() / name for name in ["float.mnn", "hqq.mnn"])
    peers.run(pipe, "run", peers.ROOT / "pipelines/mnn.toml", "--set", f"model={exact}", "--out", tmp_path)
    ours = tmp_path / "model-4bit.mnn"
    assert mnn_peer.weight_error(exact, ours) < mnn_peer.weight_error(exact, theirs) < 0.09
    assert abs(ours.stat().st_size / theirs.stat().st_size - 1) < 0.01
    for sentences in [mnn_peer.SENTENCE, mnn_peer.SEQUENCES]:
        mine, peer = mnn_peer.cosines(exact, [ours, theirs], sentences)
        assert mine >= peer
