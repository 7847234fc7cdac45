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
        "detokenize": (True,),
        "documents": ([],),
        "early_stopping": (False,),
        "guided_choice": (),
        "guided_decoding": ({},),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_whitespace_pattern": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "lora_name": ("",),
        "lora_request": (),
        "multi_modal_data": ({},),
        "prompt_adapter_request": (),
        "prompt_embeds": (),
        "prompt_token_ids": (),
        "repetition_detection": (),
        "return_prompt_text": (False,),
        "sampling_params": ({},),
        "spaces_between_special_tokens": (False,),
        "structural_tag": (),
        "thinking_token_budget": (-1,),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
        # SGLang
        "audio_data": ([],),
        "custom_logit_processor": ("",),
        "custom_params": ({},),
        "ebnf": (),
        "image_data": ([],),
        "input_embeds": (),
        "input_ids": (),
        "json_schema": (),
        "lora_id": (),
        "lora_path": (),
        "max_new_tokens": (),
        "min_new_tokens": (0,),
        "no_stop_trim": (False,),
        "reasoning": ({},),
        "regex": (),
        "return_flat_raw_output_top_logprobs": (False,),
        "return_hidden_states": (False,),
        "return_input_ids_in_sglext": (False,),
        "return_logprob": (False,),
        "return_meta_info": (False,),
        "return_output_ids_in_sglext": (False,),
        "return_prompt_token_ids": (False,),
        "return_sampling_mask": (False,),
        "sampling_logprobs_mode": (),
        "sampling_seed": (),
        "separate_reasoning": (True,),
        "session_params": ({},),
        "stop_regex": ([],),
        "stream_reasoning": (True,),
        "task": (),
        "token_ids_logprob": ([],),
        "top_logprobs_num": (0,),
        "video_data": ([],),
        "watermark": ({}, {"enabled": False}),
        # llama.cpp and transformers
        "do_sample": (True,),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "grammar": ("",),
        "lora": ([],),
        "mirostat": (0,),
        "n_predict": (-1,),
        "n_probs": (0,),
        "no_repeat_ngram_size": (0,),
        "num_beams": (1,),
        "num_return_sequences": (1,),
        "penalty_alpha": (0,),
        "repeat_penalty": (1,),
        "stop_strings": ([],),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "typical_p": (1,),
        "xtc_probability": (0,),
        # Sent in the wrong place: the openai package unpacks `extra_body`, `enable_thinking` is one
        # of `chat_template_kwargs`, and the rest belong to OpenAI's Responses API.
        "enable_thinking": (),
        "extra_body": ({},),
        "instructions": ("",),
        "max_output_tokens": (),
        "previous_response_id": (),
        # Those that one route has and the other lacks
        "echo": (False,),
        "truncate_prompt_tokens": (),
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
