"""Values, order, sessions, variables, ops and graphs, as docs/protocol.md describes them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensord
from tests.support.graphs import counter, linear, node, port, trips
from tests.support.variables import get
from tests.support.waiting import eventually
from tests.support.wire import code_of, from_wire, request, to_wire

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["bool", "float16", "bfloat16", "float32", "float64"]
ONES = np.ones(2, "float32")


def names(client, **arguments):
    return [variable["name"] for variable in client.call("var.list", **arguments)["variables"]]


def round_trip(peer, value):
    peer.call("var.put", name="x", value=value)
    return peer.call("var.get", name="x")["value"]


def test_hello_describes_the_server(client):
    hello = client.call("server.hello")
    assert (hello["protocol"], hello["version"]) == (1, tensord.__version__)
    assert "cpu" in hello["devices"]
    assert hello["limits"]["message_bytes"] == 4 << 30


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_of_any_dtype_and_size_comes_back_as_it_went(peer, dtype):
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    for shape in [(), (0, 3), (2, 3), (65535,), (65536,), (3, 100_001)]:
        value = (np.arange(np.prod(shape, dtype=int)) % 101).astype(kind).reshape(shape)
        assert round_trip(peer, value) == to_wire(value) | {"shape": list(shape)}
    as_list = {"dtype": dtype, "shape": [3], "data": [1, 0, 1]}
    assert round_trip(peer, as_list)["data"] == np.array([1, 0, 1], kind).tobytes()


@pytest.mark.parametrize("size", [3, 100_000])
def test_any_byte_but_zero_is_true(peer, size):
    value = {"dtype": "bool", "shape": [size], "data": b"\x07" * size}
    assert round_trip(peer, value)["data"] == b"\x01" * size


@pytest.mark.parametrize(
    "value",
    [
        to_wire(np.eye(2)) | {"shape": [2, 2], "rows": [3, 3], "height": 4},
        to_wire(np.arange(5)) | {"shape": [5], "lod": [[0, 2, 3], [0, 2, 2, 5]]},
        {"items": [to_wire(np.arange(n)) | {"shape": [n]} for n in (0, 2, 9000, *range(20))]},
        {"items": []},
        {"items": [], "dtype": "int8"},
    ],
    ids=["row-sparse", "ragged", "array", "empty array", "typed empty array"],
)
def test_a_value_of_any_kind_comes_back_as_it_went(peer, value):
    assert round_trip(peer, value) == value


def test_nil_stands_for_an_empty_list_or_no_data(peer):
    assert round_trip(peer, {"dtype": "int8", "shape": [0], "data": None})["data"] == b""
    assert round_trip(peer, {"dtype": "int8", "shape": None, "data": [4]})["shape"] == []
    assert round_trip(peer, {"items": None}) == {"items": []}


@pytest.mark.parametrize("data", [[-(2**63), 2**63 - 1], [0, 2**64 - 1]])
def test_a_list_keeps_all_64_bits(peer, data):
    value = {"dtype": "int64" if data[0] else "uint64", "shape": [2], "data": data}
    assert from_wire(round_trip(peer, value)).tolist() == data


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"dtype": "complex64"}, "invalid_type", "float32"),
        ({"dtype": None}, "invalid_argument", "needs dtype"),
        ({"shape": [-2]}, "invalid_argument", "-2"),
        ({"shape": [2**40, 2**40]}, "invalid_argument", "elements"),
        ({"shape": [1] * 99}, "invalid_argument|unsupported|resource_exhausted", "12"),
        ({"shape": [2.5]}, "invalid_type", "shape"),
        ({"data": b"abc"}, "invalid_argument", "3"),
        ({"data": [1]}, "invalid_argument", "2 numbers"),
        ({"data": [[1], [2]]}, "invalid_type", "data"),
        ({"data": [1, 2.5]}, "invalid_type", "integer"),
        ({"data": [1, 128]}, "invalid_argument", "128 does not fit into int8"),
        ({"dtype": "uint64", "data": [1, -1]}, "invalid_argument", "-1 does not fit"),
        ({"dtype": "int64", "data": [1, 2**63]}, "invalid_argument", f"{2**63} does not fit"),
        ({"dtype": "bool", "data": [1, 2]}, "invalid_argument", "2 does not fit"),
        ({"rows": [0, 1]}, "invalid_argument", "height"),
        ({"rows": [0, 4], "height": 4}, "invalid_argument", "4"),
        ({"lod": [[0, 3]]}, "invalid_argument", "3"),
        ({"lod": [[0, 2]], "rows": [0, 1], "height": 2}, "invalid_argument", "both"),
        ({"strides": [1]}, "invalid_argument", "strides"),
    ],
)
def test_a_bad_value_is_refused_and_leaves_the_old_one(peer, change, code, words):
    peer.call("var.put", name="x", value=ONES)
    value = {"dtype": "int8", "shape": [2], "data": [1, 2]} | change
    error = peer.error("var.put", name="x", value=value)
    assert code_of(error) in code.split("|")
    assert words in error
    assert from_wire(peer.call("var.get", name="x")["value"]).tolist() == [1, 1]


@pytest.mark.threaded
def test_a_pipeline_runs_and_is_answered_in_order_wherever_each_request_runs(peer):
    peer.call("graph.load", name="double", graph=linear([[2]]))
    peer.call("var.put", name="x", value=np.zeros((1, 1), "float32"))
    steps = [
        {"method": "op.run", "op": "Add", "inputs": ["x", np.ones(1, "f")], "outputs": ["x"]},
        {"method": "graph.run", "graph": "double", "feeds": {"x": "x"}, "store": {"y": "x"}},
    ] * 10
    for i, step in enumerate(steps):
        peer.send(request(i, step["method"], **{k: v for k, v in step.items() if k != "method"}))
    assert peer.outcomes(20) == [(i, None) for i in range(20)]
    assert from_wire(peer.call("var.get", name="x")["value"]) == 2**11 - 2


def test_a_chain_stops_at_its_first_error_and_an_unchained_request_starts_anew(peer):
    peer.send(
        request(1, "var.get", name="missing"),
        request(2, "server.ping"),
        request(3, "var.put", name="a", value=ONES, chain=True),
        request(4, "var.put", name="b", value=ONES, chain=True),
        request(5, "var.put", name="c", value=ONES),
        request(6, "var.put", name="d", value=ONES, chain=True),
    )
    errors = {reply[1]: reply[2] for reply in (peer.receive() for _ in range(6))}
    assert errors[3] == errors[4] == f"failed_precondition: an earlier request failed: {errors[1]}"
    assert names(peer) == ["c", "d"]


def test_connections_share_an_opened_session(server, client):
    session = client.open_session()
    client.call("var.put", name="x", value=ONES)
    other = server.connect(session=session)
    client.call("session.close")
    assert (names(client), names(other)) == ([], ["x"])
    other.call("session.close", session=session)
    with pytest.raises(tensord.NotFound):
        client.attach(session)


def test_requests_pipelined_behind_a_move_run_in_the_new_session(peer):
    peer.call("graph.load", name="g", graph=counter())
    peer.send(
        request(1, "graph.run", graph="g", feeds=trips(2000), store={"y": "old"}),
        request(2, "session.open"),
        request(3, "var.put", name="new", value=np.ones(100_000)),
    )
    assert peer.outcomes(3) == [(1, None), (2, None), (3, None)]
    assert names(peer) == ["new"]


def test_a_session_outlives_its_connections_by_its_time_to_live(start_server):
    server = start_server()
    observer, sessions = server.connect(device=None), {}
    for ttl in (0.05, 3600):
        with server.connect() as client:
            sessions[ttl] = client.open_session(ttl_s=ttl)
            client.call("var.put", name="x", value=ONES)
    eventually(lambda: observer.call("server.stats")["sessions"] == 2)
    with pytest.raises(tensord.NotFound):
        observer.attach(sessions[0.05])
    observer.attach(sessions[3600])
    assert names(observer) == ["x"]


def test_a_destroyed_session_is_gone_for_all_its_connections(server, client):
    session = client.open_session(ttl_s=3600)
    other = server.connect(session=session)
    other.call("var.put", name="x", value=np.ones(1 << 20))
    client.call("session.close", destroy=True)
    with pytest.raises(tensord.NotFound, match="destroyed"):
        get(other, "x")
    other.call("session.close")
    assert names(other) == []


@pytest.mark.threaded
def test_connections_that_share_a_session_interleave_whole_requests(server, client):
    session = client.open_session()
    client.call("var.put", name="x", value=np.zeros(5000, "int32"))
    client.call("var.put", name="one", value=np.ones(1, "int32"))
    others = [server.connect(session=session) for _ in range(4)]
    add = {"op": "Add", "inputs": ["x", "one"], "outputs": ["x"]}
    for reply in [other.submit("op.run", **add) for _ in range(50) for other in others]:
        reply.result()
    assert set(get(client, "x")) == {200}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"device": "tpu"}, tensord.InvalidArgument), ({"ttl_s": -1}, tensord.InvalidArgument)],
)
def test_a_session_that_cannot_be_opened_leaves_the_connection_where_it_was(
    client, arguments, error
):
    client.call("var.put", name="x", value=ONES)
    with pytest.raises(error):
        client.call("session.open", **arguments)
    assert names(client) == ["x"]


def test_variables_are_listed_read_by_rows_and_dropped(client):
    table = np.arange(12.0).reshape(4, 3)
    client.call("var.put", name="table", value=table)
    client.call("var.put", name="a", value=ONES)
    listed = client.call("var.list")["variables"]
    assert [(v["name"], v["dtype"], v["shape"]) for v in listed] == [
        ("a", "float32", [2]),
        ("table", "float64", [4, 3]),
    ]
    assert get(client, "table", rows=[3, 0, 3]).tolist() == table[[3, 0, 3]].tolist()
    with pytest.raises(tensord.InvalidArgument):
        get(client, "table", rows=[4])
    client.call("var.drop", names=["table", "never there"])
    assert names(client) == ["a"]


@pytest.mark.parametrize("name", ["", "x@GRAD"])
def test_a_client_cannot_make_a_name_that_is_empty_or_the_servers(client, name):
    client.call("graph.load", name="g", graph=linear(np.eye(2)))
    for method, arguments in [
        ("var.put", {"name": name, "value": ONES}),
        ("graph.load", {"name": name, "graph": linear(np.eye(2))}),
        ("graph.run", {"graph": "g", "feeds": {"x": ONES[None]}, "store": {"y": name}}),
        ("op.run", {"op": "Neg", "inputs": [ONES], "outputs": [name or "@"]}),
    ]:
        with pytest.raises(tensord.InvalidArgument):
            client.call(method, **arguments)


def test_a_graphs_variables_are_read_and_written_through_its_scope(client):
    weights = np.arange(32 * 48, dtype="float32").reshape(32, 48)
    feeds = {"x": np.ones((1, 32), "float32")}
    client.call("graph.load", name="g", graph=linear(weights))
    client.call("var.put", name="outer", value=ONES)
    client.call("graph.run", graph="g", feeds=feeds)
    assert names(client, scope="g") == ["w"]
    assert np.array_equal(get(client, "w", scope="g"), weights)
    assert np.array_equal(get(client, "outer", scope="g"), ONES)

    client.call("var.put", scope="g", name="w", value=-weights)
    y = client.call("graph.run", graph="g", feeds=feeds)["outputs"]["y"]
    assert np.array_equal(y[0], -weights.sum(0))
    with pytest.raises(tensord.InvalidType):
        client.call("var.put", scope="g", name="w", value=weights.astype(int))
    with pytest.raises(tensord.FailedPrecondition):
        client.call("var.drop", scope="g", names=["w"])


def test_an_op_takes_names_and_values_by_position_or_by_slot(client):
    client.call("var.put", name="x", value=np.array([1.0, 5, 9]))
    low, high = np.array(2.0), np.array(6.0)
    for inputs, expected in [
        (["x", low, high], [2, 5, 6]),
        (["x", "", high], [1, 5, 6]),
        ({"min": low, "input": "x"}, [2, 5, 9]),
    ]:
        assert client.call("op.run", op="Clip", inputs=inputs)["outputs"][0].tolist() == expected
    joined = client.call(
        "op.run",
        op="Concat",
        inputs={"inputs": ["x", np.zeros(1)]},
        outputs={"concat_result": "y"},
        attrs={"axis": 0},
    )
    assert joined == {"outputs": [{"dtype": "float64", "shape": [4]}]}
    assert get(client, "y").tolist() == [1, 5, 9, 0]


def test_like_calls_with_other_names_each_use_their_own(client):
    for name, value in {"a": 1, "b": 10, "x0": 100}.items():
        client.call("var.put", name=name, value=np.array(value))
    for inputs, output in [(["a", "a"], "p"), (["b", "a"], "q"), (["a", "x0"], "r")]:
        client.call("op.run", op="Sub", inputs=inputs, outputs=[output])
    assert [get(client, name) for name in "pqr"] == [0, 9, -99]


def test_an_op_that_fails_stores_none_of_its_outputs(client):
    client.call("var.put", name="kept", value=ONES)
    with pytest.raises(tensord.InvalidArgument):
        client.call("op.run", op="TopK", inputs=[ONES, np.array([3])], outputs=["kept", "new"])
    assert names(client) == ["kept"]
    assert get(client, "kept").tolist() == [1, 1]


def test_ops_describe_themselves_and_internal_ones_stay_hidden(client):
    ops = client.call("op.list")["ops"]
    assert ops == sorted(ops)
    assert "View" not in ops
    with pytest.raises(tensord.NotFound):
        client.call("op.describe", op="View")

    described = {op: client.call("op.describe", op=op) for op in ops}
    clip, gelu = described["Clip"], described["Gelu"]
    assert [(slot["name"], slot["optional"]) for slot in clip["inputs"]] == [
        ("input", False),
        ("min", True),
        ("max", True),
    ]
    assert described["Concat"]["inputs"][0]["variadic"]
    assert (gelu["attrs"][0]["default"], gelu["attrs"][0]["choices"]) == ("none", ["none", "tanh"])
    assert "reference" in [kernel["name"] for kernel in described["Add"]["kernels"]]
    assert described["Reshape"]["expands"]
    assert [described[op]["gradient"] for op in ("Add", "MatMul", "Not")] == [True, True, False]


def test_graphs_are_loaded_listed_replaced_and_dropped(client):
    loaded = client.call("graph.load", name="g", graph=linear(np.ones((2, 3))))
    assert loaded["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 2]}]
    assert [(v["name"], v["shape"]) for v in loaded["variables"]] == [("w", [2, 3])]
    with pytest.raises(tensord.InvalidArgument):
        client.call("graph.load", name="g", graph=linear(np.ones((2, 5))) | {"stray": 1})
    assert get(client, "w", scope="g").shape == (2, 3)
    client.call("graph.load", name="g", graph=linear(np.ones((2, 4))))
    (listed,) = [graph for graph in client.call("graph.list")["graphs"] if "version" not in graph]
    assert (listed["name"], listed["outputs"][0]["shape"][1]) == ("g", 4)
    client.call("graph.drop", name="g")
    with pytest.raises(tensord.NotFound):
        client.call("graph.drop", name="g")


def test_a_run_fetches_any_value_and_stores_what_it_is_told_to(client):
    graph = {
        "inputs": [port("cache", "n"), port("token", 1)],
        "nodes": [
            node("ReduceSum", "longer", "y"),
            node("Concat", "cache token", "longer", axis=0),
        ],
        "outputs": ["y", "longer"],
    }
    client.call("graph.load", name="g", graph=graph)
    client.call("var.put", name="cache", value=np.zeros(0, "float32"))
    for token, total in [(1, 1), (2, 3), (4, 7)]:
        feeds = {"cache": "cache", "token": np.array([token], "float32")}
        result = client.call("graph.run", graph="g", feeds=feeds, store={"longer": "cache"})
        assert result == {"outputs": {"y": total}}
    assert get(client, "cache").tolist() == [1, 2, 4]
    result = client.call("graph.run", graph="g", feeds=feeds, fetch=["token", "token"])
    assert result == {"outputs": {"token": 4}}


def test_a_run_that_fails_commits_neither_its_updates_nor_its_stores(client):
    graph = {
        "inputs": [port("index", dtype="int64")],
        "variables": {"runs": np.array(0), "one": np.array(1), "table": ONES},
        "nodes": [node("Add", "runs one", "more"), node("Gather", "table index", "y")],
        "outputs": ["y"],
        "updates": {"runs": "more"},
    }
    client.call("graph.load", name="g", graph=graph)
    client.call("graph.run", graph="g", feeds={"index": np.array(1)})
    with pytest.raises(tensord.InvalidArgument):
        client.call("graph.run", graph="g", feeds={"index": np.array(2)}, store={"more": "z"})
    assert (get(client, "runs", scope="g"), names(client)) == (1, [])


def test_a_reply_that_is_still_being_sent_keeps_the_value_that_it_was_asked_for(peer):
    size = 2 << 20
    graph = {
        "variables": {"v": np.zeros(size), "one": np.ones(1)},
        "nodes": [node("Add", "v one", "more")],
        "updates": {"v": "more"},
    }
    peer.call("graph.load", name="g", graph=graph)
    peer.send(*[request(1, "var.get", name="v", scope="g"), request(2, "graph.run", graph="g")] * 2)
    values = [peer.receive()[3] for _ in range(4)][::2]
    assert [np.unique(from_wire(result["value"])).tolist() for result in values] == [[0], [1]]


@pytest.fixture
def model_with_external_data(tmp_path):
    weights = np.arange(64 * 64, dtype="float32").reshape(64, 64)
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", 64]) for n in "xy")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", "xw", "y")],
        *("g", [x], [y], [onnx.numpy_helper.from_array(weights, "w")]),
    )
    path = tmp_path / "model.onnx"
    onnx.save(onnx.helper.make_model(graph), path, save_as_external_data=True, location="weights")
    return path, weights


def test_a_model_loads_in_pieces_which_are_freed_once_it_has(client, model_with_external_data):
    path, weights = model_with_external_data
    for name, file in {"model": path, "data": path.with_name("weights")}.items():
        data = file.read_bytes()
        for offset in range(0, len(data), 5000):
            piece = data[offset : offset + 5000]
            client.call("upload.write", name=name, size=len(data), offset=offset, data=piece)
    with pytest.raises(tensord.NotFound, match="weights"):
        client.call("graph.load", name="g", onnx={"upload": "model"})
    load = {"name": "g", "onnx": {"upload": "model"}, "external": {"weights": {"upload": "data"}}}
    client.call("graph.load", **load)
    assert np.array_equal(get(client, "w", scope="g"), weights)
    with pytest.raises(tensord.NotFound, match="upload"):
        client.call("graph.load", **load)


def test_a_model_named_at_the_start_is_version_one_for_everybody(
    start_server, model_with_external_data, tmp_path
):
    path, weights = model_with_external_data
    links = tmp_path / "snapshot"
    links.mkdir()
    for name in ("model.onnx", "weights"):
        (links / name).symlink_to(path.with_name(name))
    client = start_server("--model", f"m={links}/model.onnx").connect()
    result = client.call("graph.run", graph="m", feeds={"x": np.ones((1, 64), "float32")})
    assert (result["version"], result["outputs"]["y"].tolist()) == (1, [weights.sum(0).tolist()])
    with pytest.raises(tensord.PermissionDenied):
        client.call("graph.unpublish", name="m")
    assert client.call("graph.publish", graph="m", name="copy") == {"version": 1}
    assert [graph["name"] for graph in client.call("graph.list")["graphs"]] == ["copy", "m"]
    assert np.array_equal(get(client, "w", scope="m@1"), weights)
