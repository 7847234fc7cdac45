"""What the dialects' request bodies share."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar

from lockstep_gateway.dialects.fields import Unsupported
from lockstep_gateway.schemas import GenerationBody, Integer, TemplateFields

_SCORING = Unsupported("Score a prompt with /v1/chat/completions or /v1/completions.")


class DialectBody(TemplateFields, GenerationBody):
    """A vendor's own fields come on top of a chat's, so each of Lockstep's extensions works."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = MappingProxyType(
        {
            "n": Unsupported("A reply has one answer; /v1/chat/completions gives several.", (1,)),
            "prompt_logprobs": _SCORING,
            "prompt_logprobs_temperature": _SCORING,
            "return_routed_experts": Unsupported(
                "Ask for them with /v1/chat/completions or /v1/completions.", (False,)
            ),
        }
    )

    logprobs: bool = False
    """Return the logprob of every generated token."""
    top_logprobs: Integer = 0
    """Alternatives for each token. It implies `logprobs`."""
    include_reasoning: bool = True
    """False leaves the reasoning out of the reply. The model still reasons."""

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs != 0

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning
