"""Decides, from a chat and its prompt, what constrains the reply and how it is to be read."""

from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.conversation import Chat
from lockstep_tokenizer.tools.dialect import Dialect
from lockstep_tokenizer.tools.forms import END_THINK, THINK
from lockstep_tokenizer.tools.other_grammars import grammar_for
from lockstep_tokenizer.tools.parameters import Parameters


def plan_reply(dialect: Dialect, chat: Chat, prompt: str) -> tuple[pb.Reading | None, str]:
    """None where the reply is plain text; the grammar is empty where none is needed."""
    thinking = _thinking(chat, prompt) if dialect.thinks else pb.THINKING_UNSPECIFIED
    if dialect.form.channels and chat.continue_final_message:
        return None, ""  # The prompt ends within the answer, which is the last message.
    if not thinking and not chat.functions:
        return None, ""
    functions = chat.functions
    several = chat.parallel_tool_calls and not chat.tool_name
    reading = pb.Reading(
        thinking=thinking,
        tool_names=[it.name for it in functions],
        single_call=not several,
        json_answer=chat.answer_schema is not None and not chat.must_call,
    )

    for function in functions if dialect.form.tags else ():
        for it in Parameters(function.parameters).all:
            if it.texts is not None:
                reading.text_parameters.add(tool=function.name, name=it.name, nullable=it.nullable)

    grammar = grammar_for(dialect)
    if chat.must_call:
        answer = grammar.calls(functions, several)
    elif chat.answer_schema is not None:
        answer = grammar.answer(chat.answer_schema)
        if functions:  # A bare call would begin just as the answer does.
            answer = f"({answer} | {grammar.calls(functions, several, marked=True)})"
    elif any(it.strict for it in functions) or 0 < len(functions) < len(chat.tools):
        # The second is `allowed_tools`: the prompt shows tools that must not be called.
        answer = grammar.text_or_calls(functions, several, bool(thinking))
    else:
        return reading, ""
    if thinking:
        answer = f"{grammar.thought(thinking == pb.THINKING_OPEN)} {answer}"
    return reading, grammar.text(answer)


def _thinking(chat: Chat, prompt: str) -> pb.Thinking.ValueType:
    if chat.continue_final_message:
        begun = chat.messages[-1]["content"]
        if begun.rfind(THINK) > begun.rfind(END_THINK):
            return pb.THINKING_OPEN
        if begun:
            return pb.THINKING_UNSPECIFIED
    ending = prompt.rstrip()
    if ending.endswith(THINK):
        return pb.THINKING_OPEN
    return pb.THINKING_UNSPECIFIED if ending.endswith(END_THINK) else pb.THINKING_POSSIBLE
