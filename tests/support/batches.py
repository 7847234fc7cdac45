"""Runs `lockstep batch` and `lockstep verify` in this process, on two files in a folder."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from lockstep.cli import main
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def request(custom_id, url=COMPLETIONS, **fields):
    asked = {COMPLETIONS: {"prompt": f"Hello {custom_id}"}, RESPONSES: {"input": "Hi"}}
    body = {**asked.get(url, {"messages": HI}), "max_tokens": 6, "seed": 1, **fields}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def one_for_each_route(**fields):
    routes = {"text": COMPLETIONS, "chat": CHAT, "response": RESPONSES, "message": MESSAGES}
    return [request(name, url, **fields) for name, url in routes.items()]


def jsonl(lines):
    """Bytes go in as they are."""
    encoded = (it if isinstance(it, bytes) else json.dumps(it).encode() for it in lines)
    return b"".join(line + b"\n" for line in encoded)


@dataclass
class Ended:
    status: int
    said: str


class Job:
    def __init__(self, folder, *source):
        """`source` is MODEL or --url URL, with any flags."""
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.source = source

    def arguments(self, command, *flags):
        return list(map(str, (command, *self.source, "-i", self.input, "-o", self.output, *flags)))

    def batch(self, *flags):
        return self._run("batch", *flags)

    def verify(self, *flags):
        return self._run("verify", *flags)

    def run(self, lines, *flags):
        """The results of a fresh run."""
        self.input.write_bytes(lines if isinstance(lines, bytes) else jsonl(lines))
        self.output.unlink(missing_ok=True)
        ended = self.batch(*flags)
        assert ended.status == 0, ended.said
        return self.results()

    def results(self):
        return list(map(json.loads, self.output.read_bytes().splitlines()))

    def _run(self, *arguments):
        said, status = io.StringIO(), 0
        with redirect_stdout(said), redirect_stderr(said):
            try:
                main(self.arguments(*arguments))
            except SystemExit as end:
                status = end.code
        if isinstance(status, str):
            return Ended(1, said.getvalue() + status)
        return Ended(status, said.getvalue())


def reply(result):
    return result["response"]["body"]
