"""Reads variables back from a server."""


def get(client, name, **options):
    return client.call("var.get", name=name, **options)["value"]


def state(model):
    """The bytes of each variable, to compare two models bit for bit."""
    return {name: model[name].tobytes() for name in model.variables()}


def state_of(client, scope="trainer"):
    names = [variable["name"] for variable in client.call("var.list", scope=scope)["variables"]]
    return {name: client.call("var.get", scope=scope, name=name)["value"] for name in names}


def bits_of(client, scope="trainer"):
    return {name: value.tobytes() for name, value in state_of(client, scope).items()}
