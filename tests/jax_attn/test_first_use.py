"""A kernel's first use on a card is checked against XLA. The emulator is the card."""

import contextlib
import dataclasses
import functools
import json
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import Pallas
from jax_attn._src import dispatch, launch
from jax_attn._src.first_use import sample, trial
from jax_attn._src.kernels import select
from jax_attn._src.kernels.cards import CARDS
from jax_attn._src.xla import attention, backward
from jax_attn.sharding import shard_heads
from parity._src import runner
from parity._src.cases import options
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.calls import DECODE, PREFILL, arrays, assert_passes, pretend_gpu, program

H100 = Pallas(gpu="H100")


def as_a_new_process():
    trial._REFUSALS.clear()
    dispatch._attend.clear_cache()
    dispatch._backward.clear_cache()
    dispatch._warn_once.cache_clear()


@contextlib.contextmanager
def on_a_card(folder, gpu="H100"):
    """The CPU stands for the card."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("JAX_ATTN_CACHE_DIR", str(folder))
        pretend_gpu(monkeypatch, gpu, CARDS[gpu].compute_capability, CARDS[gpu].shared_bytes // 1024)
        monkeypatch.setattr(trial, "device_for", lambda target: jax.local_devices()[0])
        as_a_new_process()
        try:
            yield monkeypatch
        finally:
            as_a_new_process()


def first_uses(folder, gpu, shapes, keywords):
    """In the emulator: the default's warnings, whether it keeps a kernel, and what a request raises."""
    function = jax_attn.append_and_attend if "k_new" in shapes else jax_attn.paged_attention
    shapes = {name: each and jax.ShapeDtypeStruct(*each) for name, each in shapes.items()}

    def traced(implementation):
        return str(
            jax.make_jaxpr(functools.partial(function, **keywords, implementation=implementation))(**shapes)
        )

    with on_a_card(folder, gpu), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        has_kernel, refusal = "jax_attn_kernels" in traced(None), None
        try:
            traced("pallas")
        except NotImplementedError as error:
            refusal = str(error)
    return [str(each.message) for each in caught if each.category is UserWarning], has_kernel, refusal


def emulated(folder, gpu="H100", *, total_q=None, edit=None, **keywords):
    """A step of a server's size, with an append."""
    q, new = (((total_q or 64, heads, 64), "bfloat16") for heads in (2, 1))
    pool = (5000, 64, 1, 64), "bfloat16"
    shapes = {"q": q, "k_cache": pool, "v_cache": pool, "k_new": new, "v_new": new}
    shapes |= {"page_table": ((64, 512), "int32"), "kv_lens": ((64,), "int32")}
    shapes["cu_q_lens"] = total_q and ((65,), "int32")
    found, launches = emulator.call(first_uses, folder, gpu, shapes, keywords, gpu=gpu, edit=edit)
    return found, [each.name.removeprefix("paged_") for each in launches]


def without_exponentials(kernel):
    def edit(ptx):
        return re.sub(r"ex2\.approx(\.ftz)?\.f32", "abs.f32", ptx) if f"paged_{kernel}_" in ptx else ptx

    return edit


@needs_linux
def test_a_fault_in_the_ptx_gives_way_to_xla_and_is_remembered(tmp_path):
    assert emulated(tmp_path / "right") == (([], True, None), ["decode"])
    found, launches = emulated(tmp_path / "wrong", edit=without_exponentials("decode"))
    (warning,), has_kernel, refusal = found
    assert launches == ["decode"] and not has_kernel and "using XLA" in warning and refusal in warning
    assert re.search(
        r"decode_sm80 failed .* first use.* differs from XLA.* worst at row.*delete .*wrong", refusal
    )
    assert emulated(tmp_path / "wrong") == (found, [])


@pytest.mark.full
@needs_linux
@pytest.mark.parametrize(("gpu", "kernel"), [("H100", "combine"), ("A100", "prefill"), ("B200", "prefill")])
def test_the_sample_reaches_prefill_and_its_splits(gpu, kernel, tmp_path):
    found, launches = emulated(tmp_path / "right", gpu, total_q=4096)
    assert found == ([], True, None) and {"append", "prefill", kernel} <= set(launches)
    (_, has_kernel, refusal), _ = emulated(
        tmp_path / "wrong", gpu, total_q=4096, edit=without_exponentials(kernel)
    )
    assert not has_kernel and "differs from XLA" in refusal


@pytest.mark.full
@needs_linux
def test_the_sample_reaches_blackwells_pairs(tmp_path):
    shapes = {"q": ((64, 128, 576), "bfloat16"), "k_cache": ((5000, 64, 1, 576), "bfloat16"), "v_cache": None}
    shapes |= {"page_table": ((64, 512), "int32"), "kv_lens": ((64,), "int32")}
    run = functools.partial(emulator.call, first_uses, gpu="B200")
    found, (launched, combine) = run(tmp_path / "right", "B200", shapes, {"v_head_dim": 512})
    assert found == ([], True, None) and (launched.name, launched.cluster) == ("paged_mla", (2, 1, 1))
    assert launched.grid == (8, 1, 1)  # Four pairs for seven sequences with keys.
    assert combine.name == "paged_combine" and sum(combine.bytes_written)
    edit = without_exponentials("mla")
    (_, has_kernel, refusal), _ = run(tmp_path / "wrong", "B200", shapes, {"v_head_dim": 512}, edit=edit)
    assert not has_kernel and re.search("mla_sm100 failed.* differs from XLA", refusal)


@pytest.mark.parametrize(
    ("heads", "queries", "blocks", "streams"),
    [(2, 300, 2, False), (64, 1, 1, True), (32, 3, 2, True), (128, 2, 2, False)],
)
def test_a_latent_sample_has_its_calls_blocks_and_schedule(heads, queries, blocks, streams):
    call = call_of(sized(PREFILL, 9, queries, **options.MLA, q_heads=heads))
    variant = functools.partial(launch.variant, target=CARDS["B200"])
    small = sample.shrunk(call, variant)
    assert variant(small) == variant(call) == ("mla_sm100", blocks, streams) and len(small.q) <= 200


@pytest.mark.full
@needs_linux
def test_the_sample_passes_through_shared_prefixes(tmp_path):
    assert emulated(tmp_path, share_prefixes=True) == (([], True, None), ["decode", "decode"])


@pytest.fixture
def card(tmp_path):
    """Its kernels are XLA, and their output is multiplied by `gain`. `tried` counts the checks."""
    state = types.SimpleNamespace(gain=1.0, tried=0)
    tried = trial._tried

    def attend(call, target):
        out, lse = attention.attend(call := call.appended())
        return out * state.gain, lse, call.cache

    def counted(*arguments):
        state.tried += 1
        return tried(*arguments)

    with on_a_card(tmp_path) as monkeypatch:
        monkeypatch.setattr(select, "attend", attend)
        monkeypatch.setattr(trial, "_tried", counted)
        yield state


def scanned(attend, q, **rest):
    return jax.lax.scan(lambda _, q: (None, attend(q, **rest)), None, q[None])[1][0]


def mapped(attend, q, **rest):
    return jax.vmap(lambda q: attend(q, **rest))(q[None])[0]


def sharded(attend, **arguments):
    over_heads = shard_heads(jax_attn.paged_attention, jax.make_mesh((2,), ("heads",)), "heads")
    return jax.jit(functools.partial(over_heads, **attend.keywords))(**jax.device_get(arguments))


def jitted(attend, **arguments):
    return jax.jit(attend)(**arguments)


@pytest.mark.parametrize(
    "transform",
    [scanned, *(pytest.param(each, marks=pytest.mark.full) for each in (jitted, mapped, sharded))],
)
def test_the_first_use_may_be_under_a_transformation(transform, card):
    def run(implementation):
        attend = functools.partial(jax_attn.paged_attention, implementation=implementation)
        return transform(attend, **arrays(DECODE))

    card.gain = 1.05
    with pytest.raises(NotImplementedError, match=r"first use.* differs from XLA"):
        run("pallas")
    with pytest.warns(UserWarning, match="using XLA.* differs from XLA") as caught:
        assert_passes(DECODE, jnp.asarray(np.asarray(run(None))))
    assert caught[0].filename == __file__


@pytest.mark.full
def test_wrong_backward_kernels_give_way_and_leave_the_forward_its_kernel(card, monkeypatch):
    def gradients(given, *_):
        found = backward.gradients(given)
        return found._replace(k=found.k * 1.05)

    def traced(implementation):
        def loss(*inputs):
            return jax_attn.varlen_attention(*inputs, [0, 30, 40], implementation=implementation).sum()

        return str(jax.make_jaxpr(jax.grad(loss, range(3)))(*np.zeros((3, 40, 1, 8), np.float16)))

    monkeypatch.setattr(launch, "gradients", gradients)
    with pytest.raises(NotImplementedError, match=r"for gradients failed .* where dk is worst[^;]*$"):
        traced("pallas")
    with pytest.warns(UserWarning, match="using XLA.* for gradients failed"):
        program = traced(None)
    assert program.count("jax_attn_kernels") == 1 and "1.05" not in program


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        dataclasses.replace(DECODE, kv_dtype="int8", scale_groups=2, topk=9, topk_heads=True, append=True),
        dataclasses.replace(DECODE, **options.MLA, packed_latent=True, append=True),
        dataclasses.replace(PREFILL, dtype="float8_e4m3fn", kv_scales="heads", packed=True),
    ],
    ids=["scaled-topk", "packed-latent", "unpaged-fp8-queries"],
)
def test_every_format_has_a_sample_that_a_right_kernel_passes(case, card):
    trial.require_passed(call_of(case), CARDS["H100"])
    assert card.tried == 1


def test_a_kernel_that_does_not_compile_gives_way(card, monkeypatch):
    monkeypatch.setattr(select, "attend", lambda call, target: jax.lax.gone)
    with pytest.warns(UserWarning, match="using XLA.* does not compile or run .AttributeError"):
        assert_passes(DECODE, jax_attn.paged_attention(**arrays(DECODE)))


def test_a_full_device_is_not_held_against_the_kernel(card, monkeypatch, tmp_path):
    def attend(call, target):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(select, "attend", attend)
    with pytest.raises(NotImplementedError, match=r"could not run.*Out of memory"):
        program(DECODE, "cuda", implementation="pallas")
    assert not list(tmp_path.rglob("*.json"))


def test_the_check_adds_nothing_to_the_step(card, monkeypatch):
    checked = program(DECODE, "cuda", implementation=H100)
    as_a_new_process()
    monkeypatch.setattr(trial, "device_for", lambda target: None)
    assert program(DECODE, "cuda", implementation=H100) == checked and card.tried == 1


def test_only_a_card_of_the_hosts_is_tried(monkeypatch):
    a100 = types.SimpleNamespace(platform="gpu", compute_capability="8.0")
    monkeypatch.setattr(jax, "local_devices", lambda: [a100])
    assert trial.device_for(CARDS["A100"]) is a100 and trial.device_for(CARDS["H100"]) is None
    assert trial.device_for(dataclasses.replace(CARDS["A100"], interpret=True)) is None


@pytest.fixture
def checks(card, monkeypatch):
    """How many checks a trace takes. They all pass at once."""
    tried = []
    monkeypatch.setattr(trial, "_tried", lambda *arguments: tried.append(1) or trial.Verdict(None))

    def count(batch=16, pages=100, implementation=H100, **keywords):
        q, pool = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((batch, 2, 64), (pages, 64, 1, 64)))
        metadata = np.zeros((batch, pages), int), np.ones(batch, int)
        tried.clear()
        attend = functools.partial(jax_attn.paged_attention, **keywords, implementation=implementation)
        jax.eval_shape(attend, q, pool, pool, *metadata)
        return len(tried)

    return count


def test_a_later_jax_is_served_once_the_kernel_has_passed(checks, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))
    assert checks() == 1


def test_a_verdict_holds_for_any_size_but_no_other_options_or_software(checks, monkeypatch):
    assert [checks(), checks(batch=99, pages=5000), checks(softcap=5.0)] == [1, 0, 1]
    assert checks(implementation=Pallas(gpu="H100", num_sms=3)) == 1
    as_a_new_process()
    assert checks() == 0
    as_a_new_process()
    software = trial._software()
    assert any(jax.__version__ in each and "jaxlib" in each for each in software)
    monkeypatch.setattr(trial, "_software", lambda: (*software, "another ptxas"))
    assert checks() == 1


def test_a_corrupt_or_unwritable_cache_costs_only_a_check(checks, tmp_path, monkeypatch):
    checks()
    (path,) = tmp_path.rglob("*.json")
    whole = path.read_bytes()
    changed = [
        json.dumps(json.loads(whole) | each).encode() for each in ({"fault": 1}, {"key": "x"}, {"version": 9})
    ]
    for content in (b"", whole[:-5], b"\xff\xfe\x00", b"[]", b"{}", *changed):
        path.write_bytes(content)
        as_a_new_process()
        assert checks() == 1 and path.read_bytes() == whole
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", str(path))  # A file cannot be a folder, even for root.
    as_a_new_process()
    assert [checks(), checks(batch=17)] == [1, 0]


def test_the_stored_format(checks, tmp_path):
    checks()
    (path,) = tmp_path.rglob("*.json")
    path.write_text(f'{{"version": 1, "key": "{path.stem}", "fault": "it was wrong"}}')
    as_a_new_process()
    with pytest.raises(NotImplementedError, match=f"it was wrong. To check again, delete {path}"):
        checks()


def call_of(case):
    class Made(Exception):
        pass

    def attend(call, _):
        raise Made(sample.without_data(call))

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(Made) as made:
        monkeypatch.setattr(dispatch, "attend", attend)
        runner.run_case(case, "pallas")
    return made.value.args[0]


def sized(case, batch, queries, **fields):
    q_lens = queries and (queries,) * batch
    return dataclasses.replace(case, kv_lens=(max(queries or 0, 20),) * batch, q_lens=q_lens, **fields)


SHAPES = [
    sized(DECODE, 1, None),
    sized(DECODE, 40, None, alibi="batch"),
    sized(PREFILL, 40, 1),
    sized(PREFILL, 40, 4, tree_columns=4, key_range="blocks"),
    sized(PREFILL, 80, 8, flat_table=True, layers=3, layout="HPND"),
    sized(PREFILL, 1, 300, page_size=1, traced_window=True, window_size=(9, 0)),
    sized(PREFILL, 9, 30, page_size=5000, head_dim=8, q_offsets=(0,) * 9),
]


def assert_a_valid_sample(case):
    call, kernel_of = call_of(case), functools.partial(launch.variant, target=CARDS["H100"])
    small = sample.filled(sample.shrunk(call, kernel_of))
    assert kernel_of(small) == kernel_of(call) and jax.tree.structure(small) == jax.tree.structure(call)
    assert len(small.q) <= 200 and small.meta.batch <= 8
    out, lse = jax.jit(attention.attend)(small)
    assert np.isfinite(np.float32(out)).all() and np.isfinite(lse).any()


@pytest.mark.parametrize(
    "case", [*SHAPES[:3], *(pytest.param(x, marks=pytest.mark.full) for x in SHAPES[3:])]
)
def test_the_sample_is_small_valid_and_takes_the_same_kernel(case):
    assert_a_valid_sample(case)


@pytest.mark.full
@pytest.mark.parametrize("case", options.cases("interpreter")[::18], ids=lambda case: case.name)
def test_with_any_option(case):
    assert_a_valid_sample(case)
