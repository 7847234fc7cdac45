"""Starting, describing itself, and sharing the process between calls."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import psutil
import pytest

from lockstep._service import hub
from lockstep._service.serving import CHANNEL_OPTIONS
from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from lockstep_tokenizer.encoder import Encoder
from lockstep_tokenizer.loading import load_tokenizer
from tests.support.stack import clean_environment, free_port
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.tokenizer.harness import Harness, byte_ids, edit_json, refused, running

SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


@pytest.fixture
def folder(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    return tmp_path


def load(folder, **settings):
    return load_tokenizer(Settings(model=str(folder), **settings))


def test_the_limits_on_size_and_nesting_hold_without_a_gateway(folder):
    def chat(depth):
        kwargs = '{"a":' * depth + "1" + "}" * depth
        messages = [{"role": "user", "content": "Hi"}]
        return pb.EncodeRequest(chat=pb.Chat(messages=messages, chat_template_kwargs_json=kwargs))

    with running(folder, max_body_bytes=1000, max_json_depth=4) as service:
        assert service.stub.Encode(chat(4)).ids
        with refused("chat_template_kwargs", "4 (--max-json-depth)"):
            service.stub.Encode(chat(5))
        for call in (
            lambda: service.stub.Encode(pb.EncodeRequest(text="a" * 1000)),
            lambda: service.decode([5] * 1000),
            lambda: service.send(pb.DetokenizeRequest(open={"prompt_ids": [5] * 1000})),
        ):
            with pytest.raises(grpc.RpcError, match=r"1000 \(--max-body-bytes\)"):
                call()


def test_info(sentencepiece):
    info = sentencepiece.info()
    assert info.vocabulary_hash == hub.vocabulary_hash(Path(info.model))
    assert info.special_tokens == {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    assert sentencepiece.decode([info.vocab_size - 1])
    assert not sentencepiece.decode([info.vocab_size])


def test_the_fingerprint_follows_what_changes_ids_and_nothing_else(folder):
    first = load(folder).fingerprint
    write_byte_level_tokenizer(folder / "copy")
    assert load(folder / "copy", max_stop_strings=3).fingerprint == first
    assert load(folder, chat_template="{{ 1 }}").fingerprint != first
    assert load(folder, trust_message_tokens=True).fingerprint != first
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"})
    assert load(folder).fingerprint != first


def test_truncation_in_the_file_is_ignored(folder):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert load(folder).encoder.encode("12345", True).ids == byte_ids(b"12345")


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        {"type": "WordPiece", "prefix": "##", "cleanup": True},
        {"type": "Sequence", "decoders": [SPACES, STRIP]},
        {"type": "Sequence", "decoders": [SPACES, {"type": "Fuse"}, STRIP | {"stop": 1}]},
        SPACES | {"pattern": {"Regex": "▁+"}},
    ],
)
def test_a_decoder_that_cannot_be_followed_is_refused(folder, decoder):
    edit_json(folder / "tokenizer.json", decoder=decoder)
    with pytest.raises(StartupError, match="cannot be followed"):
        load(folder)


def test_wrong_files_are_one_sentence(folder):
    with pytest.raises(StartupError, match="not valid Jinja"):
        load(folder, chat_template="{% if %}")
    with pytest.raises(StartupError, match="neither Jinja nor a readable file"):
        load(folder, chat_template="missing.jinja")
    (folder / "tokenizer_config.json").write_text("{")
    with pytest.raises(StartupError, match="cannot be loaded"):
        load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        load(folder)


def test_other_calls_finish_while_huge_prompts_are_being_encoded(byte_level, monkeypatch):
    entered, others_done = threading.Event(), threading.Event()
    encode = Encoder.encode

    def held_until_the_others_finish(self, text, add_special_tokens, progress):
        if len(text) > 100_000:
            entered.set()
            assert others_done.wait(60)
        return encode(self, text[:5000], add_special_tokens)

    monkeypatch.setattr(Encoder, "encode", held_until_the_others_finish)
    request = pb.EncodeRequest(text="a" * 1_000_000)
    huge = [byte_level.stub.Encode.future(request) for _ in range(4)]
    try:
        assert entered.wait(60)
        assert byte_level.stream("b" * 5000, byte_ids(b"ok")).text == "ok"
        assert not any(call.done() for call in huge)
    finally:
        others_done.set()
    assert all(call.result().ids for call in huge)


def test_encoding_lets_go_of_the_gil(folder):
    """With forced switches off, this thread runs before the other ends only if that lets go."""
    encoder, events = load(folder).encoder, []
    text = "Hello world " * 20_000
    worker = threading.Thread(target=lambda: events.append(len(encoder.encode(text, True).ids)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        events.append("ran")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["ran", 60_000]


def test_the_process_serves_without_loading_torch_and_stops_cleanly(folder):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    port = free_port()
    command = [sys.executable, "-m", "lockstep_tokenizer", folder, "--port", str(port)]
    with subprocess.Popen(
        command, env=clean_environment(), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert f"listening on 127.0.0.1:{port}" in process.stderr.readline()
            with grpc.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
                assert (
                    "secret" in Harness(TokenizerServiceStub(channel), folder).chat("secret").text
                )
            libraries = [each.path for each in psutil.Process(process.pid).memory_maps()]
            assert any("/tokenizers/" in path for path in libraries)
            assert not any("/torch/" in path for path in libraries)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "secret" not in process.stderr.read()
    assert process.returncode == 0
