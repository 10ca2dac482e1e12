"""`@rp.kernel`: Python code that is called, not traced."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.graph.builder import Builder
from repertory.graph.instantiate import add_graph
from repertory.graph.tensors import BOOL, NUMERIC, VARIANT, DType, TensorSpec
from repertory.kernels.python_call import Declared, PythonCallee, current_run
from repertory.kernels.python_values import PythonTree, Slot, member_of, positional
from repertory.tracer.function import keywords_of, name_of
from repertory.tracer.function_object import Bound, ConcreteFunction, FunctionObject
from repertory.tracer.methods import bound_to
from repertory.tracer.recording import graph_name
from repertory.tracer.trace import current_trace
from repertory.tracer.traced_kernel import add_kernel_call
from repertory.tracer.widening import original

_NUMBERS = NUMERIC | {BOOL}
_MAX_SIGNATURES = 64
_COMMON_LEAVES = frozenset([np.ndarray, bool, int, float, str, bytes, type(None)])


class Kernel(FunctionObject, Declared):
    """A Python callable that a runtime can run, and a traced function can call."""

    def __init__(
        self,
        function: Callable[..., Any],
        outputs: Any,
        grad: Callable[..., Any] | None,
        pure: bool,
        home: str,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = name_of(function)
        self.parameters = keywords_of(function)
        self.outputs, self.grad, self.pure = outputs, grad, pure
        self.traced_parts = (outputs, grad)
        self.callee = PythonCallee(function, functools.partial(_address, function, home))
        self._home = home
        self._concretes: dict[tuple[DType, ...], ConcreteFunction] = {}

    def __repr__(self) -> str:
        return f"<repertory kernel {self.name}>"

    def __reduce__(self) -> str:
        """Like a plain function, it is pickled by name."""
        return getattr(self, "__qualname__", self.name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is None:
            return self.function(*args, **kwargs)
        return add_kernel_call(self, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else bound_to(original(instance), self, self._of_method)

    def _of_method(self, instance: Any) -> Kernel:
        def bind(part: Any) -> Any:
            return types.MethodType(part, instance) if inspect.isfunction(part) else part

        method = types.MethodType(self.function, instance)
        return Kernel(method, bind(self.outputs), bind(self.grad), self.pure, self._home)

    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        if not kwargs and _COMMON_LEAVES.issuperset(map(type, args)):
            leaves, structure = list(args), positional(len(args))
        else:
            leaves, structure = trees.flatten((args, kwargs))
        arrays = []
        for position, leaf in enumerate(leaves):
            if type(leaf) is np.ndarray and leaf.dtype in _NUMBERS:
                arrays.append(leaf)
                leaves[position] = Slot.ARRAY
            elif isinstance(leaf, np.ndarray):  # No tensor, but it must not be written to either.
                leaves[position] = leaf.copy()
        dtypes = tuple([array.dtype for array in arrays])
        if (concrete := self._concretes.get(dtypes)) is None:
            if len(self._concretes) >= _MAX_SIGNATURES:
                self._concretes = {}
            concrete = self._concretes[dtypes] = self._concrete(dtypes)
        return concrete, (PythonTree(structure, leaves), *arrays)

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        return self.lookup(args, kwargs)

    def _concrete(self, dtypes: Sequence[DType]) -> ConcreteFunction:
        builder, name = Builder(), graph_name(self.name)
        call = builder.argument("call", TensorSpec(VARIANT, ()))
        arrays = [builder.argument("array", TensorSpec(dtype)) for dtype in dtypes]
        result = builder.add("_RunKernel", call, arrays, callee=self.callee, name=name)
        ref = add_graph(builder.library, builder.finish(f"kernel_{name}", [result]))
        return ConcreteFunction(builder.library, ref, lambda results: results[0].filled())


def _address(function: Callable[..., Any], home: str) -> str:
    """Where a worker finds it: by its own name, or else by a name in the module that wrapped it."""
    name = getattr(function, "__qualname__", None) or name_of(function)
    owners = ["numpy", "scipy.special"] if type(function) is np.ufunc else []
    own = [(module, name) for module in [getattr(function, "__module__", None), *owners]]
    names = list(getattr(sys.modules.get(home), "__dict__", ()))
    plain = ""
    for module, qualname in [*own, *((home, other) for other in names)]:
        found = None if module == "__main__" else member_of(sys.modules.get(module or ""), qualname)
        if isinstance(found, Kernel) and found.function is function:
            return f"{module}:{qualname}"
        if found is function and (module, qualname) in own:
            plain = f"{module}:{qualname}"
    if not plain:
        raise NotImplementedError(
            f"A worker cannot import the kernel {name_of(function)}, and nothing is pickled. "
            "Define it at the top level of a module other than __main__, not in a function and not "
            "as a method, or run it on a local device"
        )
    return plain


@overload
def kernel(
    function: Callable[..., Any],
    /,
    *,
    outputs: Any = None,
    grad: Callable[..., Any] | None = None,
    pure: bool = False,
) -> Kernel: ...


@overload
def kernel(
    *, outputs: Any = None, grad: Callable[..., Any] | None = None, pure: bool = False
) -> Callable[[Callable[..., Any]], Kernel]: ...


def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    outputs: Any = None,
    grad: Callable[..., Any] | None = None,
    pure: bool = False,
) -> Any:
    """Make any Python callable something that `runtime.run` and traced functions can call.

    It runs on the device's thread each time, and gets read-only arrays.

    `outputs` is needed only inside a traced function. It describes the result with an example
    array or a `(shape, dtype)` pair, alone or in tuples, lists and dicts, or is a function of the
    kernel's arguments that gives such a description. `grad(dy, y, *args)` is NumPy code that gives
    a gradient, or None, for each positional argument. A `pure` kernel has no effects, so its call
    may be dropped, shared or reordered.
    """
    home = str(sys._getframe(1).f_globals.get("__name__"))
    if grad is not None and not callable(grad):
        raise InvalidArgumentError(f"grad must be a function of (dy, y, *args), not {grad!r:.80}")

    def decorate(function: Callable[..., Any]) -> Kernel:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InvalidArgumentError(
                f"rp.kernel takes a plain callable, and its options by keyword: {function!r:.80}"
            )
        return Kernel(function, outputs, grad, pure, home)

    return decorate if function is None else decorate(function)


def check_cancelled() -> None:
    """Raise `rp.errors.CancelledError` if the call that runs this kernel has been cancelled.

    Outside a kernel it does nothing.
    """
    if (run := current_run.get()) is not None:
        run.check_cancelled()
