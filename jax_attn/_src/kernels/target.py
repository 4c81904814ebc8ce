"""The card that a kernel is built for."""

import dataclasses

import jax

from jax_attn._src.kernels.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    compute_capability: str
    num_sms: int
    shared_bytes: int  # the most that a block may have
    interpret: bool = False
    optional: bool = False  # nobody asked for the kernels, so XLA may stand in on another platform
    candidate: Tuning | None = None  # in place of the card's table

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        return cls(
            device.device_kind,
            device.compute_capability,
            device.core_count,
            device.shared_memory_per_block_optin,
        )

    @property
    def capability(self) -> tuple[int, int]:
        """(0, 0) if the GPU is not NVIDIA's."""
        major, _, minor = self.compute_capability.partition(".")
        return (int(major), int(minor)) if major.isdigit() else (0, 0)

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """In an SM's shared memory, of which CUDA keeps a KiB for each."""
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)


CARDS = {
    card.name: card
    for card in (
        Target("H100", "9.0", 132, 227 * 1024),
        Target("H200", "9.0", 132, 227 * 1024),
        Target("A100", "8.0", 108, 163 * 1024),
        Target("A10", "8.6", 72, 99 * 1024),
        Target("L40S", "8.9", 142, 99 * 1024),
        Target("B200", "10.0", 148, 227 * 1024),
        Target("RTX5090", "12.0", 170, 99 * 1024),
    )
}
