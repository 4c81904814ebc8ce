"""Calls saved as users save them."""

import ml_dtypes
import numpy as np
import safetensors.torch
import torch

from tests.parity import ports


def saved(path, named):
    named = {name: value for name, value in named.items() if value is not None}
    tensors = {name: x.contiguous().clone() for name, x in named.items() if isinstance(x, torch.Tensor)}
    if path.suffix == ".safetensors":
        metadata = {name: str(value) for name, value in named.items() if name not in tensors}
        safetensors.torch.save_file(tensors, path, metadata)
    elif path.suffix == ".npz":
        arrays = {
            name: x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()
            for name, x in tensors.items()
        }
        np.savez(path, **named | arrays)
    else:
        torch.save(named | tensors, path)
    return path


def with_output(case=ports.PREFILL, **keywords):
    named = ports.arguments(case)
    out, lse = ports.attend(**named, **keywords)
    return named | {"out": out, "lse": lse}


def refusal(command, *arguments):
    status, out, err = command("check", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err
