"""Each field is honoured or refused by name, and the template sees a chat as it was sent."""

import json

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from lockstep.errors import InvalidRequestError
from lockstep_gateway.schemas import ChatBody, CompletionBody
from lockstep_gateway.unsupported import refuse_unsupported
from tests.support.scripted import MODEL
from tests.support.scripted_gateway import CHAT, COMPLETIONS, HI, error_of, gateway_over
from tests.support.scripted_stack import byte_ids, scripted_stack
from tests.support.tokenizers import write_byte_level_tokenizer

BASES = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": HI}}


def test_a_stop_string_that_is_a_special_token(gateway, generator):
    generator.says = [*byte_ids("a"), 1, 1]
    choice = gateway.choice(prompt="Hi", stop=["<|im_start|>"], return_token_ids=True)
    assert (choice["text"], choice["stop_reason"]) == ("a", "<|im_start|>")
    assert choice["token_ids"] == generator.says[:2]


def test_the_template_sees_a_chat_as_it_was_sent(tmp_path):
    def write(folder):
        template = "{{ [enable_thinking is false, messages, tools] | tojson }}"
        (folder / "additional_chat_templates").mkdir(parents=True)
        (folder / "additional_chat_templates/tool_use.jinja").write_text(template)
        return write_byte_level_tokenizer(folder)

    function = {"name": "f", "strict": True, "parameters": {}, "description": "", "return": {}}
    tools = [{"function": function, "type": "function"}]
    pairs = [
        ({"content": "4", "x": [1], "role": "ipython"}, {}),
        (
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
            {"content": "No"},
        ),
        ({"role": "assistant", "refusal": "No"}, {"content": "No"}),
    ]
    with scripted_stack(tmp_path, write) as stack, gateway_over(stack) as gateway:

        def shown(*messages, **fields):
            tokens = gateway.reply("/tokenize", messages=messages, tools=tools, **fields)["tokens"]
            return gateway.reply("/detokenize", tokens=tokens)["prompt"]

        for sent, changes in pairs:
            assert shown(sent) == json.dumps([False, [sent | changes], tools])
        assert shown(*HI, reasoning_effort="none") == json.dumps([True, HI, tools])
        assert '"reasoning_content": "Hm"' in shown({"role": "assistant", "reasoning": "Hm"})


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    ("name", "harmless", "harmful"),
    [
        ("lora_request", None, {"lora_name": "a", "lora_int_id": 1, "lora_path": "b"}),
        ("no_stop_trim", False, True),
        ("separate_reasoning", True, False),
        ("custom_logit_processor", None, "a"),
        ("input_ids", None, [5]),
        ("reasoning", {}, {"effort": "high"}),
        ("return_hidden_states", False, "last"),
        ("watermark", {"enabled": False}, {"key": 1}),
        ("enable_thinking", None, False),
        ("extra_body", {}, {"top_k": 1}),
    ],
)
def test_a_field_that_would_change_the_output_is_refused(gateway, path, name, harmless, harmful):
    gateway.reply(path, **BASES[path], max_tokens=1, **{name: harmless})
    assert error_of(gateway.post(path, BASES[path] | {name: harmful}))["param"] == name


def test_each_field_of_the_openai_package_is_taken_refused_or_without_effect():
    without_effect = {
        "metadata",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
    for schema, params in ((ChatBody, ChatParams), (CompletionBody, CompletionParams)):
        for name in params.__annotations__.keys() - schema.model_fields.keys() - without_effect:
            if not name.startswith("prompt_cache_"):
                with pytest.raises(InvalidRequestError, match=name):
                    refuse_unsupported({name: "something"}, schema.model_fields)


@pytest.mark.filterwarnings("ignore:deprecated")  # The package's word on /v1/completions.
@pytest.mark.parametrize("stream", [False, True])
def test_fields_that_were_not_asked_for_are_null_in_the_openai_package(gateway, stream):
    ask = {"model": MODEL, "max_tokens": 2, "stream": stream}
    url = str(gateway.http.base_url.join("/v1"))
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        texts = client.completions.create(prompt="Hi", **ask)
        for (choice,) in [it.choices for it in (texts if stream else [texts])]:
            assert choice.prompt_logprobs is choice.prompt_token_ids is None
            assert choice.token_ids is choice.drafted is choice.stop_reason is None
        chats = client.chat.completions.create(messages=HI, **ask)
        for reply in chats if stream else [chats]:
            (choice,) = reply.choices
            message = choice.delta if stream else choice.message
            assert reply.prompt_logprobs is reply.prompt_token_ids is None
            assert choice.token_ids is choice.drafted is choice.stop_reason is None
            assert message.reasoning is message.reasoning_content is None
