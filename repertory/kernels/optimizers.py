"""TensorFlow's training steps, on whole variables or on some of their rows.

Each is a pure `step` from the old values to the new ones. Its parameters have the inputs' names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.running import RunContext
from repertory.graph.tensors import INDEX, INEXACT, RESOURCE, Array
from repertory.kernels.layout import read_scalar
from repertory.kernels.ragged import positions_in_rows
from repertory.kernels.variable_parts import check_rows
from repertory.kernels.variables import VariableOp
from repertory.mailbox.breathing import breathe


class Optimizer(VariableOp):
    writes_variables = True
    step: ClassVar[Callable[..., Sequence[Array]]]

    def apply(self, run: RunContext, *inputs: Any) -> tuple[()]:
        names = [arg.name for arg in self.definition.signature.inputs]
        given = dict(zip(names, inputs, strict=True))
        handles = {name: value for name, value in given.items() if value.dtype == RESOURCE}
        state = {name: self.read(run, given.pop(name)) for name in handles}
        grad, indices = (
            given.pop("delta" if "delta" in given else "grad"),
            given.pop("indices", None),
        )
        for name, setting in given.items():
            read_scalar(setting, name)
        shapes = [value.shape for value in state.values()] + [grad.shape] * (indices is None)
        if len(set(shapes)) != 1:
            raise InvalidArgumentError(f"A variable, its slots and its gradient differ: {shapes}")
        if indices is None:
            results = self.step(grad=grad, **state, **given)
        else:
            results = self.step_rows(state, given, grad, indices)
        for handle, result in zip(handles.values(), results, strict=True):
            self.store(run, handle, result)
        return ()

    def step_rows(
        self, state: dict[str, Array], settings: dict[str, Array], grad: Array, indices: Array
    ) -> list[Array]:
        """A row that is named twice takes two steps."""
        if indices.ndim != 1:
            raise InvalidArgumentError(f"indices must be a vector, not {list(indices.shape)}")
        check_rows(state["var"].shape, indices, grad)
        state = {name: np.array(value) for name, value in state.items()}
        turns = positions_in_rows(np.unique(indices, return_counts=True)[1])[1]
        order = indices.argsort(stable=True)[turns.argsort(stable=True)]
        for places in np.split(order, np.bincount(turns).cumsum()[:-1]):
            breathe()
            rows = indices[places]
            old = {name: value[rows] for name, value in state.items()}
            new = self.step(grad=grad[places], **old, **settings)
            for value, changed in zip(state.values(), new, strict=True):
                value[rows] = changed
        return list(state.values())


Kind = TypeVar("Kind", bound=type[Optimizer])


def optimizer(name: str, variables: str, inputs: str, sparse: str = "") -> Callable[[Kind], Kind]:
    """Register ResourceApply`name`; and ResourceSparseApply`name`, given its `sparse` inputs."""

    def signature(others: str) -> str:
        handles = [f"{variable}: resource" for variable in variables.split()]
        tensors = [f"{n}: {'Tindices' if n == 'indices' else 'T'}" for n in others.split()]
        return f"{', '.join(handles + tensors)} ->"

    def decorate(kind: Kind) -> Kind:
        if sparse:
            register(f"ResourceSparseApply{name}", signature(sparse), T=INEXACT, Tindices=INDEX)(
                kind
            )
        return register(f"ResourceApply{name}", signature(inputs), T=INEXACT)(kind)

    return decorate


@optimizer("GradientDescent", "var", "alpha delta")
class GradientDescent(Optimizer):
    def step(self, var: Array, grad: Array, alpha: Array) -> Sequence[Array]:
        return (var - alpha * grad,)


def _shrink(var: Array, lr: Array, l1: Array, l2: Array) -> Array:
    return np.sign(var) * np.maximum(np.abs(var) - lr * l1, 0) / (1 + lr * l2)


@optimizer("ProximalGradientDescent", "var", "alpha l1 l2 delta", "alpha l1 l2 grad indices")
class ProximalGradientDescent(Optimizer):
    def step(self, var: Array, grad: Array, alpha: Array, **penalties: Array) -> Sequence[Array]:
        return (_shrink(var - alpha * grad, alpha, **penalties),)


@optimizer("Momentum", "var accum", "lr grad momentum", "lr grad indices momentum")
class Momentum(Optimizer):
    use_nesterov: bool = False

    def step(self, var: Array, accum: Array, grad: Array, lr: Array, momentum: Array) -> Any:
        accum = accum * momentum + grad
        return var - lr * (grad + accum * momentum if self.use_nesterov else accum), accum


@optimizer("KerasMomentum", "var accum", "lr grad momentum", "lr grad indices momentum")
class KerasMomentum(Optimizer):
    use_nesterov: bool = False

    def step(self, var: Array, accum: Array, grad: Array, lr: Array, momentum: Array) -> Any:
        accum = accum * momentum - lr * grad
        return var + (accum * momentum - lr * grad if self.use_nesterov else accum), accum


@optimizer("Adagrad", "var accum", "lr grad", "lr grad indices")
@optimizer("AdagradV2", "var accum", "lr epsilon grad", "lr epsilon grad indices")
class Adagrad(Optimizer):
    update_slots: bool = True

    def step(self, var: Array, accum: Array, grad: Array, lr: Array, epsilon: Array = 0) -> Any:
        if self.update_slots:
            accum = accum + grad * grad
        return var - lr * grad / (np.sqrt(accum) + epsilon), accum


@optimizer("ProximalAdagrad", "var accum", "lr l1 l2 grad", "lr l1 l2 grad indices")
class ProximalAdagrad(Optimizer):
    def step(self, var: Array, accum: Array, grad: Array, lr: Array, **penalties: Array) -> Any:
        accum = accum + grad * grad
        rate = lr / np.sqrt(accum)
        return _shrink(var - rate * grad, rate, **penalties), accum


def _decay(average: Array, sample: Array, rate: Array) -> Array:
    return average + (sample - average) * (1 - rate)


@optimizer(
    "Adadelta", "var accum accum_update", "lr rho epsilon grad", "lr rho epsilon grad indices"
)
class Adadelta(Optimizer):
    def step(
        self, var: Array, accum: Array, accum_update: Array, grad: Array, **given: Array
    ) -> Any:
        rho, epsilon = given["rho"], given["epsilon"]
        accum = _decay(accum, grad * grad, rho)
        update = np.sqrt(accum_update + epsilon) / np.sqrt(accum + epsilon) * grad
        return var - given["lr"] * update, accum, _decay(accum_update, update * update, rho)


_RMS = "lr rho momentum epsilon grad"


@optimizer("RMSProp", "var ms mom", _RMS, f"{_RMS} indices")
@optimizer("CenteredRMSProp", "var mg ms mom", _RMS, f"{_RMS} indices")
class RMSProp(Optimizer):
    def step(self, var: Array, ms: Array, mom: Array, grad: Array, **given: Array) -> Any:
        variance = ms = _decay(ms, grad * grad, given["rho"])
        means = [_decay(given["mg"], grad, given["rho"])] if "mg" in given else []
        if means:
            variance = ms - means[0] * means[0]
        mom = mom * given["momentum"] + given["lr"] * grad / np.sqrt(variance + given["epsilon"])
        return var - mom, *means, ms, mom


_ADAM = "lr beta1 beta2 epsilon grad"


@optimizer("AdamWithAmsgrad", "var m v vhat", f"beta1_power beta2_power {_ADAM}")
class Amsgrad(Optimizer):
    def step(self, var: Array, m: Array, v: Array, grad: Array, **given: Array) -> Any:
        rate = given["lr"] * np.sqrt(1 - given["beta2_power"]) / (1 - given["beta1_power"])
        direction = m = _decay(m, grad, given["beta1"])
        if self.attrs.get("use_nesterov"):
            direction = _decay(m, grad, given["beta1"])
        v = _decay(v, grad * grad, given["beta2"])
        squares = [v, np.maximum(given["vhat"], v)] if "vhat" in given else [v]
        return var - rate * direction / (np.sqrt(squares[-1]) + given["epsilon"]), m, *squares


@optimizer("Adam", "var m v", f"beta1_power beta2_power {_ADAM}")
class Adam(Amsgrad):
    use_nesterov: bool = False


@optimizer("AdaMax", "var m v", f"beta1_power {_ADAM}")
class AdaMax(Optimizer):
    def step(self, var: Array, m: Array, v: Array, grad: Array, **given: Array) -> Any:
        m, v = _decay(m, grad, given["beta1"]), np.maximum(given["beta2"] * v, np.abs(grad))
        rate = given["lr"] / (1 - given["beta1_power"])
        return var - rate * (m / (v + given["epsilon"])), m, v


@optimizer("Ftrl", "var accum linear", "grad lr l1 l2 lr_power", "grad indices lr l1 l2 lr_power")
@optimizer(
    "FtrlV2",
    "var accum linear",
    "grad lr l1 l2 l2_shrinkage lr_power",
    "grad indices lr l1 l2 l2_shrinkage lr_power",
)
class Ftrl(Optimizer):
    multiply_linear_by_lr: bool = False

    def step(self, var: Array, accum: Array, linear: Array, grad: Array, **given: Array) -> Any:
        lr, power = given["lr"], -given["lr_power"]
        scale, divisor = (lr, 1) if self.multiply_linear_by_lr else (1, lr)
        shrunk = grad + 2 * given.get("l2_shrinkage", 0) * var
        before, accum = accum**power, accum + grad * grad
        after = accum**power
        linear = linear + shrunk * scale - (after - before) / divisor * var
        l1, quadratic = given["l1"] * scale, after / divisor + 2 * given["l2"] * scale
        var = np.where(np.abs(linear) > l1, (l1 * np.sign(linear) - linear) / quadratic, 0)
        return var, accum, linear
