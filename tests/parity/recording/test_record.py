"""`parity.record`, and `attn-parity diff` on what it writes."""

import dataclasses
import json
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from jax.nn import dot_product_attention
from torch.nn.functional import scaled_dot_product_attention

import parity
from jax_attn import append_and_attend, paged_attention
from parity._src import bridge, runner
from parity._src.dumps import files
from tests.jax_attn.models import checkpoints
from tests.parity import ports

STEPS, LAYERS = 3, 2
Q, K, V = torch.randn(3, STEPS, LAYERS, 2, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()


@jax.jit
def jax_step(pool, q, k, v, length):
    def layer(pool, inputs):
        number, *tokens = inputs
        metadata = np.array([[5, 1], [3, 7]]), jnp.full(2, length)
        out, pool, _ = append_and_attend(
            tokens[0], pool, None, *tokens[1:], *metadata, layer=number, layout="NH2D"
        )
        return pool, out

    return jax.lax.scan(layer, pool, (jnp.arange(LAYERS), q, k, v))


def decode_in_jax():
    pool = jnp.zeros((LAYERS, 50, 2, 2, 2, 16), "bfloat16")
    for step in range(STEPS):
        pool, out = jax_step(pool, *(bridge.to_jax(x[step]) for x in (Q, K, V)), step + 1)
    return out


def decode_in_torch(q=Q, steps=STEPS, **options):
    for step, layer in np.ndindex(steps, LAYERS):
        k, v = (x[: step + 1, layer].permute(1, 2, 0, 3) for x in (K, V))
        scaled_dot_product_attention(q[step, layer, :, :, None], k, v, **options)


@pytest.fixture(scope="module")
def from_jax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    before = decode_in_jax()  # Already compiled when the recording starts.
    with parity.record(folder):
        during = decode_in_jax()
    after = decode_in_jax()
    assert (before == during).all() and (before == after).all()
    return folder


def checked(command, folder):
    _, out, _ = command("check", folder, "--json")
    return [(x["step"], x["layer"], x["passed"]) for x in map(json.loads, out.splitlines())]


def test_ours_is_captured_under_jit_and_scan_with_only_the_pages_in_use(command, from_jax):
    assert checked(command, from_jax) == [(*place, True) for place in np.ndindex(STEPS, LAYERS)]
    assert files.read(files.listed(from_jax)[0])["k_cache"].shape == (4, 2, 2, 16)


@pytest.fixture
def against_jax(command, from_jax, tmp_path):
    def diff(spoil=None, **changes):
        with parity.record(tmp_path):
            decode_in_torch(**changes)
        if spoil:
            path = files.listed(tmp_path)[spoil]
            named = files.read(path)
            torch.save(named | {"out": named["out"] * 1.5}, path.with_suffix(".pt"))
            path.unlink()
        status, out, _ = command("diff", from_jax, tmp_path, "--json")
        record = json.loads(out)
        assert status == (not record["passed"])
        return record

    return diff


def test_dense_torch_and_paged_jax_agree_despite_rounding(against_jax):
    assert against_jax(q=Q * (1 + 2**-7)) == {"format_version": 1, "passed": True, "calls": 6}


def test_diff_names_the_first_input_that_differs(against_jax):
    q = Q.clone()
    q[1:, 1, 1, 0] *= 1.1
    record = against_jax(q=q)
    assert (record["step"], record["layer"], record["differs"]) == (1, 1, "inputs")
    assert "q in sequence 1 differs by 9" in record["explanation"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"is_causal": True}, "keys 0 to 1 against keys 0 to 0"),
        ({"scale": 1.0}, "0.25 against 1"),
        ({"steps": 2}, "B has 4"),
    ],
)
def test_diff_names_an_option_or_an_early_end(against_jax, changes, said):
    assert said in against_jax(**changes)["explanation"]


def test_diff_names_the_side_whose_attention_is_wrong(against_jax):
    record = against_jax(spoil=4)
    assert (record["step"], record["layer"], record["differs"]) == (2, 0, "attention")
    assert (record["A"]["passed"], record["B"]["passed"]) == (True, False)


def test_diff_needs_two_recordings(command, from_jax):
    assert command("diff", from_jax)[0] == command("diff", from_jax, from_jax / "absent")[0] == 2


def test_every_option_of_ours_is_saved(command, tmp_path):
    case = dataclasses.replace(
        ports.PREFILL,
        **{
            "softcap": 3.0,
            "alibi": "batch",
            "sinks": True,
            "kv_dtype": "float8_e4m3fn",
            "kv_scales": "heads",
        },
        **{"layout": "HPND", "flat_table": True, "q_offsets": (30, 2), "out_dtype": "float32"},
        **{"scale": 0.3, "traced_scale": True, "window_size": (20, 0)},
    )
    named = {name: bridge.to_jax(x) if torch.is_tensor(x) else x for name, x in ports.arguments(case).items()}
    with parity.record(tmp_path):
        paged_attention(**named | {"kv_lens": [70, 33]}, return_lse=True)
    assert checked(command, tmp_path) == [(0, 0, True)] and "lse" in files.read(files.listed(tmp_path)[0])


def test_each_shard_is_saved(command, tmp_path):
    mesh, heads = jax.make_mesh((2,), ("heads",)), jax.P(None, None, "heads")
    named = {
        name: bridge.to_jax(x) for name, x in ports.arguments(ports.DECODE).items() if torch.is_tensor(x)
    }
    specs = jax.P(None, "heads"), heads, heads, jax.P(), jax.P()
    arrays = [
        jax.device_put(x, jax.NamedSharding(mesh, spec))
        for x, spec in zip(named.values(), specs, strict=True)
    ]
    with parity.record(tmp_path):
        jax.jit(jax.shard_map(paged_attention, mesh=mesh, in_specs=specs, out_specs=specs[0]))(*arrays)
    assert [passed for *_, passed in checked(command, tmp_path)] == [True, True]


def test_sdpa_masks_of_padding_and_windows_are_restated(command, tmp_path):
    q, k, v = torch.randn(3, 2, 2, 9, 16, generator=torch.Generator().manual_seed(0))
    padding = torch.arange(9) >= torch.tensor([0, 6])[:, None, None, None]
    causal = torch.ones(4, 9, dtype=torch.bool).tril(5)
    additive = torch.zeros(4, 9).masked_fill(~causal.triu(3), torch.finfo(torch.float32).min)
    with pytest.warns(UserWarning, match="call 1: attn_mask adds a bias"), parity.record(tmp_path, layers=2):
        for mask in (
            padding,
            torch.rand(4, 9),
            padding & causal,
            additive,
            padding & causal.triu(3),
            causal.tril(2),
        ):
            scaled_dot_product_attention(q[:, :, :4], k, v, mask)
    assert checked(command, tmp_path) == [(*divmod(call, 2), True) for call in (0, 2, 3, 4, 5)]


def test_flash_attn_is_captured_under_an_imported_name(command, tmp_path, monkeypatch):
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, block_table=None, causal=False
    ):
        """A stand-in with flash-attn's signature, whose lengths are one too long."""
        return ports.attend(q[:, 0], k_cache, v_cache, block_table, cache_seqlens, mistake="long")[0][:, None]

    for name in ("flash_attn", "model"):
        monkeypatch.setitem(sys.modules, name, model := types.ModuleType(name))
        model.flash_attn_with_kvcache = flash_attn_with_kvcache
    x = ports.DECODE.inputs()
    with parity.record(tmp_path):
        model.flash_attn_with_kvcache(
            x.q[:, None], *x.caches, cache_seqlens=x.kv_lens, block_table=x.page_table
        )
    assert model.flash_attn_with_kvcache is flash_attn_with_kvcache
    assert json.loads(command("check", tmp_path, "--json")[1])["cause"] == "length"


def test_an_earlier_recording_is_kept(from_jax):
    with pytest.raises(FileExistsError), parity.record(from_jax):
        pass
    assert len(files.listed(from_jax)) == STEPS * LAYERS


def test_jax_nn_is_captured_under_an_imported_name_and_under_jit(command, tmp_path):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 9, 2, 16), np.float32)
    padding = np.arange(9) >= np.array([0, 4])[:, None, None, None]
    lengths = np.array([9, 3], np.int32)

    @jax.jit
    def program(q, k, v, lengths):
        dot_product_attention(q[0], k[0, :, :1], v[0, :, :1], scale=0.5)
        jax.nn.dot_product_attention(q[:, :5], k, v, is_causal=True, return_residual=True)
        dot_product_attention(q, k, v, mask=padding, is_causal=True, local_window_size=(2, 0))
        dot_product_attention(q, k, v, bias=np.where(padding, 0, -1e9).astype("f"), local_window_size=1)
        dot_product_attention(q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths[::-1])

    original = dot_product_attention
    with parity.record(tmp_path):
        program(q, k, v, lengths)
    assert [passed for *_, passed in checked(command, tmp_path)] == [True] * 5
    assert dot_product_attention is original is jax.nn.dot_product_attention


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}),
        ("gpt_oss", {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_eager_attention_is_captured_in_a_model_that_is_loaded_inside_the_block(
    command, tmp_path, kind, fields
):
    config = transformers.AutoConfig.for_model(
        kind, **checkpoints.SIZES | fields, head_dim=8, initializer_range=0.3
    )
    ids = torch.arange(8).reshape(2, 4)  # As many tokens as heads.
    with parity.record(tmp_path), torch.no_grad():
        model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
        cache = model(ids, attention_mask=mask[:, :4], use_cache=True).past_key_values
        model(ids[:, :1], attention_mask=mask, past_key_values=cache)
    verdicts = checked(command, tmp_path)
    assert [passed for *_, passed in verdicts] == [True] * 4
    assert kind != "llama" or verdicts == [(*place, True) for place in np.ndindex(2, 2)]
    assert not hasattr(sys.modules[type(model).__module__].eager_attention_forward, "__wrapped__")


def test_each_element_of_a_vmap_is_saved_and_an_empty_call_is_passed_over(command, tmp_path):
    q, *rest = (bridge.to_jax(x) for x in ports.arguments(ports.DECODE).values() if torch.is_tensor(x))
    with warnings.catch_warnings(action="error", category=UserWarning), parity.record(tmp_path):
        jax.jit(lambda q: jax.vmap(lambda q: paged_attention(q, *rest))(jnp.stack([q, -q])))(q)
        scaled_dot_product_attention(*torch.zeros(3, 0, 2, 4, 8))
    assert [passed for *_, passed in checked(command, tmp_path)] == [True, True]


def test_a_latent_pool_and_every_mask_are_recorded(command, tmp_path):
    masks = {"attention_chunk": 32, "key_range": "blocks", "tree_columns": 24, "traced_window": True}
    case = dataclasses.replace(ports.PREFILL, v_head_dim=24, latent=True, window_size=(9, 0), **masks)
    for name, each in ("a", case), ("b", dataclasses.replace(case, key_range="scattered")):
        with parity.record(tmp_path / name):
            runner.run_case(each, "xla")
    stored = files.read(*(tmp_path / "a").iterdir())
    assert {"v_head_dim", "attention_chunk", "key_range", "tree_mask"} <= stored.keys()
    assert stored["v_cache"] == "null"
    assert command("check", tmp_path / "a")[0] == command("diff", tmp_path / "a", tmp_path / "a")[0] == 0
    assert "The inputs differ" in command("diff", tmp_path / "a", tmp_path / "b")[1]


def test_sdpa_with_a_narrower_v_and_a_chunked_mask_is_recorded(command, tmp_path):
    (q, k, v), token = (
        torch.randn(3, 2, 3, 12, 16, generator=torch.Generator().manual_seed(0)),
        torch.arange(12),
    )
    mask = (token <= token[:, None]) & (token // 5 == token[:, None] // 5)
    with parity.record(tmp_path):
        scaled_dot_product_attention(q, k, v[..., :8], attn_mask=mask)
    assert "passed; the output uses" in command("check", tmp_path)[1]
