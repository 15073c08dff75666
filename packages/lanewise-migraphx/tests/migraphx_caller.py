"""A user's program, run under the real ROCm libraries: one call, with its result as JSON."""

import ctypes
import dataclasses
import json
import os
import sys
import warnings

import numpy as np
import onnxruntime

import lanewise_migraphx
from lanewise_migraphx.cli import doctor


def run(session, shape=None):
    feed = session.get_inputs()[0]
    output = session.run(None, {feed.name: np.ones(shape or feed.shape, np.float32)})[0]
    return {"first": float(output.flat[0]), "shape": list(output.shape)}


def session(*arguments, other_shape=None, inline_limit=None, **options):
    if inline_limit is not None:
        from lanewise_migraphx.model import graph

        graph.INLINE_LIMIT = inline_limit
    opened = lanewise_migraphx.session(*arguments, **options)
    found = run(opened) | dataclasses.asdict(opened.lanewise)
    if other_shape:
        try:
            run(opened, other_shape)
        except Exception as error:
            found["refusal"] = str(error)
    return found


def widths(model):
    opened = lanewise_migraphx.session(model)
    given = [{"x": np.ones((1, 4, 16), np.float32), "n": np.array([n])} for n in (3, 5, 8)]
    return {"widths": [opened.run(None, values)[0].shape[2] for values in given]}


def after_loading(library, *arguments, **options):
    """As after importing a PyTorch that bundles ``library``."""
    ctypes.CDLL(library)
    return session(*arguments, **options)


def tune(*arguments, **options):
    return lanewise_migraphx.tune(*arguments, progress=False, measure=0.02, **options).to_dict()


def plain(model, **options):
    """ONNX Runtime without this package."""
    opened = onnxruntime.InferenceSession(model, providers=[("MIGraphXExecutionProvider", options)])
    return run(opened) | {"providers": opened.get_providers()}


def diagnose(provider="migraphx"):
    return doctor.diagnose(provider, None)


if __name__ == "__main__":
    name, arguments, options = json.loads(sys.argv[1])
    before = dict(os.environ)
    with warnings.catch_warnings(record=True) as caught:
        try:
            result = globals()[name](*arguments, **options)
        except lanewise_migraphx.Error as error:
            result = {"error": str(error)}
    assert dict(os.environ) == before
    print("\n" + json.dumps(result | {"warnings": [str(w.message) for w in caught]}, default=str))
