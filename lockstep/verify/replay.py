"""Checks one result by making it again, with its own ids as the prediction.

A prediction changes only the speed: a true answer is confirmed in one pass, and a false one gets
the answer that the model really gives. Then the two lines must be equal, field by field.
"""

from copy import deepcopy

from lockstep.batch.records import Record, record_fields
from lockstep.batch.requests import Request, Requests, quoted
from lockstep.batch.routes import ROUTES, Json, field
from lockstep.batch.server import Reply, Served, Server
from lockstep.verify.differences import field_difference, token_difference
from lockstep.verify.findings import Finding, Verdict
from lockstep.verify.pairing import Pair


async def replay(pair: Pair, requests: Requests, server: Server) -> Finding:
    request, record = pair.request, pair.record
    if doubt := _another_model(record, server.served):
        return Finding(Verdict.CANNOT_TELL, pair.place, doubt)
    reply = None if request.problem else await _reply(request, record, server)
    true = record_fields(request, reply, requests, server.served)
    # These two say where the request stood in its file, so an excerpt can be verified too.
    true["lockstep"]["input_sha256"] = record.input_digest
    if true["error"]:
        true["error"]["line"] = field(record.fields, "error", "line")
    if not (difference := _difference(request, record, true)):
        return Finding(Verdict.VERIFIED, pair.place)
    if _differs_only_in_words(record, true):
        words = quoted(true["error"]["message"])
        detail = f"The request is refused here too, but in other words: {words}"
        return Finding(Verdict.CANNOT_TELL, pair.place, detail)
    return Finding(Verdict.FAILED, pair.place, difference)


def _another_model(record: Record, served: Served) -> str | None:
    claims = [(record.model, record.fingerprint, served.base)]
    model, fingerprint = field(record.reply, "model"), field(record.reply, "system_fingerprint")
    if isinstance(model, str) and isinstance(fingerprint, str):
        claims.append((model, fingerprint, model))
    for name, claimed, name_here in claims:
        if name_here not in served.fingerprints:
            return f"It names the model {quoted(name)}, which is not served here (--lora)."
        if claimed != (here := served.fingerprints[name_here]):
            return f"It names the fingerprint {quoted(claimed)}, and this model's is {here!r}."
        if name != name_here:
            return (
                f"It calls the model {quoted(name)}, and here it is {name_here!r}: "
                "give that name with --served-model-name."
            )
    return None


async def _reply(request: Request, record: Record, server: Server) -> Reply:
    route = ROUTES[request.url]
    body = route.body(request.body)
    if body.get("seed") is None and type(seed := field(record.reply, "seed")) is int:
        body["seed"] = seed
    ids = [[it for it in choice.ids if type(it) is int] for choice in route.tokens(record.reply)]
    if any(ids):
        prediction = {"type": "content", "content": ids if len(ids) > 1 else ids[0]}
        predicted = body | {"prediction": prediction, "speculate": None}
        # Forged ids may themselves be refused, which would hide where they first differ.
        if (reply := await server.ask(request.line, request.url, predicted)).status == 200:
            return reply
    return await server.ask(request.line, request.url, body)


def _difference(request: Request, record: Record, true: Json) -> str | None:
    if true["error"] and not record.is_error:
        return f"It has an answer, but the request is refused: {true['error']['message']}"
    if not true["error"]:
        if record.is_error:
            return "It has an error, but the model answers the request."
        tokens = ROUTES[request.url].tokens
        if found := token_difference(tokens(record.reply), tokens(true["response"]["body"])):
            return found
    if record.request_digest != request.digest:
        return f"It is the result of another request than the one on line {request.line}."
    return field_difference(record.fields, true)


def _differs_only_in_words(record: Record, true: Json) -> bool:
    """A refusal's message may quote the server's limits, and a release may reword it."""
    said = field(record.fields, "error", "message")
    if not true["error"] or not isinstance(said, str):
        return False
    reworded = deepcopy(true)
    for error in (reworded["error"], field(reworded, "response", "body", "error") or {}):
        error["message"] = said
    return not field_difference(record.fields, reworded)
