"""The routes that change weights or pause, in the shapes of SGLang, prime-rl and vLLM.

None of them is cancelled when its caller leaves, so a timeout cannot cut an update short.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from lockstep.client import AsyncClient
from lockstep.client._requests import checks
from lockstep.errors import (
    InvalidRequestError,
    LockstepError,
    PermissionDeniedError,
    UnavailableError,
)
from lockstep.settings import Settings
from lockstep_gateway.body import BodyReader
from lockstep_gateway.errors import describe
from lockstep_gateway.schemas import Shape
from lockstep_gateway.sending import json_response
from lockstep_gateway.served_model import ServedModel

Schema = TypeVar("Schema", bound=Shape)
Name = Annotated[str, Field(min_length=1, max_length=256)]
Folder = Annotated[str, Field(min_length=1, max_length=1024)]


class UpdateFromDiskBody(Shape):
    model_path: Folder
    """A folder of safetensors that every generator can read."""
    weight_version: Annotated[str, Field(max_length=256)] = ""
    """Your own name for these weights. It changes no bit."""
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    """End the requests in flight, which otherwise finish on the old weights."""
    keep_pause: bool = False
    """Stay paused afterwards, until `/resume`."""


class UpdateBody(Shape):
    weight_dir: Folder
    """A folder of safetensors that every generator can read."""


class PauseBody(Shape):
    mode: Literal["wait", "abort", "keep"] | None = None
    """What becomes of the requests in flight. It may be given in the query instead."""


class LoadAdapterBody(Shape):
    lora_name: Name
    """The `model` that requests will name."""
    lora_path: Folder
    """A folder that PEFT saved, which every generator can read."""
    load_inplace: bool = False
    """Replace the adapter of this name, if there is one."""


class UnloadAdapterBody(Shape):
    lora_name: Name
    lora_path: str | None = None
    """Ignored."""


class WeightRoutes:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self._client, self._allowed = client, settings.allow_updates
        self._model = ServedModel(client, settings)
        self._bodies = BodyReader(settings)

    def add_to(self, app: FastAPI) -> None:
        routes = (
            ("POST", "/update_weights_from_disk", self.update_from_disk, UpdateFromDiskBody),
            ("POST", "/update_weights", self.update, UpdateBody),
            ("POST", "/pause", self.pause, PauseBody),
            ("POST", "/resume", self.resume, None),
            ("GET", "/is_paused", self.is_paused, None),
            ("POST", "/v1/load_lora_adapter", self.load_adapter, LoadAdapterBody),
            ("POST", "/v1/unload_lora_adapter", self.unload_adapter, UnloadAdapterBody),
            ("POST", "/reset_prefix_cache", self.reset_prefix_cache, None),
        )
        for method, path, route, schema in routes:
            app.add_api_route(
                path,
                route,
                methods=[method],
                dependencies=[Depends(self._admit)],
                openapi_extra=_request_body(schema) if schema else None,
            )

    async def update_from_disk(self, request: Request) -> Response:
        """Serve the weights in a folder, as in SGLang."""
        try:
            body = await self._read(request, UpdateFromDiskBody)
            with _as_fields(weights="model_path"):
                fingerprint = await self._update_from_disk(body)
        except LockstepError as error:
            status, reply = describe(error)
            outcome = _sglang_outcome(False, reply["error"]["message"])
            return json_response(outcome | reply, status)
        outcome = _sglang_outcome(True, "The weights were updated.")
        version = body.weight_version or None
        return json_response(
            outcome | {"system_fingerprint": fingerprint, "weight_version": version}
        )

    async def update(self, request: Request) -> Response:
        """Serve the weights in a folder, as in prime-rl."""
        body = await self._read(request, UpdateBody)
        with _as_fields(weights="weight_dir"):
            fingerprint = await self._client.update_weights(body.weight_dir)
        return json_response({"status": "ok", "system_fingerprint": fingerprint})

    async def pause(self, request: Request) -> Response:
        """Hold new requests until `/resume`. Those in flight finish, end or stand still."""
        modes: set[Any] = set(request.query_params.getlist("mode"))
        raw = await self._bodies.receive(request)
        if raw.data.strip():
            body, _ = await self._bodies.read(raw, PauseBody, lambda body, settings: None)
            modes |= {body.mode} - {None}
        if len(modes) > 1:
            raise InvalidRequestError("mode is given twice, with different values.", "mode")
        await self._client.pause(modes.pop() if modes else _older_mode(request))
        return json_response({"status": "paused"})

    async def resume(self) -> Response:
        """End a pause."""
        await self._client.resume()
        return json_response({"status": "resumed"})

    async def is_paused(self) -> Response:
        """Whether new requests are held."""
        return json_response({"is_paused": await self._client.is_paused()})

    async def load_adapter(self, request: Request) -> Response:
        """Serve a LoRA adapter as a model of its own."""
        body = await self._read(request, LoadAdapterBody)
        await self._refuse_the_models_name(body.lora_name)
        with (
            _as_fields(weights="lora_path", name="lora_name"),
            checks.renaming({"in_place": "load_inplace"}),
        ):
            fingerprint = await self._client.load_adapter(
                body.lora_name, body.lora_path, in_place=body.load_inplace
            )
        # vLLM answers with this text and no JSON, so the fingerprint goes in a header.
        text = f"Success: LoRA adapter '{body.lora_name}' added successfully."
        return PlainTextResponse(text, headers={"x-system-fingerprint": fingerprint})

    async def unload_adapter(self, request: Request) -> Response:
        """Stop serving a LoRA adapter."""
        body = await self._read(request, UnloadAdapterBody)
        with _as_fields(name="lora_name"):
            await self._client.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def reset_prefix_cache(self) -> Response:
        """Forget the cached prompts. It changes no bit."""
        await self._client.reset_prefix_cache()
        return json_response({"success": True})

    async def _admit(self, request: Request) -> None:
        if not self._allowed:
            raise PermissionDeniedError("This route is off. Start the server with --allow-updates.")
        # Any page may post a form to localhost. Browsers mark what a page sends with these headers,
        # also when the page has pointed its own name at this machine.
        headers = request.headers
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise PermissionDeniedError(
                "A web page may not call this route: the request has an Origin or Sec-Fetch-Site "
                "header."
            )

    async def _read(self, request: Request, schema: type[Schema]) -> Schema:
        raw = await self._bodies.receive(request)
        body, _ = await self._bodies.read(raw, schema, lambda body, settings: None)
        return body

    async def _update_from_disk(self, body: UpdateFromDiskBody) -> str:
        client, resume = self._client, False
        if body.abort_all_requests or body.keep_pause:
            resume = not await client.is_paused()
            if body.abort_all_requests or resume:
                await client.pause("abort" if body.abort_all_requests else "wait")
        try:
            fingerprint = await client.update_weights(
                body.model_path, weight_version=body.weight_version
            )
            resume &= not body.keep_pause
            return fingerprint
        finally:
            if resume:
                await client.resume()

    async def _refuse_the_models_name(self, name: str) -> None:
        # While every generator is kept out there is no info, and this load may be the cure.
        with suppress(UnavailableError):
            if name == self._model.name(await self._model.info()):
                message = f"lora_name {name!r} is the name of the model itself."
                raise InvalidRequestError(message, "lora_name")


def _older_mode(request: Request) -> Literal["wait", "abort"]:
    """vLLM's switch from before it had modes."""
    name = "wait_for_inflight_requests"
    value = request.query_params.get(name, "true").lower()
    if value not in ("true", "1", "false", "0"):
        raise checks.refusal(name, "true or false", value)
    return "wait" if value in ("true", "1") else "abort"


def _sglang_outcome(success: bool, message: str) -> dict[str, Any]:
    return {"success": success, "message": message, "num_paused_requests": 0}


@contextmanager
def _as_fields(**fields: str) -> Iterator[None]:
    """Makes a refusal's `param` the body's field in place of the client's argument."""
    try:
        yield
    except InvalidRequestError as error:
        error.param = fields.get(error.param or "", error.param)
        raise


def _request_body(schema: type[Shape]) -> dict[str, Any]:
    document = schema.model_json_schema()
    content = {"application/json": {"schema": document}}
    return {"requestBody": {"required": "required" in document, "content": content}}
