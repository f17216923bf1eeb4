"""Attributes and inputs of ONNX's operators, in graphs built node by node, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto as Type
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from tests.harness import accrual, raw_outputs, sets, summary, train, write_job

WIDTH = 6
X = np.random.default_rng(0).uniform(1, 2, (8, WIDTH)).astype("f4")


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


def constant(name, values, dtype="f4"):
    return node("Constant", "", name, value=numpy_helper.from_array(np.array(values, dtype)))


def job_of(folder, nodes, opset=20, input_type=Type.FLOAT):
    """The nodes make h of x. A linear layer follows, which starts as the identity."""
    graph = helper.make_graph(
        [*nodes, node("Gemm", "h w", "y", transB=1)],
        "graph",
        [helper.make_tensor_value_info("x", input_type, ["batch", WIDTH])],
        [helper.make_tensor_value_info("y", Type.FLOAT, ["batch", WIDTH])],
        [numpy_helper.from_array(np.eye(WIDTH, dtype="f4"), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, folder / "model.onnx")
    job = {
        "model": {"onnx": "model.onnx"},
        "data": {"shuffle": False},
        "loss": "mse",
        "training": {"slots": 1, "batch_size": len(X)},
        "optimizer": {"lr": 0},
    }
    return write_job(folder, job, X, np.zeros_like(X))


def reference(folder):
    options = onnxruntime.SessionOptions()
    # Its optimiser removes a pair of casts.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(folder / "model.onnx", options).run(None, {"x": X})[0]


def check_outputs(folder, nodes, **options):
    train(job_of(folder, nodes, **options), folder / "out", "--workers", 1)
    ours = raw_outputs(folder / "out", folder / "x.npy")
    np.testing.assert_allclose(ours, reference(folder), rtol=1e-5)


def times(*nodes):
    """x times t, which the nodes make."""
    return [*nodes, node("Cast", "t", "f", to=Type.FLOAT), node("Mul", "x f", "h")]


@pytest.mark.parametrize(
    "name", ["INT64", "INT32", "INT16", "INT8", "UINT8", "BOOL", "FLOAT16", "BFLOAT16", "DOUBLE"]
)
def test_a_cast_of_a_constant(tmp_path, name):
    # The last two lie halfway between two values of 16 bits.
    values = [2.7, -0.9 if name == "UINT8" else -2.7, 0, 0.3, 1 + 2**-11, 1 + 3 * 2**-8]
    cast = node("Cast", "c", "t", to=getattr(Type, name))
    check_outputs(tmp_path, times(constant("c", values), cast))


def test_a_cast_like_another_constant(tmp_path):
    like = [constant("one", [1], "i4"), node("Concat", "one one", "two", axis=0)]
    check_outputs(tmp_path, times(constant("c", 2.7), *like, node("CastLike", "c two", "t")))


def test_a_layer_under_autocast_keeps_its_float32_weights(tmp_path):
    weight = np.random.default_rng(1).normal(size=(WIDTH, WIDTH)).astype("f4")
    nodes = [
        constant("master", weight),
        node("Cast", "master", "narrow", to=Type.FLOAT16),
        node("Cast", "x", "half", to=Type.FLOAT16),
        node("Gemm", "half narrow", "product", transB=1),
        node("Cast", "product", "h", to=Type.FLOAT),
    ]
    train(job_of(tmp_path, nodes), tmp_path / "out", "--workers", 1)
    np.testing.assert_array_equal(load_file(tmp_path / "out/model.safetensors")["master"], weight)


def test_arithmetic_on_shapes(tmp_path):
    nodes = [
        node("Shape", "x", "shape", start=-1),
        constant("rest", [9, 8, 7, 6, 5, 4, 3], "i8"),
        node("Concat", "rest shape", "all", axis=-1),
        constant("start", [-6], "i8"),
        constant("end", [2**63 - 1], "i8"),
        node("Slice", "all start end", "tail"),
        constant("order", [-1, 0, 2, 1, -2, 3], "i8"),
        node("Gather", "tail order", "t"),
    ]
    check_outputs(tmp_path, times(*nodes))


def image(op, **attributes):
    """The operator on an image of 2 by 3."""
    return [
        constant("shape", [0, 1, 2, -1], "i8"),
        node("Reshape", "x shape", "image"),
        node(op, "image", "result", **attributes),
        node("Flatten", "result", "h"),
    ]


ATTRIBUTES = {
    "padding left out": image("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    "padding counted": image("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "automatic padding": image("MaxPool", kernel_shape=[1, 3], auto_pad="SAME_LOWER"),
    "an inner axis": image("Softmax", axis=-2),
    "approximate": [node("Gelu", "x", "h", approximate="tanh")],
    "a constant first": [constant("c", 3), node("Sub", "c x", "h")],
}


@pytest.mark.parametrize("case", ATTRIBUTES)
def test_attributes(tmp_path, case):
    check_outputs(tmp_path, ATTRIBUTES[case])


@pytest.mark.parametrize("mode", [None, False, True])
def test_dropout_obeys_its_training_mode(tmp_path, mode):
    nodes = [constant("ratio", 0.5), constant("mode", bool(mode), "?")]
    nodes.append(node("Dropout", "x ratio" if mode is None else "x ratio mode", "h"))
    loss = train(job_of(tmp_path, nodes), tmp_path / "out", "--workers", 1)["train_loss"]
    drops = not np.array_equal(reference(tmp_path), X)
    assert drops == bool(mode)
    assert (loss != pytest.approx(np.square(X).mean())) == drops


def test_dropout_without_a_mode_of_its_own_drops(tmp_path):
    """Old opsets leave the mode to the runtime, and an export of Accrual's is for inference."""
    job = job_of(tmp_path, [node("Dropout", "x", "h", ratio=0.5)], opset=11)
    loss = train(job, tmp_path / "old", "--workers", 1)["train_loss"]
    assert loss != pytest.approx(np.square(X).mean())
    accrual("export", tmp_path / "old", tmp_path / "own.onnx")
    train(job, tmp_path / "own", "--workers", 1, *sets("model.onnx=own.onnx"))
    assert summary(tmp_path / "own")["train_loss"] == loss


REFUSED = {
    "which its new type cannot hold": (
        times(constant("c", 300, "i8"), node("Cast", "c", "t", to=Type.UINT8)),
        Type.FLOAT,
    ),
    "the size of the batch": (times(node("Shape", "x", "t", end=1)), Type.FLOAT),
    "Div: works only on floating-point values": (
        [constant("c", 2, "i8"), node("Div", "x c", "q"), node("Cast", "q", "h", to=Type.FLOAT)],
        Type.INT64,
    ),
    "Sub: works only on floating-point values": (
        [constant("c", 9, "u1"), node("Sub", "x c", "d"), node("Cast", "d", "h", to=Type.FLOAT)],
        Type.UINT8,
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_float32_layers_would_get_wrong_is_refused(tmp_path, words):
    nodes, input_type = REFUSED[words]
    assert words in accrual("check", job_of(tmp_path, nodes, input_type=input_type), code=2).stderr
