"""Turns request bodies into the client's prompts and options."""

from dataclasses import dataclass
from typing import cast

from lockstep._service.limits import over_limit
from lockstep.client import Chat, Message, Options, Prompt
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep_gateway.schemas import (
    ChatBody,
    ChatMessage,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TemplateFields,
    TokenizeBody,
)

_COMPLETION_MAX_TOKENS = 16
_SAME_IN_BOTH = tuple(GenerationBody.model_fields.keys() & Options.__annotations__.keys())


@dataclass(frozen=True)
class Job:
    prompts: list[Prompt]
    options: Options
    sent_as: dict[str, str]
    """The body's name for each option that it calls something else."""


def completion_job(body: CompletionBody, settings: Settings) -> Job:
    job = _job(list(body.prompt), body, settings)
    job.options.setdefault("max_tokens", _COMPLETION_MAX_TOKENS)
    job.options["echo"] = body.echo
    if body.logprobs is not None:
        job.options["logprobs"] = body.logprobs
        # One scoring of the prompt serves both fields; each reply takes as many as it asked for.
        wider = body.prompt_logprobs is None or 0 <= body.prompt_logprobs < body.logprobs
        if body.echo and wider:
            job.options["prompt_logprobs"] = body.logprobs
            job.sent_as["prompt_logprobs"] = "logprobs"
    return job


def chat_job(body: ChatBody, settings: Settings) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    job = _job([_chat(body.messages, body)], body, settings)
    job.options["logprobs"] = body.top_logprobs
    job.sent_as["logprobs"] = "top_logprobs"
    return job


def tokenize_prompt(body: TokenizeBody, settings: Settings) -> str | Chat:
    if body.prompt is not None and body.messages is None:
        return body.prompt
    if body.messages is not None and body.prompt is None:
        return _chat(body.messages, body)
    raise InvalidRequestError("Give either prompt or messages.", "prompt")


def highest_id(body: DetokenizeBody, settings: Settings) -> int:
    return max(body.tokens, default=0)


def _chat(messages: list[ChatMessage], template: TemplateFields) -> Chat:
    kwargs = template.chat_template_kwargs
    if template.reasoning_effort == "none":
        kwargs = {"enable_thinking": False} | kwargs
    return Chat(
        [cast(Message, each.as_sent) for each in messages],
        template.add_generation_prompt,
        template.continue_final_message,
        kwargs,
        template.tools,
        template.tool_choice,
        template.parallel_tool_calls,
    )


def _job(prompts: list[Prompt], body: GenerationBody, settings: Settings) -> Job:
    if body.n > settings.max_n:
        raise InvalidRequestError(over_limit(f"n is {body.n}", "max_n", settings.max_n), "n")
    if (count := len(prompts) * body.n) > settings.max_request_sequences:
        found = f"The prompts times n come to {count} sequences"
        raise InvalidRequestError(
            over_limit(found, "max_request_sequences", settings.max_request_sequences),
            "prompt" if len(prompts) > 1 else "n",
        )
    given = {name: it for name in _SAME_IN_BOTH if (it := getattr(body, name)) is not None}
    job = Job(prompts, cast(Options, given), {})
    job.options.setdefault("logprobs_mode", settings.logprobs_mode)
    job.options["follow_updates"] = True
    job.options["timeout"] = settings.max_request_seconds
    if body.max_completion_tokens is not None:
        job.options["max_tokens"] = body.max_completion_tokens
        job.sent_as["max_tokens"] = "max_completion_tokens"
    return job
