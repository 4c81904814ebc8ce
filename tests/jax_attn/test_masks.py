"""Chunks, traced windows, ranges and trees: what they mean, and what they leave unread."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from parity._src import bridge, rule, runner
from parity._src.cases import edits, options
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.calls import DECODE, PREFILL, arrays, assert_passes, with_host_metadata

EVERY_MASK = dataclasses.replace(
    PREFILL,
    page_size=4,
    window_size=(30, 0),
    traced_window=True,
    attention_chunk=64,
    key_range="scattered",
    tree_columns=20,
    edits=options.GARBAGE,
)
attend = jax.jit(jax_attn.paged_attention, static_argnames=["attention_chunk", "v_head_dim"])


def keywords(case):
    return arrays(case) | jax.tree.map(bridge.to_jax, case.inputs().arrays)


def test_other_windows_ranges_and_trees_do_not_recompile(compilations):
    for seed, left in enumerate([30, -1, 0, 5, 2**31 - 1, 12]):
        case = dataclasses.replace(EVERY_MASK, window_size=(left, 0), seed=seed)
        given = keywords(case)
        compilations.clear()
        out = attend(**given, attention_chunk=64)
        assert not (seed and compilations)
        assert_passes(case, out)


def test_a_bad_page_gives_nan_only_if_a_range_meets_it():
    good = EVERY_MASK.inputs().page_table[0]
    assert (good[int((good >= 0).int().argmax()) :] < 0).any()  # There is a gap.
    for column in range(len(good)):
        case = dataclasses.replace(
            EVERY_MASK, edits=(*options.GARBAGE, edits.overwrite("page_table", (0, column), 999))
        )
        out = np.asarray(attend(**keywords(case), attention_chunk=64), np.float32)
        assert np.isfinite(out[9:]).all()
        if column < 61 // 4:  # The nodes' own pages are never free to hold anything.
            assert np.isnan(out[:9]).all() if good[column] >= 0 else np.isfinite(out[:9]).all()


@pytest.mark.parametrize("number", range(40))
def test_the_host_refuses_the_pages_that_the_reference_reads(number):
    case = dataclasses.replace(
        options.mask_combination(number),
        causal=False,
        q_offsets=None,
        flat_table=False,
        head_dim=64,
        page_size=8,
    )
    inputs = case.inputs()
    masks = {
        name: inputs.arrays[name].numpy() for name in ("key_range", "tree_mask") if name in inputs.arrays
    }
    table, *lengths = (None if x is None else x.numpy() for x in inputs.metadata)
    check = functools.partial(
        jax_attn.check_metadata,
        num_pages=99,
        page_size=8,
        window_size=case.window_size,
        attention_chunk=case.attention_chunk,
        **masks,
    )
    check(table, *lengths)
    for column in np.flatnonzero(table[0, : case.first_positions[0] // 8] >= 0):
        with pytest.raises(ValueError, match=rf"sequence 0: page_table\[0, {column}\] is -1"):
            check(np.where(np.arange(table.shape[1]) == column, -1, table), *lengths)


def test_a_mask_on_the_device_leaves_the_pages_to_the_device():
    given = with_host_metadata(keywords(EVERY_MASK))
    window = given.pop("window_size")
    out = jax.jit(lambda left: jax_attn.paged_attention(**given, window_size=(left, 0), attention_chunk=64))
    assert_passes(EVERY_MASK, out(window[0]))


def nodes_and_chains(implementation, seed):
    """A tree's outputs, and the same queries each as the last of a sequence that holds only its path."""
    prefix, nodes, rng = 21, 8, np.random.default_rng(seed)
    q, pool = (
        rng.standard_normal(shape).astype(jnp.bfloat16) for shape in [(nodes, 4, 64), (2, 29, 1, 2, 64)]
    )
    tree, chains = np.eye(nodes, dtype=bool), np.full((nodes, prefix + nodes), -1)
    for node in range(nodes):
        tree[node] |= tree[rng.integers(node or 1)]
        path = [*range(prefix), *prefix + np.flatnonzero(tree[node])]
        chains[node, : len(path)] = path
    shared = {
        "window_size": ([-1, 1, 4][seed % 3], 0),
        "alibi_slopes": np.linspace(0.1, 0.7, 4),
        "out_dtype": "float32",
    }
    run = functools.partial(attend_one_way, q, *pool, **shared)
    metadata = np.arange(29)[None], np.array([29]), np.array([0, nodes])
    as_tree = run(*metadata, tree_mask=tree, implementation=implementation)
    return np.asarray(as_tree), np.asarray(run(chains, prefix + tree.sum(axis=1), implementation="xla"))


attend_one_way = jax.jit(jax_attn.paged_attention, static_argnames=["implementation", "out_dtype"])


@pytest.mark.parametrize("seed", range(6))
def test_a_node_gets_what_its_path_gets_as_a_chain(seed):
    np.testing.assert_allclose(*nodes_and_chains("xla", seed), atol=1e-5)


@needs_linux
def test_so_it_does_in_the_compiled_kernel():
    def trees():
        return [nodes_and_chains(jax_attn.Pallas(gpu="H100"), seed) for seed in range(6)]

    pairs, launches = emulator.call(trees)
    assert [launch.name for launch in launches] == ["paged_decode"] * 6
    for as_tree, as_chains in pairs:  # The kernel rounds its weights to bfloat16.
        assert (
            np.linalg.norm(as_tree - as_chains, axis=-1) < 2**-7 * np.linalg.norm(as_chains, axis=-1)
        ).all()


@needs_linux
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("latent-16-heads-decode", 150 + 37),
        pytest.param("chunk-decode", 150 % 35 + 37 % 35, marks=pytest.mark.full),
        pytest.param("key-range-scattered-decode", None, marks=pytest.mark.full),
    ],
)
def test_decode_reads_each_seen_key_once_and_no_other(name, keys):
    """These are the cases of tests/parity/test_options.py, so that they are compiled once."""
    (case,) = (case for case in options.cases("cpu") if case.name == f"options/{name}")
    inputs = case.inputs()
    if keys is None:
        first, end = inputs.arrays["key_range"].T
        keys = int((end.minimum(inputs.kv_lens) - first.clamp(min=0)).clamp(min=0).sum())
    read = pool_bytes(emulator.check(case)[-1], inputs)
    assert keys and read == [keys * case.kv_heads * case.head_dim * 2] * len(inputs.caches)


@needs_linux
@pytest.mark.full
@pytest.mark.parametrize("fields", [{"attention_chunk": 256}, {"key_range": "scattered"}], ids=str)
def test_prefill_reads_only_the_tiles_that_it_touches(fields):
    case = dataclasses.replace(PREFILL, kv_lens=(2000,), q_lens=(30,), q_heads=2, kv_heads=1, **fields)
    inputs = case.inputs()
    seen = rule.call_of(case, inputs).seen_keys(*[bridge.to_torch(jnp.arange(30))] * 2, 1970, 2000)
    most = len((seen // 128).unique()) * 128
    for read in pool_bytes(emulator.check(case, kernel="prefill")[0], inputs):
        assert len(seen) <= read // (2 * case.head_dim) <= most <= 512


def pool_bytes(launch, inputs):
    shape = str(list(inputs.k_cache.shape))
    pairs = zip(launch.arguments, launch.bytes_read, strict=True)
    return [read for name, read in pairs if shape in name][: len(inputs.caches)]


@pytest.mark.parametrize("mapped", ["window_size", "key_range"])
def test_vmap_over_a_mask(mapped):
    base = dataclasses.replace(DECODE, traced_window=True, key_range="scattered", v_head_dim=32, latent=True)
    given = keywords(base) | {"v_cache": None}
    values = jnp.stack([given[mapped], given[mapped] + 3])
    outs = jax.vmap(lambda value: attend(**given | {mapped: value}, v_head_dim=32))(values)
    for value, out in zip(values, outs, strict=True):
        call = dataclasses.replace(rule.call_of(base, base.inputs()), **{mapped: bridge.to_torch(value)})
        assert rule.expect_call(call).judge(bridge.to_torch(out)).passed
    assert (outs[0] != outs[1]).any()


def test_strict_settings_and_export():
    case = dataclasses.replace(EVERY_MASK, v_head_dim=32, latent=True)
    given = keywords(case) | {"v_cache": None}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        exported = jax.export.export(attend)(**given, attention_chunk=64, v_head_dim=32)
    assert_passes(case, exported.call(**given))


@pytest.mark.parametrize(("rows", "pages"), [(0, 2), (1, 0)])
def test_an_empty_call_has_the_width_of_v(rows, pages):
    q, pool, new = (jnp.ones(shape) for shape in [(rows, 2, 16), (pages, 4, 1, 16), (rows, 1, 16)])
    masks = {"key_range": np.zeros((rows, 2), int), "tree_mask": np.ones((rows, rows), bool)}
    out, k, v = jax_attn.append_and_attend(
        q, pool, None, new, None, [[0]], [0], [0, rows], v_head_dim=8, **masks
    )
    assert (out.shape, k.shape, v) == ((rows, 2, 8), pool.shape, None) and not out.any()


@needs_linux
@pytest.mark.full
def test_the_self_check_takes_a_latent_pool_and_a_tree():
    case = dataclasses.replace(EVERY_MASK, v_head_dim=32, latent=True, append=True)
    result, launches = emulator.call(runner.run_case, case, jax_attn.Pallas(gpu="H100", check=True))
    assert result.status == "passed" and launches
