"""Frozen graphs: choosing tensors, constants, the text format, and graphs that are wrong."""

import numpy as np
import pytest
from google.protobuf import text_format

import repertory as rp
from repertory import errors
from repertory.formats.tf.schema import messages
from repertory.graph.op import OPS
from tests.models.cases import FIXTURES
from tests.models.files import FLOAT, STRING, allocating_little, const, load_nodes, node

FROZEN = FIXTURES / "frozen" / "model.pbtxt"
X = node("x", "Placeholder", dtype=FLOAT)


def test_inputs_and_outputs_are_guessed():
    graph = rp.load_graph_def(FROZEN)
    assert list(graph.inputs) == ["x:0"]
    assert graph([[1, 2, 3]])["label:0"].tolist() in ([b"left"], [b"right"])


def test_an_inner_tensor_can_be_fed_under_another_name():
    graph = rp.load_graph_def(FROZEN, inputs={"h": "hidden"}, outputs={"p": "p:0", "h": "hidden:0"})
    outputs = graph(h=[[0, 0]])
    assert (outputs["p"].tolist(), outputs["h"].tolist()) == ([[0.5, 0.5]], [[0, 0]])


def test_only_what_the_outputs_reach_has_to_be_supported():
    assert rp.load_graph_def(FROZEN, "x:0", "p:0").unsupported_ops == ()
    assert rp.load_graph_def(FROZEN, ["x:0", "training:0"], "p:0").unsupported_ops == ("PyFunc",)


@pytest.mark.parametrize(
    ("options", "kind", "reason"),
    [
        ({"outputs": "lable:0"}, errors.NotFoundError, "Did you mean 'label'"),
        ({"outputs": "p:1"}, errors.NotFoundError, "no output 1"),
        ({"outputs": []}, errors.InvalidArgumentError, "at least one"),
        ({"outputs": [3]}, errors.InvalidArgumentError, "is a str"),
        ({"outputs": 3}, errors.InvalidArgumentError, "is a str"),
        ({"inputs": ["x", "x:0"]}, errors.InvalidArgumentError, "twice"),
        ({"inputs": []}, errors.InvalidArgumentError, "need the placeholders 'x'"),
    ],
)
def test_wrong_tensor_names(options, kind, reason):
    with pytest.raises(kind, match=reason):
        rp.load_graph_def(FROZEN, **options)


def test_the_binary_and_the_text_form_agree_however_it_was_saved(tmp_path):
    text = FROZEN.read_text()
    message = text_format.Parse(text, messages().GraphDef(), allow_unknown_field=True)
    forms = {
        "binary.pb": message.SerializeToString(),
        "windows.PBTXT": f"# ünï\n{text}".replace("\n", "\r\n").encode("utf-8-sig"),
    }
    expected = rp.load_graph_def(FROZEN, outputs="p")([[1, 2, 3]])
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        np.testing.assert_equal(
            rp.load_graph_def(tmp_path / name, outputs="p")([[1, 2, 3]]), expected
        )
    (tmp_path / "text.pb").write_text(text)
    with pytest.raises(errors.DataLossError, match=r"ends in \.pbtxt"):
        rp.load_graph_def(tmp_path / "text.pb")


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("DT_FLOAT", "", np.float32([0, 0, 0])),
        ("DT_FLOAT", "float_val: [1, -inf]", np.float32([1, -np.inf, -np.inf])),
        ("DT_HALF", "half_val: 48128", np.float16([-1, -1, -1])),
        ("DT_BFLOAT16", "half_val: [16256, 49152]", np.float32([1, -2, -2])),
        ("DT_INT8", "int_val: -3", np.int8([-3, -3, -3])),
        ("DT_QUINT8", "int_val: 200", np.uint8([200, 200, 200])),
        ("DT_UINT64", f"uint64_val: [1, {2**64 - 1}]", np.uint64([1, 2**64 - 1, 2**64 - 1])),
        ("DT_COMPLEX64", "scomplex_val: [1, 2]", np.complex64([1 + 2j] * 3)),
        ("DT_BOOL", r'tensor_content: "\000\001\002"', np.array([False, True, True])),
        ("DT_STRING", r'string_val: ["a\000", ""]', np.array([b"a\0", b"", b""], object)),
    ],
)
def test_constants(tmp_path, dtype, values, expected):
    result = load_nodes(tmp_path, const("c", dtype, values, 3), outputs="c")()["c"]
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("values", "shape", "kind"),
    [
        ("float_val: 1", (2**20, 2**20), errors.ResourceExhaustedError),
        ("float_val: 1", (2**40, 2**40), errors.DataLossError),
        ("float_val: 1", (-1,), errors.DataLossError),
        ('tensor_content: "abcd"', (2**28,), errors.DataLossError),
    ],
)
def test_a_constants_claimed_size_is_checked_before_allocating(tmp_path, values, shape, kind):
    with allocating_little(), pytest.raises(kind, match="shape"):
        load_nodes(tmp_path, const("c", "DT_FLOAT", values, *shape), outputs="c")


@pytest.mark.parametrize(
    ("nodes", "kind", "reason"),
    [
        ([X, node("y", "Add", "x", "y", T=FLOAT)], errors.InvalidArgumentError, "on itself"),
        ([node("y", "Neg", "absent", T=FLOAT)], errors.InvalidArgumentError, "'absent'"),
        ([X, X], errors.InvalidArgumentError, "same name"),
        ([node("y", "VariableV2", dtype=FLOAT)], errors.FailedPreconditionError, "not frozen"),
        ([X, node("y", "Neg", "x:3", T=FLOAT)], errors.InvalidArgumentError, "x"),
        ([X, node("y", "Add", "x", T=FLOAT)], errors.InvalidArgumentError, r"node 'y' \(Add\)"),
        ([X, node("y", "Neg", "x")], errors.InvalidArgumentError, "'y'.*T"),
        ([X, node("y", "Split", "x", "x", T=FLOAT, num_split=f"i: {2**40}")], errors.Error, "'y'"),
        (
            [
                X,
                node("e", "Enter", "x", T=FLOAT, frame_name='s: "f"'),
                node("y", "Add", "x", "e", T=FLOAT),
            ],
            errors.InvalidArgumentError,
            "'y' has inputs from different frames",
        ),
        (["node { name: "], errors.DataLossError, "truncated"),
        (["item { id: 1 name: 'cat' }"], errors.DataLossError, "not a GraphDef"),
    ],
)
def test_wrong_graphs(tmp_path, nodes, kind, reason):
    with pytest.raises(kind, match=reason):
        load_nodes(tmp_path, *nodes, outputs="y")(1.0)


def test_no_op_that_runs_python_or_leaves_the_device_can_be_named(tmp_path):
    ours = [
        name for name, op in list(OPS.items()) if op.kind.blocking and "Print" not in name
    ]  # Those are dropped.
    assert ours
    for name in [*ours, "RemoteCall", "_Send", "_CustomGradient", "EagerPyFunc", "SaveV2"]:
        graph = load_nodes(tmp_path, X, node("y", name, "x", T=FLOAT), outputs="y")
        assert [op.split()[0] for op in graph.unsupported_ops] == [name]


def test_no_file_is_read_at_run_time(tmp_path):
    path = node("path", "Placeholder", dtype=STRING)
    with pytest.raises(errors.UnimplementedError, match="ReadFile"):
        load_nodes(tmp_path, path, node("y", "ReadFile", "path"))(str(tmp_path / "graph.pbtxt"))


def test_names_stay_text_in_generated_code(tmp_path):
    name = r"y\"\n'''); raise SystemExit #{x}"
    graph = load_nodes(tmp_path, X, node(name, "Neg", "x", T=FLOAT))
    with rp.open_blocking_runtime() as runtime:
        assert list(runtime.run(graph, 2).values()) == [-2]


@pytest.mark.parametrize(
    ("versions", "shape"),
    [("", None), ("versions { producer: 21 }", None), ("versions { producer: 22 }", ())],
)
def test_an_empty_shape_was_once_an_unknown_one(tmp_path, versions, shape):
    x = node("x", "Placeholder", dtype=FLOAT, shape="shape {}")
    graph = load_nodes(tmp_path, x, node("y", "Neg", "x", T=FLOAT), versions)
    assert graph.inputs["x:0"].shape == shape


def test_matrix_ops_under_their_first_names(tmp_path):
    diagonal = node("d", "BatchMatrixDiag", "x", T=FLOAT)
    graph = load_nodes(tmp_path, X, diagonal, node("y", "BatchMatrixDeterminant", "d", T=FLOAT))
    np.testing.assert_allclose(graph([[1, 2], [3, 4]])["y:0"], [2, 12], 1e-6)


def test_a_gradient_through_an_output_whose_rank_only_the_file_knows(tmp_path):
    nodes = [
        X,
        node("mask", "Placeholder", dtype="type: DT_BOOL"),
        node("where", "Where", "mask"),
        node("sizes", "Squeeze", "where", T="type: DT_INT64"),
        node(
            "y",
            "Reshape",
            "x",
            "sizes",
            T=FLOAT,
            Tshape="type: DT_INT64",
            _output_shapes="list { shape { dim { size: -1 } dim { size: -1 } } }",
        ),
    ]
    graph = load_nodes(tmp_path, *nodes, inputs={"x": "x", "mask": "mask"}, outputs="y")
    slope = rp.grad(lambda x, mask: (graph(x=x, mask=mask)["y"] ** 2).sum(axis=1).sum())
    with rp.open_blocking_runtime() as runtime:
        assert runtime.run(slope, np.float32([3, 4]), np.bool_([0, 1, 1])).tolist() == [6, 8]


def lookup_nodes(*waits):
    return [
        node("x", "Placeholder", dtype=STRING),
        node("table", "HashTableV2", key_dtype=STRING, value_dtype="type: DT_INT64"),
        const("default", "DT_INT64", "int64_val: -1"),
        node(
            "y",
            "LookupTableFindV2",
            "table",
            "x",
            "default",
            *waits,
            Tin=STRING,
            Tout="type: DT_INT64",
        ),
    ]


@pytest.mark.parametrize("waits", [[], ["^fill"]])
def test_a_table_is_filled_from_its_file_whether_or_not_a_call_waits(tmp_path, waits):
    (tmp_path / "words.txt").write_text("a\nb\n")
    columns = {"key_index": "i: -2", "value_index": "i: -1"}
    graph = load_nodes(
        tmp_path,
        *lookup_nodes(*waits),
        const("path", "DT_STRING", 'string_val: "words.txt"'),
        node("fill", "InitializeTableFromTextFileV2", "table", "path", **columns),
    )
    assert graph(["b", "z"])["y:0"].tolist() == [1, -1]


def test_a_table_that_lost_its_initializer_gives_no_answers(tmp_path):
    graph = load_nodes(tmp_path, *lookup_nodes())
    with rp.open_blocking_runtime() as runtime, pytest.raises(errors.FailedPreconditionError):
        runtime.run(graph, ["a"])


def test_a_long_chain_needs_no_recursion(tmp_path):
    chain = [node(f"n{i + 1}", "Neg", f"n{i}", T=FLOAT) for i in reversed(range(1501))]
    graph = load_nodes(tmp_path, *chain, node("n0", "Placeholder", dtype=FLOAT))
    assert graph(2.0) == {"n1501:0": -2}


def large_constants():
    rng = np.random.default_rng(0)
    values = {"w": rng.random((300, 301), np.float32), "mask": rng.random(300_000) < 0.5}
    values |= {f"small{n}": rng.random(30_000, np.float32) for n in range(6)}
    graph = messages().GraphDef()
    for name, array in values.items():
        tensor = {"dtype": "DT_BOOL" if name == "mask" else "DT_FLOAT"}
        tensor["tensor_shape"] = {"dim": [{"size": size} for size in array.shape]}
        attrs = [{"key": "dtype", "value": {"type": tensor["dtype"]}}]
        attrs += [
            {"key": "value", "value": {"tensor": {**tensor, "tensor_content": array.tobytes()}}}
        ]
        graph.node.add(name=name, op="Const", attr=attrs)
    return values, graph.SerializeToString()


def test_a_file_that_is_parsed_in_steps(tmp_path):
    values, data = large_constants()
    unknown_field = b"\x7d\1\2\3\4"
    for content in (data, unknown_field + data):
        (file := tmp_path / "large.pb").write_bytes(content)
        np.testing.assert_equal(rp.load_graph_def(file, outputs=list(values))(), values)
    for end in (300_000, 400_000, len(data) - 1):
        file.write_bytes(data[:end])
        with pytest.raises(errors.DataLossError, match="truncated"):
            rp.load_graph_def(file, outputs="w")
