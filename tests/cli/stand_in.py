"""Stands in for a service that starts at once: records its settings, then waits."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from lockstep.settings import parse_settings

FOLDER, SERVICE = Path(__file__).parent, Path(__file__).stem.removeprefix("lockstep_")


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        (FOLDER / "asked").touch()
        self.send_response(200 if (FOLDER / "loaded").exists() else 503)
        self.end_headers()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    settings = parse_settings(SERVICE)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"{SERVICE} was asked to stop"))
    if SERVICE == "generator":
        subprocess.Popen(["sleep", "300"])
    record = FOLDER / f"{SERVICE}.partial"
    record.write_text(json.dumps(dataclasses.asdict(settings) | {"pid": os.getpid()}))
    record.rename(record.with_suffix(".json"))
    if SERVICE == "gateway":
        HTTPServer((settings.host, settings.port), Health).serve_forever()
    signal.pause()
