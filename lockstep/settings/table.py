"""Every flag, once: its default, its parser, the commands that take it and its help."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar

from lockstep.settings import values

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORTS = {"serve": 8000, "gateway": 8000, "tokenizer": 50051, "generator": 50052}

T = TypeVar("T")


def _flag(default: T, parse: Callable[[str], Any], commands: str, meaning: str) -> T:
    """A setting that the named commands take. `serve` takes those of the services it starts."""
    metadata = {"parse": parse, "commands": commands.split(), "help": meaning}
    return field(default=default, repr=parse is not values.secret, metadata=metadata)


_FILES = "batch verify"  # They run the services in their own process, unless they have --url.
_MODEL_USERS = f"serve tokenizer generator {_FILES}"
_TOOL_FORMATS = (
    *("glm", "glm-compact", "granite", "harmony", "hermes"),
    *("llama3", "mistral", "mistral-args", "qwen-xml"),
)
_TOKENIZER = f"serve tokenizer {_FILES}"
_GENERATOR = f"serve generator {_FILES}"
_GATEWAY = f"serve gateway {_FILES}"
_CHAT_READERS = f"serve tokenizer gateway {_FILES}"
_SERVERS = "serve tokenizer generator gateway"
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
    host: str = _flag("127.0.0.1", str, _SERVERS, "the address to listen on")
    port: int = _flag(DEFAULT_PORTS["serve"], values.port, _SERVERS, "the port to listen on")
    tokenizer_port: int | None = _flag(None, values.port, "serve", _FIRST_PORT)
    generator_port: int | None = _flag(None, values.port, "serve", _FIRST_PORT)
    replicas: int = _flag(
        1,
        values.integer(1, 64),
        "serve generator",
        "how many replicas share the cores and memory, or a GPU",
    )
    log_level: str = _flag(
        "info",
        values.one_of("debug", "info", "warning", "error"),
        f"{_SERVERS} {_FILES}",
        "debug, info, warning or error",
    )
    api_key: str | None = _flag(
        None, values.secret, f"{_SERVERS} check {_FILES}", "the bearer key that callers must send"
    )
    tls_cert: str | None = _flag(None, str, _SERVERS, "a PEM certificate chain; listen with TLS")
    tls_key: str | None = _flag(None, str, _SERVERS, "the PEM private key for --tls-cert")
    drain_seconds: int = _flag(
        15,
        values.integer(0, 10**6),
        _SERVERS,
        "how long open requests may go on after a signal to stop",
    )
    max_body_bytes: int = _flag(
        16 * 2**20, values.count, f"{_SERVERS} {_FILES}", "the largest request body"
    )
    max_json_depth: int = _flag(
        64, values.count, _CHAT_READERS, "the deepest nesting in a request's JSON"
    )
    max_json_values: int = _flag(
        2**19, values.count, _GATEWAY, "the most values in a request's JSON, not counting token ids"
    )
    max_messages: int = _flag(2**15, values.count, _CHAT_READERS, "the most messages in a chat")
    max_tools: int = _flag(2048, values.count, _CHAT_READERS, "the most tools in a chat")
    max_unread_seconds: int = _flag(
        60,
        values.seconds,
        "serve generator gateway",
        "how long a caller may leave its reply unread",
    )
    allow_updates: bool = _flag(
        False,
        values.switch,
        "serve generator gateway",
        "turn on the routes and calls that change weights or adapters, or pause",
    )

    chat_template: str | None = _flag(
        None, str, _TOKENIZER, "a Jinja file, or its text, in place of the model's template"
    )
    trust_message_tokens: bool = _flag(
        False,
        values.switch,
        _TOKENIZER,
        "read a special token's text in a chat message as that token",
    )
    tool_format: str = _flag(
        "auto",
        values.one_of("auto", *_TOOL_FORMATS),
        _TOKENIZER,
        f"how calls are written: auto (as the template does), {', '.join(_TOOL_FORMATS)}",
    )
    max_stop_strings: int = _flag(
        32, values.count, _TOKENIZER, "the most stop strings in a request"
    )
    max_stop_length: int = _flag(
        1024, values.count, _TOKENIZER, "the most characters in a stop string"
    )

    draft: str | None = _flag(None, str, _GENERATOR, "the draft model, named as MODEL is")
    draft_revision: str | None = _flag(None, str, _GENERATOR, "the draft's branch, tag or commit")
    lora: tuple[tuple[str, str], ...] = _flag(
        (),
        values.adapters,
        _GENERATOR,
        "NAME=PATH: serve a PEFT adapter as the model NAME; may be repeated",
    )
    max_loras: int | None = _flag(
        None,
        values.integer(0, 256),
        _GENERATOR,
        "the most adapters loaded at once; unset: those of --lora, and 4 more with --allow-updates",
    )
    max_lora_rank: int | None = _flag(
        None,
        values.integer(1, 512),
        _GENERATOR,
        "the highest rank of an adapter; unset: the highest among --lora, and at least 64 with "
        "--allow-updates",
    )
    speculate: Literal["auto", "off"] | int = _flag(
        "auto", values.speculate, _GENERATOR, "auto, off, or always this many guesses a step"
    )
    device: str = _flag(
        "auto",
        values.matching(r"auto|cpu|cuda(:[0-9]+)?", "auto, cpu or cuda[:N]"),
        _GENERATOR,
        "the backend: auto (CUDA where there is a GPU), cpu or cuda[:N]",
    )
    dtype: str = _flag(
        "auto",
        values.one_of("auto", "bfloat16", "float16", "float32"),
        _GENERATOR,
        "how weights are held: auto (as stored), bfloat16, float16 or float32",
    )
    quantize: str | None = _flag(
        None,
        values.one_of("int8", "int4"),
        _GENERATOR,
        "round a 16-bit model's weights as they load: int8 or int4",
    )
    tensor_parallel_size: int | None = _flag(
        None,
        values.integer(1, 256),
        _GENERATOR,
        "how many ranks share one generator's model, each with a GPU; unset: 1, or torchrun's",
    )
    threads: int | None = _flag(
        None, values.integer(1, 1024), _GENERATOR, "threads for CPU kernels; unset: one a core"
    )
    max_model_len: int | None = _flag(
        None,
        values.count,
        _GENERATOR,
        "the most tokens in a sequence; unset: the model's context, if memory allows",
    )
    max_num_seqs: int = _flag(256, values.count, _GENERATOR, "the most sequences that run at once")
    max_num_batched_tokens: int | None = _flag(
        None,
        values.count,
        _GENERATOR,
        "the most tokens in one step; unset: 256 on a CPU, 2048 on a GPU",
    )
    kv_cache_tokens: int | None = _flag(
        None, values.count, _GENERATOR, "the KV cache's size; unset: from free memory"
    )
    no_prefix_cache: bool = _flag(False, values.switch, _GENERATOR, "never reuse a computed prefix")
    max_logprobs: int = _flag(
        20, values.integer(0, 1024), _GENERATOR, "the most alternatives for a token"
    )
    max_logit_bias: int = _flag(
        1024, values.count, _GENERATOR, "the most entries in logit_bias, and in stop_token_ids"
    )
    max_constraint_bytes: int = _flag(
        2**17, values.count, _GENERATOR, "the largest schema, regex or grammar"
    )
    max_waiting: int = _flag(4096, values.count, _GENERATOR, "the most sequences that wait to run")
    max_step_seconds: int = _flag(
        120,
        values.seconds,
        "serve tokenizer generator",
        "how long a step may take before the service counts as stuck",
    )

    tokenizer: str = _flag(
        "127.0.0.1:50051", values.addresses, "gateway", "a tokenizer's HOST:PORT; may be repeated"
    )
    generator: str = _flag(
        "127.0.0.1:50052", values.addresses, "gateway", "a generator's HOST:PORT; may be repeated"
    )
    tls_ca: str | None = _flag(
        None, str, "gateway", "PEM certificates to trust; call the services with TLS"
    )
    hang_seconds: int = _flag(
        10,
        values.seconds,
        "serve gateway",
        "how long a replica may be silent before it counts as hung",
    )
    resume_seconds: int = _flag(
        60,
        values.integer(0, 10**6),
        "serve gateway",
        "how long a broken stream waits for a replica",
    )
    max_resumes: int = _flag(
        3,
        values.integer(0),
        "serve gateway",
        "the most crashes of a service that a sequence outlives",
    )
    max_request_seconds: int | None = _flag(
        None, values.seconds, "serve gateway", "the deadline for generating a reply; unset: none"
    )
    served_model_name: str | None = _flag(
        None, str, _GATEWAY, "the model's name in the API; unset: MODEL"
    )
    logprobs_mode: Literal["raw", "processed"] = _flag(
        "raw",
        values.one_of("raw", "processed"),
        "serve gateway",
        "a request's default: raw or processed",
    )
    max_n: int = _flag(128, values.count, _GATEWAY, "the largest n")
    max_request_sequences: int = _flag(
        1024, values.count, _GATEWAY, "the most sequences (prompts times n) in a request"
    )
    max_reply_logprobs: int = _flag(
        2**23,
        values.count,
        _GATEWAY,
        "the most logprobs, alternatives included, held for one reply",
    )

    url: str = _flag(
        "",
        values.url,
        f"check {_FILES}",
        "a server, with or without /v1; for batch and verify, --url takes the place of MODEL",
    )
    against: str | None = _flag(
        None, values.url, "check", "a second server, to compare answers with"
    )
    against_api_key: str | None = _flag(
        None, values.secret, "check", "the second server's key; unset: the same as --api-key"
    )
    timeout_seconds: int = _flag(300, values.seconds, "check", "how long a server may be silent")
    json: bool = _flag(False, values.switch, "check", "print JSON in place of the table")

    input_file: str = _flag("", str, _FILES, "or -i: the requests, in OpenAI's batch format")
    output_file: str = _flag("", str, _FILES, "or -o: the results, to write or to check")
    max_concurrency: int = _flag(
        256, values.integer(1, 4096), _FILES, "the most lines that are in flight at once"
    )
    retry_seconds: int = _flag(
        60,
        values.integer(0, 10**6),
        _FILES,
        "how long to go on trying while the server is full or gone and no line finishes",
    )


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return "LOCKSTEP_" + setting.upper()


def settings_of(command: str) -> list[Field[Any]]:
    return [each for each in fields(Settings) if command in each.metadata["commands"]]
