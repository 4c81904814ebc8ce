"""Text to tokens and back. It imports what the `generate` extra brings only when it is used."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jax_attn._src.models import files

_PART_OF_A_CHARACTER = "\ufffd"


class Text:
    def __init__(self, model: str | Path) -> None:
        from jax_attn._src.models import tokenizer

        self._folder = files.folder(model)
        self._tokenizer, self._special_tokens = tokenizer.load(self._folder)

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        from jax_attn._src.models.chat import render

        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not UTF-8 at character {error.start + 1}") from error
        text = render(self._folder, prompt, self._special_tokens) if chat else prompt
        return self._tokenizer.encode(text, add_special_tokens=not chat).ids  # A template writes its own.

    def continuation(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that the tokens add to the prompt's, as soon as each character is whole."""
        from tokenizers.decoders import DecodeStream

        # A token's text depends on what it follows: Llama 2's decoder drops a space at the start.
        before, held = list(prompt), []
        while self._decode(before).endswith(
            _PART_OF_A_CHARACTER
        ):  # The stream would give such a prompt back.
            before.pop()
        stream = DecodeStream(before, skip_special_tokens=True)
        for token in tokens:
            held.append(token)
            try:
                piece = stream.step(self._tokenizer, token)
            except Exception:  # A stray byte makes the decoder take back the characters just before it.
                piece, stream = self._after(before, held), DecodeStream([token], skip_special_tokens=True)
            if piece is not None:
                before, held = held, []
                yield piece
        yield self._after(before, held)

    def _after(self, before: list[int], tokens: list[int]) -> str:
        start, whole = self._decode(before), self._decode(before + tokens)
        return whole.removeprefix(start) if whole.startswith(start) else self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
