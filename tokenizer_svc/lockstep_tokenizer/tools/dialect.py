"""What a chat template can say about tools, found by rendering small chats with it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.errors import InvalidRequestError
from lockstep_tokenizer.tools.forms import CHANNEL, END_THINK, FORMS, HERMES, THINK, Form

Json = dict[str, Any]

_FIRST_FORMS = ("hermes", "llama3", "mistral", "mistral-args")


@dataclass(frozen=True)
class Dialect:
    form: Form
    #: The ids of those markers that are added tokens.
    marker_ids: Mapping[str, int]
    thinks: bool
    #: What the template has a place for.
    takes_system: bool
    takes_tools: bool
    takes_calls: bool
    takes_parallel_calls: bool
    #: Whether it teaches a form that it does not write, and has a place for the calls' results.
    takes_only_results: bool
    #: Whether it leaves out, with no error, a message whose role it does not know.
    drops_unknown_roles: bool

    @property
    def fingerprinted(self) -> str:
        """Its name, where a release read the same template in another way."""
        name = next(name for name, form in FORMS.items() if form is self.form)
        return name if self.takes_only_results or name not in _FIRST_FORMS else ""


def find_dialect(
    source: str,
    render: Callable[[list[Json], list[Json] | None], str],
    added_tokens: Mapping[str, int],
    form_name: str,
    for_tools: bool,
) -> Dialect:
    """A template that is `for_tools` is always given them, whatever form it teaches."""

    def written(messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return render(messages, tools)
        except InvalidRequestError:
            return ""

    question = {"role": "user", "content": "Hello"}
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    function = {"name": "probe_tool", "description": "Probes.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    one, two = (written([question, *_round_trip(count)], tools) for count in (1, 2))

    form = FORMS.get(form_name) or next((it for it in FORMS.values() if _shows(it, one)), None)
    writes_calls, listing = "argument_0" in one, written([question], tools)
    taught = None if writes_calls else _taught(listing)
    form = form or taught
    # A template with a form of its own would teach the model calls that nobody here can read.
    usable = form is not None or not writes_calls or for_tools
    stranger = written([question, {"role": "probe_role", "content": "Probing"}])
    form = form or HERMES
    markers = [THINK, END_THINK, *form.markers]
    return Dialect(
        form=form,
        marker_ids={it: added_tokens[it] for it in markers if it in added_tokens},
        thinks=THINK in source or END_THINK in source or form.channels,
        takes_system="Probing" in written([{"role": "system", "content": "Probing"}, question]),
        takes_tools=for_tools or (usable and "probe_tool" in listing),
        takes_calls=usable and writes_calls and "result_0" in one,
        takes_parallel_calls="argument_0" in two and "argument_1" in two,
        takes_only_results=form is taught and "result_0" in one,
        drops_unknown_roles=bool(stranger) and "Probing" not in stranger,
    )


def _round_trip(count: int) -> list[Json]:
    calls, results = [], []
    for index in range(count):
        function = {"name": "probe_tool", "arguments": {"x": f"argument_{index}"}}
        call_id = f"probe000{index}"
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": f"result_{index}", "tool_call_id": call_id})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _taught(listing: str) -> Form | None:
    """The form that a prompt with tools asks for in words, as Granite's and SmolLM3's do."""
    forms = (FORMS["granite"], HERMES) if "probe_tool" in listing else ()
    return next((form for form in forms if form.opener in listing), None)


def _shows(form: Form, rendered: str) -> bool:
    """Whether the probe's call is written in this form."""
    if form.channels:
        return "to=functions.probe_tool" in rendered and CHANNEL in rendered
    if form.tags:
        return form.write([("probe_tool", {"x": "argument_0"})]) in rendered
    opener = "" if form.bare else rf"{re.escape(form.opener)}\s*\[?\s*"
    calls = re.finditer(opener + form.head_pattern(), rendered)
    return any(
        call[1] == "probe_tool" and (form.key is None or f'"{form.key}"' in call[0])
        for call in calls
    )
