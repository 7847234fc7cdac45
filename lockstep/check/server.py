"""The server under audit: what it offers, and what each kind of failure means."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from typing import Any

import httpx
from pydantic import ValidationError

from lockstep._curl import curl_line
from lockstep.check.answers import Answer, read_answers
from lockstep.check.findings import NoAnswer, NotSupported, Wrong
from lockstep.settings import flag_name, variable_name

Body = dict[str, Any]

_COMPLETIONS, _CHAT = "/completions", "/chat/completions"
_REFUSALS = (400, 404, 405, 422, 501)
_TRIES_WHEN_BUSY = 5
_LONGEST_WAIT_SECONDS = 10


class Server:
    def __init__(
        self, url: str, key: str | None, key_setting: str, *, model: str, timeout: int
    ) -> None:
        """`key_setting` names the flag and the variable that messages give for its key."""
        base = url.rstrip("/").removesuffix(_CHAT).removesuffix(_COMPLETIONS)
        self.url = base if "/v1" in httpx.URL(base).path else base + "/v1"
        self.model = model
        self.route = _COMPLETIONS
        self._key_flag = flag_name(key_setting)
        self._key_variable = variable_name(key_setting) if key else None
        self._extras: Body = {}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(headers=headers, timeout=timeout)

    @property
    def is_chat(self) -> bool:
        return self.route == _CHAT

    def close(self) -> None:
        self._http.close()

    def discover(self) -> None:
        """Find the model, a route, and the most that a reply can be made to tell."""
        self.model = self.model or self._first_model()
        try:
            self.answer(self.body("Hello", max_tokens=1))
        except NotSupported:
            self.route = _CHAT
            self.answer(self.body("Hello", max_tokens=1))
        self._find_extras()

    def by_chat(self) -> "Server":
        """The same server and connections, asked by the chat route."""
        chat = copy(self)
        chat.route, chat._extras = _CHAT, {}
        chat._find_extras()
        return chat

    def alternatives(self, count: int) -> Body:
        """The fields that ask for logprobs, with this many alternatives."""
        return {"logprobs": True, "top_logprobs": count} if self.is_chat else {"logprobs": count}

    def body(self, prompt: str | list[int], **fields: object) -> Body:
        messages = [{"role": "user", "content": prompt}]
        asked = {"messages": messages} if self.is_chat else {"prompt": prompt}
        return {"model": self.model, **asked, **self._extras, **fields}

    def answer(self, body: Body) -> Answer:
        return self.answers(body)[0]

    def together(self, bodies: Sequence[Body]) -> list[Answer]:
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(self.answer, bodies))

    def answers(self, body: Body) -> list[Answer]:
        curl = curl_line(self.url + self.route, body, self._key_variable)
        response = self._send("POST", self.route, body, curl)
        documents = [response.text]
        if body.get("stream"):
            # Not splitlines: JSON may hold U+2028 as it is.
            lines = [it for it in response.text.split("\n") if it.startswith("data:")]
            if not lines:
                raise NotSupported("The reply is not a stream of events.", curl)
            documents = [data for it in lines if (data := it[5:].strip()) != "[DONE]"]
        try:
            return read_answers(documents, curl)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{'.'.join(map(str, fault['loc'])) or 'its body'}: {fault['msg']}"
            raise Wrong(f"The reply is malformed, in {cause}.", curl) from None
        except ValueError as error:
            raise Wrong(f"The reply is malformed: {error}.", curl) from None

    def _find_extras(self) -> None:
        for extra in (self.alternatives(1), {"return_token_ids": True}):
            # A server that fails on them is left to the probe that asks for them by name.
            with suppress(NotSupported, Wrong):
                self.answer(self.body("Hello", max_tokens=1, **extra))
                self._extras |= extra

    def _first_model(self) -> str:
        try:
            return str(self._send("GET", "/models", None).json()["data"][0]["id"])
        except (NotSupported, ValueError, LookupError, TypeError):
            raise NoAnswer("It lists no model; check the URL, or name one with --model.") from None

    def _send(self, method: str, route: str, body: Body | None, *curls: str) -> httpx.Response:
        try:
            response = self._http.request(method, self.url + route, json=body)
            for _ in range(_TRIES_WHEN_BUSY - 1):
                if response.status_code == 429:
                    time.sleep(_seconds_to_wait(response.headers))
                    response = self._http.request(method, self.url + route, json=body)
        except httpx.TimeoutException:
            raise NoAnswer("It was silent for longer than --timeout-seconds.", *curls) from None
        except httpx.HTTPError as error:
            raise NoAnswer(f"The connection failed: {error}", *curls) from None
        if response.is_success:
            return response
        status = response.status_code
        if status in (401, 403):
            raise NoAnswer(f"HTTP {status}: give its key with {self._key_flag}.", *curls)
        detail = f"HTTP {status}: {_message(response)}"
        if status in _REFUSALS:
            raise NotSupported(detail, *curls)
        raise (Wrong if status == 500 else NoAnswer)(detail, *curls)


def _seconds_to_wait(headers: Mapping[str, str]) -> int:
    told = headers.get("retry-after", "")
    return min(int(told), _LONGEST_WAIT_SECONDS) if told.isdecimal() else 1


def _message(response: httpx.Response) -> str:
    message = response.text or response.reason_phrase
    with suppress(ValueError, LookupError, TypeError):
        message = str(response.json()["error"]["message"])
    return " ".join(message.split())[:300]
