"""Text to tokens and back. It imports what the `generate` extra brings only when it is used."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jax_attn._src.models import files

_PART_OF_A_CHARACTER = "\ufffd"


class Text:
    def __init__(self, model: str | Path) -> None:
        self._model, self._tokenizer = model, _load(model)

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the prompt is one user message, and the start of the reply follows it."""
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not UTF-8 at character {error.start + 1}") from error
        if not chat:
            return self._tokenizer.encode(prompt, verbose=False)
        if not self._tokenizer.chat_template:
            raise ValueError(f"{self._model} has no chat template; leave out --chat")
        message = {"role": "user", "content": prompt}
        try:
            text = self._tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise ValueError(f"the chat template of {self._model} failed: {_cause(error)}") from error
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)  # It wrote its own.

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
                piece = stream.step(self._tokenizer.backend_tokenizer, token)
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
        return self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)


def _load(model: str | Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is missing
    import transformers

    folder = files.folder(model)
    # Without a vocabulary, transformers would make up an empty one.
    bare = not (folder / "tokenizer.json").exists() and (folder / "merges.txt").exists()
    files.needed(folder / ("vocab.json" if bare else "tokenizer.json"))
    given = files.read_json(folder / "config.json")
    chooses_a_class = {
        key: given[key] for key in ("model_type", "model_name", "tokenizer_class") if key in given
    }
    with tempfile.TemporaryDirectory() as clean:  # transformers reads only UTF-8 without a byte order mark.
        for path in filter(Path.exists, (folder / name for name in files.TOKENIZER)):
            text = json.dumps(files.read_json(path)) if path.suffix == ".json" else files.read_text(path)
            (copy := Path(clean, path.relative_to(folder))).parent.mkdir(exist_ok=True)
            copy.write_text(text, "utf-8")
        try:
            config = transformers.AutoConfig.for_model(**chooses_a_class, name_or_path=str(model))
            return transformers.AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
        except Exception as error:  # It raises nothing more specific.
            raise ValueError(f"the tokenizer of {model} cannot be read: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())
