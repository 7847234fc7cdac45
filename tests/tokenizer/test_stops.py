import random

import pytest

from lockstep.v1 import tokenizer_pb2 as pb
from tests.tokenizer.harness import byte_ids, refused

START, EOS = 1, 2


def sent(reply):
    return [(chunk.text, [piece.spelling for piece in chunk.pieces]) for chunk in reply.chunks[1:]]


def test_a_stop_across_tokens_is_held_with_its_pieces_and_dropped(byte_level):
    reply = byte_level.stream("x", byte_level.ids(" Carol has the world"), stop=["as t"])
    assert sent(reply) == [(" Carol", [" Carol"]), ("", []), (" h", [" h", ""])]
    assert (reply.stop, reply.offsets) == ("as t", [1, 7, 9])


def test_a_near_match_is_released_when_it_fails_or_the_output_ends(byte_level):
    reply = byte_level.stream("x", byte_level.ids(" has the has"), stop=["as to"])
    assert sent(reply) == [("", []), (" has the", [" has", " the"]), (" has", [" has"])]
    assert reply.stop is None


def test_the_stop_may_be_kept_and_then_holds_nothing_back(byte_level):
    ids = byte_level.ids(" has the world")
    reply = byte_level.stream("x", ids, stop=["as t"], include_stop_str_in_output=True)
    assert sent(reply) == [(" has", [" has"]), (" t", [" t"])]


@pytest.mark.parametrize(
    ("stops", "winner", "text"),
    [(["Carol", "ar"], "ar", " C"), (["ol", "rol"], "rol", " Ca"), (["has", "l"], "l", " Caro")],
)
def test_the_first_to_complete_wins_in_any_order(byte_level, stops, winner, text):
    for order in (stops, stops[::-1]):
        reply = byte_level.complete("x", byte_level.ids(" Carol has"), stop=order)
        assert (reply.stop, reply.text, len(reply.pieces)) == (winner, text, 1)


@pytest.mark.parametrize("ending", [pb.ENDING_LENGTH, pb.ENDING_STOP_TOKEN])
def test_a_stop_beats_an_ending_later_in_the_same_message(byte_level, ending):
    reply = byte_level.complete("x", [*byte_ids(b"abc"), EOS], stop=["b"], ending=ending)
    assert (reply.stop, reply.tokens) == ("b", ["a", ""])


def test_none_matches_in_or_across_the_prompt(byte_level):
    assert byte_level.complete("ab a", byte_ids(b"b"), stop=["ab"], echo=True).stop is None


def test_none_completes_within_min_tokens_but_one_may_start_there(byte_level):
    reply = byte_level.stream("x", byte_ids(b"ababab"), stop=["ab"], min_tokens=3)
    assert reply.tokens == ["a", "b", "", ""]


def test_the_bytes_of_a_stop_string_are_cut_too(byte_level):
    reply = byte_level.stream("x", byte_ids("é€!".encode()), stop=["€!"])
    assert reply.tokens == ["bytes:\\xc3", "bytes:\\xa9", "", "", "", ""]
    assert reply.offsets == [1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("last", "options", "spelling"),
    [
        (EOS, {}, ""),
        (EOS, {"skip_special_tokens": False}, ""),
        (EOS, {"include_stop_str_in_output": True}, ""),
        (EOS, {"include_stop_str_in_output": True, "skip_special_tokens": False}, "<|im_end|>"),
        (3 + ord("."), {}, ""),
        (3 + ord("."), {"include_stop_str_in_output": True}, "."),
    ],
)
def test_the_end_token_always_has_a_piece(byte_level, last, options, spelling):
    ids = [*byte_ids(b"a"), last]
    reply = byte_level.complete("x", ids, ending=pb.ENDING_STOP_TOKEN, **options)
    assert (reply.text, reply.tokens) == ("a" + spelling, ["a", spelling])


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|im_start|>", "ab", 3),
        ("b<|im_start|>", "a", 3),
        ("<|im_start|>c", "ab", 4),
        ("ab<|im_start|>cd", "", 5),
        ("b<|im", "a", 3),
    ],
)
def test_a_stop_that_is_or_spans_a_special_token(byte_level, skip, stop, text, count):
    """vLLM #2123."""
    ids = [*byte_ids(b"ab"), START, *byte_ids(b"cde")]
    for run in (byte_level.complete, byte_level.stream):
        reply = run("x", ids, stop=[stop], skip_special_tokens=skip)
        assert (reply.stop, reply.text, len(reply.pieces)) == (stop, text, count)


def test_a_skipped_token_neither_hides_a_stop_nor_holds_one_inside(byte_level):
    ids = [*byte_ids(b"a"), START, *byte_ids(b"b")]
    assert byte_level.stream("x", ids, stop=["ab"]).tokens == ["", "", ""]
    assert byte_level.stream("x", ids, stop=["start", "<"]).stop is None


def test_a_skipped_stop_after_half_a_character(byte_level):
    options = {"stop": ["a<|im_start|>", "<|im_start|>"], "echo": True}
    for prompt, output in ((b"x", b"a\xc3"), (b"xa\xc3", b"")):
        reply = byte_level.stream(byte_ids(prompt), [*byte_ids(output), START, START], **options)
        assert (reply.prompt_text + reply.text, reply.stop) == ("xa\ufffd", "<|im_start|>")
        reply.assert_tiles()


def test_skipping_special_tokens_changes_no_stop_that_holds_one(byte_level):
    rng, stopped = random.Random(0), 0
    words = ["a", "b", " has", "é", "<|im_start|>"]
    for _ in range(150):
        ids = [it for word in rng.choices(words, k=14) for it in byte_level.ids(word)]
        sides = [["".join(rng.choices(words, k=rng.randrange(3))) for _ in "ab"] for _ in range(4)]
        options = {
            "stop": list(map("<|im_start|>".join, sides)),
            "min_tokens": rng.randrange(5),
            "include_stop_str_in_output": rng.random() < 0.5,
        }
        written = byte_level.complete("x", ids, skip_special_tokens=False, **options)
        skipped = byte_level.stream("x", ids, echo=True, **options)
        assert (skipped.stop, len(skipped.pieces)) == (written.stop, len(written.pieces))
        assert skipped.text == written.text.replace("<|im_start|>", "")
        assert skipped == byte_level.complete("x", ids, echo=True, **options)
        skipped.assert_tiles()
        stopped += skipped.stop is not None
    assert stopped > 50


def test_limits_are_refused_by_name_and_value(byte_level):
    most = [f"{index:a>1024}" for index in range(32)]
    assert byte_level.complete("x", byte_ids(b"a" * 1100 + b"31"), stop=most).text == "a" * 77
    with refused("stop", "33 strings, over the limit of 32 (--max-stop-strings)"):
        byte_level.complete("x", stop=[*most, "b"])
    with refused("stop", "1025 characters, over the limit of 1024 (--max-stop-length)"):
        byte_level.complete("x", stop=["a" * 1025])
    with refused("stop", "empty"):
        byte_level.complete("x", stop=[""])
