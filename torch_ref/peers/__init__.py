"""Other attention kernels behind one interface, so that they can be checked and timed beside ours."""

from torch_ref.peers.cudnn import CUDNN
from torch_ref.peers.flash_attn_2 import FLASH_ATTN_2
from torch_ref.peers.flash_attn_3 import FLASH_ATTN_3
from torch_ref.peers.flash_attn_4 import FLASH_ATTN_4
from torch_ref.peers.flash_mla import FLASH_MLA
from torch_ref.peers.flashinfer import FLASHINFER
from torch_ref.peers.peer import Peer, Prepared, needs_ampere, needs_module, no_append
from torch_ref.peers.problem import Problem
from torch_ref.peers.sdpa import SDPA
from torch_ref.peers.torch_flash import TORCH_FLASH

PEERS = (*FLASH_ATTN_2, *FLASH_ATTN_3, FLASH_ATTN_4, *FLASHINFER, TORCH_FLASH, *CUDNN, SDPA, FLASH_MLA)

__all__ = ["PEERS", "Peer", "Prepared", "Problem", "needs_ampere", "needs_module", "no_append"]
