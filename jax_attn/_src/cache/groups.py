"""Which layers share a page table."""

import collections
import dataclasses
from collections.abc import Sequence

from jax_attn._src.cache.counts import count

# A group's places may outnumber its layers by this share, which spares a model such as 52 + 10 layers
# from having 31 tables.
_PADDING = 1 / 8


@dataclasses.dataclass(frozen=True)
class LayerGroups:
    """Puts layers with the same window into groups of one size. Its `len` is the number of groups.

    A page holds the layers of one group, and any page can serve any group. So a group frees the pages
    behind its window while others keep theirs, and no share of the memory is fixed in advance. To keep
    the tables few, a window's last group may have empty places, up to an eighth of that window's layers.

    Attributes:
        windows: For each layer, the left side of its `window_size`. That is one less than transformers'
            `sliding_window`. None or -1 is unbounded.
    """

    windows: Sequence[int | None]

    def __post_init__(self) -> None:
        own = (-1 if each is None else count("one of windows", each, -1) for each in self.windows)
        object.__setattr__(self, "windows", tuple(None if each < 0 else each for each in own))
        if not self.windows:
            raise ValueError("windows is empty; it needs an entry for each layer")

    def __len__(self) -> int:
        return len(members(self))


def members(groups: LayerGroups) -> list[list[int]]:
    """Each group's layers: the fewest groups within `_PADDING`, and then the smallest."""
    alike = collections.defaultdict(list)
    for layer, window in enumerate(groups.windows):
        alike[window].append(layer)
    counts = [len(layers) for layers in alike.values()]
    sizes = (size for size in range(1, max(counts) + 1) if all(-n % size <= n * _PADDING for n in counts))
    size = min(sizes, key=lambda size: sum(-(-n // size) for n in counts))
    return [layers[at : at + size] for layers in alike.values() for at in range(0, len(layers), size)]


def checked(groups: object) -> LayerGroups | None:
    if groups is None or isinstance(groups, LayerGroups):
        return groups
    raise TypeError(f"groups is {groups!r}; it must be None, or LayerGroups(windows)")
