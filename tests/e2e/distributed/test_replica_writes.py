"""What becomes of a restore or a write that some members of a group make."""

import numpy as np
import pytest

import tensord
from tests.support.graphs import node
from tests.support.replicas import (
    assert_identical,
    batch,
    call_all,
    group_on,
    join,
    make_trainer,
    perceptron,
    step_on,
    submit_all,
)
from tests.support.variables import bits_of

STEP = step_on(batch(0), [4, 4])


def steps(clients, count=1):
    for _ in range(count):
        results = call_all(clients, "graph.run", STEP)
    return [result["step"] for result in results]


def restore(client, name):
    client.call("checkpoint.load", scope="trainer", name=name)


def put(client, name, fill):
    client.model("trainer")[name] = np.full_like(client.model("trainer")[name], fill)


@pytest.fixture
def pair(server):
    """At step 5, with the checkpoints "after-2" and "after-3"."""
    clients = group_on(server, 2)
    for client in clients:
        make_trainer(client, perceptron())
    for _ in range(5):
        clients[0].model("trainer").save(f"after-{steps(clients)[0]}")
    return clients


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]])
def test_a_restore_in_a_group_rolls_every_member_back(pair, ranks):
    for rank in ranks:
        restore(pair[rank], "after-2")
    assert steps(pair) == [3, 3]
    reached = [bits_of(client) for client in pair]
    restore(pair[0], "after-3")
    assert reached == [bits_of(pair[0])] * 2


def test_writes_to_different_variables_all_count(pair):
    put(pair[0], "a", 0.25)
    put(pair[1], "b", 0.5)
    call_all(pair, "train.sync", {"graph": "trainer"})
    assert_identical(pair)
    trainer = pair[0].model("trainer")
    assert (trainer["a"] == 0.25).all()
    assert (trainer["b"] == 0.5).all()


def test_a_write_that_was_taken_up_does_not_count_again(pair):
    put(pair[1], "a", 0.25)
    steps(pair)
    restore(pair[0], "after-2")
    assert steps(pair) == [3, 3]


def test_restores_that_conflict_fail_every_step_until_one_is_repeated(pair):
    restore(pair[0], "after-3")
    restore(pair[1], "after-2")
    before = [bits_of(client) for client in pair]
    for _ in range(2):
        for error in submit_all(pair, "graph.run", STEP):
            assert isinstance(error, tensord.FailedPrecondition)
            assert "ranks 0 and 1 conflict" in str(error)
    assert [bits_of(client) for client in pair] == before
    restore(pair[1], "after-2")
    assert steps(pair) == [3, 3]
    assert_identical(pair)


def test_on_joining_the_highest_step_wins_over_an_earlier_restore(server, pair):
    restore(pair[0], "after-2")
    for client in pair:
        client.call("group.leave")
    assert steps(join(pair, server.address)) == [6, 6]


def test_a_write_to_a_plain_graph_counts_on_any_rank(server):
    graph = {
        "variables": {"total": np.float32([1])},
        "nodes": [node("Add", "total total", "twice")],
        "outputs": ["twice"],
        "updates": {"total": "twice"},
    }
    clients = group_on(server, 2)
    call_all(clients, "graph.load", {"name": "g", "graph": graph})
    clients[1].model("g")["total"] = np.float32([5])
    results = call_all(clients, "graph.run", {"graph": "g"})
    assert [result["outputs"]["twice"].item() for result in results] == [10, 10]
