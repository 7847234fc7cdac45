"""A gateway over a scripted stack, and ways to call it."""

import dataclasses
import json
import socket
from contextlib import contextmanager

import httpx

from lockstep_gateway.server import listening

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


class Gateway:
    def __init__(self, http):
        self.http = http

    def post(self, path, body):
        # The standard library writes NaN and lone surrogates, as a careless client would.
        return self.http.post(path, content=json.dumps(body))

    def reply(self, path, **body):
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def choice(self, **body):
        (choice,) = self.reply(COMPLETIONS, **body)["choices"]
        return choice

    def chunks(self, path, **body):
        response = self.post(path, {**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def socket_with(self, path, body):
        """A connection that has sent the request and read nothing."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port))
        connection.sendall(head.encode() + data)
        return connection


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def http_client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)


@contextmanager
def gateway_over(stack, **settings):
    server = listening(dataclasses.replace(stack.settings, **stack.addresses | settings))
    with stack.portal.wrap_async_context_manager(server) as port, http_client(port) as http:
        yield Gateway(http)
