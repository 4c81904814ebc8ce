"""Checks that nothing touches the registers of a wgmma between its issue and the wait for it."""

from tests.gate import sass

_MOST_GROUPS = 8  # more than any wait leaves in flight


def faults(code):
    products = {each.at: each for each in sass.products(code) if "GMMA" in code[each.at].opcode}
    found = {}
    for product in products.values():
        left, accumulator = _registers(product, "A"), set(code[product.at].writes)
        for at in _during(code, product.at):
            reads, writes = set(code[at].reads), set(code[at].writes)
            if at in products:
                reads = _registers(products[at], "A") | _registers(products[at], "C")
                if writes == accumulator:  # The tensor cores keep a chain of products in order.
                    reads, writes = _registers(products[at], "A"), set()
            if touched := writes & left | (reads | writes) & accumulator:
                found.setdefault(
                    at, f"{16 * at:#06x} {code[at]} touches R{min(touched)} during {code[product.at]}"
                )
    return [found[at] for at in sorted(found)]


def _registers(product, role):
    return {register for name, register in product.inputs.items() if name[0] == role} - {None}


def _during(code, issue):
    """The instructions that may run while this product does. A wgmma marked gsb0 commits a group."""
    seen, todo = set(), [(issue, 0)]
    while todo:
        at, groups = todo.pop()  # committed since the issue, its own among them
        groups = min(groups + ("GMMA" in code[at].opcode and code[at].operands[-1] == "gsb0"), _MOST_GROUPS)
        for successor in code[at].successors:
            following = code[successor]
            waits = following.opcode.startswith("WARPGROUP.DEPBAR") and not following.guard
            if (successor, groups) not in seen and not (waits and groups > int(following.operands[1], 16)):
                seen.add((successor, groups))
                todo.append((successor, groups))
    return {at for at, _ in seen}
