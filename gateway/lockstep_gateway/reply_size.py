"""Limits a reply by its logprobs, which are nearly all of a large one."""

from lockstep._service.limits import over_limit
from lockstep.client import Info, Options
from lockstep.errors import InvalidRequestError

_LOGPROBS_FOR_A_ROUTING = 32  # A token's experts take about the memory of so many.


class ReplySize:
    """Counts what the gateway must hold: a prompt's scores once, and a plain reply's own.

    What is certain is refused before anything is generated. An answer may end at any token, so the
    rest is refused only when it has come.
    """

    def __init__(self, options: Options, holds_generated: bool, info: Info, limit: int) -> None:
        self._options, self._holds_generated = options, holds_generated
        self._info, self._limit = info, limit
        self._routing = _LOGPROBS_FOR_A_ROUTING * options.get("return_routed_experts", False)
        self._held = 0
        self._certain_to_come = 0

    def add_prompt(self, length: int) -> None:
        options = self._options
        if (alternatives := options.get("prompt_logprobs")) is not None or self._routing:
            self._held += length * self._width(alternatives or 0)
            self._check(self._held, "prompt", "Send fewer prompts, or ask for fewer alternatives")
        room = self._info.max_model_len - length
        tokens = options.get("min_tokens", 0)
        if options.get("ignore_eos") and not (options.get("stop") or options.get("stop_token_ids")):
            tokens = room if (most := options.get("max_tokens")) is None else most
        if tokens <= room:  # Else the generator has a better reason to refuse.
            self._certain_to_come += self._generated(tokens * options.get("n", 1))
        self._check_generated(self._held + self._certain_to_come)

    def add_generated(self, tokens: int) -> None:
        self._held += self._generated(tokens)
        self._check_generated(self._held)

    def _generated(self, tokens: int) -> int:
        return self._holds_generated * tokens * self._width(self._options.get("logprobs", 0))

    def _width(self, alternatives: int) -> int:
        return 1 + min(alternatives, self._info.max_logprobs) + self._routing

    def _check_generated(self, count: int) -> None:
        self._check(count, "max_tokens", "Stream it, or ask for fewer tokens or alternatives")

    def _check(self, count: int, param: str, advice: str) -> None:
        if count > self._limit:
            found = f"The reply has at least {count} logprobs"
            words = over_limit(found, "max_reply_logprobs", self._limit)
            raise InvalidRequestError(f"{words} {advice}.", param)
