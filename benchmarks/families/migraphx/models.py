"""The models of the migraphx family. All but MiniLM are built here, with seeded weights."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper, parser

from benchmarks.harness import Skip

Feeds = dict[str, NDArray[Any]]


class _Builder:
    """Collects a graph in ONNX's text syntax, whose input is ``x``."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.lines: list[str] = []
        self.tensors: list[onnx.TensorProto] = []

    def constant(self, array: NDArray[Any]) -> str:
        self.tensors.append(numpy_helper.from_array(array, f"w{len(self.tensors)}"))
        return str(self.tensors[-1].name)

    def weight(self, *shape: int, fan_in: int) -> str:
        return self.constant((self.random.normal(size=shape) / fan_in**0.5).astype(np.float32))

    def node(self, operator: str, *inputs: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def save(self, path: Path, shape: tuple[int, ...], rank: int) -> Feeds:
        dims, result = ",".join(map(str, shape)), f"v{len(self.lines) - 1}"
        signature = f"g (float[{dims}] x) => (float[{','.join('?' * rank)}] {result})"
        header = '<ir_version: 8, opset_import: ["" : 17]>'
        model = parser.parse_model(f"{header} {signature} {{ {' '.join(self.lines)} }}")
        model.graph.initializer.extend(self.tensors)
        onnx.save(model, path)
        return {"x": self.random.normal(size=shape).astype(np.float32)}


def _convnet(g: _Builder, path: Path) -> Feeds:
    def convolve(x: str, inputs: int, outputs: int, stride: int = 1) -> str:
        weight = g.weight(outputs, inputs, 3, 3, fan_in=9 * inputs)
        return g.node(f"Conv<pads=[1,1,1,1], strides=[{stride},{stride}]>", x, weight)

    x, channels = "x", 3
    for wider in (32, 64, 128, 256):
        x, channels = g.node("Relu", convolve(x, channels, wider, stride=2)), wider
        inner = g.node("Relu", convolve(x, channels, channels))
        x = g.node("Relu", g.node("Add", x, convolve(inner, channels, channels)))
    pooled = g.node("Flatten", g.node("GlobalAveragePool", x))
    g.node("MatMul", pooled, g.weight(channels, 1000, fan_in=channels))
    return g.save(path, (1, 3, 128, 128), rank=2)


def _encoder(g: _Builder, path: Path) -> Feeds:
    width, x = 256, "x"

    def dense(x: str, inputs: int = width, outputs: int = width) -> str:
        return g.node("MatMul", x, g.weight(inputs, outputs, fan_in=inputs))

    def add_and_norm(x: str, change: str) -> str:
        scale = g.constant(np.ones(width, np.float32))
        return g.node("LayerNormalization", g.node("Add", x, change), scale)

    for _ in range(4):
        scores = g.node("MatMul", dense(x), g.node("Transpose<perm=[0,2,1]>", dense(x)))
        scaled = g.node("Mul", scores, g.constant(np.array(width**-0.5, np.float32)))
        x = add_and_norm(x, dense(g.node("MatMul", g.node("Softmax", scaled), dense(x))))
        hidden = g.node("Relu", dense(x, outputs=4 * width))
        x = add_and_norm(x, dense(hidden, inputs=4 * width))
    return g.save(path, (1, 64, width), rank=3)


def _tiny(g: _Builder, path: Path) -> Feeds:
    g.node("MatMul", "x", g.weight(64, 64, fan_in=64))
    return g.save(path, (64, 64), rank=2)


def _minilm() -> tuple[Path, Feeds]:
    try:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except (ImportError, OSError) as error:
        raise Skip(f"needs huggingface_hub and a download ({type(error).__name__})") from None
    ids = np.random.default_rng(0).integers(0, 30_000, (1, 128))
    return path, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def build(name: str, folder: Path) -> tuple[Path, Feeds]:
    if name == "minilm":
        return _minilm()
    path = folder / f"{name}.onnx"
    return path, {"convnet": _convnet, "encoder": _encoder, "tiny": _tiny}[name](_Builder(), path)
