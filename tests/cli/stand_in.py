"""Stands in for a service that starts at once: records its settings, then waits."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2_grpc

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
    record = FOLDER / f"{os.getpid()}.partial"
    record.write_text(json.dumps(dataclasses.asdict(settings) | {"pid": os.getpid()}))
    record.rename(FOLDER / f"{SERVICE}.json")
    if SERVICE == "gateway":
        HTTPServer((settings.host, settings.port), Health).serve_forever()
    server = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server.add_insecure_port(f"{settings.host}:{settings.port}")
    server.start()
    server.wait_for_termination()
