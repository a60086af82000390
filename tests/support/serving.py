"""A real server on a free loopback port, and a plain client for it."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection

from qworkbench.serve.app import Server
from qworkbench.serve.model import Limits, Served

PATIENCE = 120


class Client:
    def __init__(self, port, server=None):
        self.port, self.server = port, server

    def send(self, path, body=None, **options):
        """Like `curl -d`, it calls the body a form. The connection is returned with its reply unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/x-www-form-urlencoded"} | options
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, status=200):
        connection = self.send(path, body)
        response = connection.getresponse()
        self.headers, text = response.headers, response.read().decode()
        connection.close()
        assert response.status == status, text
        return text if "event-stream" in self.headers["content-type"] else json.loads(text)

    def generate(self, inputs="What is AI?", status=200, **parameters):
        return self.ask("/generate", {"inputs": inputs, "parameters": parameters}, status)

    def ids(self, **parameters):
        return [token["id"] for token in self.generate(return_details=True, **parameters)["tokens"]]


@contextmanager
def serving(loaded, access=None, **limits):
    server = Server(Served(loaded, "tiny", Limits(**{"requests": 32, "tokens": loaded.context} | limits)), access)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(listener.getsockname()[1], server)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
