"""GPUs that XLA can compile for on a host that has none. Needs the CUDA plugin, so a worker."""

import functools

from jax.experimental import topologies

from jax_attn._tools import CARDS

# XLA's GpuTargetConfigProto. The limits are the card's; the rates only feed XLA's cost model.
_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA %(name)s"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: %(major)d minor: %(minor)d %(features)s }
  core_count: %(sms)d
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: %(shared)d
  shared_memory_per_core: %(shared_per_sm)d
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3352000000000
  clock_rate_ghz: 1.98
}
"""


@functools.cache
def described(gpu, count=1):
    card = CARDS[gpu]
    config = _CONFIG % {
        "name": gpu,
        "major": card.capability[0],
        "minor": card.capability[1],
        "features": "feature_extension: ACCELERATED_FEATURES" if card.capability >= (9, 0) else "",
        "sms": card.num_sms,
        "shared": card.shared_bytes,
        "shared_per_sm": card.shared_bytes + 1024,
    }
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}")
    return topology.devices
