"""A Hugging Face hub on loopback, whose `main` can move and which can fail."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ERROR_CODES = {403: "GatedRepo", 404: "RepoNotFound"}
_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?()")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def _bytes(content):
    return content.encode() if isinstance(content, str) else content


def _hash(content):
    return hashlib.sha1(_bytes(content)).hexdigest()


class MockHub(ThreadingHTTPServer):
    failure = None  # "silence", or an HTTP status.
    answers_before_failure = 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.mains, self.commits, self.closed = {}, {}, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, model, files):
        """Move the model's `main` to a new commit with these texts or bytes, and return that."""
        commit = self.mains[model] = _hash(repr((model, files)))
        self.commits[commit] = files
        return commit

    def environment(self, cache):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.answers_before_failure:
            hub.answers_before_failure -= 1
        elif hub.failure == "silence":
            return hub.closed.wait()
        elif hub.failure:
            return self.reply(hub.failure, {"X-Error-Code": _ERROR_CODES.get(hub.failure, "")})
        path = unquote(urlsplit(self.path).path)
        found = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if not found or found[1] not in hub.mains:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        model, kind, revision, name = found.groups()
        commit = hub.mains[model] if revision in (None, "main") else revision
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": _hash(files[name])}
            return self.reply(200, headers, files[name])
        if kind == "tree":
            body = [
                {"type": "file", "path": name, "size": len(text), "oid": _hash(text)}
                for name, text in files.items()
            ]
        else:
            body = {"id": model, "sha": commit, "siblings": [{"rfilename": it} for it in files]}
        return self.reply(200, {}, json.dumps(body))

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers, text=""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(text)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(_bytes(text))

    def log_message(self, *_):
        pass
