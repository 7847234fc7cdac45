"""Every flag, once. Each is also a `LOCKSTEP_*` variable; the flag wins."""

import argparse
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORTS = {"serve": 8000, "gateway": 8000, "tokenizer": 50051, "generator": 50052}
MAX_GUESSES = 32

T = TypeVar("T")


def _integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {low} to {high}")
        return int(text)

    return parse


def _matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return text

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    return _matching("|".join(choices), "one of " + ", ".join(choices))


def _switch(text: str) -> bool:
    return _one_of("1", "true", "yes", "0", "false", "no")(text.lower()) in ("1", "true", "yes")


def _speculate(text: str) -> str | int:
    _matching("auto|off|[0-9]+", "auto, off or a number of guesses")(text)
    return _integer(0, MAX_GUESSES)(text) if text.isdigit() else text


def _url(text: str) -> str:
    parts = re.fullmatch(
        r"https?://(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(\d+))?(?:/[\w./~%-]*)?", text
    )
    if not parts:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    _port(parts[1] or "80")
    return text


def _secret(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):  # The message must not quote it.
        raise argparse.ArgumentTypeError("it must be printable ASCII, with no spaces")
    return text


_count = _integer(1)
_seconds = _integer(1, 10**6)
_port = _integer(1, 65535)
_addresses = _matching(r"[^\s,]+:[0-9]+(,[^\s,]+:[0-9]+)*", "HOST:PORT, or several with commas")


def _flag(default: T, parse: Callable[[str], Any], commands: str, meaning: str) -> T:
    """A setting that the named commands take. `serve` takes those of the services it starts."""
    metadata = {"parse": parse, "commands": commands.split(), "help": meaning}
    return field(default=default, repr=parse is not _secret, metadata=metadata)


# The one setting that a command takes with no flag before it.
_POSITIONAL = {"serve": "model", "tokenizer": "model", "generator": "model", "check": "url"}
_WANTED = {"model": "a Hugging Face name or a folder", "url": "the server to check"}
_MODEL_USERS = "serve tokenizer generator"
_TOKENIZER = "serve tokenizer"
_GENERATOR = "serve generator"
_GATEWAY = "serve gateway"
_ALL = "serve tokenizer generator gateway"
_FIRST_PORT = "the first replica's gRPC port, and the next follow; unset: free ones"


@dataclass(frozen=True)
class Settings:
    """What a command was told. Fields that it does not take keep their defaults."""

    model: str = _flag(
        "",
        str,
        f"{_MODEL_USERS} check",
        "a Hugging Face name, a folder, FILE.gguf or REPO:Q4_K_M; for check, the name to ask for, "
        "else the first listed",
    )
    revision: str | None = _flag(None, str, _MODEL_USERS, "the model's branch, tag or commit")
    host: str = _flag("127.0.0.1", str, _ALL, "the address to listen on")
    port: int = _flag(DEFAULT_PORTS["serve"], _port, _ALL, "the port to listen on")
    tokenizer_port: int | None = _flag(None, _port, "serve", _FIRST_PORT)
    generator_port: int | None = _flag(None, _port, "serve", _FIRST_PORT)
    replicas: int = _flag(
        1, _integer(1, 64), _GENERATOR, "how many replicas share the cores and memory, or a GPU"
    )
    log_level: str = _flag(
        "info", _one_of("debug", "info", "warning", "error"), _ALL, "debug, info, warning or error"
    )
    api_key: str | None = _flag(
        None, _secret, f"{_ALL} check", "the bearer key that callers must send"
    )
    tls_cert: str | None = _flag(None, str, _ALL, "a PEM certificate chain; listen with TLS")
    tls_key: str | None = _flag(None, str, _ALL, "the PEM private key for --tls-cert")
    drain_seconds: int = _flag(
        15, _integer(0, 10**6), _ALL, "how long open requests may go on after a signal to stop"
    )
    max_body_bytes: int = _flag(16 * 2**20, _count, _ALL, "the largest request body")
    max_json_depth: int = _flag(
        64, _count, "serve tokenizer gateway", "the deepest nesting in a request's JSON"
    )
    max_json_values: int = _flag(
        2**19, _count, _GATEWAY, "the most values in a request's JSON, not counting token ids"
    )
    max_messages: int = _flag(
        2**15, _count, "serve tokenizer gateway", "the most messages in a chat"
    )
    max_tools: int = _flag(2048, _count, "serve tokenizer gateway", "the most tools in a chat")
    max_unread_seconds: int = _flag(
        60, _seconds, "serve generator gateway", "how long a caller may leave its reply unread"
    )

    chat_template: str | None = _flag(
        None, str, _TOKENIZER, "a Jinja file, or its text, in place of the model's template"
    )
    trust_message_tokens: bool = _flag(
        False, _switch, _TOKENIZER, "read a special token's text in a chat message as that token"
    )
    tool_format: str = _flag(
        "auto",
        _one_of("auto", "hermes", "llama3", "mistral", "mistral-args"),
        _TOKENIZER,
        "how calls are written: auto (as the template does), hermes, llama3, mistral, mistral-args",
    )
    max_stop_strings: int = _flag(32, _count, _TOKENIZER, "the most stop strings in a request")
    max_stop_length: int = _flag(1024, _count, _TOKENIZER, "the most characters in a stop string")

    draft: str | None = _flag(None, str, _GENERATOR, "the draft model, named as MODEL is")
    draft_revision: str | None = _flag(None, str, _GENERATOR, "the draft's branch, tag or commit")
    speculate: Literal["auto", "off"] | int = _flag(
        "auto", _speculate, _GENERATOR, "auto, off, or always this many guesses a step"
    )
    device: str = _flag(
        "auto",
        _matching(r"auto|cpu|cuda(:[0-9]+)?", "auto, cpu or cuda[:N]"),
        _GENERATOR,
        "the backend: auto (CUDA where there is a GPU), cpu or cuda[:N]",
    )
    dtype: str = _flag(
        "auto",
        _one_of("auto", "bfloat16", "float16", "float32"),
        _GENERATOR,
        "how weights are held: auto (as stored), bfloat16, float16 or float32",
    )
    quantize: str | None = _flag(
        None,
        _one_of("int8", "int4"),
        _GENERATOR,
        "round a 16-bit model's weights as they load: int8 or int4",
    )
    threads: int | None = _flag(
        None, _integer(1, 1024), _GENERATOR, "threads for CPU kernels; unset: one a core"
    )
    max_model_len: int | None = _flag(
        None,
        _count,
        _GENERATOR,
        "the most tokens in a sequence; unset: the model's context, if memory allows",
    )
    max_num_seqs: int = _flag(256, _count, _GENERATOR, "the most sequences that run at once")
    max_num_batched_tokens: int | None = _flag(
        None, _count, _GENERATOR, "the most tokens in one step; unset: 256 on a CPU, 2048 on a GPU"
    )
    kv_cache_tokens: int | None = _flag(
        None, _count, _GENERATOR, "the KV cache's size; unset: from free memory"
    )
    no_prefix_cache: bool = _flag(False, _switch, _GENERATOR, "never reuse a computed prefix")
    max_logprobs: int = _flag(
        20, _integer(0, 1024), _GENERATOR, "the most alternatives for a token"
    )
    max_logit_bias: int = _flag(
        1024, _count, _GENERATOR, "the most entries in logit_bias, and in stop_token_ids"
    )
    max_constraint_bytes: int = _flag(
        2**17, _count, _GENERATOR, "the largest schema, regex or grammar"
    )
    max_waiting: int = _flag(4096, _count, _GENERATOR, "the most sequences that wait to run")
    max_step_seconds: int = _flag(
        120, _seconds, _MODEL_USERS, "how long a step may take before the service counts as stuck"
    )

    tokenizer: str = _flag(
        "127.0.0.1:50051", _addresses, "gateway", "a tokenizer's HOST:PORT; may be repeated"
    )
    generator: str = _flag(
        "127.0.0.1:50052", _addresses, "gateway", "a generator's HOST:PORT; may be repeated"
    )
    tls_ca: str | None = _flag(
        None, str, "gateway", "PEM certificates to trust; call the services with TLS"
    )
    hang_seconds: int = _flag(
        10, _seconds, _GATEWAY, "how long a replica may be silent before it counts as hung"
    )
    resume_seconds: int = _flag(
        60, _integer(0, 10**6), _GATEWAY, "how long a broken stream waits for a replica"
    )
    max_resumes: int = _flag(
        3, _integer(0), _GATEWAY, "the most crashes of a service that a sequence outlives"
    )
    max_request_seconds: int | None = _flag(
        None, _seconds, _GATEWAY, "the deadline for generating a reply; unset: none"
    )
    served_model_name: str | None = _flag(
        None, str, _GATEWAY, "the model's name in the API; unset: MODEL"
    )
    logprobs_mode: Literal["raw", "processed"] = _flag(
        "raw", _one_of("raw", "processed"), _GATEWAY, "a request's default: raw or processed"
    )
    max_n: int = _flag(128, _count, _GATEWAY, "the largest n")
    max_request_sequences: int = _flag(
        1024, _count, _GATEWAY, "the most sequences (prompts times n) in a request"
    )
    max_reply_logprobs: int = _flag(
        2**23, _count, _GATEWAY, "the most logprobs, alternatives included, held for one reply"
    )

    url: str = _flag("", _url, "check", "an OpenAI-compatible server, with or without /v1")
    against: str | None = _flag(None, _url, "check", "a second server, to compare answers with")
    against_api_key: str | None = _flag(
        None, _secret, "check", "the second server's key; unset: the same as --api-key"
    )
    timeout_seconds: int = _flag(300, _seconds, "check", "how long a server may be silent")
    json: bool = _flag(False, _switch, "check", "print JSON in place of the table")


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return "LOCKSTEP_" + setting.upper()


def settings_of(command: str) -> list[Field[Any]]:
    return [each for each in fields(Settings) if command in each.metadata["commands"]]


def parse_settings(
    command: str, argv: Sequence[str] | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Read a command's flags and variables. A wrong one ends the process with its usage."""
    positional = _POSITIONAL.get(command, "")
    operand = "[MODEL]" if command == "serve" else positional.upper()
    parser = argparse.ArgumentParser(
        prog=f"lockstep {command}",
        usage=f"%(prog)s {operand} [options]" if operand else "%(prog)s [options]",
        epilog="Each option is also a variable: --api-key is LOCKSTEP_API_KEY.",
        allow_abbrev=False,
    )
    values: dict[str, Any] = {"port": DEFAULT_PORTS[command]} if command in DEFAULT_PORTS else {}
    for setting in settings_of(command):
        if setting.name == positional:
            parse, meaning = setting.metadata["parse"], setting.metadata["help"]
            parser.add_argument(
                positional, metavar=positional.upper(), nargs="?", type=parse, help=meaning
            )
        else:
            _add_flag(parser, setting, values.get(setting.name, setting.default))
    given = {name: it for name, it in vars(parser.parse_args(argv)).items() if it is not None}
    given |= {name: ",".join(it) for name, it in given.items() if isinstance(it, list)}
    for setting in settings_of(command):
        variable = variable_name(setting.name)
        if setting.name not in given and environ.get(variable):
            try:
                values[setting.name] = setting.metadata["parse"](environ[variable])
            except argparse.ArgumentTypeError as error:
                parser.error(f"{variable}: {error}")
    values |= given
    if command == "serve" and not values.get("model"):
        values = {"draft": DEFAULT_DRAFT, **values, "model": DEFAULT_MODEL}
    if positional and not values.get(positional):
        parser.error(f"give a {positional.upper()}: {_WANTED[positional]}")
    return Settings(**values)


def _add_flag(parser: argparse.ArgumentParser, setting: Field[Any], default: object) -> None:
    parse, meaning = setting.metadata["parse"], setting.metadata["help"]
    if parse is _switch:
        parser.add_argument(
            flag_name(setting.name), action="store_true", default=None, help=meaning
        )
    else:
        shown = meaning if default in (None, "") else f"{meaning} (default: {default})"
        action = "append" if parse is _addresses else "store"
        parser.add_argument(
            flag_name(setting.name), action=action, type=parse, metavar="VALUE", help=shown
        )
