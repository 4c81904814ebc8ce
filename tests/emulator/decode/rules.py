"""What the decoding rules share."""

import re

# As in core/program.h.
WEAK, BLOCK, CLUSTER, GPU = range(4)
GENERIC, GLOBAL, SHARED, SHARED_CLUSTER = range(4)
WHOLE_WARP, MEMBERS = 1, 2

SCOPES = {"cta": BLOCK, "cluster": CLUSTER, "gpu": GPU, "gl": GPU, "sys": GPU}
SPACES = {
    None: GENERIC,
    "global": GLOBAL,
    "shared": SHARED,
    "shared::cta": SHARED,
    "shared::cluster": SHARED_CLUSTER,
}


class Rules:
    """A decorator that gives a function the opcodes of a pattern, and the pattern's named groups as keywords.

    In a pattern a dot is itself, spaces are ignored, and `<name:a|b>` is a dot and then the group `name`.
    """

    def __init__(self):
        self.table = []

    def __call__(self, pattern):
        pattern = re.sub(r"<(\w+):([^>]*)>", r"(?:.(?P<\1>\2))", "".join(pattern.split()))
        compiled = re.compile(pattern.replace(".", r"\."))

        def register(function):
            self.table.append((compiled, function))
            return function

        return register


def ordering(semantics, scope):
    return {
        "acquire": semantics in ("acquire", "acq_rel", "sc"),
        "release": semantics in ("release", "acq_rel", "sc"),
        "scope": SCOPES[scope],
    }
