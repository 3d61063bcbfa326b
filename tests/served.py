"""The service in this process, on loopback."""

import base64
import io
import socket
import threading
from contextlib import contextmanager

import requests
import uvicorn
from commands import PLANTS
from PIL import Image

import prss
from prss.serving.access import Access
from prss.serving.app import create_app
from prss.serving.service import Service
from prss.testbed import load_paraphraser, load_thresholds

PLANT = PLANTS[0].prompt


@contextmanager
def serving(model, paraphraser=None, method=None, queue=8, guard=None, access=None, **settings):
    guard = guard or prss.Guard(
        model.pipe,
        load_thresholds(),
        paraphraser or load_paraphraser(),
        method,
        on_unresolved="ignore",
        **{name: settings.pop(name) for name in ("references", "mode") if name in settings},
    )
    settings.setdefault("brief", False)
    examples = [("Memorized", [PLANT, PLANTS[1].prompt])]
    app = create_app(Service(guard, model, **settings), access or Access(), queue, examples)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def post(address, prompt, query="", key="", **fields):
    return requests.post(
        f"{address}/v1/images/generations{query}",
        json={"prompt": prompt} | fields,
        headers={"Authorization": f"Bearer {key}"},
        timeout=120,
    )


def accepted(address):
    return requests.get(f"{address}/health", timeout=60).json()["queue"]


def decoded(content):
    return Image.open(io.BytesIO(base64.b64decode(content)))


class Stalled:
    """A paraphraser that waits to be released, and then fails."""

    def __init__(self):
        self.asked, self.released = threading.Event(), threading.Event()

    def __call__(self, prompt):
        self.asked.set()
        self.released.wait(120)
        raise ConnectionError("the LLM is dead")
