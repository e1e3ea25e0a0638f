"""Published versions store and hold each distinct weight once, and never lose one."""

import hashlib
import resource
import shutil

import numpy as np
import pytest

import tensord
from tests.support.graphs import linear, node, port
from tests.support.paths import STORED_FORMATS
from tests.support.publishing import model_files, publish

pytestmark = pytest.mark.threaded

BASE = np.random.default_rng(0).standard_normal((512, 512), "float32")
X = np.eye(1, 512, dtype="float32")


def with_bias(shift, base=BASE):
    """y = x @ base + bias, where the bias is 2 KB."""
    return {
        "inputs": [port("x", "n", 512)],
        "variables": {"w": base, "bias": bias(shift)},
        "nodes": [node("MatMul", "x w", "product"), node("Add", "product bias", "y")],
        "outputs": ["y"],
    }


def bias(shift):
    return np.full(512, shift, "float32")


def assert_serves(client, name, shift):
    np.testing.assert_array_equal(client.model(name)(x=X)["y"][0], BASE[0] + shift)


def digests(*arrays):
    return {hashlib.sha256(array).hexdigest() for array in arrays}


def weight_files(folder, tenant="default"):
    return {path.name for path in folder.glob(f"{tenant}/weights/*")}


def file_of(folder, array):
    return folder / "default/weights" / hashlib.sha256(array).hexdigest()


def flip_a_bit(path, at):
    contents = bytearray(path.read_bytes())
    contents[at] ^= 1
    path.write_bytes(contents)


def held_bytes(client):
    stats = client.stats()
    return stats["tensor_bytes"] - stats["plan_cache"]["bytes"]


@pytest.fixture
def restart(start_server, tmp_path):
    """Each call kills the server on `tmp_path`, if there is one, and gives a client of the next."""
    servers = []

    def next_client(*flags):
        if servers:
            servers[-1].kill()
        servers.append(start_server("--data-dir", tmp_path, *flags))
        return servers[-1].connect()

    return next_client


# Sharing.


@pytest.mark.cpu_only
def test_equal_weights_are_stored_and_held_once_also_after_a_restart(restart, tmp_path):
    client = restart()
    for shift in range(4):
        publish(client, with_bias(shift), f"m{shift % 3}")
    assert weight_files(tmp_path) == digests(BASE, *map(bias, range(4)))
    assert file_of(tmp_path, BASE).read_bytes() == BASE.tobytes()
    for _ in range(2):
        for shift, name in enumerate(["m0@1", "m1", "m2", "m0"]):
            assert_serves(client, name, shift)
        assert BASE.nbytes < held_bytes(client) < 1.5 * BASE.nbytes
        client = restart()


@pytest.mark.cpu_only
def test_adapters_of_one_base_share_its_weights_its_graph_and_what_plans_derive(restart, tmp_path):
    """The graph is long, and its plans keep the sum of two weights."""
    nodes = [node("Add", "w w", "twice"), node("MatMul", "x twice", "h0")]
    nodes += [node("Identity", f"h{i}", f"h{i + 1}") for i in range(1000)]
    nodes += [node("MatMul", "h1000 last", "y")]
    variables = {"w": BASE / 2, "last": np.eye(512, dtype="float32")}
    graph = with_bias(0) | {"nodes": nodes, "variables": variables}
    client = restart()
    client.call("graph.load", name="base", graph=graph)
    for i in range(10):
        adapted = client.model("base").adapt(rank=1, targets=["last"], seed=i)
        (adapter,) = client.call("graph.describe", graph=adapted.name)["adapters"]
        adapted[adapter["a"]], adapted[adapter["b"]] = X, bias(i).reshape(512, 1)
        adapted.publish(f"m{i}")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 20_000
    assert len(weight_files(tmp_path)) == 4 + 10

    client, held, cached = restart(), [], []
    for i in range(10):
        y = client.model(f"m{i}")(x=X)["y"][0]
        np.testing.assert_allclose(y, BASE[0] + i * BASE[0, 0], atol=1e-5)
        held.append(held_bytes(client))
        cached.append(client.stats()["plan_cache"]["bytes"])
    assert held[-1] - held[0] < 0.1 * held[0]
    assert cached[0] - (cached[1] - cached[0]) >= BASE.nbytes


@pytest.mark.cpu_only
@pytest.mark.parametrize("nested", [False, True])
def test_a_constant_node_is_shared_as_a_variable_is(restart, tmp_path, nested):
    def graph(shift):
        tiny = node("Constant", "", "shift", value=np.float32([shift]))
        nodes = [tiny, node("Constant", "", "w", value=BASE), node("Gather", "w row", "first")]
        if nested:
            branch = {"inputs": [], "nodes": nodes[1:], "outputs": ["first"]}
            nodes = [tiny, node("If", "yes", "chosen", then_branch=branch, else_branch=branch)]
        nodes.append(node("Add", "chosen shift" if nested else "first shift", "y"))
        variables = {"yes": np.array(True), "row": np.array([0])}
        return with_bias(0) | {"nodes": nodes, "variables": variables}

    client = restart()
    for shift in range(3):
        publish(client, graph(shift), f"m{shift}")
    assert weight_files(tmp_path) == digests(BASE)
    client = restart()
    for shift in range(3):
        assert_serves(client, f"m{shift}", shift)
    assert held_bytes(client) < 1.5 * BASE.nbytes


def test_one_file_serves_graphs_that_read_it_in_other_shapes_and_formats(restart, tmp_path):
    rows = linear(BASE) | {"inputs": [port("x", "n", dtype="int64")]}
    rows["nodes"] = [node("Gather", "w x", "y")]
    client = restart()
    for name, graph in {"a": linear(BASE), "b": linear(BASE.reshape(256, -1)), "c": rows}.items():
        publish(client, graph, name)
    assert weight_files(tmp_path) == digests(BASE)
    for _ in range(2):
        np.testing.assert_array_equal(client.model("a")(x=X)["y"][0], BASE[0])
        np.testing.assert_array_equal(client.model("b")(x=X[:, :256])["y"][0], BASE[:2].ravel())
        np.testing.assert_array_equal(client.model("c")(x=[7])["y"][0], BASE[7])
        client = restart()


def test_a_weight_is_neither_written_nor_read_again(restart, tmp_path):
    client = restart()
    publish(client, with_bias(1), "a")
    written = file_of(tmp_path, BASE).stat()
    publish(restart(), with_bias(2), "b")
    assert file_of(tmp_path, BASE).stat().st_ctime_ns == written.st_ctime_ns

    client = restart()
    assert_serves(client, "a", 1)
    file_of(tmp_path, BASE).unlink()
    assert_serves(client, "b", 2)


def test_each_snapshot_of_a_trainer_has_the_weights_of_its_step(restart):
    """Withdrawing the first lets the step write its weights in place, after they were hashed."""
    client = restart()
    client.call("graph.load", name="g", graph=with_bias(0))
    trainer = client.model("g").trainer("mse", {"kind": "sgd", "lr": 256}, params=["bias"])
    for shift in (1, 2):
        trainer.step({"x": X, "target": BASE[:1] + shift})
        trainer.publish(f"m{shift}")
        if shift == 1:
            client.call("graph.unpublish", name="m1")
    np.testing.assert_allclose(restart().model("m2")(x=X)["y"], BASE[:1] + 2, atol=1e-5)


def test_tenants_share_no_weights(start_server, tmp_path):
    tokens = {tenant: tenant * 32 for tenant in "ab"}
    (tmp_path / "tokens").write_text("".join(f"{each} {tokens[each]}\n" for each in tokens))
    server = start_server("--token-file", tmp_path / "tokens")
    clients = [server.connect(token=token) for token in tokens.values()]
    for client in clients:
        publish(client, with_bias(1))
    clients[0].call("graph.unpublish", name="m")
    assert weight_files(server.data_dir, "a") == set()
    assert weight_files(server.data_dir, "b") == digests(BASE, bias(1))


# Freeing.


@pytest.mark.cpu_only
def test_withdrawing_frees_exactly_the_weights_that_no_version_uses(restart, tmp_path):
    client = restart("--keep-versions", 2)
    for name, shift in [("a", 1), ("a", 2), ("a", 3), ("b", 3)]:
        publish(client, with_bias(shift), name)
    assert weight_files(tmp_path) == digests(BASE, bias(2), bias(3))
    client.call("graph.unpublish", name="a@2")
    assert weight_files(tmp_path) == digests(BASE, bias(3))
    client.call("graph.unpublish", name="a")
    assert weight_files(tmp_path) == digests(BASE, bias(3))
    client.call("graph.unpublish", name="b")
    assert weight_files(tmp_path) == set()
    assert held_bytes(client) < 0.1 * BASE.nbytes


def test_a_server_writes_again_what_another_has_freed(start_server, restart, tmp_path):
    first, second = restart(), start_server("--data-dir", tmp_path).connect()
    publish(first, with_bias(1), "a")
    second.call("graph.unpublish", name="a")
    publish(first, with_bias(1), "b")
    assert_serves(second, "b", 1)


def test_the_quota_counts_a_shared_weight_once_and_a_refusal_leaves_none(restart, tmp_path):
    client = restart("--tenant-disk", "1500K")
    for shift in range(5):
        publish(client, with_bias(shift))
    with pytest.raises(tensord.ResourceExhausted, match="--tenant-disk"):
        publish(client, with_bias(9, BASE + 1))
    assert weight_files(tmp_path) == digests(BASE, *map(bias, range(5)))


def test_a_write_that_fails_takes_back_the_weights_before_it(start_server):
    server = start_server()
    graph = with_bias(1)
    graph["variables"] = dict(reversed(graph["variables"].items()))
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (BASE.nbytes // 2,) * 2)
    with pytest.raises(tensord.ResourceExhausted):
        publish(server.connect(), graph)
    assert (weight_files(server.data_dir), model_files(server)) == (set(), [])


@pytest.mark.parametrize("remover", ["a restart", "a publish", "a save"])
def test_the_weights_that_a_killed_change_left_are_removed(restart, tmp_path, remover):
    """A server that is killed in a change leaves the lock's file one byte long."""
    client = restart()
    for shift in (1, 2):
        publish(client, with_bias(shift))
    (tmp_path / "default/models/m/1.safetensors").unlink()
    (tmp_path / "default/models/.lock").write_bytes(b"\0")
    if remover == "a restart":
        restart()
    elif remover == "a publish":
        publish(client, linear([[1]]), "other")
    else:
        client.call("checkpoint.save", name="c")
    assert weight_files(tmp_path) == digests(BASE, bias(2))


# Damage.


@pytest.mark.parametrize("damage", ["flipped", "cut", "removed"])
def test_a_damaged_weight_is_data_loss_until_it_is_published_again(restart, tmp_path, damage):
    def spoil(path):
        if damage == "flipped":
            flip_a_bit(path, 1000)
        elif damage == "cut":
            path.write_bytes(path.read_bytes()[:-1])
        else:
            path.unlink()

    client = restart()
    for shift in (1, 2):
        publish(client, with_bias(shift), f"m{shift}")
    spoil(file_of(tmp_path, bias(1)))
    client = restart()
    with pytest.raises(tensord.DataLoss, match=r"m1@1.*variable\.bias"):
        client.model("m1")
    assert_serves(client, "m2", 2)

    spoil(file_of(tmp_path, BASE))
    publish(client, with_bias(1), "again")
    assert_serves(restart(), "m1", 1)


@pytest.mark.parametrize("where", ["digest", "format", "header"])
def test_no_weight_goes_while_a_damaged_version_may_need_it(restart, tmp_path, where):
    client = restart()
    for shift in (1, 2):
        publish(client, with_bias(shift), f"m{shift}")
    path = tmp_path / "default/models/m1/1.safetensors"
    sound = path.read_bytes()
    digest = file_of(tmp_path, bias(1)).name.encode()
    digit = next(i for i, byte in enumerate(digest) if chr(byte).isdigit())
    places = {"digest": sound.index(digest) + digit, "format": sound.index(b"\xa6format") + 7}
    flip_a_bit(path, places.get(where, 8))

    client = restart()
    client.call("graph.unpublish", name="m2")
    assert weight_files(tmp_path) == digests(BASE, bias(1), bias(2))
    client.call("graph.unpublish", name="m1")
    assert weight_files(tmp_path) == set()


@pytest.mark.parametrize("how", ["linked", "renamed"])
def test_no_weight_goes_while_a_version_is_set_aside(restart, tmp_path, how):
    publish(restart(), with_bias(1), "m")
    folder = tmp_path / "default/models/m"
    path = folder if how == "linked" else folder / "1.safetensors"
    aside = path.rename(tmp_path / "aside" if how == "linked" else folder / "1.safetensors.bak")
    if how == "linked":
        path.symlink_to(aside)

    with pytest.raises(
        tensord.ResourceExhausted, match="no unused weight can be removed: models/m"
    ):
        publish(restart("--tenant-disk", "64K"), with_bias(2), "other")
    path.unlink(missing_ok=True)
    aside.rename(path)
    assert_serves(restart(), "m", 1)


# Formats.


def test_a_folder_of_format_3_is_still_served(restart, tmp_path):
    """The fixture is y = x @ w + c + 1, where w is a variable and c a Constant, of 1 KB each."""
    shutil.copytree(STORED_FORMATS / "model-format-3", tmp_path / "default")
    numbers = np.arange(256, dtype="float32").reshape(16, 16)
    y = restart().model("m")(x=np.eye(16, dtype="float32"))["y"]
    np.testing.assert_array_equal(y, numbers + 2 * numbers + 1)


def test_a_version_of_an_older_format_does_not_keep_unused_weights(restart, tmp_path):
    (tmp_path / "default/models/old").mkdir(parents=True)
    old = STORED_FORMATS / "model-format-1.safetensors"
    shutil.copy(old, tmp_path / "default/models/old/1.safetensors")
    client = restart()
    publish(client, with_bias(1))
    client.call("graph.unpublish", name="m")
    assert weight_files(tmp_path) == set()
