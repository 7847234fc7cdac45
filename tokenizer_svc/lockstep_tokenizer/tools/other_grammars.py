"""The grammars of the forms that are more than JSON between markers."""

from collections.abc import Sequence

from lockstep.errors import InvalidRequestError
from lockstep_tokenizer.conversation import Function
from lockstep_tokenizer.tools.dialect import Dialect, Json
from lockstep_tokenizer.tools.forms import CHANNEL, CONSTRAIN, END, MESSAGE, START, Tags
from lockstep_tokenizer.tools.grammar import ANY, Grammar, escape
from lockstep_tokenizer.tools.parameters import Parameter, Parameters, listed_values

_MOST_CHARACTERS = 2**22


def grammar_for(dialect: Dialect) -> Grammar:
    if dialect.form.tags:
        return TaggedGrammar(dialect, dialect.form.tags)
    return HarmonyGrammar(dialect) if dialect.form.channels else Grammar(dialect)


class TaggedGrammar(Grammar):
    """Arguments come in the order in which they are declared, as they do in JSON."""

    def __init__(self, dialect: Dialect, tags: Tags) -> None:
        super().__init__(dialect)
        self._tags, self._size = tags, 0

    def _arguments(self, function: Function) -> str:
        parameters, tags = Parameters(function.parameters), self._tags
        keyword, param = parameters.beyond_tags(), f"tools[{function.index}].function.parameters"
        if keyword is not None and function.strict:
            raise InvalidRequestError(
                f"{param} has {keyword[:100]!r} where this model's form of calls cannot enforce "
                "it. Leave it out, or do not set strict.",
                param,
            )
        gap, arguments = self._literal(tags.gap), []
        if function.parameters.get("properties") == {} and keyword is None:
            return ""
        if keyword == "$ref" or not parameters.all:
            before, after = map(self._literal, tags.around_key)
            value = self._through(tags.value_closer)
            return rf"({before} /[^<>\n]{{1,128}}/ {after} {value} {gap})*"
        for it in parameters.all:
            known = len(self._rules)
            value = self._value(it, parameters.document(it) if it.texts is None else {}, function)
            argument = f"({self._literal(tags.before_value(it.name))} {value} {gap})"
            arguments.append(argument if it.required else f"{argument}?")
            self._size += len(argument) + sum(map(len, self._rules[known:]))
            if self._size > _MOST_CHARACTERS:
                raise InvalidRequestError(
                    f"With {param}, the grammar of the calls passes {_MOST_CHARACTERS} characters: "
                    "each parameter repeats the definitions that it uses.",
                    param,
                )
        return " ".join(arguments)

    def _value(self, parameter: Parameter, document: Json, function: Function) -> str:
        """With its closer."""
        closer = self._literal([*self._tags.padding, self._tags.value_closer])
        if parameter.texts is None:
            words = ' | "True" | "False"' * (document.get("type") == "boolean")
            return f"({self._json(document, function)}{words}) {closer}"
        options = [f'("null" | "None") {closer}'] * parameter.nullable
        for branch in parameter.texts:
            if (values := listed_values(branch.keywords)) is None:
                options.append(self._text(branch.keywords))
            for value in filter(lambda it: isinstance(it, str), values or ()):
                options.append(f"{self._literal([value] if value else [])} {closer}")
        return f"({' | '.join(options)})"

    def _text(self, schema: Json) -> str:
        closer, padding = self._tags.value_closer, self._tags.padding
        least, most = (schema.get(it) for it in ("minLength", "maxLength"))
        least, most = least if type(least) is int else 0, most if type(most) is int else ""
        text = f"(?s:.{{{least},{most}}})"
        text += r"\n" * len(padding)
        if closer not in self._marker_ids:
            body = f"/{text}{escape(closer)}/ & ~/{ANY}{escape(closer)}(?s:.+)/"
            return self._rule(self._rule(body, "TEXT"), attribute="[lazy]")
        body = f"/{text}/ & /(?s:.+)/ & ~/{ANY}{escape(closer)}{ANY}/"
        optional = "" if least or padding else "?"
        return f"{self._rule(body, 'TEXT')}{optional} {self._literal([closer])}"


class HarmonyGrammar(Grammar):
    """A call ends the reply, so there is never more than one."""

    def answer(self, schema: Json) -> str:
        header = f"{self._literal([CHANNEL, 'final'])} ({self._literal([' ', CONSTRAIN, 'json'])})?"
        return f"{header} {self._literal([MESSAGE])} {super().answer(schema)}"

    def thought(self, opened: bool) -> str:
        return f"({self._message('analysis')})?"

    def calls(self, functions: Sequence[Function], several: bool, marked: bool = False) -> str:
        return super().calls(functions, several=False)

    def text_or_calls(self, functions: Sequence[Function], several: bool, thinks: bool) -> str:
        final = f"{self._literal([CHANNEL, 'final', MESSAGE])} {self._free(END, ())}?"
        return f"({final} | ({self._message('commentary')})? {self.calls(functions, several)})"

    def _message(self, channel: str) -> str:
        header, follower = [CHANNEL, channel, MESSAGE], [START, "assistant"]
        return f"{self._literal(header)} {self._through(END)} {self._literal(follower)}"
