"""Servers on loopback, for the tests to talk to."""

import hashlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants, hf_api

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


@contextmanager
def launched(*command, **options):
    """Runs a server that takes --port and has /health. Gives the process and its address."""
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    process = subprocess.Popen([BIN / command[0], *command[1:], "--port", str(port)], **options)

    def healthy():
        assert process.poll() is None, "the server exited"
        with suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=60):
            return True

    try:
        wait_until(healthy)
        yield process, address
    finally:
        process.kill()
        process.wait()


def reply(content, finish_reason="stop"):
    message = {"role": "assistant", "content": content}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


HANG = object()


@contextmanager
def chat_stub(*script):
    """Gives each (status, body) in turn and then repeats the last. Yields its address and log."""
    requests, closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((body, self.headers["Authorization"]))
            answer = script[min(len(requests), len(script)) - 1]
            if answer is HANG:
                closing.wait(120)
                return
            self.send_response(answer[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

        def log_message(self, *args): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            closing.set()
            server.shutdown()


@contextmanager
def file_server(folder):
    """Yields its address, and the paths that it was asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args): ...

        def do_GET(self):
            asked.append(self.path)
            super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@contextmanager
def hub_stub(repositories):
    """A model hub for folders by (id, revision). Yields its address."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args): ...

        def answer(self):
            path = self.path.partition("?")[0]
            found = re.match(r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+))?/?(.*)", path)
            api, name, verb, revision, file = found.groups() if found else [None] * 5
            commits = {hashlib.sha1(repr(key).encode()).hexdigest(): key for key in repositories}
            key = commits.get(revision, (name, revision or "main"))
            if not (folder := repositories.get(key)) or not (api or (folder / file).is_file()):
                return 404, {"X-Error-Code": "EntryNotFound" if folder else "RepoNotFound"}, b""
            commit = next(each for each in commits if commits[each] == key)
            files = {str(x.relative_to(folder)): x for x in folder.rglob("*") if x.is_file()}
            if verb == "tree":
                listed = [
                    {"type": "file", "path": k, "size": x.stat().st_size, "oid": _etag(x)}
                    for k, x in files.items()
                    if k.startswith(file)
                ]
                return 200, {}, json.dumps(listed).encode()
            if api:
                about = {"id": name, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
                return 200, {}, json.dumps(about).encode()
            return (
                200,
                {"X-Repo-Commit": commit, "ETag": _etag(files[file])},
                files[file].read_bytes(),
            )

        def do_GET(self):
            status, headers, body = self.answer()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _etag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def use_hub(monkeypatch, address, cache):
    """The client reads its settings once, as it is imported."""
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(hf_api.api, "endpoint", address)
