"""Runs a few lines of PTX as a kernel. This needs no JAX compilation, so it takes milliseconds."""

import dataclasses
import struct

import numpy as np

from tests.emulator import host, launch

_TEMPLATE = """
.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 memory[];
.visible .entry kernel({parameters}) .maxntid {threads}, 1, 1
{{
  .reg .pred p<8>, first;
  .reg .b16 h<8>;
  .reg .b32 r<300>, tid, warp, block, smem, mine;
  .reg .b64 d<16>, a<8>, own<8>, map;
  mov.u32 tid, %tid.x; mov.u32 block, %ctaid.x; shr.u32 warp, tid, 5; setp.eq.u32 first, tid, 0;
  mov.u32 smem, memory; mad.lo.u32 mine, tid, 16, smem;
  {prologue}
  {body}
  ret;
}}
"""


@dataclasses.dataclass(frozen=True)
class Out:
    """A result that starts undefined, or as `value`."""

    shape: int | tuple[int, ...]
    dtype: object = np.uint32
    value: int | None = None


def source(body, arrays, threads, tensor_map):
    parameters = [f".param .u64 kernel_param_{n}" for n in range(len(arrays))]
    prologue = "".join(
        f"ld.param.u64 a{n}, [kernel_param_{n}]; mad.wide.u32 own{n}, tid, {each.nbytes // threads}, a{n};"
        for n, each in enumerate(arrays)
    )
    if tensor_map:
        parameters.append(f".param .align 64 .b8 kernel_param_{len(arrays)}[128]")
        prologue += f"mov.b64 map, kernel_param_{len(arrays)}; cvta.param.u64 map, map;"
    return _TEMPLATE.format(parameters=", ".join(parameters), threads=threads, prologue=prologue, body=body)


def run(body, *arguments, threads=32, blocks=1, cluster=1, shared=16384, tensor_map=None, **settings):
    """Gives the results, and then the launch. Any argument but an `Out` is an input.

    The body has the arrays' addresses in a0, a1..., and the thread's equal share of each in own0, own1...
    `smem` is shared memory, and `mine` the thread's 16 bytes of it. `first` holds in thread 0.
    `map` is a tensor map of a0, made from the keywords in `tensor_map`.
    """
    arrays, buffers = zip(*(_buffer(n, each) for n, each in enumerate(arguments)), strict=True)
    addresses = launch.addresses(buffers)
    parameters = [struct.pack("<Q", address) for address in addresses]
    if tensor_map:
        parameters.append(host.tensor_map(addresses[0], arrays[0].itemsize, **tensor_map))
    request = host.Request((blocks, 1, 1), (cluster, 1, 1), (threads, 1, 1), shared, parameters)
    counts = launch.run("kernel", source(body, arrays, threads, tensor_map), request, buffers, **settings)
    return *(array for array, buffer in zip(arrays, buffers, strict=True) if buffer.writable), counts


def _buffer(number, argument):
    if not isinstance(argument, Out):
        array = np.ascontiguousarray(argument)
        return array, launch.Buffer(f"a{number}", array.reshape(-1).view(np.uint8))
    array = np.full(argument.shape, argument.value or 0, argument.dtype)
    data = array.reshape(-1).view(np.uint8)
    return array, launch.Buffer(f"a{number}", data, True, np.full_like(data, 255 * (argument.value is None)))


def wait(barrier, parity=0, ordering=""):
    test = f"mbarrier.try_wait.parity{ordering}.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; AGAIN: {test} @!done bra AGAIN; }}"


def registers(first, count):
    return "{" + ", ".join(f"r{first + n}" for n in range(count)) + "}"
