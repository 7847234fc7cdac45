"""What holds for every tokenizer, over arbitrary text and arbitrary ids."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer import sections
from tests.tokenizer.harness import byte_ids

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)

AWKWARD = [" ", "  ", "\n", "\x04", "e\u0301", "\u0323\u0307", "ﬁ", "▁", "😀", "日本", "\ufffd"]
AWKWARD += [" has", "café au", "<think>", "<", "|", "9081726354000001"]
SPECIAL = ["<s>", "</s>", "<unk>", "<mask>", "<|im_end|>", "<|endoftext|>", " <|tool|> ", "＜s＞"]


def texts(*extra):
    parts = st.text(st.characters(codec="utf-8"), max_size=4) | st.sampled_from([*AWKWARD, *extra])
    return st.lists(parts, max_size=8).map("".join)


ids = st.lists(st.integers(0, 420) | st.integers(0, 60_000) | st.just(2**32 - 1), max_size=24)


@seeded
@given(text=texts(*SPECIAL))
def test_a_text_has_the_ids_of_transformers_and_echoes_as_sent(each, reference, text):
    reply = each.complete(text, echo=True)
    assert [piece.id for piece in reply.prompt_pieces] == reference.encode(text)
    assert reply.prompt_text == text
    reply.assert_tiles()


def test_cutting_a_text_into_sections_changes_nothing(each, monkeypatch):
    parts = [*AWKWARD, *SPECIAL, "a", "'", "s", "1", "\t", "\xa0", "\r"]
    text = "".join(random.Random(0).choices(parts, k=5000))
    monkeypatch.setattr(sections, "SECTION_LENGTH", len(text))
    whole = each.encode(text)
    monkeypatch.setattr(sections, "SECTION_LENGTH", 1)
    assert len(list(sections.sections(text))) > 200
    assert each.encode(text) == whole


@seeded
@given(text=texts())
def test_decode_agrees_with_transformers(each, reference, text):
    encoded = each.ids(text)
    expected = reference.decode(encoded, clean_up_tokenization_spaces=False)
    # transformers reads an added token's letters as byte-level ones, which breaks its "é".
    assert each.decode(encoded) == expected.replace("caf\ufffd au", "café au")


@seeded
@given(prompt=ids, output=ids)
def test_any_ids_tile_the_text_that_they_decode_to(each, prompt, output):
    reply = each.complete([7, *prompt], output, echo=True, skip_special_tokens=False)
    reply.assert_tiles()
    assert [piece.id for piece in reply.pieces] == output
    if prompt[-1:] == [] or reply.prompt_pieces[-1].data:
        assert reply.prompt_text + reply.text == each.decode([7, *prompt, *output])


@seeded
@given(prompt=ids | texts(*SPECIAL), output=ids, cuts=st.sets(st.integers(0, 40)), data=st.data())
def test_any_split_of_a_stream_gives_the_plain_reply(each, prompt, output, cuts, data):
    whole = each.decode(output) or "x"
    starts = data.draw(st.lists(st.integers(0, len(whole) - 1), max_size=3))
    options = {
        "stop": [whole[i : i + 3] + data.draw(st.sampled_from(["", "~"])) for i in starts],
        "top": data.draw(ids.map(set).map(sorted)),
        "min_tokens": data.draw(st.integers(0, 4)),
        "include_stop_str_in_output": data.draw(st.booleans()),
        "skip_special_tokens": data.draw(st.booleans()),
        "ending": data.draw(st.sampled_from([pb.ENDING_LENGTH, 1 + bool(output)])),
    }
    plain = each.complete(prompt, output, echo=True, **options)
    assert each.complete(prompt, output, cuts, echo=True, **options) == plain
    assert each.stream(prompt, output, **options).pieces == plain.pieces
    if plain.prompt_pieces:
        plain.assert_tiles()
    for piece in plain.prompt_pieces + plain.pieces:
        spelled = dict(zip(options["top"], piece.top_spellings, strict=True))
        assert spelled.setdefault(piece.id, piece.spelling) == piece.spelling
        assert len(set(spelled.values())) == len(spelled)


@seeded
@given(contents=st.lists(texts(), min_size=1, max_size=3))
def test_a_chat_has_the_ids_of_apply_chat_template(each, reference, contents):
    messages = [{"role": "user", "content": content} for content in contents]
    options = {"chat_template": each.info().chat_template, "add_generation_prompt": True}
    encoded = each.chat(*messages)
    assert encoded.text == reference.apply_chat_template(messages, tokenize=False, **options)
    assert encoded.ids == reference.apply_chat_template(messages, **options)["input_ids"]


@seeded
@given(content=texts(*SPECIAL))
def test_no_message_adds_a_special_token(each, reference, content):
    special = {i for i, token in reference.added_tokens_decoder.items() if token.special}
    if reference.unk_token == "<unk>":
        special.remove(reference.unk_token_id)
    encoded, harmless = each.chat(content), each.chat("\0")
    assert [i for i in encoded.ids if i in special] == [i for i in harmless.ids if i in special]
    assert encoded.text == harmless.text.replace("\0", content)
    opening = pb.Open(
        prompt_ids=encoded.ids, prompt_text=encoded.text, prompt_offsets=encoded.offsets, echo=True
    )
    rows = [pb.Row(id=i) for i in encoded.ids]
    reply = each.send(pb.DetokenizeRequest(open=opening, prompt_rows=rows))
    reply.assert_tiles()
    for piece in reply.prompt_pieces:
        assert piece.id not in special or piece.data.decode() in piece.spelling


def test_broken_utf8_reads_as_python_reads_it(byte_level):
    alphabet = b"a \x80\x98\x9f\xa0\xa9\xbf\xc0\xc3\xe0\xe2\xed\xf0\xf4\xff"
    data = bytes(random.Random(0).choices(alphabet, k=3000))
    reply = byte_level.complete(byte_ids(data[:1500]), byte_ids(data[1500:]), echo=True)
    assert reply.prompt_text + reply.text == data.decode(errors="replace")
    assert reply.offsets == [len(data[: i + 1].decode(errors="replace")) - 1 for i in range(3000)]


def test_stops_agree_with_a_search_of_every_prefix(byte_level):
    rng = random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices("ab", k=12))
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 6))) for _ in range(3)]
        least = rng.randint(0, 6)
        matches = [
            (end, end - len(stop), stop)
            for end in range(least + 1, 13)
            for stop in stops
            if text[:end].endswith(stop)
        ]
        count, cut, stop = min(matches, default=(12, 12, None))
        reply = byte_level.stream("ab", byte_ids(text.encode()), stop=stops, min_tokens=least)
        assert (len(reply.pieces), reply.text, reply.stop) == (count, text[:cut], stop)
