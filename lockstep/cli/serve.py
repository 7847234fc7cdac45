"""`lockstep serve`: the three services as child processes."""

import http.client
import json
import os
import shlex
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from lockstep import hub
from lockstep.cli.children import Children
from lockstep.cli.services import require_installed, service_command, service_environment
from lockstep.serving import join_address
from lockstep.settings import Settings, flag_name
from lockstep.startup import StartupError

# The gRPC services take any caller, so only the gateway follows --host.
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.1


class _Signalled(BaseException):
    """Not an Exception, so that it also gets through a download."""


def serve(settings: Settings) -> None:
    """Run until a signal, or until a service ends."""
    with suppress(_Signalled):
        _raise_on_signals()
        require_installed("generator")
        services = plan_services(settings)
        folder = hub.fetch(settings.model, settings.revision)
        if settings.draft and settings.speculate not in ("off", 0):
            hub.fetch(settings.draft, settings.draft_revision)
        gateway = services["gateway"]
        print(
            f"gRPC: tokenizer on {gateway.tokenizer}, generator on {gateway.generator}", flush=True
        )
        with Children() as children:
            for name, own in services.items():
                children.start(
                    name, service_command(name), service_environment(name, own, os.environ)
                )
            while not _is_healthy(settings):
                _watch(children)
            print(welcome(settings, folder), flush=True)
            while True:
                _watch(children)


def plan_services(settings: Settings) -> dict[str, Settings]:
    """Each service's settings. Every port is tried now, not after minutes of loading."""
    with ExitStack() as held:
        held.enter_context(_listen(settings.host, settings.port, "port"))
        tokenizer, generator = (
            held.enter_context(_listen(_LOOPBACK, getattr(settings, it) or 0, it)).getsockname()[1]
            for it in ("tokenizer_port", "generator_port")
        )
    return {
        "tokenizer": replace(settings, host=_LOOPBACK, port=tokenizer),
        "generator": replace(settings, host=_LOOPBACK, port=generator),
        "gateway": replace(
            settings,
            tokenizer=join_address(_LOOPBACK, tokenizer),
            generator=join_address(_LOOPBACK, generator),
        ),
    }


def welcome(settings: Settings, model_folder: Path) -> str:
    """The URL, and a request to paste."""
    url = f"http://{join_address(_reachable_host(settings), settings.port)}"
    body: dict[str, object] = {"model": settings.served_model_name or settings.model}
    if settings.chat_template or _has_chat_template(model_folder):
        path = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": "Why is the sky blue?"}]
    else:
        path = "/v1/completions"
        body["prompt"] = "The sky is blue because"
    data = shlex.quote(json.dumps({**body, "max_tokens": 64}))
    return (
        f"Lockstep is ready at {url}\n\n"
        f"  curl {shlex.quote(url + path)} -H 'Content-Type: application/json' \\\n"
        f"    -d {data}\n"
    )


def _raise_on_signals() -> None:
    def handle(*_: object) -> NoReturn:
        raise _Signalled

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Else we run under nohup.
        signal.signal(signal.SIGHUP, handle)


def _watch(children: Children) -> None:
    time.sleep(_POLL_SECONDS)
    if ended := children.first_ended():
        raise StartupError(f"The {ended}, so the other services were stopped.")


def _listen(host: str, port: int, setting: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = hub.first_line(error).partition(" (while")[0].rpartition("] ")[2]
        flags = "--host or --port" if setting == "port" else flag_name(setting)
        raise StartupError(
            f"Cannot listen on {join_address(host, port)} ({cause}): choose another with {flags}."
        ) from error


def _reachable_host(settings: Settings) -> str:
    return {"": _LOOPBACK, "0.0.0.0": _LOOPBACK, "::": "::1"}.get(settings.host, settings.host)


def _is_healthy(settings: Settings) -> bool:
    # http.client, unlike urllib, sends nothing through the user's proxy.
    connection = http.client.HTTPConnection(_reachable_host(settings), settings.port, timeout=5)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").is_file() or (
        config.is_file() and bool(json.loads(config.read_bytes()).get("chat_template"))
    )
