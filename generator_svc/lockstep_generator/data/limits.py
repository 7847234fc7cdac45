"""What a generator accepts. A request that passes here cannot harm another."""

from collections.abc import Collection
from dataclasses import dataclass

from lockstep.errors import InvalidRequestError
from lockstep_generator.data.request import Request

# Within these, no finite logit overflows.
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_MOST_BIAS = 100


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    end_token_ids: tuple[int, ...]
    max_model_len: int
    max_logprobs: int
    max_logit_bias: int
    routing_shape: tuple[int, int] = (0, 0)  # Layers with experts, and how many a token takes.

    def check(self, request: Request) -> None:
        self._check_lengths(request)
        self._check_ids(request)
        if request.return_routed_experts and not self.routing_shape[0]:
            raise InvalidRequestError(
                "return_routed_experts is set, but this model has no experts.",
                "return_routed_experts",
            )
        for name, bounds in _RANGES.items():
            _check_range(name, getattr(request.sampling, name), *bounds)
        scored_at = request.prompt_logprobs_temperature
        _check_range("prompt_logprobs_temperature", scored_at, *_RANGES["temperature"])
        for token, bias in request.sampling.logit_bias.items():
            if not abs(bias) <= _MOST_BIAS:
                raise InvalidRequestError(
                    f"logit_bias must be from -{_MOST_BIAS} to {_MOST_BIAS}, "
                    f"not {bias} (for id {token}).",
                    "logit_bias",
                )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(request, name) or 0) > self.max_logprobs:
                raise InvalidRequestError(
                    f"{count} alternatives were asked for, but --max-logprobs is "
                    f"{self.max_logprobs}.",
                    name,
                )

    def check_prompt_length(self, length: int) -> None:
        if length > self.max_model_len:
            raise InvalidRequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the "
                f"prompt has {length}.",
                "prompt_ids",
            )

    def check_prediction_length(self, length: int) -> None:
        if length > self.max_model_len:
            raise InvalidRequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the "
                f"prediction has {length}.",
                "prediction_ids",
            )

    def stop_ids(self, request: Request) -> dict[int, bool]:
        """The ids that end this request's output, each with whether it is the model's own."""
        ends = () if request.ignore_eos else self.end_token_ids
        return dict.fromkeys(request.stop_token_ids, False) | dict.fromkeys(ends, True)

    def max_tokens(self, request: Request) -> int:
        room = self.max_model_len - len(request.prompt_ids)
        return room if request.max_tokens is None else request.max_tokens

    def _check_lengths(self, request: Request) -> None:
        prompt = len(request.prompt_ids)
        if prompt == 0:
            raise InvalidRequestError("The prompt has no tokens.", "prompt_ids")
        wanted = 1 if request.max_tokens is None else request.max_tokens
        if prompt + wanted > self.max_model_len:
            raise InvalidRequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the "
                f"request needs {prompt + wanted}: {prompt} for the prompt and {wanted} for the "
                "completion.",
                "max_tokens" if prompt < self.max_model_len else "prompt_ids",
            )
        self.check_prediction_length(len(request.prediction_ids))
        most = self.max_tokens(request)
        if request.min_tokens > most:
            raise InvalidRequestError(
                f"min_tokens is {request.min_tokens}, but at most {most} can be generated.",
                "min_tokens",
            )
        if len(request.resumed_ids) > most or request.resumed_prompt_rows >= prompt:
            raise InvalidRequestError("resume holds more than the request yields.", "resume")

    def _check_ids(self, request: Request) -> None:
        lists: dict[str, Collection[int]] = {
            "logit_bias": request.sampling.logit_bias,
            "stop_token_ids": request.stop_token_ids,
        }
        for name, ids in lists.items():
            if len(ids) > self.max_logit_bias:
                raise InvalidRequestError(
                    f"{name} has {len(ids)} entries, but --max-logit-bias is "
                    f"{self.max_logit_bias}.",
                    name,
                )
        lists |= {
            "prompt_ids": request.prompt_ids,
            "resume": request.resumed_ids,
            "prediction_ids": request.prediction_ids,
        }
        for name, ids in lists.items():
            for token in (min(ids, default=0), max(ids, default=0)):
                if not 0 <= token < self.vocab_size:
                    raise InvalidRequestError(
                        f"Token id {token} is outside the vocabulary, 0 to {self.vocab_size - 1}.",
                        name,
                    )
        if request.min_tokens and len(self.stop_ids(request)) == self.vocab_size:
            raise InvalidRequestError(
                "stop_token_ids leaves no token to generate before min_tokens.", "stop_token_ids"
            )


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}.", name)
