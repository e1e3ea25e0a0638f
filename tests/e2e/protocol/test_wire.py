"""Framing, its limits, and what the server makes of messages that no client library would send."""

import re

import msgpack
import numpy as np
import onnx
import pytest

from tests.support.graphs import linear, node, port
from tests.support.wire import Peer, code_of, from_wire, pack, request, to_wire

PING = request(7, "server.ping")
PONG = [1, 7, None, {}]


def nested(depth):
    """A request whose deepest list is `depth` containers deep."""
    return request(1, "server.ping", deep=None)[:-1] + b"\x91" * (depth - 4) + b"\x90"


@pytest.mark.parametrize("parameters", [[], [{}], [None], None, [{"deadline_ms": None}]])
def test_no_arguments_may_be_spelled_in_any_way(peer, parameters):
    peer.send(pack(0, 7, "server.ping", parameters))
    assert peer.receive() == PONG


@pytest.mark.parametrize("request_id", [0, -5, 2**32 - 1, 2**63 - 1])
def test_the_id_comes_back(peer, request_id):
    peer.send(request(request_id, "var.list"))
    assert peer.receive() == [1, request_id, None, {"variables": []}]


def test_a_message_may_arrive_a_byte_at_a_time(peer, client):
    value = np.arange(70, dtype="int16")
    for byte in request(70000, "op.run", op="Neg", inputs=[value]):
        peer.send(bytes([byte]))
        client.call("server.ping")
    assert from_wire(peer.receive()[3]["outputs"][0]).tolist() == (-value).tolist()


def test_bytes_and_strings_stand_for_each_other(peer):
    value = {b"dtype": b"uint8", "shape": [2], "data": "hi"}
    peer.send(pack(0, 1, b"var.put", [{b"name": b"x", "value": value}]))
    assert peer.outcomes(1) == [(1, None)]
    assert peer.call("var.get", name="x")["value"]["data"] == b"hi"


def test_a_notification_is_answered_only_if_it_fails(peer):
    peer.send(pack(2, "var.put", [{"name": "x", "value": np.ones(1)}]), pack(2, "var.get", [{}]))
    assert peer.receive() == [2, "error", ["invalid_argument: var.get needs name"]]
    assert from_wire(peer.call("var.get", name="x")["value"]).tolist() == [1]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (pack(0, 1, "no.such", []), "not_found"),
        (pack(0, 1, "x" * 100_000, []), "not_found"),
        (pack(0, 1, 5, []), "invalid_type"),
        (pack(0, 1, "var.list"), "invalid_argument"),
        (pack(0, 1, "var.list", [], None), "invalid_argument"),
        (pack(0, 1, "var.list", {}), "invalid_argument"),
        (pack(0, 1, "var.list", [{}, {}]), "invalid_argument"),
        (pack(0, 1, "var.list", [{1: 2}]), "invalid_type"),
        (pack(0, 1, "var.list", [dict.fromkeys(map(str, range(99)), 1)]), "invalid_argument"),
        (request(1, "var.get", name=b"\xff"), "invalid_argument"),
        (request(1, "var.get", name="a\0b"), "invalid_argument"),
        (request(1, "var.get", name="a", NAME="a").replace(b"NAME", b"name"), "invalid_argument"),
        (request(1, "var.list", deadline_ms=-1), "invalid_argument"),
        (request(1, "var.list", deadline_ms=float("nan")), "invalid_argument"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_with_an_id_is_answered_and_the_connection_goes_on(peer, message, code):
    peer.send(message, request(7, "var.list"))
    assert peer.outcomes(2) == [(1, code), (7, None)]


@pytest.mark.parametrize(
    "garbage",
    [
        b"\xc1",
        b"GET / HTTP/1.1\r\n\r\n",
        pack(),
        pack(1, 1, None, {}),
        pack(0, "id", "op.list", []),
    ],
)
def test_broken_framing_ends_the_connection_after_the_requests_before_it(peer, garbage):
    peer.send(request(1, "var.list"), garbage, PING)
    assert peer.outcomes(1) == [(1, None)]
    assert code_of(peer.farewell()) == "invalid_argument"


@pytest.mark.parametrize(
    ("headers", "limit"),
    [
        (b"\xdd\xff\xff\xff\xff", "message_objects"),
        (b"\xdf\x7f\xff\xff\xff", "message_objects"),
        (b"\xdd\x00\x7f\xff\xff" * 100, "message_objects"),
        (b"\x94\xc6\xff\xff\xff\xff", "message_bytes"),
        (b"\x91" * 100_000, "message_nesting"),
    ],
    ids=["list", "map", "lists in lists", "binary", "deep"],
)
def test_a_header_past_a_limit_is_refused_by_its_name(peer, headers, limit):
    peer.send(headers)
    assert re.match(f"resource_exhausted: .* {limit}", peer.farewell())


def test_a_header_within_the_limits_reserves_next_to_nothing(start_server):
    server = start_server()
    with Peer(server) as peer, Peer(server) as observer:
        before = observer.call("server.stats")["tensor_bytes"]
        peer.send(PING + b"\xdd\x00\x7f\xff\xff\xdd\x00\x7f\xff\x00\x01")
        assert peer.receive() == PONG
        assert observer.call("server.stats")["tensor_bytes"] - before < 10_000


def test_nesting_is_taken_up_to_its_limit_and_no_further(peer):
    limit = peer.call("server.hello")["limits"]["message_nesting"]
    peer.send(nested(limit))
    assert peer.receive()[2].startswith('invalid_argument: server.ping has no "deep"')
    peer.send(nested(limit + 1))
    assert "message_nesting" in peer.farewell()


def test_a_graph_as_deep_as_the_engine_takes_fits_into_a_message(peer):
    graph = {"nodes": [node("Neg", "x", "y0")], "outputs": ["y0"]}
    for level in range(1, peer.call("server.hello")["limits"]["graph_depth"]):
        other = {"nodes": [node("Abs", "x", f"z{level}")], "outputs": [f"z{level}"]}
        branch = node("If", "c", f"y{level}", then_branch=graph, else_branch=other)
        graph = {"nodes": [branch], "outputs": [f"y{level}"]}
    peer.call(
        "graph.load", name="g", graph=graph | {"inputs": [port("x"), port("c", dtype="bool")]}
    )
    peer.call("graph.publish", graph="g", name="deep")
    outputs = peer.call(
        "graph.run", graph="deep", feeds={"x": np.ones((), "f"), "c": np.array(True)}
    )
    assert [from_wire(value) for value in outputs["outputs"].values()] == [-1]
    peer.call("graph.unpublish", name="deep")


def test_the_size_limit_is_exact_and_a_client_still_sending_hears_of_it(start_server):
    def put(size):
        return request(1, "var.put", name="x", value=np.zeros(size, "uint8"))

    server = start_server("--max-message", len(put(4 << 20)))
    with Peer(server) as peer:
        peer.send(put(4 << 20))
        assert peer.outcomes(1) == [(1, None)]
        peer.send(put((4 << 20) + 1))
        assert "--max-message" in peer.farewell()


def test_the_server_sends_no_reply_that_it_would_refuse(peer):
    rows = peer.call("server.hello")["limits"]["message_objects"] // 4
    values = np.zeros((rows, 0), "float32")
    sparse = to_wire(values) | {"rows": [0] * rows, "height": 1}
    peer.call("var.put", name="x", value=sparse)
    names = "a b c d e"
    graph = {"inputs": [{"name": name} for name in names.split()], "outputs": names.split()}
    peer.call("graph.load", name="g", graph=graph)
    error = peer.error("graph.run", graph="g", feeds=dict.fromkeys(names.split(), "x"))
    assert re.match("resource_exhausted: .* message_objects", error)


def schemas(peer):
    """Each method's arguments, as the server's own refusals list them."""
    methods = peer.error("?").partition("there are ")[2].split(", ")
    assert {"var.put", "graph.run", "train.create"} <= set(methods)
    return {name: peer.error(name, _=1).partition("it takes ")[2].split(", ") for name in methods}


ODD_VALUES = [
    *(True, -1, 0, 2**63 - 1, 2**64 - 1, 0.5, float("inf"), "", "x", "g", "../x", b"\xff\0"),
    *([], [None], [1], ["x"], [[]], [{}], {}, {"x": 1}, {"x": "x"}, {"x": {}}, {"upload": "u"}),
    to_wire(np.ones(2, "float32")),
]
USUAL_VALUES = {
    **dict.fromkeys(["name", "loss"], "x"),
    **{"graph": "g", "op": "Neg", "inputs": ["x"], "names": ["y"], "when": "incoming", "id": 1},
    **{"value": np.ones(2, "float32"), "optimizer": {"kind": "sgd", "lr": 1}, "session": "s"},
    **{"pattern": {"nodes": [], "edges": []}, "replacement": [], "size": 1, "hook": 1},
    **{"rank": 0, "cards": b"x"},
}


def test_every_argument_of_every_method_survives_every_kind_of_value(start_server):
    server = start_server()
    with Peer(server) as peer:
        for method, arguments in schemas(peer).items():
            peer.call("session.close")
            peer.call("var.put", name="x", value=np.ones(2, "float32"))
            peer.call("graph.load", name="g", graph=linear(np.eye(2)))
            usual = {key: USUAL_VALUES[key] for key in arguments if key in USUAL_VALUES}
            if method == "graph.load":
                usual["graph"] = linear(np.eye(2))
            if method == "group.join":
                usual["leader"] = server.address
            assert code_of(peer.error(method, unheard_of=1, **usual)) == "invalid_argument"
            for argument in arguments:
                foreign = peer.error(method, **usual | {argument: msgpack.ExtType(1, b"")})
                assert code_of(foreign) == "invalid_type", (method, argument, foreign)
                for value in ODD_VALUES:
                    if argument == "leader" and isinstance(value, str | bytes):
                        continue  # The server would connect to whatever that names.
                    if method == "group.join":
                        peer.call("group.leave")
                    error = peer.error(method, **usual | {argument: value}) or ""
                    assert code_of(error) != "internal", (method, argument, value, error)
                    assert str(server.data_dir) not in error
                    assert not re.search("0x[0-9a-f]{8}", error)


def test_one_session_cannot_name_what_another_holds(peer, client):
    client.call("var.put", name="x", value=np.ones(2, "float32"))
    client.call("graph.load", name="g", graph=linear(np.eye(2)))
    client.call("upload.write", name="u", size=0)
    for method, arguments in [
        ("var.get", {"name": "x"}),
        ("var.get", {"name": "w", "scope": "g"}),
        ("op.run", {"op": "Neg", "inputs": ["x"]}),
        ("graph.run", {"graph": "g"}),
        ("graph.drop", {"name": "g"}),
        ("graph.publish", {"graph": "g", "name": "stolen"}),
        ("graph.load", {"name": "h", "onnx": {"upload": "u"}}),
    ]:
        assert code_of(peer.error(method, **arguments)) == "not_found"


@pytest.mark.parametrize(
    ("op", "shapes", "cause"),
    [("Add", [(2, 3), (4, 3)], "2 and 4"), ("MatMul", [(2, 3), (5, 2)], "3 and 5")],
)
def test_bad_shapes_get_one_error_as_an_op_a_graph_and_an_onnx_file(peer, op, shapes, cause):
    graph = {
        "inputs": [port("a", *shapes[0]), port("b", *shapes[1])],
        "nodes": [node(op, "a b", "y")],
        "outputs": ["y"],
    }
    a, b, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in zip("aby", [*shapes, None])
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph([onnx.helper.make_node(op, "ab", "y")], "g", [a, b], [y])
    )
    for error in [
        peer.error("op.run", op=op, inputs=[np.ones(shape, "float32") for shape in shapes]),
        peer.error("graph.load", name="g", graph=graph),
        peer.error("graph.load", name="g", onnx=model.SerializeToString()),
    ]:
        assert re.match(f"invalid_argument: .*{op}.*{cause}", error)


def test_memory_that_was_never_written_cannot_be_read(peer):
    peer.call("upload.write", name="u", size=100, data=b"abc")
    assert code_of(peer.error("upload.write", name="u", offset=50, data=b"x")) == "invalid_argument"
    assert "has 3 of its 100 bytes" in peer.error("graph.load", name="g", onnx={"upload": "u"})
    short = {"dtype": "uint8", "shape": [100], "data": b"abc"}
    assert code_of(peer.error("var.put", name="x", value=short)) == "invalid_argument"
