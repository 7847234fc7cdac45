"""A GGUF model's tokens, and the roles that its metadata gives them."""

from enum import IntEnum

from lockstep._service.gguf.model import GgufModel

PREFIX = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_GEMMA_TEXT_TOKENS, _GEMMA_IMAGE_TOKEN = 262_144, "<image_soft_token>"
# A file often leaves out the end tokens that generation_config.json listed, so they go by name.
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_OTHER_ENDS = {
    "llama": ("<|end_of_text|>", "<|eom_id|>"),
    "qwen2": ("<|endoftext|>",),
    "qwen3": ("<|endoftext|>",),
    "phi3": ("<|endoftext|>",),
    "gemma3": ("<eos>",),
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary:
    """`ids` holds the original tokenizer's names, so that its hash is the original's."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        kind = model.require(PREFIX + "model", str)
        if kind not in ("gpt2", "llama"):
            raise model.refusal(
                f"has a tokenizer of the kind {kind!r}, and only these are supported: gpt2 "
                "(byte-level BPE), llama (SentencePiece)"
            )
        self.byte_level = kind == "gpt2"
        usually_adds = not (self.byte_level or model.architecture == "gemma3")
        self.adds_space = model.get(PREFIX + "add_space_prefix", usually_adds)
        names = list(model.array(PREFIX + "tokens", str))
        self.types = list(model.array(PREFIX + "token_type", int))
        if len(self.types) != len(names) or not set(self.types) <= set(TokenType):
            raise model.refusal(f"has a {PREFIX}token_type that does not fit its tokens")
        if model.architecture == "gemma3" and len(names) == _GEMMA_TEXT_TOKENS:
            # The converter drops it where it has no embedding. All sizes share one tokenizer.
            names.append(_GEMMA_IMAGE_TOKEN)
            self.types.append(TokenType.CONTROL)

        self.names: dict[int, str] = {}
        for token, (name, token_type) in enumerate(zip(names, self.types, strict=True)):
            if token_type == TokenType.USER_DEFINED and not (self.byte_level or self.adds_space):
                name = name.replace(" ", "▁")  # The converter respells Gemma's runs of spaces.
            # The converter names the embedding's spare rows, which are no tokens.
            if token_type == TokenType.NORMAL or name != f"[PAD{token}]":
                self.names[token] = name
        self.ids = {name: token for token, name in self.names.items()}
        if len(self.ids) < len(self.names):
            twice = next(name for token, name in self.names.items() if self.ids[name] != token)
            raise model.refusal(f"has the token {twice!r} twice")

    def stated_id(self, role: str) -> int | None:
        """Of "bos", "eos" and so on."""
        key = f"{PREFIX}{role}_token_id"
        token = self.model.get(key, -1)
        if token in (-1, 2**32 - 1):
            return None
        if token not in self.names:
            raise self.model.refusal(f"has a {key} of {token}, which is no token")
        return token

    def special_tokens(self) -> dict[str, str]:
        """By the names that chat templates use."""
        stated = {role: self.stated_id(key) for role, key in _ROLES.items()}
        return {role: self.names[token] for role, token in stated.items() if token is not None}

    def chat_templates(self) -> dict[str, str]:
        keys = {"default": "tokenizer.chat_template"}
        keys["tool_use"] = "tokenizer.chat_template.tool_use"
        return {name: source for name, key in keys.items() if (source := self.model.get(key, ""))}

    def end_ids(self) -> tuple[int, ...]:
        template = self.chat_templates().get("default", "")
        names = [name for name in _TURN_ENDS if name in template]
        names += _OTHER_ENDS.get(self.model.architecture, ())
        named = [self.ids[name] for name in names if name in self.ids]
        ends = {token for token in named if self.types[token] != TokenType.NORMAL}
        stated = (self.stated_id(role) for role in ("eos", "eot", "eom"))
        return tuple(sorted(ends | {token for token in stated if token is not None}))
