"""Small tokenizers whose templates write tools and calls in each form."""

from tokenizers import Tokenizer

from tests.support.tokenizers import CHATML_TEMPLATE, write_byte_level_tokenizer

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/City"}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"City": {"enum": ["Oslo", "Lima"]}},
    },
}
NOTE = {"name": "note", "description": "Keeps anything.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": it} for it in (WEATHER, NOTE)]


def _template(calls, reply_start=""):
    return (
        "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}:{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "<|im_start|>assistant:" + reply_start
    )


def _each(text, separator):
    return (
        "{% for c in m.tool_calls %}"
        + text.replace("NAME", "{{ c.function.name }}").replace(
            "VALUES", "{{ c.function.arguments | tojson }}"
        )
        + "{{ '' if loop.last else '"
        + separator
        + "' }}{% endfor %}"
    )


_HERMES = _each('<tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>', "\n")
_NINE = "{{ raise_exception('An id has nine characters') if c.id | length != 9 else '' }}"
_ONE = "{{ raise_exception('One call a turn') if m.tool_calls | length > 1 else '' }}"
_THINKING = "{{ {'on': '<think>\n', 'off': '<think></think>\n'}.get(thinking, '') }}"

#: By model: its template, its special tokens, and its other added tokens.
MODELS = {
    "plain": (CHATML_TEMPLATE, [], []),
    "hermes": (
        _template(_HERMES, _THINKING),
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "llama3": (
        _template(_ONE + _each('{"name": "NAME", "parameters": VALUES}', "")),
        ["<|python_tag|>"],
        [],
    ),
    "mistral": (
        _template(
            "[TOOL_CALLS] ["
            + _each(_NINE + '{"name": "NAME", "arguments": VALUES, "id": "{{ c.id }}"}', ", ")
            + "]"
        ),
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral-args": (
        _template(_each(_NINE + "[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]VALUES", "")),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        [],
    ),
}

OSLO, ANYTHING = '{"city": "Oslo"}', '{"é": ["} \\" </x> 😀", {}]}'
_HERMES_CALLS = (
    f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "note", "arguments": {ANYTHING}}}\n</tool_call>'
)
#: How each model calls weather with OSLO, then note with ANYTHING.
TWO_CALLS = {
    "plain": _HERMES_CALLS,
    "hermes": _HERMES_CALLS,
    "llama3": f'{{"name": "weather", "parameters": {OSLO}}}; '
    f'{{"name": "note", "parameters": {ANYTHING}}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {OSLO}}}, '
    f'{{"name": "note", "arguments": {ANYTHING}}}]',
    "mistral-args": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]note[ARGS]{ANYTHING}",
}


def write_tool_tokenizer(model, folder):
    template, special, added = MODELS[model]
    write_byte_level_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer.get_vocab_size()
