"""The inputs, outputs or variables that the server describes."""

from collections.abc import Sequence
from typing import Any


def by_name(ports: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """Each one's description, in order. The server may give just a name."""
    described = ({"name": port} if isinstance(port, str) else port for port in ports)
    return {port["name"]: port for port in described}
