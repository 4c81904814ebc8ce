"""`parity.assert_matches`."""

from jax_attn._tools import BadInput
from parity._src.diagnosis import finding
from parity._src.dumps import conventions, values
from parity._src.dumps.shapes import like_output, take


def assert_matches(
    out: object,
    q: object,
    k_cache: object,
    v_cache: object,
    page_table: object = None,
    kv_lens: object = None,
    cu_q_lens: object = None,
    *,
    lse: object = None,
    **options: object,
) -> None:
    """Asserts that `out` is the attention of these arguments, to within rounding. It judges every row.

    The arguments after `out` are `jax_attn.paged_attention`'s, as JAX, torch or NumPy arrays. With no table
    and no lengths, `k_cache` and `v_cache` are dense keys and values, packed if `cu_q_lens` is given.
    With `d_out`, and `d_lse` if the LSE has a cotangent, it also judges any of `dq`, `dk`, `dv` and `dsinks`.

    Raises:
        AssertionError: With where the output is wrong and, if a usual mistake reproduces it, why.
        TypeError, ValueError: If the arguments do not make a valid call.
    """
    __tracebackhide__ = True
    named = {
        "out": out,
        "lse": lse,
        "q": q,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "cu_q_lens": cu_q_lens,
    }
    try:
        known, unknown = values.typed(options | {"out": out})
        if lone := list(filter(values.is_of_a_backward, unknown)):
            raise TypeError(f"assert_matches got {lone[0]}; {values.GRADIENTS_NEED}")
        if unknown or out is None:
            raise TypeError(
                f"assert_matches got an unexpected keyword {next(iter(unknown))!r}"
                if unknown
                else "out is None"
            )
        dense = page_table is None and not known.keys() & {"page_table", "kv_indptr", "cache_seqlens"}
        named |= {"k": k_cache, "v": v_cache} if dense else {"k_cache": k_cache, "v_cache": v_cache}
        given, _ = values.typed(named | options)
        if given.get("convention") != "transformers":  # Only there may its shape differ from q's.
            take(given, "out", *like_output(given).shape)
        found = finding.examine_readings(conventions.readings_of(given, {}), sample=False)
    except BadInput as error:
        raise ValueError(str(error)) from None
    if not found.passed:
        raise AssertionError(str(found))
