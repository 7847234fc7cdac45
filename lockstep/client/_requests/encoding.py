"""From a request's prompts and prediction to ids that fit the model's context."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

from lockstep._service.limits import check_prompt_length
from lockstep.client._replicas.services import EncodedPrompt, Services
from lockstep.client._requests import checks
from lockstep.client._requests.wire import Template
from lockstep.client._tasks import map_limited
from lockstep.client.inputs import Chat
from lockstep.client.results import Info
from lockstep.errors import InvalidRequestError

# A request may have a thousand prompts. This keeps its share of the tokenizer to that of a few.
_AT_ONCE = 4
_MANY_IDS = 1024
# A prediction changes only the speed, so what no answer has room for is dropped, not refused.
_PREDICTED_CHARACTERS_A_TOKEN = 16


class RequestEncoder:
    def __init__(
        self,
        services: Services,
        template: Template,
        info: Info,
        check_prompt: Callable[[int], None] | None,
    ) -> None:
        self._services, self._template, self._info = services, template, info
        self._check_prompt = check_prompt
        self._kept = template.truncate_prompt_tokens
        if self._kept == -1:
            request = template.generate
            answer = request.max_tokens if request.HasField("max_tokens") else 1
            self._kept = max(info.max_model_len - answer, 1)

    async def prompts(
        self, prompts: list[str | Chat | Collection[object]]
    ) -> list[EncodedPrompt | list[int]]:
        for prompt in prompts:  # Ids are refused by their number, before any is read.
            if not isinstance(prompt, str | Chat):
                self._check_length(min(len(prompt), self._kept or len(prompt)))
        return await map_limited(prompts, self._prompt, _AT_ONCE)

    async def predictions(self, choices: int) -> list[list[int]]:
        """One for each choice."""
        expected = self._template.prediction
        lists = [await self._predicted_ids(expected)] if isinstance(expected, str) else expected
        if len(lists) not in (1, choices):
            message = f"prediction has {len(lists)} lists of ids, for {choices} choices."
            raise InvalidRequestError(message, "prediction")
        return [ids[: self._info.max_model_len] for ids in lists] * (choices // len(lists))

    async def _predicted_ids(self, text: str) -> list[int]:
        encoded = await self._services.encode(
            text[: self._info.max_model_len * _PREDICTED_CHARACTERS_A_TOKEN],
            add_special_tokens=False,
            fingerprint=self._info.tokenizer_fingerprint,
            request_id=self._template.generate.request_id,
        )
        return encoded.ids

    async def _prompt(self, prompt: str | Chat | Collection[object]) -> EncodedPrompt | list[int]:
        kept = self._kept
        if not isinstance(prompt, str | Chat):
            if len(prompt) > _MANY_IDS:
                await asyncio.sleep(0)  # Others run between one long prompt and the next.
            return checks.token_ids("prompt", deque(prompt, kept) if kept else prompt)
        encoded = await self._services.encode(
            prompt,
            self._template.add_special_tokens,
            fingerprint=self._info.tokenizer_fingerprint,
            answer_schema=self._template.generate.constraint.json_schema,
            max_model_len=0 if kept else self._info.max_model_len,
            request_id=self._template.generate.request_id,
        )
        if kept and len(encoded.ids) > kept:
            # The cut may fall inside a character, so the text is decoded from the ids instead.
            encoded = replace(encoded, ids=encoded.ids[-kept:], offsets=[], text="")
        self._check_length(len(encoded.ids))
        return encoded

    def _check_length(self, length: int) -> None:
        if not length:
            raise InvalidRequestError("prompt_ids must come to at least one token.", "prompt_ids")
        check_prompt_length(length, self._info.max_model_len, "prompt_ids")
        if self._check_prompt:
            self._check_prompt(length)
