"""Runs the StableHLO programs that models from JAX hold, through JAX's own compiler."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.executors.xla.devices import jax_device
from repertory.graph.op import register
from repertory.graph.running import BuildContext
from repertory.graph.tensors import BOOL, NUMERIC, Array, DType, Shape
from repertory.kernels.extras import NeedsExtra

_MAX_PROGRAMS = 32
# Other custom calls could be anything that the process has registered, Python callbacks included.
_PURE_CALLS = re.compile(
    r"shape_assertion|Sharding|ApproxTopK|TopK|mhlo\.(erf|tan|topk)|stablehlo\.dynamic_\w+"
)
_TRANSFERS = {f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv")}

Specs = tuple[tuple[DType, tuple[int, ...]], ...]


@register(
    "XlaCallModule", "args: *Tin -> output: *Tout", Tin=NUMERIC | {BOOL}, Tout=NUMERIC | {BOOL}
)
class CallModule(NeedsExtra):
    """It is compiled for each set of shapes that it is called with."""

    module: Array
    Sout: tuple[Shape, ...]
    platforms: tuple[str, ...] = ()
    extra = "xla"
    foldable = False
    fresh = True
    data_dependent = True
    infers_partially = True

    def infer(self, args: Any) -> Sequence[Shape]:
        return self.Sout

    @functools.cached_property
    def _compiled(self) -> Callable[[Any, Specs], Any]:
        return functools.lru_cache(_MAX_PROGRAMS)(self._compile)

    def prepare(self, context: BuildContext) -> Callable[..., list[Array]]:
        import jax

        device = jax_device("/device:CPU:0")

        def call(args: Sequence[Array]) -> list[Array]:
            try:
                program = self._compiled(device, tuple([(x.dtype, x.shape) for x in args]))
                with jax.enable_x64(True):
                    results = program.execute([jax.device_put(x, device) for x in args])
                return [np.array(result) for result in results]
            except jax.errors.JaxRuntimeError as error:
                raise InvalidArgumentError(
                    f"XLA cannot run the model's program on shapes "
                    f"{[list(x.shape) for x in args]!s:.200}: {error!s:.1000}"
                ) from None

        return call

    def _compile(self, device: Any, specs: Specs) -> Any:
        from jax.extend import backend, mlir
        from jax.interpreters.mlir import make_ir_context, module_to_bytecode

        with make_ir_context() as context:
            module = mlir.deserialize_portable_artifact(self.module.tobytes(), context)
            _refuse_effects(module)
            cpu = self.platforms.index("CPU") if "CPU" in self.platforms else 0
            _fix_arguments(module, [cpu] * (len(self.platforms) > 1), specs)
            static = mlir.refine_polymorphic_shapes(module_to_bytecode(module), enable_shardy=True)
        return device.client.compile_and_load(static, [device], backend.get_compile_options(1, 1))


def _refuse_effects(module: Any) -> None:
    from jaxlib.mlir import ir

    found = set()

    def note(op: Any) -> Any:
        if op.name in _TRANSFERS:
            found.add(op.name)
        elif op.name.endswith(".custom_call"):
            found.add(op.attributes["call_target_name"].value)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    if refused := sorted(name for name in found if not _PURE_CALLS.fullmatch(name)):
        raise UnimplementedError(
            f"The model's StableHLO program calls out to {', '.join(refused)}, which is not "
            "supported. Export the model without them"
        )


def _fix_arguments(module: Any, platform: list[int], specs: Specs) -> None:
    """Put a function of our shapes and dtypes in front of `main`, whose sizes may be symbols."""
    from jax.interpreters.mlir import dtype_to_ir_type, ir_constant
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import func, stablehlo

    def widened(result: Any) -> Any:
        if not isinstance(result.type.element_type, ir.BF16Type):
            return result
        return stablehlo.convert(
            ir.RankedTensorType.get(result.type.shape, ir.F32Type.get()), result
        )

    inner = ir.SymbolTable(module.operation)["main"]
    if len(inner.type.inputs) != len(platform) + len(specs):
        raise UnimplementedError(
            "The model's StableHLO program has side effects, or is from a JAX older than 0.4.7"
        )
    ir.SymbolTable.set_symbol_name(inner, "main#inner")
    inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
    with ir.Location.unknown(), ir.InsertionPoint(module.body):
        types = [ir.RankedTensorType.get(shape, dtype_to_ir_type(dtype)) for dtype, shape in specs]

        def main(*args: Any) -> list[Any]:
            given = [*(ir_constant(np.int32(index)) for index in platform), *args]
            converted = list(map(stablehlo.convert, inner.type.inputs, given))
            return list(map(widened, func.CallOp(inner, converted).results))

        func.FuncOp.from_py_func(*types)(main)
