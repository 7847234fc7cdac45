"""Writes the grammar that constrains a reply, in llguidance's Lark syntax.

What a request sent enters only as a JSON string or as the JSON document of a `%json` rule. Each
schema is a document of its own, so its `$ref`s keep their meaning.
"""

import json
import re
from collections.abc import Iterable, Sequence

from lockstep._service.json_layout import ANSWER_LAYOUT, ARGUMENTS_LAYOUT
from lockstep._service.json_schema import Embedded
from lockstep_tokenizer.conversation import Function
from lockstep_tokenizer.tools.arguments import closed
from lockstep_tokenizer.tools.dialect import Dialect, Json
from lockstep_tokenizer.tools.forms import END_THINK, THINK

ANY = "(?s:.*)"


class Grammar:
    """Each method adds the rules that it needs, and returns an expression."""

    def __init__(self, dialect: Dialect) -> None:
        self._form = dialect.form
        self._marker_ids = dialect.marker_ids
        self._rules: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def answer(self, schema: Json) -> str:
        return self._rule(str(Embedded(schema | {"x-guidance": dict(ANSWER_LAYOUT)})))

    def thought(self, opened: bool) -> str:
        """Free text in think tags: the rest of it if the prompt has opened one, else optional."""
        rest = f"{self._through(END_THINK)} /\\n{{1,2}}/?"
        return rest if opened else f"({self._literal([THINK])} {rest})?"

    def calls(self, functions: Sequence[Function], several: bool, marked: bool = False) -> str:
        """`marked` asks for the opener even where the form does without."""
        rest = self._after_opener(functions, several)
        bare = self._form.bare and not marked
        return rest if bare else f"{self._literal([self._form.opener])} {rest}"

    def text_or_calls(self, functions: Sequence[Function], several: bool, thinks: bool) -> str:
        """Free text, in which an opener starts constrained calls."""
        form, rest = self._form, self._after_opener(functions, several)
        starts = ["{"] * form.bare + [THINK] * thinks
        options = [f"{self._free(form.opener, starts)}?"]
        options.append(f"{self._through(form.opener, starts)} {rest}")
        return f"({' | '.join(options + [rest] * form.bare)})"

    def _after_opener(self, functions: Sequence[Function], several: bool) -> str:
        form = self._form
        call = self._rule(" | ".join(map(self._call, functions)))
        more = f"({self._literal(form.between)} {call})*" if several else ""
        # SentencePiece models write a space between the opener and the list.
        space = '" "?' if form.before == ("[",) else ""
        parts = [space, self._literal(form.before), call, more, self._literal(form.after)]
        return self._rule(" ".join(filter(None, parts)))

    def _call(self, function: Function) -> str:
        head, tail = self._form.around_arguments(function.name)
        return f"{self._literal(head)} {self._arguments(function)} {self._literal(tail)}"

    def _arguments(self, function: Function) -> str:
        return self._json(closed(function.parameters) | {"type": "object"}, function)

    def _json(self, schema: Json, function: Function) -> str:
        schema = schema | {"x-guidance": dict(ARGUMENTS_LAYOUT)}
        return self._rule(str(Embedded(schema, function.index, function.strict)))

    def _through(self, marker: str, bad_starts: Sequence[str] = ()) -> str:
        """Free text up to the first `marker`, and that."""
        if marker in self._marker_ids:
            return f"{self._free(marker, bad_starts)}? {self._literal([marker])}"
        ending = f"/{ANY}{escape(marker)}/{_not_starting(bad_starts)}"
        return self._rule(self._rule(ending, "TEXT"), attribute="[lazy]")

    def _free(self, marker: str, bad_starts: Sequence[str]) -> str:
        # A marker spelled with other tokens would be read as one too, so free text never holds it.
        without = f" & ~/{ANY}{escape(marker)}{ANY}/"
        return self._rule(f"/(?s:.+)/{without}{_not_starting(bad_starts)}", "TEXT")

    def _literal(self, texts: Iterable[str]) -> str:
        ids = self._marker_ids
        return " ".join(f"<[{ids[it]}]>" if it in ids else json.dumps(it) for it in texts)

    def _rule(self, body: str, kind: str = "rule", attribute: str = "") -> str:
        """A name in capitals makes it a terminal."""
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name


def _not_starting(texts: Sequence[str]) -> str:
    return "".join(rf" & ~/\s*{escape(it)}{ANY}/" for it in texts)


def escape(marker: str) -> str:
    return re.escape(marker).replace("/", r"\/")
