"""A parameter server: workers push row-sparse gradients, and a hook on the server applies them.

The model is a million-row table that learns the square root of each row's id, for a few ids. No
worker ever holds the table, and each update touches only the rows of its batch.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensord

SHAPE = (1_000_000, 1)
IDS = np.arange(0, SHAPE[0], 10_000)
WORKERS, STEPS, BATCH, RATE = 4, 200, 16, 0.25


def serve(owner: tensord.Client) -> str:
    """Sets up the table and its update rule, and returns the session for workers to attach to."""
    session = owner.open_session()
    owner.call("var.put", name="table", value=np.zeros(SHAPE, "float32"), requires_grad=True)
    descent = tensord.Graph()
    table = descent.input("table", "float32", SHAPE)
    descent.update(table, table - RATE * descent.input("table@GRAD", "float32", SHAPE))
    owner.call(
        "grad.hook", name="table", graph=owner.load(descent).name, when="reduced", clear=True
    )
    return session


def errors(client: tensord.Client, ids: np.ndarray) -> np.ndarray:
    rows = client.call("var.get", name="table", rows=ids.tolist())["value"]
    return np.asarray(rows - np.sqrt(ids)[:, None], "float32")


def work(address: str, session: str, seed: int) -> None:
    random = np.random.default_rng(seed)
    with tensord.connect(address, session=session) as client:
        for _ in range(STEPS):
            ids = random.choice(IDS, BATCH, replace=False)
            gradient = tensord.RowSparse(errors(client, ids), ids.tolist(), SHAPE[0])
            client.call("grad.accumulate", name="table", value=gradient)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    options = parser.parse_args()

    with tensord.connect(options.server) if options.server else tensord.local() as owner:
        address = owner.server.address if owner.server else options.server
        session = serve(owner)
        print(f"largest error before: {abs(errors(owner, IDS)).max():.4f}")
        with ThreadPoolExecutor(WORKERS) as pool:
            for worker in [pool.submit(work, address, session, seed) for seed in range(WORKERS)]:
                worker.result()
        print(f"largest error after: {abs(errors(owner, IDS)).max():.4f}")


if __name__ == "__main__":
    main()
