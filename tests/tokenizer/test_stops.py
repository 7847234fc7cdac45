import pytest

from lockstep.v1 import tokenizer_pb2 as pb
from tests.tokenizer.harness import byte_ids, refused

EOS = 2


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


def test_limits_are_refused_by_name_and_value(byte_level):
    most = [f"{index:a>1024}" for index in range(32)]
    assert byte_level.complete("x", byte_ids(b"a" * 1100 + b"31"), stop=most).text == "a" * 77
    with refused("stop", "33 strings, over the limit of 32 (--max-stop-strings)"):
        byte_level.complete("x", stop=[*most, "b"])
    with refused("stop", "1025 characters, over the limit of 1024 (--max-stop-length)"):
        byte_level.complete("x", stop=["a" * 1025])
    with refused("stop", "empty"):
        byte_level.complete("x", stop=[""])
