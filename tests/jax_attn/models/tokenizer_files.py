"""Small tokenizers in the files that each family's checkpoints have."""

import json

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors


def llama_2(folder, **settings):
    """As Llama 2's own tokenizer.json is made: a normalizer puts a space before every stretch of text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab[", "▁a", "▁b", "▁["]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(
        vocabulary, [("▁", x) for x in "ab["], unk_token="<unk>", byte_fallback=True
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(pieces[:3])
    write(folder, tokenizer, {"tokenizer_class": "LlamaTokenizer"} | settings)
    return vocabulary


def byte_level(folder, **settings):
    """It splits off digits, as SmolLM2's file does and transformers' classes do not."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ", "Ġa", "12"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "Ġ"), ("Ġ", "a"), ("1", "2")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    write(folder, tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"} | settings)
    return vocabulary


def write(folder, tokenizer, settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
