"""Models, shapes and values as people supply them."""

import os
import time

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from migraphx_samples import linear, write

from lanewise_migraphx import InputError
from lanewise_migraphx.model import feeds, graph, shapes
from lanewise_migraphx.model.description import Input
from lanewise_migraphx.model.identity import identify

IMAGE = [Input("image", "float32", ["batch", 3, None, None], None)]
TEXT = [Input(name, "int64", ["batch", "length"], None) for name in ("ids", "mask")]


@pytest.mark.parametrize(
    "typed",
    [
        *("1x3x8x8", "1,3,8,8", "1X3X8X8", " 1 x 3 x 8 x 8 ", "[1, 3, 8, 8]", "(1,3,8,8,)"),
        *("1 3 8 8", "1\N{MULTIPLICATION SIGN}3x8x8", (1, 3, 8, 8), np.array([1, 3, 8, 8])),
    ],
)
def test_every_spelling_of_a_shape_is_that_shape(typed):
    assert shapes.resolve({"image": typed}, IMAGE) == [{"image": (1, 3, 8, 8)}]
    assert shapes.resolve(typed, IMAGE) == [{"image": (1, 3, 8, 8)}]


@given(st.text("0123456789x,[]() -.\N{SUPERSCRIPT TWO}", max_size=12))
@settings(derandomize=True, deadline=None)
def test_any_text_is_a_shape_that_reads_back_or_a_clear_error(text):
    try:
        shape = shapes.parse(text)
    except InputError:
        return
    assert all(size >= 0 for size in shape)
    assert shapes.parse(shapes.spell(shape)) == shape


@pytest.mark.parametrize(
    "request_",
    [
        {"batch": "1,8", "length": 16},
        {"batch": [1, 8], "length": "16"},
        {"ids": ["1x16", "8x16"]},
        {"ids": [(1, 16), (8, 16), (1, 16)]},
        [{"ids": "1x16"}, {"mask": "8x16"}],
    ],
)
def test_several_shapes_and_named_dimensions(request_):
    assert shapes.resolve(request_, TEXT) == [{"ids": (n, 16), "mask": (n, 16)} for n in (1, 8)]


@pytest.mark.parametrize(
    ("request_", "inputs", "message"),
    [
        (None, IMAGE, r"'image' has the shape \[batch, 3, \?, \?\].*not pinned.*image=1x3x1x1"),
        ({"batch": 2}, IMAGE, r"\[2, 3, \?, \?\].*not pinned"),
        (None, [Input("x", "float32", None, None)], "no declared shape"),
        ({"img": "1x3x8x8"}, IMAGE, "no input 'img'.*'image'.*'batch'"),
        ("1x4x8x8", IMAGE, "1x4x8x8 does not fit"),
        ("1x3x8", IMAGE, "1x3x8 does not fit"),
        *((bad, IMAGE, "is not a shape") for bad in ("-1x3x8x8", "Nx3", "", [1.5])),
        ("1x" * 40 + "1", IMAGE, "at most 32 dimensions"),
        ("1x3x99999x99999", IMAGE, "limit of 16 GiB"),
        ("1x8", TEXT, "which input"),
        ({"batch": "1x8"}, TEXT, "is a dimension"),
        ({"batch": 2, "ids": "1x8"}, TEXT, "'batch' is 2, but 1 in 'ids'"),
        ({"batch": "1,2", "length": "1,2,3"}, TEXT, "2 for 'batch', 3 for 'length'"),
        ({"batch": list(range(1, 66)), "length": 1}, TEXT, "at most 64 shapes"),
    ],
)
def test_bad_shapes_are_explained(request_, inputs, message):
    with pytest.raises(InputError, match=message):
        shapes.resolve(request_, inputs)


def test_given_values_imply_shapes_and_take_the_models_types(tmp_path):
    np.savez_compressed(tmp_path / "named.npz", image=np.full((2, 3, 4, 4), 0.5))
    np.savez(tmp_path / "unnamed.npz", np.ones((1, 3, 4, 4), ">f4"))
    pairs = feeds.pair(None, [tmp_path / "named.npz", str(tmp_path / "unnamed.npz")], IMAGE)
    assert [pinned["image"][0] for pinned, _ in pairs] == [2, 1]
    assert [values["image"].dtype for _, values in pairs] == [np.dtype("float32")] * 2
    assert pairs[0][1]["image"].flat[0] == 0.5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ids": [[1]]}, "lack 'mask'"),
        ({"ids": [[1]], "mask": [[1]], "label": 1}, "no input 'label'"),
        ({"ids": [[1.5]], "mask": [[1]]}, "cannot hold"),
        ({"ids": [["a"]], "mask": [[1]]}, "takes int64"),
        ({"ids": [[1], [1, 2]], "mask": [[1]]}, "not an array"),
        ({"ids": [[1, 2]], "mask": [[1, 1]]}, "have the shapes ids,mask=1x2, not ids,mask=1x1"),
        (np.ones(3), "dict or an .npz"),
        ("absent.npz", "No such file"),
        (__file__, "numpy.savez"),
    ],
)
def test_bad_values_are_explained(values, message):
    with pytest.raises(InputError, match=message):
        feeds.pair({"ids": "1x1"}, values, TEXT)


def test_pickled_inputs_are_not_loaded(tmp_path):
    np.savez(tmp_path / "objects.npz", image=np.array([{}], object))
    with pytest.raises(InputError, match="cannot read the inputs"):
        feeds.load(tmp_path / "objects.npz", IMAGE)


def test_seeded_indices_cover_their_table_and_stay_inside_it(tmp_path):
    text = """g (int32[500] ids, int64[500] attention_mask) => (float[500,2] y) {
        wide = Cast<to=7>(ids)
        y = Gather(table, wide)
    }"""
    model = identify(write(tmp_path / "m.onnx", text, table=np.ones((7, 2), np.float32)))
    (pinned,) = shapes.resolve(None, model.inputs)
    first, again = (next(feeds.seeded(model.inputs, pinned, seed=3)) for _ in range(2))
    assert set(first["ids"]) == set(range(7))
    assert first["attention_mask"].all()
    assert feeds.fingerprint(first) == feeds.fingerprint(again)


def test_a_model_cut_at_any_byte_is_refused(model):
    content = model.read_bytes()
    for length in range(len(content)):
        model.write_bytes(content[:length])
        with pytest.raises(InputError, match="not an ONNX model, or is truncated"):
            identify(model)


def test_things_that_are_not_models_are_explained(tmp_path):
    (tmp_path / "lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(2**31)
    write(tmp_path / "list.onnx", "g (seq(float[1]) x) => (int64 n) { n = SequenceLength(x) }")
    for path, message in [
        (tmp_path / "absent.onnx", "No such file"),
        (tmp_path, "not a file"),
        (__file__, "not an ONNX model"),
        (tmp_path / "lfs.onnx", "git lfs pull"),
        (tmp_path / "huge.onnx", "less than 2 GiB"),
        (tmp_path / "list.onnx", "'x' is not a tensor"),
        (b"\x08\x08", "path of an ONNX file"),
    ]:
        with pytest.raises(InputError, match=message):
            identify(path)


@pytest.fixture
def external(tmp_path):
    return linear(tmp_path / "model" / "m.onnx", external=True)


def test_missing_or_short_external_data_is_explained(external):
    external.with_suffix(".data").write_bytes(b"short")
    with pytest.raises(InputError, match=r"'m\.data' is truncated"):
        identify(external)
    external.with_suffix(".data").unlink()
    with pytest.raises(InputError, match=r"'m\.data' is missing"):
        identify(external)


@pytest.mark.parametrize("location", ["../outside.data", "{folder}/outside.data", "link.data"])
def test_external_data_may_not_leave_the_folder(external, tmp_path, location):
    external.with_suffix(".data").rename(tmp_path / "outside.data")
    external.with_name("link.data").symlink_to(tmp_path / "outside.data")
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        identify(external)


def test_a_hub_cache_of_links_is_the_same_model(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in external.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert identify(snapshot / external.name).digest == identify(external).digest


@pytest.mark.parametrize("suffix", [".onnx", ".data"])
def test_a_remembered_model_is_read_again_even_if_size_and_date_are_kept(
    tmp_path, monkeypatch, suffix
):
    path = linear(tmp_path / "m.onnx", external=suffix == ".data")
    (notes := tmp_path / "notes").mkdir()
    time.sleep(0.06 if path.stat().st_ctime_ns % 10**9 else 2.1)
    before = identify(path, notes)
    with monkeypatch.context() as patch:
        patch.delattr(graph, "examine")
        assert identify(path, notes) == before

    file = path.with_suffix(suffix)
    dates = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_bytes(file.read_bytes().replace(np.float32(2).tobytes(), np.float32(3).tobytes()))
    os.utime(file, ns=dates)
    assert identify(path, notes).digest != before.digest
    with pytest.raises(InputError, match="changed while it was being read"):
        graph.write_pinned(before, {"x": (1, 4)}, tmp_path / "pinned.onnx")
    assert not (tmp_path / "pinned.onnx").exists()
