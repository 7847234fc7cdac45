"""Fields of other servers that would change the output, and that Lockstep does not have."""

from collections.abc import Container, Mapping
from types import MappingProxyType
from typing import Any

from lockstep.errors import InvalidRequestError

# Each with the values that ask for nothing, which clients send by default and which pass.
_HARMLESS_VALUES: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        # OpenAI
        "audio": (),
        "best_of": (1,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "reasoning_effort": ("none",),
        "suffix": ("",),
        "verbosity": ("medium",),
        "web_search_options": (),
        # vLLM
        "allowed_token_ids": (),
        "bad_words": ([],),
        "chat_template": (),
        "documents": ([],),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "prompt_embeds": (),
        "repetition_detection": (),
        "spaces_between_special_tokens": (False,),
        "structural_tag": (),
        "thinking_token_budget": (-1,),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
        # SGLang, llama.cpp and transformers
        "do_sample": (True,),
        "dry_multiplier": (0,),
        "ebnf": (),
        "grammar": ("",),
        "json_schema": (),
        "lora_path": (),
        "max_new_tokens": (),
        "mirostat": (0,),
        "n_predict": (-1,),
        "no_repeat_ngram_size": (0,),
        "num_beams": (1,),
        "regex": (),
        "repeat_penalty": (1,),
        "stop_regex": ([],),
        "top_a": (0,),
        "typical_p": (1,),
        "xtc_probability": (0,),
        # Those that one route has and the other lacks
        "echo": (False,),
        "top_logprobs": (0,),
        "continue_final_message": (False,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }
)


def refuse_unsupported(document: Mapping[str, Any], supported: Container[str]) -> None:
    """Any other field that the route does not have, such as `user`, is ignored."""
    for name, harmless in _HARMLESS_VALUES.items():
        value = document.get(name)
        if value is None or value in harmless or name in supported:
            continue
        if name == "best_of" and value == document.get("n"):
            continue
        raise InvalidRequestError(
            f"{name} is not supported here, and ignoring it would change the output.", name
        )
