"""Attack a model behind an HTTP server that limits its rate, and that is swapped during a run.

The server runs on loopback, in this process. Run: python examples/http_endpoint.py
"""

import contextlib
import http.client
import io
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax
import numpy as np

import jaxrobust as jrb

FEATURES, CLASSES, ROWS, BUDGET = 20, 4, 16, 120
SERVER_RATE, SERVER_BURST = 1000, 64


def weights(version: int) -> np.ndarray:
    return np.random.default_rng(version).normal(size=(FEATURES, CLASSES))


def encode(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


class Service(HTTPServer):
    """Scores rows, at most SERVER_RATE a second, and changes model after `swap_after` rows."""

    def __init__(self, swap_after: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.swap_after, self.received = swap_after, 0
        self.allowance, self.updated = float(SERVER_BURST), time.monotonic()

    def score(self, x: np.ndarray) -> np.ndarray | None:
        self.received += len(x)
        now = time.monotonic()
        self.allowance = min(self.allowance + (now - self.updated) * SERVER_RATE, SERVER_BURST)
        self.updated = now
        if self.allowance < len(x):
            return None
        self.allowance -= len(x)
        return (x - 0.5) @ weights(2 if self.received > self.swap_after else 1)


class Handler(BaseHTTPRequestHandler):
    server: Service

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        logits = self.server.score(np.load(io.BytesIO(request)))
        self.send_response(HTTPStatus.TOO_MANY_REQUESTS if logits is None else HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(b"" if logits is None else encode(logits))

    def log_message(self, format: str, *args: object) -> None:
        """Stay quiet."""


@contextlib.contextmanager
def serving(swap_after: float) -> Iterator[Service]:
    with Service(swap_after) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()


def ask(port: int, x: np.ndarray) -> np.ndarray:
    """The client. Whatever it raises, a timeout too, is charged and retried."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as link:
        link.request("POST", "/predict", encode(x))
        with link.getresponse() as response:
            if response.status != HTTPStatus.OK:
                raise ConnectionError(f"HTTP {response.status}")
            return np.load(io.BytesIO(response.read()))


def attack(rate_limit: float | None, swap_after: float = np.inf) -> tuple[jrb.QueryReport, int]:
    """The report, and how many rows the server received."""
    x = np.random.default_rng(0).random((ROWS, FEATURES), np.float32)
    y = ((x - 0.5) @ weights(1)).argmax(1)
    policy = jrb.QueryPolicy(rate_limit=rate_limit, canary_every=20)
    with serving(swap_after) as service:
        oracle = jrb.Oracle(lambda x: ask(service.server_port, x), output="logits", version="1")
        report = jrb.evaluate_queries(
            oracle, jrb.Linf(0.03), x, y, key=jax.random.key(0), budget=BUDGET, policy=policy
        )
        return report, service.received


def main() -> None:
    runs = {
        "Within the server's rate": attack(rate_limit=0.8 * SERVER_RATE),
        "With no rate limit, so that refused calls are charged and retried": attack(None),
        "With the model swapped midway": attack(0.8 * SERVER_RATE, swap_after=600),
    }
    for title, (report, received) in runs.items():
        print(f"== {title}\n\n{report}\n\nThe server received {received:,} rows.\n")


if __name__ == "__main__":
    main()
