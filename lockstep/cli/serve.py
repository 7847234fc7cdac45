"""`lockstep serve`: the three services as child processes."""

import http.client
import json
import os
import signal
import socket
import ssl
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from lockstep._curl import curl_line
from lockstep._service import hub
from lockstep._service.access import server_identity
from lockstep._service.children import Children
from lockstep._service.commands import (
    TORCHRUN_VARIABLE,
    require_installed,
    service_command,
    service_environment,
)
from lockstep._service.gguf.model import GgufModel
from lockstep._service.serving import join_address
from lockstep._service.startup import StartupError
from lockstep.cli.placement import place_on_gpus
from lockstep.cli.supervisor import Part, keep_running, start_all
from lockstep.probe import is_serving
from lockstep.settings import Settings, flag_name, variable_name

# Only the gateway follows --host and has TLS: the gRPC services stay on this machine.
_LOOPBACK = "127.0.0.1"
_HEALTH_SECONDS = 10  # Longer than the gateway waits for a service.
_EXIT_SECONDS = 5  # What a service may take to exit once it has drained.


class _Signalled(BaseException):
    """Not an Exception, so that it also gets through a download."""


def serve(settings: Settings) -> None:
    """Run until a signal, or until a service cannot start."""
    with suppress(_Signalled):
        _raise_on_signals()
        require_installed("generator")
        server_identity(settings)
        services = plan_services(pin_commits(settings))
        services["generator"] = place_on_gpus(services["generator"])
        model = _fetch(settings)
        (gateway,) = services["gateway"]
        print(
            f"gRPC: tokenizer on {gateway.tokenizer}, generator on {gateway.generator}", flush=True
        )
        parts = [_part(name, own) for name, replicas in services.items() for own in replicas]
        with Children(_EXIT_SECONDS) as children:
            start_all(children, parts, lambda: _health(settings) == 200)
            with suppress(_Signalled):
                print(welcome(settings, model), flush=True)
                # No drain lasts this long.
                keep_running(children, parts, settings.hang_seconds + settings.drain_seconds)
            for part in parts:
                part.stop_checking()
            # First, since its open requests need the others. A second signal ends the wait.
            children.stop("gateway", settings.drain_seconds + _EXIT_SECONDS)


def pin_commits(settings: Settings) -> Settings:
    """So that every replica, and every restart, loads the same files however the branch moves."""
    pinned = replace(settings, revision=hub.pinned_revision(settings.model, settings.revision))
    if not settings.draft or settings.speculate in ("off", 0):
        return pinned
    commit = hub.pinned_revision(settings.draft, settings.draft_revision)
    return replace(pinned, draft_revision=commit)


def plan_services(settings: Settings) -> dict[str, list[Settings]]:
    """Each replica's settings. Every port is tried now, not after minutes of loading."""
    local = replace(settings, host=_LOOPBACK, tls_cert=None, tls_key=None)
    plan: dict[str, list[Settings]] = {"tokenizer": [], "generator": []}
    with ExitStack() as held:
        held.enter_context(_listen(settings.host, settings.port, "port"))
        for service, replicas in plan.items():
            first = getattr(settings, setting := f"{service}_port")
            for index in range(settings.replicas):
                listener = _listen(_LOOPBACK, first + index if first else 0, setting)
                replicas.append(replace(local, port=held.enter_context(listener).getsockname()[1]))
    tokenizers, generators = (
        ",".join(join_address(each.host, each.port) for each in replicas)
        for replicas in plan.values()
    )
    return plan | {"gateway": [replace(settings, tokenizer=tokenizers, generator=generators)]}


def welcome(settings: Settings, model: Path) -> str:
    """The URL, and a request to paste. `model` is a folder or a GGUF file."""
    scheme = "https" if settings.tls_cert else "http"
    url = f"{scheme}://{join_address(_reachable_host(settings), settings.port)}"
    body: dict[str, object] = {"model": settings.served_model_name or settings.model}
    if settings.chat_template or _has_chat_template(model):
        path = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": "Why is the sky blue?"}]
    else:
        path = "/v1/completions"
        body["prompt"] = "The sky is blue because"
    key = variable_name("api_key") if settings.api_key else None
    curl = curl_line(url + path, {**body, "max_tokens": 64}, key)
    return f"Lockstep is ready at {url}\n\nOpen that for the playground, or paste:\n\n  {curl}\n"


def _fetch(settings: Settings) -> Path:
    """What the tokenizer and the generator both read, so that only one process downloads it."""
    file = hub.fetch_gguf(settings.model, settings.revision)
    return file or hub.fetch(settings.model, settings.revision)


def _raise_on_signals() -> None:
    def handle(*_: object) -> NoReturn:
        raise _Signalled

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Else we run under nohup.
        signal.signal(signal.SIGHUP, handle)


def _part(service: str, own: Settings) -> Part:
    command, environment = service_command(service), service_environment(service, own, os.environ)
    environment.pop(TORCHRUN_VARIABLE, None)  # Its generators are not torchrun's ranks.
    if service == "gateway":  # Its 503 is no fault of its own.
        return Part(service, command, environment, lambda: _health(own) is not None)
    address = join_address(own.host, own.port)
    name = f"{service} at {address}" if own.replicas > 1 else service
    return Part(name, command, environment, partial(is_serving, address))


def _listen(host: str, port: int, setting: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        cause = hub.first_line(error).partition(" (while")[0].rpartition("] ")[2]
        flags = "--host or --port" if setting == "port" else flag_name(setting)
        raise StartupError(
            f"Cannot listen on {join_address(host, port)} ({cause}): choose another with {flags}."
        ) from error


def _reachable_host(settings: Settings) -> str:
    return {"": _LOOPBACK, "0.0.0.0": _LOOPBACK, "::": "::1"}.get(settings.host, settings.host)


def _health(settings: Settings) -> int | None:
    """The status of the gateway's /health, if it answers."""
    # http.client, unlike urllib, sends nothing through the user's proxy.
    host, port = _reachable_host(settings), settings.port
    connection = http.client.HTTPConnection(host, port, timeout=_HEALTH_SECONDS)
    if settings.tls_cert:
        # The certificate is for a public name. This asks our own child, and sends no secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(
            host, port, timeout=_HEALTH_SECONDS, context=context
        )
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status
    return None


def _has_chat_template(model: Path) -> bool:
    if model.is_file():
        return bool(GgufModel(model).get("tokenizer.chat_template", ""))
    config = model / "tokenizer_config.json"
    return (model / "chat_template.jinja").is_file() or (
        config.is_file() and bool(json.loads(config.read_bytes()).get("chat_template"))
    )
