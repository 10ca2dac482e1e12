"""Calls Python code from a graph. To another process, that code is only a name."""

from __future__ import annotations

import contextvars
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np

from repertory import errors
from repertory.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from repertory.graph import trees
from repertory.graph.op import Op, register
from repertory.graph.running import BuildContext, RunContext
from repertory.graph.tensors import (
    NUMERIC,
    PLAIN,
    STRING,
    Array,
    Shape,
    Variant,
    as_tensor,
    spec_of,
)
from repertory.graph.value import Value
from repertory.kernels.python_values import PythonTree, member_of

current_run: contextvars.ContextVar[RunContext | None] = contextvars.ContextVar("run", default=None)
"""The run whose kernel is being called."""

_allowed_modules: Collection[str] | None = None


def allow_modules(names: Collection[str] | None) -> None:
    """Let peers name only the `@kernel`s of these modules and of those inside them. None: any."""
    global _allowed_modules
    _allowed_modules = None if names is None else tuple(names)


class Declared:
    """The base of what `@kernel` makes."""

    function: Callable[..., Any]


class PythonCallee(Variant):
    """A callable of this process, or the `module:qualname` by which a peer has named one."""

    __slots__ = ("_address", "_function", "_locate")

    def __init__(
        self,
        function: Callable[..., Any] | None,
        locate: Callable[[], str] | None = None,
        address: str = "",
    ) -> None:
        self._function, self._locate, self._address = function, locate, address

    def __repr__(self) -> str:
        return self._address or getattr(self._function, "__qualname__", "kernel")

    def flatten(self) -> str:
        return self._address if self._locate is None else self._locate()

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        return cls(None, address=str(parts))

    def call(self, run: RunContext, call: PythonTree, arrays: Sequence[Array]) -> Any:
        if self._function is None:  # Not sooner, since an import may take any time.
            self._function = _resolve(self._address)
        args, kwargs = call.filled(arrays)
        token = current_run.set(run)
        try:
            return self._function(*args, **kwargs)
        except SystemExit as exit:
            raise errors.UnknownError(f"{self!r} tried to exit the program") from exit
        except ValueError as error:
            if "read-only" in str(error):
                raise InvalidArgumentError(
                    f"{error}. A kernel's arguments are never written to: use a .copy()"
                ) from error
            raise
        finally:
            current_run.reset(token)


def _resolve(address: str) -> Callable[..., Any]:
    module, _, qualname = address.partition(":")
    if _allowed_modules is not None:
        return _resolve_allowed(module, qualname, _allowed_modules)
    try:
        found = member_of(importlib.import_module(module), qualname)
    except ImportError as error:
        raise NotFoundError(
            f"The worker cannot import the kernel {address}: {error}. Install its module where the "
            "worker runs, or put it on the worker's PYTHONPATH"
        ) from error
    if not callable(found):
        raise NotFoundError(f"The worker's {module} has no {qualname}. Is it an older version?")
    return found.function if isinstance(found, Declared) else found


def _resolve_allowed(module: str, qualname: str, allowed: Collection[str]) -> Callable[..., Any]:
    """It imports nothing: the allowed modules, and those that they need, are there already."""
    is_allowed = any(f"{module}.".startswith(f"{name}.") for name in allowed)
    if not is_allowed or module not in sys.modules:
        raise PermissionDeniedError(
            f"This worker may not use {module!r}. Start it with --allow {module}"
        )
    if not isinstance(found := member_of(sys.modules[module], qualname), Declared):
        raise PermissionDeniedError(
            f"This worker has no @rp.kernel {qualname} in {module}. Define it at the top level of "
            "a module that the worker lists with --allow"
        )
    return found.function


def _owned(leaf: Any) -> Any:
    """An array or a number becomes a new tensor, since the kernel may have kept it."""
    if type(leaf) is np.ndarray and leaf.dtype in NUMERIC:
        return leaf.copy()
    if type(leaf) in (bool, int, float, complex) or isinstance(leaf, np.generic):
        array = np.array(leaf)
    elif type(leaf) in (np.ndarray, np.memmap):
        array = np.array(leaf, order="C")
    else:
        return leaf
    try:
        return as_tensor(array)
    except InvalidArgumentError:  # Dates, objects and huge integers are no tensors.
        return array if isinstance(leaf, np.ndarray) else leaf


class _CallsPython(Op):
    callee: Any
    contextual = blocking = True
    portable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if type(self.callee) is not PythonCallee:
            raise InvalidArgumentError("Only @rp.kernel can make a call to Python")


@register("_RunKernel", "call: variant, args: *Tin -> result: variant")
class RunKernel(_CallsPython):
    """A kernel as a whole function, which may return anything."""

    stateful = True

    def prepare(self, context: BuildContext) -> Callable[..., PythonTree]:
        def run_kernel(run: RunContext, call: PythonTree, arrays: list[Array]) -> PythonTree:
            returned = self.callee.call(run, call, arrays)
            if type(returned) is np.ndarray:
                return PythonTree(None, [_owned(returned)])
            if inspect.iscoroutine(returned):
                returned.close()
                raise InvalidArgumentError("A kernel runs on a thread, so it cannot be async")
            leaves, structure = trees.flatten(returned)
            return PythonTree(structure, [_owned(leaf) for leaf in leaves])

        return run_kernel


@register("_PureKernel", "args: *Tin -> output: *Tout")
class PureKernel(_CallsPython):
    """A kernel among other nodes. `call` holds its other arguments, and `form` its results'."""

    call: Any
    form: Any
    shapes: tuple[Shape, ...]
    infers_partially = True

    def infer(self, arrays: list[Value]) -> tuple[Shape, ...]:
        return self.shapes

    def prepare(self, context: BuildContext) -> Callable[..., list[Array]]:
        return lambda run, arrays: self._checked(self.callee.call(run, self.call, arrays))

    def gradient(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> tuple[list[Any]]:
        raise NotFoundError(
            f"The kernel {self.callee!r} has no gradient. Give it one with @rp.kernel(grad=...)"
        )

    def _checked(self, returned: Any) -> list[Array]:
        model = self.form.opened()[0]
        leaves, structure = trees.flatten(trees.reorder_like(returned, model))
        leaves = [leaf for leaf in leaves if leaf is not None]
        if not trees.is_alike(structure, model) or len(leaves) != len(self.shapes):
            raise InvalidArgumentError(
                f"{self.callee!r} returned {returned!r:.200}, which is not the structure that "
                "its outputs= declares"
            )
        results = []
        for leaf, dtype, shape in zip(leaves, self.output_dtypes, self.shapes, strict=True):
            array = np.array(as_tensor(leaf, dtype if dtype in PLAIN - {STRING} else None))
            declared = spec_of(array)._replace(dtype=dtype, shape=shape)
            if array.dtype != dtype or not declared.admits(array.shape):
                raise InvalidArgumentError(
                    f"{self.callee!r} returned {spec_of(array)}, but its outputs= declares "
                    f"{declared}. Change the one or the other"
                )
            results.append(array)
        return results


@register("_Kernel", "args: *Tin -> output: *Tout")
class StatefulKernel(PureKernel):
    stateful = True


class _Differentiable(PureKernel):
    """The `rule` is only here, where the graph was traced."""

    rule: Any

    def gradient(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> tuple[list[Any]]:
        return (self.rule.apply(dys, ys, xs),)


@register("_SmoothPureKernel", "args: *Tin -> output: *Tout")
class SmoothPureKernel(_Differentiable):
    pass


@register("_SmoothKernel", "args: *Tin -> output: *Tout")
class SmoothKernel(_Differentiable):
    stateful = True


class GradientRule(Variant):
    """A kernel's `grad`. It does not travel, since gradients are taken while tracing."""

    __slots__ = ("_apply",)

    def __init__(self, apply: Callable[..., list[Any]] | None) -> None:
        self._apply = apply

    def __repr__(self) -> str:
        return "grad"

    # It follows from the callee and the call, which are attrs of the same node.
    def __eq__(self, other: object) -> bool:
        return type(other) is GradientRule

    def __hash__(self) -> int:
        return 0

    def apply(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> list[Any]:
        if self._apply is None:
            raise errors.UnimplementedError("A kernel's grad stays in the process that traced it")
        return self._apply(dys, ys, xs)

    def flatten(self) -> None:
        return None

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        return cls(None)
