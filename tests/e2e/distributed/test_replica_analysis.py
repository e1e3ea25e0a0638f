"""graph.analyze_replicas, and how a group acts on it."""

import numpy as np
import pytest

import tensord
from tests.support.arrays import normal
from tests.support.graphs import node, port
from tests.support.replicas import call_all, group_on, submit_all

ONES = np.ones(4, "float32")


def constant(name, value):
    return node("Constant", "", name, value=np.array(value))


def analyze(client, graph, size=2):
    client.call("graph.load", name="g", graph=graph)
    return client.call("graph.analyze_replicas", graph="g", size=size)


def differing(client, graph, size=2):
    return {name for name, equal in analyze(client, graph, size)["equal"].items() if not equal}


def summing(**x):
    return {
        "inputs": [port("x", 4, **x)],
        "variables": {"w": ONES},
        "nodes": [node("Add", "w x", "w2"), constant("c", ONES), node("Add", "w2 c", "y")],
        "outputs": ["y"],
        "updates": {"w": "w2"},
    }


def test_a_variable_differs_from_the_start_if_its_update_does(client):
    assert differing(client, summing(broadcast=True)) == set()
    assert differing(client, summing()) == {"x", "w2", "y", "w"}
    assert differing(client, summing(), size=1) == set()


def regression(reduce, update):
    def function(op, inputs):
        return {
            "inputs": [{"name": name} for name in inputs.split()],
            "nodes": [node(op, inputs, "out")],
            "outputs": ["out"],
        }

    nodes = [
        *(node("Identity", "in", "i"), node("MatMul", "in W", "p"), node("Sub", "p labels", "d")),
        *(node("ReduceL1", "d", "loss"), constant("one", np.float32(1)), node("Sign", "d", "s")),
        *(node("Mul", "s one", "gd"), node("Transpose", "in", "t"), node("MatMul", "t gd", "g")),
    ]
    return {
        "inputs": [port("in", 2, 4), port("labels", 2, 4)],
        "variables": {"W": normal(0, 4, 4)},
        "nodes": [*nodes, reduce, update],
        "outputs": ["loss"],
        "updates": {"W": "W2"},
        "functions": {"reduce": function("AllReduce", "a"), "update": function("Sub", "a b")},
    }


REDUCES = [node("AllReduce", "g", "ga"), node("Call", "g", "ga", function="reduce")]
UPDATES = [node("Sub", "W ga", "W2"), node("Call", "W ga", "W2", function="update")]


@pytest.mark.parametrize("reduce", REDUCES, ids=["plain", "called"])
@pytest.mark.parametrize("update", UPDATES, ids=["plain", "called"])
def test_an_all_reduce_keeps_the_weights_equal(client, reduce, update):
    report = analyze(client, regression(reduce, update))
    assert {name for name, equal in report["equal"].items() if equal} == {"W", "one", "ga", "W2"}
    assert report["diverging"] == []
    labels = [(each["op"], each["inputs"], each["outputs"]) for each in report["nodes"]]
    assert ("Identity", [False], [False]) in labels
    assert (reduce["op"], [False], [True]) in labels
    assert (update["op"], [True, True], [True]) in labels


def test_without_it_they_diverge_along_a_path_from_an_input(client):
    [found] = analyze(client, regression(node("Identity", "g", "ga"), UPDATES[0]))["diverging"]
    assert found == {"variable": "W", "path": ["in", "t", "g", "ga", "W2", "W"]}


def test_each_call_of_a_function_is_labelled_apart(client):
    graph = regression(REDUCES[0], UPDATES[1])
    graph["nodes"].append(node("Call", "W g", "other", function="update"))
    assert differing(client, graph) & {"W2", "other"} == {"other"}


def choice(branch, **condition):
    return {
        "inputs": [port("x", 4), port("c", dtype="bool", **condition)],
        "nodes": [node("If", "c", "y", then_branch=branch, else_branch=branch)],
        "outputs": ["y"],
    }


def test_an_if_follows_its_condition_and_what_it_captures(client):
    fixed = {"nodes": [constant("k", ONES)], "outputs": ["k"]}
    captures = {"nodes": [node("Neg", "x", "k")], "outputs": ["k"]}
    reduces = {"nodes": [node("AllReduce", "x", "k")], "outputs": ["k"]}
    assert "y" in differing(client, choice(fixed))
    assert "y" not in differing(client, choice(fixed, broadcast=True))
    assert "y" in differing(client, choice(captures, broadcast=True))
    assert "y" not in differing(client, choice(reduces, broadcast=True))
    with pytest.raises(tensord.InvalidArgument, match="deadlock"):
        analyze(client, choice(reduces))


def loop(starts, nodes, outputs, trips="three"):
    body = {
        "inputs": [{"name": name} for name in ["i", "go", "a", "b"]],
        "nodes": nodes,
        "outputs": outputs.split(),
    }
    return {
        "inputs": [port("x", 4), port("c", dtype="bool"), port("n", dtype="int64")],
        "nodes": [
            *(constant("three", 3), constant("yes", True), constant("e", ONES)),
            node("Loop", f"{trips} yes {starts}", "p q", body=body),
        ],
        "outputs": ["p", "q"],
    }


def test_a_loop_has_a_fixed_point_of_its_own(client):
    def results(*arguments, **options):
        return differing(client, loop(*arguments, **options)) & {"p", "q"}

    shifts = [node("Identity", "b", "a2"), node("Add", "b x", "b2")]
    fixed = [constant("a2", ONES), constant("b2", ONES)]
    assert results("e e", shifts, "go a2 b2") == {"p", "q"}
    assert results("e e", fixed, "go a2 b2") == set()
    assert results("x e", fixed, "go a2 b2") == {"p"}
    assert results("e e", [*fixed, node("Not", "c", "on")], "on a2 b2") == {"p", "q"}
    with pytest.raises(tensord.InvalidArgument, match="deadlock"):
        results("e e", [node("AllReduce", "a", "a2")], "go a2 b", trips="n")


def test_a_random_op_differs_without_any_input(client):
    graph = {"nodes": [node("RandomNormal", "", "r", shape=[4])], "outputs": ["r"]}
    assert differing(client, graph) == {"r"}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("source", ["constant", "variable", "argument", "updated"])
def test_a_dropout_differs_only_if_it_may_be_training(client, source, trains):
    body = [constant("ratio", np.float32(0.5)), node("Dropout", "w ratio flag", "y")]
    graph = {"variables": {"w": ONES}, "nodes": body, "outputs": ["y"]}
    if source == "constant":
        body.append(constant("flag", trains))
    else:
        graph["variables"]["flag"] = np.array(trains)
    if source == "argument":
        inputs = [{"name": "w"}, {"name": "flag"}]
        graph["functions"] = {"f": {"inputs": inputs, "nodes": body, "outputs": ["y"]}}
        graph["nodes"] = [node("Call", "w flag", "y", function="f")]
    if source == "updated":
        body.append(node("Not", "flag", "flipped"))
        graph["updates"] = {"flag": "flipped"}
    assert differing(client, graph) == ({"y"} if trains or source == "updated" else set())


def test_a_write_on_one_member_is_taken_up_and_proved_anew_by_the_next_run(server):
    clients, run = group_on(server, 2), {"graph": "g"}
    graph = {
        "variables": {"w": ONES, "ratio": np.array(0.5, "float32"), "flag": np.array(False)},
        "nodes": [node("Dropout", "w ratio flag", "y")],
        "outputs": ["y"],
    }
    call_all(clients, "graph.load", {"name": "g", "graph": graph})
    call_all(clients, "graph.run", run)
    clients[1].call("var.put", scope="g", name="w", value=ONES * 2)
    assert [r["outputs"]["y"][0] for r in call_all(clients, "graph.run", run)] == [2, 2]

    call_all(clients, "graph.load", {"name": "g", "graph": graph | {"updates": {"w": "y"}}})
    call_all(clients, "graph.run", run)
    clients[0].call("var.put", scope="g", name="flag", value=np.array(True))
    errors = submit_all(clients, "graph.run", run)
    assert [type(error) for error in errors] == [tensord.FailedPrecondition] * 2


def test_a_group_refuses_a_diverging_variable_unless_it_is_declared(server):
    clients = group_on(server, 2)
    call_all(clients, "graph.load", {"name": "g", "graph": summing()})

    def run(rank):
        return {"graph": "g", "feeds": {"x": ONES * rank}}

    for error in submit_all(clients, "graph.run", run):
        assert isinstance(error, tensord.FailedPrecondition)
        assert "x -> w2 -> w" in error.message
    results = call_all(clients, "graph.run", lambda rank: run(rank) | {"per_replica": ["w"]})
    assert [result["outputs"]["y"][0] for result in results] == [2, 3]


def random_graph(random):
    names, nodes = ["x", "k", "v", "w"], []
    unary = ["Tanh", "Softmax", "AllReduce", "AllReduce", "Broadcast", "RandomUniformLike"]
    for number in range(14):
        (a, b), made = random.choice(names, 2), f"n{number}"
        match random.integers(8):
            case 0:
                nodes += [node("ReduceScatter", a, f"{made}s"), node("AllGather", f"{made}s", made)]
            case 1:
                branches = {
                    side: {"nodes": [node("Sin", name, "out")], "outputs": ["out"]}
                    for side, name in [("then_branch", a), ("else_branch", b)]
                }
                nodes.append(node("If", random.choice(["own", "shared"]), made, **branches))
            case 2 | 3 | 4:
                nodes.append(node(str(random.choice(unary)), a, made))
            case _:
                nodes.append(node(str(random.choice(["Add", "Mul", "MatMul"])), f"{a} {b}", made))
        names.append(made)
    inputs = [port("x", 6, 6), port("k", 6, 6, broadcast=True), port("own", dtype="bool")]
    return {
        "inputs": [*inputs, port("shared", dtype="bool", broadcast=True)],
        "variables": {"v": normal(0, 6, 6), "w": normal(1, 6, 6)},
        "nodes": nodes,
        "outputs": names[4:],
        "updates": {name: str(random.choice(names[4:])) for name in "vw"},
    }


def test_every_value_labelled_equal_is_equal_on_real_replicas(server):
    clients, random = group_on(server, 3), np.random.default_rng(6)
    seen = {True: 0, False: 0}

    def feeds(rank):
        values = {name: random.standard_normal((6, 6), "float32") for name in "xk"}
        return values | {name: np.array(rank == 1) for name in ("own", "shared")}

    for _ in range(40):
        call_all(clients, "graph.load", {"name": "g", "graph": random_graph(random)})
        report = clients[0].call("graph.analyze_replicas", graph="g", size=3)
        run = {"graph": "g", "per_replica": [each["variable"] for each in report["diverging"]]}
        for _ in range(3):
            results = call_all(clients, "graph.run", lambda r, run=run: run | {"feeds": feeds(r)})
            for name in results[0]["outputs"]:
                same = len({result["outputs"][name].tobytes() for result in results}) == 1
                assert same or not report["equal"][name], name
                seen[same] += 1
    assert min(seen.values()) > 200
