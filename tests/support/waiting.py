"""Waits for what a server does in its own time."""

import time

PATIENCE_S = 60


def eventually(condition):
    give_up = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < give_up, "it never came about"
        time.sleep(0.005)


def await_running(observer, count=1):
    eventually(lambda: observer.call("server.stats")["running_requests"] == count)
