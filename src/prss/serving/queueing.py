"""The bounded queue, between connections and the threads that answer them."""

import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request
from prometheus_client import Gauge, Histogram

from .drawing import HungUp
from .protocol import Refusal
from .service import Asked, Service

CLIENT_LEFT = "client_left"
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)


class Queue:
    """Each accepted request gets a thread. The guard's lock lets one at a time use the model."""

    def __init__(self, service: Service, size: int) -> None:
        self._service, self._size = service, size
        self._threads = ThreadPoolExecutor(size, "prss")
        self.accepted, self.retry_after = 0, 1
        Gauge("prss_queue", "Accepted requests.", registry=service.registry).set_function(
            lambda: self.accepted
        )
        self._seconds = Histogram(
            "prss_request_seconds",
            "From acceptance to reply.",
            buckets=_SECONDS,
            registry=service.registry,
        )

    def check_room(self) -> None:
        if self.accepted >= self._size:
            raise Refusal(429, "queue_full", "The queue is full. Try again shortly.")

    async def answer(self, request: Request, asked: Asked) -> dict[str, Any]:
        self.check_room()
        self.accepted += 1
        ahead, started, hung_up = self.accepted, time.monotonic(), threading.Event()
        # With the body read, the only message left is the client's leaving.
        listener = asyncio.ensure_future(request.receive())
        listener.add_done_callback(lambda _: hung_up.set())
        try:
            work = self._threads.submit(self._service.answer, asked, hung_up.is_set)
            reply = await asyncio.wrap_future(work)
        except HungUp:
            raise Refusal(499, CLIENT_LEFT, "The client hung up.") from None
        finally:
            listener.cancel()
            self.accepted -= 1
        self._seconds.observe(seconds := time.monotonic() - started)
        self.retry_after = math.ceil(seconds / ahead)
        return reply
