"""CUDA's autocast rules, applied to one call."""

from typing import NamedTuple

from optracker.costs.arguments import FLOATS, is_python_float, scalar_type, widest
from optracker.costs.autocast import IN_FP32, IN_HALF, WIDENING, aten
from optracker.costs.copies import laid_out
from optracker.trace import Argument, Call, TensorSpec, tensors_in

CASTS = aten("to type_as _to_copy")
_FOLLOWING_THEIR_INPUT = aten("batch_norm instance_norm native_batch_norm")
_WITHOUT_HALF = aten("""
    stft istft view_as_complex complex polar inverse pinverse cholesky cholesky_solve svd qr det
    logdet slogdet triangular_solve quantile
""")
_FFTS = ("fft", "fft2", "fftn")
_LINALG_IN_HALF = ("norm", "cross", "vecdot", "multi_dot", "matmul", "diagonal")


class Rules(NamedTuple):
    """How the dtypes of a recording become those of a what-if."""

    renamed: tuple[tuple[str, str], ...]  # for what the program itself chose
    autocast: str | None
    was_autocast: bool

    def rename(self, dtype: str) -> str:
        return dict(self.renamed).get(dtype, dtype)


class Retyped(NamedTuple):
    """A call in its new precision.

    Attributes:
        dtype: The float dtype in which it computes and writes; None if it has no floats.
        casts: The position among its tensors, and the tensor, of each input that autocast copies.
        narrow_inputs: Those whose gradients are computed in `dtype` and then cast back.
    """

    call: Call
    dtype: str | None
    casts: tuple[tuple[int, TensorSpec], ...] = ()
    narrow_inputs: tuple[tuple[int, TensorSpec], ...] = ()


def retype(call: Call, dtypes: tuple[str | None, ...], rules: Rules) -> Retyped:
    """`dtypes` holds what each input has become, or None where that is not known."""
    tensors = [
        spec._replace(dtype=dtype or rules.rename(spec.dtype)) if spec.dtype in FLOATS else spec
        for spec, dtype in zip(tensors_in(call.inputs), dtypes, strict=True)
    ]
    if call.name in CASTS and tensors:
        return _explicit_cast(call, tensors[0], rules)
    floats = [
        (at, t) for at, t in enumerate(tensors) if t.dtype in FLOATS and not is_python_float(t)
    ]
    if not floats:
        return Retyped(call, None)
    if rules.was_autocast:
        call = _without_casts(call)
    if "grouped_mm" in call.name and len(floats) > 1:
        # It takes only one dtype, so its caller casts the tokens to that of the weights.
        dtype = floats[1][1].dtype
        tokens = tuple(each for each in floats[:1] if each[1].dtype != dtype)
        return Retyped(in_dtype(call, dtype), dtype, tokens, tokens)
    listed = _listed_name(call) if rules.autocast else None
    if call.name in _FOLLOWING_THEIR_INPUT or call.name.endswith("_"):
        dtype, floats = floats[0][1].dtype, []
    else:
        dtype = widest([spec for _, spec in floats])
    if listed is None or dtype == "float64":
        narrow = tuple((at, spec) for at, spec in floats if spec.shape and spec.dtype != dtype)
        return Retyped(_with_inputs(in_dtype(call, dtype), tensors), dtype, (), narrow)
    dtype = rules.autocast or dtype if listed in IN_HALF else "float32"
    casts = tuple((at, spec) for at, spec in floats if spec.dtype != dtype and spec.shape)
    if listed in WIDENING and ("softmax" not in listed or rules.autocast == "float16"):
        casts = ()
    return Retyped(in_dtype(call, dtype), dtype, casts, casts)


def in_dtype(call: Call, dtype: str) -> Call:
    """The call with all its floats, nested ones too, in one dtype."""
    tensors = [t._replace(dtype=dtype) if t.dtype in FLOATS else t for t in tensors_in(call.inputs)]
    children = tuple(in_dtype(child, dtype) for child in call.children)
    return _with_inputs(call, tensors)._replace(children=children)


def _with_inputs(call: Call, tensors: list[TensorSpec]) -> Call:
    remaining = iter(tensors)

    def replaced(value: Argument) -> Argument:
        if isinstance(value, TensorSpec):
            return next(remaining)
        return tuple(map(replaced, value)) if isinstance(value, tuple) else value

    return call._replace(inputs=tuple(map(replaced, call.inputs)))


def _listed_name(call: Call) -> str | None:
    """Autocast also meets the calls that a composite operator or a Python function makes."""
    if call.name in IN_HALF or call.name in IN_FP32:
        return call.name
    return next((nested.name for nested in call.walk() if nested.name in IN_HALF), None)


def _without_casts(call: Call) -> Call:
    """Recorded autocast shows as casts, followed by a second call of the same operator."""
    return next((child for child in call.children if child.name == call.name), call)


def widens(cast: Call) -> bool:
    """Whether it asks for fp32, as `.float()` does."""
    return len(cast.inputs) == 5 and scalar_type(cast, 1, "") == "float32"


def needs_fp32(name: str) -> bool:
    """Whether an operator has no CUDA kernel for bf16, and autocast does not widen its inputs."""
    if name.startswith("aten::linalg_"):
        return not name.endswith(_LINALG_IN_HALF)
    return name in _WITHOUT_HALF or (name.startswith("aten::fft_") and name.endswith(_FFTS))


def _explicit_cast(call: Call, source: TensorSpec, rules: Rules) -> Retyped:
    copied = next((nested for nested in call.walk() if nested.name == "aten::_to_copy"), None)
    recorded = tensors_in(call.inputs)[0].dtype
    target = recorded if copied is None else scalar_type(copied, 1, recorded)
    if target == recorded:
        return Retyped(in_dtype(call, source.dtype), source.dtype if recorded in FLOATS else None)
    target = rules.rename(target)
    copies = (Call("aten::copy_", (laid_out(source)._replace(dtype=target), source)),)
    cast = Call("aten::to", (source,), copies if target != source.dtype else ())
    return Retyped(cast, target if target in FLOATS else None)
