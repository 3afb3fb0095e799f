"""A launch of a Triton kernel is one operator, which reads and writes the kernel's tensors."""

import ast
import inspect
import textwrap
from collections import defaultdict
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.gpu.operators import triton_operator
from optracker.dryrun.shims.gpu.packages import STAND_INS, Package
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.shims.trackers import Inert
from optracker.dryrun.state import DryState


class _Accesses(NamedTuple):
    """The parameters through which a kernel loads and stores, and whether it has a `tl.dot`."""

    loaded: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    has_products: bool = False


@shim("triton.runtime.jit")
def _launches(jit: Any, patches: Patches, dry: DryState) -> None:
    patches.callback(_accesses.cache_clear)
    if inspect.isclass(jit.KernelInterface):  # the base of kernels, autotuners and heuristics
        patches.wrap(jit.KernelInterface, "__getitem__")(lambda _, k, __: partial(_launch, k))


def _launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    function = _function_of(kernel)
    assert function is not None
    loaded, stored, has_products = _accesses(function)
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    reads = [tensor for name, tensor in tensors.items() if name in loaded]
    # One that the source does not explain may be written too.
    writes = [tensor for name, tensor in tensors.items() if name in stored or name not in loaded]
    with torch.no_grad(), torch.profiler.record_function(function.__name__):
        triton_operator()(reads, writes, has_products)


def _function_of(kernel: Any) -> FunctionType | None:
    """The Python function inside a kernel and its decorators. None for anything else."""
    while (inner := getattr(kernel, "__dict__", {}).get("fn")) is not None:
        if isinstance(kernel := inner, FunctionType):
            return inner  # type: ignore[no-any-return]
    return None


@cache
def _accesses(function: FunctionType, depth: int = 0) -> _Accesses:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return _Accesses(has_products=True)
    origins = defaultdict(set, {name: {name} for name in inspect.signature(function).parameters})

    def origins_of(node: ast.AST) -> set[str]:
        """The parameters that an address derives from. A loaded index is no address."""
        if isinstance(node, ast.Name):
            return origins[node.id]
        if isinstance(node, ast.Call) and _called(node) == "load":
            return set()
        return set().union(*map(origins_of, ast.iter_child_nodes(node)))

    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AugAssign))
    for node in sorted(assignments, key=lambda node: node.lineno):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                origins[name] = origins[name] | origins_of(node.value)

    loaded, stored, has_products = set[str](), set[str](), False
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = _called(call)
        address = origins_of(call.func).union(*map(origins_of, call.args[:1]))
        if name == "load" or name.startswith("atomic_"):
            loaded |= address
        if name == "store" or name.startswith("atomic_"):
            stored |= address
        has_products |= name in ("dot", "dot_scaled")
        if depth < 8 and (helper := _function_of(function.__globals__.get(name))):
            inner = _accesses(helper, depth + 1)
            has_products |= inner.has_products
            passed = dict(zip(inspect.signature(helper).parameters, call.args, strict=False))
            loaded = loaded.union(*(origins_of(passed[n]) for n in inner.loaded & passed.keys()))
            stored = stored.union(*(origins_of(passed[n]) for n in inner.stored & passed.keys()))
    return _Accesses(frozenset(loaded), frozenset(stored), has_products)


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


class _Kernel:
    """What `triton.jit` gives where Triton is not installed."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn

    def __getitem__(self, _grid: Any) -> Any:
        return partial(_launch, self)


def _fill(module: ModuleType) -> None:
    """A kernel's body never runs, so the rest of the package only has to be there."""
    vars(module).update(
        jit=lambda fn=None, **_: _Kernel if fn is None else _Kernel(fn),
        autotune=lambda *_, **__: _Kernel,
        heuristics=lambda *_, **__: _Kernel,
        cdiv=lambda size, block: -(-size // block),
        next_power_of_2=lambda n: 1 << max(n - 1, 0).bit_length(),
        __getattr__=lambda name: getattr(Inert(), name),
    )


STAND_INS["triton"] = Package("3.5.0", _fill, is_everywhere=True)
