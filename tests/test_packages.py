"""What each package and folder may import, and what the library offers."""

import ast
import pathlib

import pytest

import jax_attn

ROOT = pathlib.Path(__file__).parent.parent

# Under jax_attn/_src, from the bottom up. A module may import from its own folder and from earlier rows.
LAYERS = [
    ["core"],
    ["observers", "scheduler", "checks", "append", "merge_states"],
    ["call"],
    ["cotangents"],
    ["xla", "batching", "gradients", "kernels.jax_private", "kernels.tuning"],
    ["kernels.ops", "kernels.cards"],
    ["kernels.blocks"],
    ["kernels.schedule"],
    ["kernels.prefill_sm80", "kernels.prefill_sm90", "kernels.prefill_sm100"],
    ["kernels.append", "kernels.cascade"],
    ["kernels.backward", "kernels.decode_sm80"],
    ["kernels.mla_sm90", "kernels.mla_sm100"],
    ["kernels.select", "self_check"],
    ["launch"],
    ["first_use"],
    ["dispatch"],
    ["options"],
    ["api"],
]
ON_THE_PUBLIC_FUNCTIONS = {"cache", "compat", "models", "sharding", "cli"}
ROW = {part: row for row, parts in enumerate(LAYERS) for part in parts}


def imports(package):
    """(module, what it imports) for every import that runs, those inside functions too."""

    def walk(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from walk(child)

    for path in (ROOT / package).rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        yield from ((module, imported) for imported in walk(ast.parse(path.read_text())))


def part_of(module):
    name = module.removeprefix("jax_attn._src.") + "."
    return max((part for part in [*ROW, *ON_THE_PUBLIC_FUNCTIONS] if name.startswith(part + ".")), key=len)


@pytest.mark.parametrize(
    ("package", "needed", "forbidden"),
    [
        ("jax_attn", {"jax"}, {"torch", "torch_ref", "parity", "bench"}),
        ("torch_ref", {"torch"}, {"jax", "jax_attn", "parity", "bench"}),
        ("parity", {"jax_attn", "torch_ref"}, {"bench", "unittest"}),
        ("bench", {"parity"}, {"tests"}),
    ],
)
def test_import_rules(package, needed, forbidden):
    roots = {imported.split(".")[0] for _, imported in imports(package)}
    assert needed <= roots and not forbidden & roots


@pytest.mark.parametrize("package", ["parity", "bench"])
def test_a_tool_reaches_into_no_other_package(package):
    assert {imported.partition("._src")[0] for _, imported in imports(package) if "._src" in imported} == {
        package
    }


def test_the_library_imports_only_downwards():
    edges = {
        (part_of(module), part_of(imported))
        for module, imported in imports("jax_attn/_src")
        # FlashMLA's packed pool has no public type.
        if imported.startswith("jax_attn._src.") and not (".compat." in module and "PackedLatent" in imported)
    }
    assert ("kernels.prefill_sm90", "kernels.blocks") in edges

    def allowed(source, target):
        if source in ON_THE_PUBLIC_FUNCTIONS or target in ON_THE_PUBLIC_FUNCTIONS:
            return {source, target} <= ON_THE_PUBLIC_FUNCTIONS
        return source == target or ROW[target] < ROW[source]

    assert [edge for edge in edges if not allowed(*edge)] == []


def test_private_jax_names_stay_in_one_folder():
    users = {part_of(module) for module, imported in imports("jax_attn") if imported.startswith("jax._src")}
    assert users == {"kernels.jax_private"}


def test_the_interface_page_covers_what_the_library_offers():
    page = (ROOT / "docs/interface.md").read_text()
    assert [name for name in jax_attn.__all__ if f"## `{name}`" not in page] == []
