"""Puts the routes, the error shape and the OpenAPI document together."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from lockstep.client import AsyncClient
from lockstep.errors import LockstepError
from lockstep.settings import Settings
from lockstep_gateway import playground
from lockstep_gateway.dialects.messages.request import CountTokensBody, MessagesBody
from lockstep_gateway.dialects.responses.request import ResponsesBody
from lockstep_gateway.errors import error_response
from lockstep_gateway.routes import Routes
from lockstep_gateway.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from lockstep_gateway.weights import WeightRoutes

_SCHEMA_PATH = "#/components/schemas/{model}"


def create_app(client: AsyncClient, settings: Settings) -> ASGIApp:
    # FastAPI's own pages load their scripts from other hosts, so only the document is served.
    app = FastAPI(
        title="Lockstep",
        version=version("lockstep-serve"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    for kind in (LockstepError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)

    routes = Routes(client, settings)
    posts = (
        ("/v1/completions", routes.completions, CompletionBody),
        ("/v1/chat/completions", routes.chat_completions, ChatBody),
        ("/v1/responses", routes.responses, ResponsesBody),
        ("/v1/responses/input_tokens", routes.input_tokens, ResponsesBody),
        ("/v1/messages", routes.messages, MessagesBody),
        ("/v1/messages/count_tokens", routes.count_tokens, CountTokensBody),
        ("/tokenize", routes.tokenize, TokenizeBody),
        ("/detokenize", routes.detokenize, DetokenizeBody),
    )
    for path, route, schema in posts:
        app.add_api_route(path, route, methods=["POST"], openapi_extra=_request_body(schema))
    app.add_api_route("/v1/models", routes.models)
    app.add_api_route("/v1/models/{name:path}", routes.model)
    app.add_api_route("/tokenizer_info", routes.tokenizer_info)
    app.add_api_route("/health", routes.health)
    app.add_api_route("/metrics", routes.metrics, response_class=PlainTextResponse)
    WeightRoutes(client, settings).add_to(app)
    for path in playground.PATHS:
        app.add_route(path, playground.serve_file, include_in_schema=False)

    # The routes read their own bodies, so FastAPI does not know these schemas. It keeps the
    # document that it returns.
    _, schemas = models_json_schema(
        [(schema, "validation") for _, _, schema in posts], ref_template=_SCHEMA_PATH
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return _without_trailing_slash(app)


def _request_body(schema: type[BaseModel]) -> dict[str, Any]:
    content = {"schema": {"$ref": _SCHEMA_PATH.format(model=schema.__name__)}}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def _without_trailing_slash(app: ASGIApp) -> ASGIApp:
    """Serves the path in place: many clients do not follow the redirect of a POST."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "path": scope["path"].rstrip("/") or "/"}, receive, send)

    return serve
