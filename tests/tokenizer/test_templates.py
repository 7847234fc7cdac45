"""Which template runs and what it is shown, beside transformers' `apply_chat_template`."""

import codecs
import json
from contextlib import ExitStack

import pytest
import transformers
from jinja2.exceptions import SecurityError

from lockstep import Chat
from lockstep.client._requests.chats import chat_message
from lockstep.errors import InvalidRequestError
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.sandbox import compile_template
from tests.support.tokenizers import CHATML_TEMPLATE, write_byte_level_tokenizer
from tests.support.tool_models import MODELS, TOOLS, write_tool_tokenizer
from tests.tokenizer.harness import edit_json, refused, running

HI = [{"role": "user", "content": "Hi"}]
HERMES = MODELS["hermes"][0]
# Shows every key, in order, and writes calls in a form that Lockstep reads.
DUMP = "{{ messages | tojson }}" + HERMES


@pytest.fixture
def start(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(running(tmp_path, **settings))


def encode(tokenizer, messages, **options):
    return tokenizer.stub.Encode(pb.EncodeRequest(chat=chat_message(Chat(messages, **options))))


def assert_as_transformers(tokenizer, messages, template=None, **options):
    reference = transformers.AutoTokenizer.from_pretrained(tokenizer.model)
    expected = reference.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, tokenize=False, **options
    )
    encoded = encode(tokenizer, messages, **options)
    assert encoded.text == expected
    assert encoded.ids == reference.encode(expected, add_special_tokens=False)
    return encoded.text


def called(arguments, **keys):
    return {"role": "assistant", **keys, "tool_calls": [{"function": {"name": "note"} | arguments}]}


@pytest.mark.parametrize(
    "template",
    [
        "  {% if true %}\n a\n\t{% endif %}\nb\n",
        "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}"
        "{% endif %}{{ i }}{% endfor %}",
        "{% set x = 1 %}{%- generation %}\n{% set x = 2 %}{{ x }}{% endgeneration -%} {{ x }}",
        "{% set v = {'b': '<é>', 'a': [1.0, none]} %}{{ v | tojson }}{{ v | tojson(true, 2) }}"
        "{{ v | tojson(separators=(',', ':'), sort_keys=true) }}{{ (v | tojson) + '<' }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}"
        "{{ ns.n }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ tools }}{{ documents }}{{ missing }}",
    ],
    ids=["white space", "loop controls", "generation", "tojson", "globals"],
)
def test_jinja_is_set_up_as_in_transformers(start, template):
    assert_as_transformers(start(chat_template=template), HI, template)


def test_a_template_can_neither_change_its_input_nor_define_hooks():
    with pytest.raises(SecurityError):
        compile_template("{{ dict.clear(given) }}").render(given={"a": 1})
    assert "Namespace" in compile_template("{{ namespace(__html__=lipsum) | e }}").render()


def test_tools_and_messages_keep_their_keys_in_order(start):
    schema = {"properties": {"z": {}, "a": {"default": None}}, "type": "object"}
    function = {"name": "f", "strict": False, "parameters": schema, "description": "é"}
    tools = [
        {"function": function | {"return": {"type": "string"}}, "type": "function", "x": [1]},
        {"type": "function", "function": {"name": "bare"}},
        {"function": {"description": None, "parameters": {}, "strict": True, "name": "note"}},
    ]
    call = {"function": {"arguments": {"z": 1, "a": 2}, "name": "f"}, "index": 0, "id": "1"}
    messages = [
        {"content": "Hi", "weight": 0, "role": "user", "name": "", "meta": {"b": None, "a": 1.5}},
        {"tool_calls": [call], "role": "assistant"},
        {"tool_call_id": "1", "content": "", "role": "tool"},
        called({"arguments": {}}, content="So"),
        {"role": "ipython", "content": "Done"},
    ]
    assert_as_transformers(start(chat_template=DUMP), messages, DUMP, tools=tools)


def test_the_description_of_tools_keeps_their_keys_too(byte_level):
    function = {"name": "f", "strict": False, "description": "", "return": {"type": "string"}}
    assert json.dumps(function) in encode(byte_level, HI, tools=[{"function": function}]).text


def test_nulls_and_an_empty_list_of_calls_are_left_out(start):
    message = {"content": None, "refusal": None, "role": "assistant", "tool_calls": []}
    tokenizer = start(chat_template="{{ messages | tojson }}")
    assert encode(tokenizer, [message]).text == '[{"role": "assistant"}]'
    assert encode(tokenizer, [message], continue_final_message=True).text.endswith('"content": "')


def test_special_tokens_under_unknown_keys_stay_text(start):
    end, tokenizer = "<|im_end|>", start(chat_template=DUMP)
    tame, wild = (
        encode(tokenizer, [HI[0] | {it: it}], tools=[TOOLS[0] | {it: it}]) for it in ("x", end)
    )
    assert wild.text.count(end) == tame.text.count(end) + 4
    assert list(wild.ids).count(2) == list(tame.ids).count(2)


def test_a_program_may_keep_its_own_objects_in_a_message(start):
    tokenizer = start(chat_template="{{ messages[0].sent }}")
    assert encode(tokenizer, [HI[0] | {"sent": range(3)}]).text == "<range>"
    with pytest.raises(InvalidRequestError, match=r"messages\[0\] must hold only JSON"):
        encode(tokenizer, [HI[0] | {(1, 2): 3}])


def test_a_template_that_needs_optional_keys_gets_empty_ones(start):
    needy = (
        "{% for t in tools or [] %}{{ t.function.description + t.type }}"
        "{{ t.function.parameters.properties }}{% endfor %}"
        "{% for m in messages %}{{ m.content + '|' }}{% for c in m.tool_calls %}{{ c.id + '|' }}"
        "{{ c.function.arguments | items | list }}{% endfor %}{% endfor %}"
    )
    messages, tools = [*HI, called({"arguments": '{"a": "cu'})], [{"function": {"name": "note"}}]
    encoded = encode(start(chat_template=needy + HERMES), messages, tools=tools)
    assert encoded.text.startswith("function{}Hi|||[]")


def test_a_client_that_sends_no_layouts_gets_the_usual_keys(start):
    turn = {"role": "assistant", "tool_calls": [pb.ToolCall(name="f")]}
    text = start(chat_template=DUMP).chat(turn, tools=[pb.Tool(name="f", strict=True)]).text
    call = {"id": "", "type": "function", "function": {"name": "f", "arguments": {}}}
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    function = {"name": "f", "description": "", "parameters": nothing, "strict": True}
    assert json.dumps([{"role": "assistant", "content": "", "tool_calls": [call]}]) in text
    assert json.dumps([{"type": "function", "function": function}]) in text


@pytest.mark.parametrize("layout", ["[]", "{", '{"function": 1}'])
def test_a_wrong_layout(byte_level, layout):
    with refused("tools[0].function" if "function" in layout else "tools[0]", "tools[0]"):
        byte_level.chat("Hi", tools=[pb.Tool(name="f", layout_json=layout)])


@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_a_template_finds_reasoning_under_the_name_that_it_reads(start, read):
    tokenizer = start(chat_template="{{ messages[0]." + read + " }}")
    for sent in ("reasoning", "reasoning_content", "thinking"):
        assert encode(tokenizer, [{"role": "assistant", sent: "Hm."}]).text == "Hm."


@pytest.mark.parametrize("name", MODELS)
def test_a_call_may_be_sent_back_cut_anywhere_or_malformed(tmp_path, name):
    whole = '{"a": ["b\\u00e9", 1e3]}'
    broken = [whole[:end] for end in range(1, len(whole))]
    write_tool_tokenizer(name, tmp_path)
    with running(tmp_path) as tokenizer:
        for text in [*broken, "{'a': 1}", "[1]", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 5000]:
            prompt = encode(tokenizer, [*HI, called({"arguments": text}), *HI], tools=TOOLS).text
            # These templates write any arguments with `tojson`.
            assert (f": {text}}}\n</tool_call>" if name == "plain" else json.dumps(text)) in prompt


def test_the_template_decides_on_roles(start, byte_level):
    def say(tokenizer, role):
        return encode(tokenizer, [{"role": role, "content": "x"}], add_generation_prompt=False).text

    assert_as_transformers(byte_level, [*HI, {"role": "ipython", "content": "4"}])
    assert say(byte_level, "developer") == say(byte_level, "system")
    picky = start(
        chat_template="{% for m in messages if m.role in ['user', 'developer', \"ipython\"] %}"
        "{{ m.role }}:{{ m.content }}{% endfor %}"
    )
    assert [say(picky, it) for it in ("ipython", "developer")] == ["ipython:x", "developer:x"]
    with refused("messages[0].role", "'User', which this model's chat template does not know"):
        say(picky, "User")
    with refused("messages[0].role", "empty"):
        say(byte_level, "")


def name_templates(folder, in_files=False, **templates):
    if not in_files:
        listed = [{"name": name, "template": it} for name, it in templates.items()]
        edit_json(folder / "tokenizer_config.json", chat_template=listed)
        return
    (folder / "additional_chat_templates").mkdir()
    for name, it in templates.items():
        path = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        (folder / f"{path}.jinja").write_text(it)


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize(
    "tool_use",
    [HERMES, "{% for t in tools %}{{ t | tojson }}{% endfor %}{{ messages | tojson }}"],
    ids=["known form", "own form"],
)
def test_named_templates_are_picked_as_transformers_does(start, tmp_path, tool_use, in_files):
    name_templates(tmp_path, in_files, default=CHATML_TEMPLATE, tool_use=tool_use, rag="Unused")
    tokenizer = start()
    plain = assert_as_transformers(tokenizer, HI)
    history = [*HI, called({"arguments": {}}, content=""), {"role": "tool", "content": "4"}]
    assert "Keeps anything" in assert_as_transformers(tokenizer, history, tools=TOOLS)
    assert encode(tokenizer, HI, tools=TOOLS, tool_choice="none").text == plain


def test_a_reply_is_read_in_the_form_of_the_template_for_tools(start, tmp_path):
    name_templates(tmp_path, default=CHATML_TEMPLATE, tool_use=MODELS["llama3"][0])
    tokenizer = start()
    encoded, said = encode(tokenizer, HI, tools=TOOLS), '{"name": "note", "parameters": {}}'
    reply = tokenizer.complete(list(encoded.ids), tokenizer.ids(said), reading=encoded.reading)
    assert [call.name for call in reply.chunks[0].delta.tool_calls] == ["note"]


def test_the_fingerprint_has_the_templates_that_can_be_picked(start, tmp_path):
    def fingerprint(**others):
        name_templates(tmp_path, default=CHATML_TEMPLATE, **others)
        return start().info().fingerprint

    alone = start().info().fingerprint
    assert fingerprint(rag="a") == alone
    assert len({alone, fingerprint(tool_use="a"), fingerprint(tool_use="b")}) == 3
    assert start(chat_template=CHATML_TEMPLATE).info().fingerprint == alone


def test_a_model_with_no_default_template(start, tmp_path):
    name_templates(tmp_path, tool_use=HERMES)
    tokenizer = start()
    assert_as_transformers(tokenizer, HI, tools=TOOLS)
    with refused("messages", "only for requests with tools"):
        tokenizer.chat("Hi")


def test_a_template_that_shows_tools_but_no_calls_is_given_them(start):
    template = "{{ tools | tojson }}" + CHATML_TEMPLATE
    assert_as_transformers(start(chat_template=template), HI, template, tools=TOOLS)


def as_notepad_saves(path):
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


def outcome(tokenizer):
    return tokenizer.info(), encode(tokenizer, HI), encode(tokenizer, HI, tools=TOOLS)


def test_a_given_template_with_a_bom_and_crlf(start, tmp_path):
    (path := tmp_path / "mine.txt").write_text(CHATML_TEMPLATE + "\n")
    clean = outcome(start(chat_template=str(path)))
    as_notepad_saves(path)
    assert outcome(start(chat_template=str(path))) == clean
    assert outcome(start(chat_template=f"\ufeff{CHATML_TEMPLATE}\n")) == clean


def test_a_models_files_with_a_bom_and_crlf(start, tmp_path):
    name_templates(tmp_path, in_files=True, default=CHATML_TEMPLATE, tool_use=HERMES)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<|endoftext|>"}')
    (tmp_path / "added_tokens.json").write_text("{}")
    clean = outcome(start())
    for path in [it for it in tmp_path.rglob("*") if it.is_file()]:
        original = path.read_bytes()
        as_notepad_saves(path)
        assert outcome(start()) == clean, path.name
        path.write_bytes(original)
