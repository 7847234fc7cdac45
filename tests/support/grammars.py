"""Compiles constraints and walks their masks, with no model."""

import json

from tokenizers import Tokenizer

from lockstep_generator.data.request import Constraint, Request
from lockstep_generator.grammars.compiler import GrammarCompiler

END = 2


def compiler_of(tokenizer: Tokenizer, padding=0):
    return GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size() + padding, [END], 2**17)


def constraint(kind, text):
    return Constraint(kind, text if isinstance(text, str) else json.dumps(text, ensure_ascii=False))


def start(compiler, kind, text, resumed_ids=()):
    return compiler.compile(constraint(kind, text), Request((5,), resumed_ids=tuple(resumed_ids)))


def allowed(mask):
    bits = int.from_bytes(mask, "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def takes(grammar, ids):
    """Whether these ids, and then the end token, pass the masks."""
    for token in ids:
        if token not in allowed(grammar.masks[0]):
            return False
        grammar.advance([token])
    return END in allowed(grammar.masks[0])


def walk(grammar, rng, liked=()):
    """A random output, without its end token. Half of the time it takes a liked token if it can."""
    ids = []
    while len(ids) < 5000:
        options = allowed(grammar.masks[0])
        favourites = [it for it in options if it in liked] if rng.random() < 0.5 else []
        if (token := rng.choice(favourites or options)) == END:
            return ids
        grammar.advance([token])
        ids.append(token)
    raise AssertionError("the output does not end")
