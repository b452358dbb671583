"""Calls real MNN, in its own environment and process: a bad model can kill it. See `mnn_peer.call`.

The `mnnconvert` command and `MNN.tools.mnnconvert` install telemetry, so this uses the native `_tools` module.
"""

import json
import sys
from typing import Any


def convert(source: str, target: str, flags: list[str]) -> None:
    import _tools

    kind = "ONNX" if source.endswith(".onnx") else "MNN"
    _tools.mnnconvert(["mnnconvert", "-f", kind, "--modelFile", source, "--MNNModel", target, "--bizCode", "pipe",
                       *flags])


def run(model: str, inputs: str, outputs: list[str], low_memory: bool, target: str) -> None:
    """Feeds the arrays of one .npz file to the model, and saves the outputs in another."""
    import MNN
    import numpy as np

    arrays = dict(np.load(inputs))
    settings = {"backend": 0, "numThread": 1, "precision": "high", "memory": 2 if low_memory else 0}
    runtime = MNN.nn.create_runtime_manager((settings,))
    net = MNN.nn.load_module_from_file(model, list(arrays), outputs, runtime_manager=runtime)
    kinds = {"f": MNN.expr.float, "i": MNN.expr.int}
    results = net.forward([MNN.expr.const(a, list(a.shape), MNN.expr.NCHW, kinds[a.dtype.kind])
                           for a in arrays.values()])
    plain = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]
    np.savez(target, **{name: np.array(result.read()) for name, result in zip(outputs, plain, strict=True)})


def build(arrays: str, layers: list[dict[str, Any]], target: str) -> None:
    """An ONNX model of unconnected layers. Layer N has the input `N.x`, and the arrays `N.w` and `N.b`."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper, save

    data = np.load(arrays)
    names = [layer["name"] for layer in layers]
    nodes = [helper.make_node(layer["op"], [f"{name}.{part}" for part in "xwb"], [name], name, **layer["attributes"])
             for name, layer in zip(names, layers, strict=True)]
    inputs = [helper.make_tensor_value_info(f"{name}.x", TensorProto.FLOAT, data[f"{name}.x"].shape) for name in names]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    weights = [numpy_helper.from_array(data[name], name) for name in data if not name.endswith(".x")]
    graph = helper.make_graph(nodes, "layers", inputs, outputs, weights)
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), target)


if __name__ == "__main__":
    functions: dict[str, Any] = {"convert": convert, "run": run, "build": build}
    with open(sys.argv[1]) as calls:
        for function, *arguments in json.load(calls):
            functions[function](*arguments)
