"""One Detokenize call: each request into its response."""

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings
from lockstep.v1 import tokenizer_pb2 as pb
from lockstep_tokenizer.completion import Completion, TextOptions
from lockstep_tokenizer.loading import LoadedTokenizer
from lockstep_tokenizer.piece import Piece
from lockstep_tokenizer.prompt import Prompt
from lockstep_tokenizer.stops import check_stops
from lockstep_tokenizer.tools.reader import Reader


class Stream:
    def __init__(self, tokenizer: LoadedTokenizer, settings: Settings, first: pb.DetokenizeRequest):
        if not first.HasField("open"):
            raise InvalidRequestError("The first message must carry open.", "open")
        opening = first.open
        check_stops(opening.stop, settings)
        self._vocabulary = vocabulary = tokenizer.vocabulary
        if opening.HasField("prompt_text"):
            self._prompt = Prompt.from_text(
                vocabulary, opening.prompt_ids, opening.prompt_text, opening.prompt_offsets
            )
        else:
            self._prompt = Prompt.from_ids(vocabulary, opening.prompt_ids, tokenizer.encoder.bos)
        skips = opening.skip_special_tokens or not opening.HasField("skip_special_tokens")
        options = TextOptions(
            echo=opening.echo,
            stop=opening.stop,
            include_stop_str_in_output=opening.include_stop_str_in_output,
            min_tokens=opening.min_tokens,
            skip_special_tokens=skips,
        )
        self._completion = Completion(vocabulary, self._prompt.characters, options)
        self._opened = self._generating = False
        self._reader = None
        if opening.HasField("reading"):
            if tokenizer.templates is None:
                raise InvalidRequestError("reading needs a model with a chat template.", "reading")
            self._reader = Reader(tokenizer.templates.reply_dialect, vocabulary, opening, skips)

    @property
    def finished(self) -> bool:
        return self._completion.finished

    def answer(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        response = pb.DetokenizeResponse()
        if request.HasField("open"):
            if self._opened:
                raise InvalidRequestError("Only the first message may carry open.", "open")
            self._opened = True
            if request.open.echo:
                response.prompt_text = self._prompt.text
        if request.prompt_rows:
            if self._generating:
                raise InvalidRequestError("prompt_rows must come before rows.", "prompt_rows")
            pieces = (self._prompt.next_piece(it.id, it.top_ids[:]) for it in request.prompt_rows)
            self._write(response.prompt_pieces, pieces)
        self._generate(request)
        response.text, released = self._completion.release()
        self._write(response.pieces, released)
        if self._reader is not None:
            response.delta.CopyFrom(self._reader.read(response.text, released, self.finished))
        if self._completion.stop is not None:
            response.stop = self._completion.stop
        return response

    def _generate(self, request: pb.DetokenizeRequest) -> None:
        rows, ending = request.rows, request.ending
        if ending == pb.ENDING_STOP_TOKEN and not rows:
            raise InvalidRequestError("ENDING_STOP_TOKEN must come with that token's row.", "rows")
        end_token = len(rows) - 1 if ending == pb.ENDING_STOP_TOKEN else None
        for index, row in enumerate(rows):
            self._generating = True
            self._completion.push(row.id, row.top_ids[:], index == end_token)
        if ending != pb.ENDING_UNSPECIFIED:
            self._completion.finish()

    def _write(
        self, field: "RepeatedCompositeFieldContainer[pb.Piece]", pieces: Iterable[Piece]
    ) -> None:
        vocabulary = self._vocabulary
        for token_id, spelling, offset, top_ids in pieces:
            data = vocabulary.data(token_id)
            piece = field.add(id=token_id, spelling=spelling, data=data, offset=offset)
            if top_ids:
                spellings = vocabulary.spell_alternatives(top_ids, token_id, spelling)
                piece.top_spellings.extend(spellings)
                piece.top_data.extend(vocabulary.data_of(top_ids))
