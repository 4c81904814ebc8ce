"""A checkpoint's tokenizer, set up as transformers' AutoTokenizer sets it up.

For the classes below, transformers keeps only the vocabulary and the post-processor of tokenizer.json,
and splits text in its own way. That changes ids: a Llama 2 tokenizer whose `legacy` is false, for example,
puts no space after a special token, whatever the file says.
"""

import json
from pathlib import Path

import tokenizers

from jax_attn._src.models import files
from jax_attn._src.models.fields import Json, flag, section

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Qwen2Tokenizer": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by name. Raises ValueError."""
    settings = files.read_json(folder / "tokenizer_config.json")
    config = files.read_json(folder / "config.json")
    if "added_tokens_decoder" not in settings:  # Otherwise the older files are stale copies.
        settings |= files.read_json(folder / "special_tokens_map.json")
        added = files.read_json(folder / "added_tokens.json")
        settings["added_tokens_decoder"] = {str(index): {"content": text} for text, index in added.items()}
    bare = not (folder / "tokenizer.json").exists() and (folder / "merges.txt").exists()
    source = files.needed(folder / ("vocab.json" if bare else "tokenizer.json"))
    spec = files.read_json(source)
    try:
        spec = _from_merges(spec, folder / "merges.txt") if bare else spec
        kind = _class(settings, config, spec)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec | _pipeline(kind, settings, spec)))
        named = _add_tokens(tokenizer, _DEFAULT_TOKENS.get(kind, {}) | settings)
        if bare and flag(settings, "add_bos_token") and (bos := named.get("bos_token")):
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                [bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))]
            )
        tokenizer.encode_special_tokens = flag(settings, "split_special_tokens")
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"{source} cannot be read as a tokenizer, with its settings: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, named


def _from_merges(vocabulary: Json, merges: Path) -> Json:
    lines = [line for line in files.read_text(merges).split("\n") if line and not line.startswith("#version")]
    return {"model": {"type": "BPE", "vocab": vocabulary, "merges": lines}, "decoder": _byte_level()}


def _class(settings: Json, config: Json, spec: Json) -> str:
    """One that cannot read the file's vocabulary is passed over."""
    declared = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "")
    if config.get("model_type") == "qwen2" or (config.get("model_type") == "qwen3" and not declared):
        declared = "Qwen2Tokenizer"
    elif config.get("model_type") == "mistral":  # Its file is used as written, whatever the class.
        declared = ""
    kind = declared.removesuffix("Fast")
    byte_level = '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
    return kind if "merges" in section(spec, "model") and byte_level != (kind == "LlamaTokenizer") else ""


def _pipeline(kind: str, settings: Json, spec: Json) -> Json:
    """The entries of tokenizer.json that the class replaces."""
    if kind not in _DEFAULT_TOKENS:
        return {}
    llama = kind == "LlamaTokenizer"
    space = flag(settings, "add_prefix_space", llama)
    model = {"type": "BPE", "byte_fallback": llama} | {key: spec["model"][key] for key in ("vocab", "merges")}
    splitter, normalizer, decoder = _byte_level(space), None, _byte_level()
    if llama:
        scheme = "never" if not space else "always" if flag(settings, "legacy") else "first"
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        strip = {"type": "Strip", "content": " ", "start": int(space), "stop": 0}
        decoder = {
            "type": "Sequence",
            "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        }
    elif kind == "Qwen2Tokenizer":
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [words, splitter | {"use_regex": False}]}
        normalizer = {"type": "NFC"}
    return {"model": model, "normalizer": normalizer, "pre_tokenizer": splitter, "decoder": decoder}


def _byte_level(space: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True, "use_regex": True}


def _add_tokens(tokenizer: tokenizers.Tokenizer, settings: Json) -> dict[str, str]:
    """Those that the settings list or name, each as text or as an object. Returns the named ones."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = {
        name: _as_object(token)
        for name, token in (settings | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }
    special = {
        x["content"]: x for x in [*named.values(), *map(_as_object, extra if isinstance(extra, list) else [])]
    }
    # In the order of their ids, since a new token takes the next one.
    listed = sorted(section(settings, "added_tokens_decoder").items(), key=lambda item: int(item[0]))
    tokens = {
        token.content: {key: getattr(token, key) for key in _TOKEN_FLAGS}
        for token in tokenizer.get_added_tokens_decoder().values()
    }
    for _, token in listed:
        tokens[token["content"]] = tokens.get(token["content"], {}) | token
    for text, token in special.items():
        tokens[text] = tokens.get(text, token) | {"special": True}
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(text, **{key: token[key] for key in _TOKEN_FLAGS if key in token})
            for text, token in tokens.items()
        ]
    )
    return {name: token["content"] for name, token in named.items()}


def _as_object(token: str | Json) -> Json:
    return {"content": token} if isinstance(token, str) else token
