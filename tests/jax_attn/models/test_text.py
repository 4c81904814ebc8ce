"""Tokens, chat templates and streamed text, against transformers' AutoTokenizer."""

import json
import random

import pytest
import tokenizers
import transformers

from jax_attn._src.models.text import Text
from tests.jax_attn.models import checkpoints
from tests.jax_attn.models.tokenizer_files import byte_level, llama_2

PROMPTS = ["a b", " a", "b  12 e\u0301\n", "<s>a</s>b <x> [", "Is {{ 12 }} <b>é</b>?", "<|endoftext|>a"]
TURNS = "{% for m in messages %}{{ bos_token }}[ {{ m.content }} ]{{ eos_token }}a{% endfor %}"
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
LISTED = {"1": {"content": "<s>", "special": True}, "2": {"content": "</s>", "special": True, "rstrip": True}}


def assert_same_ids(model):
    ours, theirs = Text(model), transformers.AutoTokenizer.from_pretrained(model)
    for prompt in PROMPTS:
        ids = theirs(prompt).input_ids
        assert ours.encode(prompt) == ids, prompt
        assert "".join(ours.continuation([], ids)) == theirs.decode(ids, skip_special_tokens=True)
        chat = theirs.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        assert ours.encode(prompt, chat=True) == chat["input_ids"], prompt


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path


@pytest.mark.parametrize("model", ["tiny", pytest.param(checkpoints.SMOL, marks=pytest.mark.full)])
def test_a_saved_tokenizer_gives_transformers_ids(model, qwen3):
    assert_same_ids(qwen3 if model == "tiny" else model)


@pytest.mark.parametrize(
    ("family", "write", "settings"),
    [
        ("llama", llama_2, {}),
        ("llama", llama_2, {"legacy": False, "tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", llama_2, {"legacy": True}),
        ("llama", llama_2, {"add_prefix_space": False, "add_bos_token": False}),
        ("llama", llama_2, {"added_tokens_decoder": LISTED, "additional_special_tokens": ["<x>"]}),
        ("llama", llama_2, {"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False} | NAMED),
        ("llama", llama_2, {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": None}),
        ("llama", byte_level, {"tokenizer_class": "LlamaTokenizerFast"} | NAMED),
        ("llama", byte_level, {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama", byte_level, {"split_special_tokens": True} | NAMED),
        ("llama", byte_level, {"extra_special_tokens": {"image_token": "<x>"}}),
        ("mistral", llama_2, {"tokenizer_class": "LlamaTokenizer", "legacy": False} | NAMED),
        ("qwen2", byte_level, NAMED),
        ("qwen3", byte_level, {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen3", byte_level, {"tokenizer_class": None}),
    ],
)
def test_the_tokenizers_settings_give_transformers_ids(folder, family, write, settings):
    checkpoints.edit(folder / "config.json", model_type=family)
    write(folder, chat_template=TURNS + "{{ image_token }}", **settings)
    assert_same_ids(folder)


@pytest.mark.parametrize("settings", [{}, {"bos_token": "</s>"}, {"added_tokens_decoder": {}}])
def test_special_tokens_may_be_in_the_older_files(folder, settings):
    vocabulary = byte_level(folder, chat_template=TURNS, **settings)
    tokens = {"bos_token": {"content": "<s>", "lstrip": False}, "eos_token": "</s>"}
    (folder / "special_tokens_map.json").write_text(json.dumps(tokens))
    (folder / "added_tokens.json").write_text(json.dumps({"<x>": len(vocabulary) + 2}))
    assert_same_ids(folder)


def test_a_vocabulary_and_merges_do_without_tokenizer_json(folder):
    byte_level(folder, chat_template=TURNS, tokenizer_class="Qwen2Tokenizer")
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert_same_ids(folder)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {%- generation %}{{ m.content }}"
        "{% set x = 1 %}{% endgeneration -%}\n{{ x }}{% endfor %}",
        "{{ messages | tojson }}{{ messages[0] | tojson(ensure_ascii=False) }}"
        "{{ messages | tojson(true, 2) }}",
        "{{ {'b': 1, 'a': '<'} | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{% set n = namespace(i=0) %}{% for m in messages * 3 %}"
        "{% set n.i = n.i + 1 %}{% break %}{% endfor %}{{ n.i }}",
        "{{ strftime_now(format='%Y')[:2] }}{{ tools is none }}"
        "{{ pad_token is defined }}{{ add_bos_token }}\n",
        [{"name": "tool_use", "template": "a"}, {"name": "default", "template": TURNS}],
    ],
)
def test_a_template_gives_transformers_ids(folder, template):
    byte_level(folder, chat_template=template, add_bos_token=True, **NAMED)
    assert_same_ids(folder)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages + 1 }}", "failed: can only concatenate"),
        ("{% tool %}", "unknown tag"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_is_named(folder, template, words):
    byte_level(folder, chat_template=template)
    with pytest.raises(ValueError, match=words):
        Text(folder).encode("a", chat=True)


@pytest.mark.parametrize("write", [llama_2, byte_level])
def test_the_continuation_is_what_the_tokens_add_to_the_prompt(folder, write):
    size, text, rng = len(write(folder)), Text(folder), random.Random(0)
    decode = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    for _ in range(300):
        prompt = text.encode(rng.choice(["a", "a ", "é", "b\ufffd"]))
        tokens = text.encode("".join(rng.choices(["a", " b", "é", "中", "</s>", " "], k=6)))[1:]
        if "\ufffd" not in (whole := decode(prompt + tokens)).removeprefix(decode(prompt)):
            assert decode(prompt) + "".join(text.continuation(prompt, tokens)) == whole
        # Broken characters lose none of the letters between them.
        tokens = [rng.choice([*tokens, rng.randrange(size)]) for _ in range(8)]
        assert "".join(text.continuation(prompt, tokens)).count("a") >= decode(tokens).count("a")


def test_a_character_is_shown_as_soon_as_it_is_whole(folder):
    vocabulary = llama_2(folder)
    tokens = iter([vocabulary[token] for token in ("<0xC3>", "<0xA9>", "▁b")])
    assert next(Text(folder).continuation([vocabulary["▁a"]], tokens)) == "é" and len(list(tokens)) == 1
