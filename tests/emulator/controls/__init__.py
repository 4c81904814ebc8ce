"""Other people's kernels, which are proven on hardware, compiled without a GPU and run unchanged.

`flash_attn_4`, `vllm` and `tokamax` each have one function, which takes a parity `Case`:

    outcome = flash_attn_4.attend(Case(name="", kv_lens=(300, 171), q_heads=32, kv_heads=8), seed=3)
    outcome.out, outcome.expected.out, outcome.launches, outcome.verdict.passed

Further keywords are `edit`, a function of the PTX, and those of `launch.run`.
"""
