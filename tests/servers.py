"""Servers on loopback, for the tests to talk to."""

import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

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
