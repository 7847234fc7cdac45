"""Whole requests with a draft, through the gRPC services and the gateway of `lockstep serve`."""

import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from os import environ, pathsep
from pathlib import Path

from tests.gpu.runner import SKIPPED_STATUS
from tests.gpu.versions import dependencies

REAL_HEADS = {
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TOY = {"num_hidden_layers": 1}
SCHEMA = {"enum": ["yes", "no"]}
# The interpreter's matmul follows the batch, and would fail the generator's self-test.
MEND_THE_INTERPRETER = """
import sys

if "lockstep_generator" in sys.orig_argv:
    import pytest

    from tests.generator.cuda.interpreter import mend

    mend(pytest.MonkeyPatch())
"""


def obstacles() -> list[str]:
    found = []
    if missing := [name for name, version in dependencies("generator").items() if not version]:
        found.append(f"These packages are missing: {', '.join(missing)}.")
    try:
        import_module("lockstep.v1.generator_pb2_grpc")
    except Exception as error:  # protobuf and grpcio each have their own.
        found.append(f"The gRPC stubs need a newer protobuf or grpcio: {error}")
    return found


def write_models(folder: Path, shape: dict[str, int]) -> tuple[Path, Path]:
    """A target, and as its draft the same with noise on its weights."""
    import torch

    from tests.support.models import edit_weights, write_model
    from tests.support.tokenizers import write_byte_level_tokenizer

    def blur(weights):
        for weight in weights.values():
            weight *= 1 + 0.05 * torch.randn(weight.shape)

    torch.manual_seed(0)
    target = write_model(folder / "target", write_byte_level_tokenizer(folder / "target"), **shape)
    return target, edit_weights(shutil.copytree(target, folder / "draft"), blur)


def ask(stack, tokens: int, callers: int) -> None:
    import httpx

    from lockstep import Client

    options = {"max_tokens": tokens, "seed": 7, "top_p": 0.9, "logprobs": 2, "ignore_eos": True}
    with Client(tokenizer=stack.tokenizer, generator=stack.generator, hang_seconds=600) as client:
        (alone,) = client.generate("Hello world", speculate=False, **options).choices
    assert len(alone.tokens) == tokens
    print(f"gRPC: {tokens} tokens, alone and with no guesses")

    def post(body):
        reply = httpx.post(f"{stack.url}/v1/completions", json=body, timeout=600, trust_env=False)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]

    body = {"prompt": "Hello world", "return_speculation": True, **options}
    with ThreadPoolExecutor(callers) as pool:
        choices = list(pool.map(post, [body] * callers))
    for choice in choices:
        assert choice["text"] == alone.text, (choice, alone)
        assert choice["logprobs"]["token_logprobs"] == [it.logprob for it in alone.tokens], choice
    kept = sum(sum(choice["drafted"]) for choice in choices)
    assert kept > 0, "no guess was kept"
    print(f"HTTP: the same text and logprobs for {callers} callers at once; {kept} guesses kept")

    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    text = post({"prompt": "Hello", "max_tokens": 16, "seed": 7, "response_format": schema})["text"]
    assert text.strip() in ('"yes"', '"no"'), text
    print(f"HTTP: {text.strip()} under a JSON schema")


def main() -> None:
    if found := obstacles():
        print(*found, "`make wheels` fetches what this step needs, to bring along.", sep="\n")
        sys.exit(SKIPPED_STATUS)
    from tests.support.stack import serve

    interpreted = environ.get("TRITON_INTERPRET") == "1"
    with tempfile.TemporaryDirectory() as folder:
        target, draft = write_models(Path(folder), TOY if interpreted else REAL_HEADS)
        flags = "--device cuda --speculate 2 --kv-cache-tokens 4096 --hang-seconds 600"
        variables = {}
        if interpreted:
            flags += " --max-num-batched-tokens 16"
            Path(folder, "sitecustomize.py").write_text(MEND_THE_INTERPRETER)
            variables["PYTHONPATH"] = pathsep.join([folder, *sys.path])
        with serve(target, "--draft", draft, *flags.split(), env=variables) as stack:
            ask(stack, *((5, 2) if interpreted else (64, 32)))


if __name__ == "__main__":
    main()
