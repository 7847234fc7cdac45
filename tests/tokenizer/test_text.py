"""Exact text, tokens and offsets, above all where other servers have had them wrong."""

import pytest

from lockstep.v1 import tokenizer_pb2 as pb
from tests.support.tokenizers import write_sentencepiece_tokenizer
from tests.tokenizer.harness import byte_ids, edit_json, refused, running

CAROL = "\n1. Carol has 20"


@pytest.mark.parametrize("as_ids", [False, True])
def test_llama_2_echo(sentencepiece, as_ids):
    prompt = list(sentencepiece.encode(CAROL).ids) if as_ids else CAROL
    reply = sentencepiece.complete(prompt, echo=True)
    assert reply.prompt_text == CAROL
    assert reply.tokens == ["", "", "\n", "1", ".", " Carol", " has", " ", "2", "0"]
    assert reply.offsets == [0, 0, 0, 1, 2, 3, 9, 13, 14, 15]


def test_echo_tells_apart_prompts_with_the_same_ids(sentencepiece):
    assert sentencepiece.ids("has") == sentencepiece.ids(" has")
    assert sentencepiece.complete("has", echo=True).tokens == ["", "has"]
    assert sentencepiece.complete(" has", echo=True).tokens == ["", " has"]


def test_a_completion_keeps_its_first_space(sentencepiece):
    reply = sentencepiece.complete("def f(n):\n", sentencepiece.ids(" the"))
    assert (reply.text, reply.offsets) == (" the", [10])


@pytest.mark.parametrize("prompt", ["", [1]])
def test_the_dummy_space_is_dropped_when_the_completion_opens_the_text(sentencepiece, prompt):
    reply = sentencepiece.complete(prompt, sentencepiece.ids("the world"))
    assert reply.tokens == ["the", " world"]
    assert reply.pieces[0].data == b" the"


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "smollm", "gpt2"])
def test_cjk_and_emoji_cut_at_every_length(request, kind):
    tokenizer = request.getfixturevalue(kind)
    ids = tokenizer.ids(" 日本語 👩‍👩‍👧 鬱’")
    for length in range(len(ids) + 1):
        reply = tokenizer.stream("x", ids[:length])
        assert reply == tokenizer.complete("x", ids[:length])
        assert reply.text == b"".join(p.data for p in reply.pieces).decode(errors="replace")
    assert reply.text == " 日本語 👩‍👩‍👧 鬱’"


def test_a_stray_byte_spoils_only_itself(sentencepiece):
    reply = sentencepiece.stream("x", byte_ids(b"\xc3\xa9\x80") + sentencepiece.ids(" the"))
    assert reply.text == "é\ufffd the"
    assert reply.tokens == ["bytes:\\xc3", "bytes:\\xa9", "bytes:\\x80", " the"]
    assert reply.offsets == [1, 1, 2, 3]


def test_pieces_wait_with_their_unfinished_character(byte_level):
    reply = byte_level.stream("x", byte_ids("a€b".encode()))
    sent = [(chunk.text, len(chunk.pieces)) for chunk in reply.chunks]
    assert sent == [("", 0), ("a", 1), ("", 0), ("", 0), ("€", 3), ("b", 1)]


def test_a_skipped_token_inside_a_character_adds_nothing(byte_level):
    assert byte_level.complete("x", [3 + 0xC3, 1, 3 + 0xA9]).text == "é"
    reply = byte_level.complete("x", [3 + 0xC3, 1, 3 + ord("a")])
    assert (reply.text, reply.offsets) == ("\ufffda", [1, 2, 2])


def test_a_completion_may_finish_the_last_character_of_a_prompt_of_ids(byte_level):
    prompt = byte_ids(b"a\xf0\x9f")
    finished = byte_level.complete(prompt, byte_ids(b"\x98\x80"))
    assert (finished.text, finished.offsets) == ("😀", [1, 1])
    broken = byte_level.complete(prompt, byte_ids(b"b"), stop=["\ufffd"])
    assert (broken.text, broken.offsets, broken.stop) == ("b", [2], None)
    echoed = byte_level.complete(prompt, echo=True)
    assert echoed.prompt_text + echoed.text == "a\ufffd"


def test_space_clean_up_in_the_config_is_ignored(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    with running(tmp_path) as tokenizer:
        ids = tokenizer.ids("a != b , 'c' .")
        assert tokenizer.decode(ids) == tokenizer.stream("", ids).text == "a != b , 'c' ."


def test_added_tokens_get_no_invented_spaces(amended, sentencepiece):
    assert amended.stream("x", amended.ids("<think>" * 3)).tokens == ["<think>"] * 3
    assert amended.stream("x", amended.ids("café au" * 3)).tokens == ["café au"] * 3
    assert sentencepiece.stream("x", [2] * 3, skip_special_tokens=False).text == "</s>" * 3


def test_offsets_index_the_prompt_as_sent_through_nfc(amended):
    reply = amended.complete("cafe\u0301 au has", amended.ids("!"), echo=True)
    assert reply.tokens == ["cafe\u0301 au", " has", "!"]
    assert reply.offsets == [0, 8, 12]


def test_a_unigram_normalizer_leaves_gaps_to_the_earlier_token(xlmr):
    reply = xlmr.complete("  ﬁne  day ", echo=True)
    assert reply.tokens == ["", "  ﬁne  ", "day ", ""]


def test_a_dropped_character_goes_to_the_token_before_it(smollm):
    assert smollm.complete("a\x04!?#", echo=True).tokens == ["a\x04", "!", "?", "#"]


def test_an_id_that_the_tokenizer_lacks_adds_no_text(byte_level):
    beyond = byte_level.info().vocab_size
    reply = byte_level.stream([beyond], [*byte_ids(b"a"), beyond], echo=True, top=[beyond + 1])
    assert (reply.text, reply.tokens) == ("a", ["", "a", ""])
    assert byte_level.decode([beyond]) == ""


def test_an_echo_of_ids_writes_special_tokens_but_the_added_bos(sentencepiece, smollm):
    assert sentencepiece.complete([1, 1, 2], echo=True).tokens == ["", "<s>", "</s>"]
    assert smollm.complete([1, 2], echo=True).tokens == ["<|im_start|>", "<|im_end|>"]


def test_a_special_token_in_a_plain_prompt_is_that_token(byte_level):
    encoded = byte_level.encode("<|im_end|> has", return_token_names=True)
    assert (encoded.ids[0], encoded.token_names) == (2, ["<|im_end|>", "Ġhas"])
    assert byte_level.decode(encoded.ids, skip_special_tokens=True) == " has"


def test_alternatives_never_share_a_string(sentencepiece):
    (letter,), byte = sentencepiece.ids("\na")[2:], 3 + ord("a")
    top = [byte, letter, 2, 3 + 0xE2]
    chosen, other = sentencepiece.complete("x", [letter, 3 + ord("b")], top=top).pieces
    assert chosen.top_spellings == [f"token_id:{byte}", "a", "</s>", "bytes:\\xe2"]
    assert other.top_spellings == ["a", f"token_id:{letter}", "</s>", "bytes:\\xe2"]
    assert other.top_data == [b"a", b"a", b"</s>", b"\xe2"]


@pytest.mark.parametrize("before", [b"\n", b"\xf0\x9f"])
def test_twenty_alternatives_after_a_newline_and_inside_an_emoji(sentencepiece, before):
    top = byte_ids(range(0x8E, 0xA2))
    reply = sentencepiece.complete("x", byte_ids(before + b"\x98\x80"), top=top)
    assert len(set(reply.pieces[len(before)].top_spellings)) == 20


OPEN = {"prompt_ids": [5, 6]}


@pytest.mark.parametrize(
    ("requests", "param"),
    [
        ([{"rows": [{"id": 5}]}], "open"),
        ([{"open": OPEN}, {"open": OPEN}], "open"),
        ([{"open": OPEN, "prompt_rows": [{"id": 6}]}], "prompt_rows"),
        ([{"open": OPEN, "prompt_rows": [{"id": 5}, {"id": 6}, {"id": 6}]}], "prompt_rows"),
        ([{"open": OPEN, "rows": [{"id": 5}]}, {"prompt_rows": [{"id": 5}]}], "prompt_rows"),
        ([{"open": OPEN, "ending": pb.ENDING_STOP_TOKEN}], "rows"),
        *(
            ([{"open": OPEN | {"prompt_text": "ab", "prompt_offsets": offsets}}], "prompt_offsets")
            for offsets in ([0], [1, 1], [0, 3])
        ),
    ],
)
def test_a_wrong_stream_is_refused(byte_level, requests, param):
    with refused(param, param.removesuffix("s")):
        byte_level.send(*(pb.DetokenizeRequest(**request) for request in requests))


def test_encode_needs_an_input(byte_level):
    with refused("input", "a text or a chat"):
        byte_level.stub.Encode(pb.EncodeRequest())
