"""From the tensors that each signature names, to signatures that can be called."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from repertory import errors
from repertory.formats.tf.body import Body
from repertory.formats.tf.converting import Converted, Converter
from repertory.formats.tf.decoding import Unsupported
from repertory.formats.tf.folder import reporting_os_errors
from repertory.formats.tf.functions import Functions
from repertory.formats.tf.resources import Resource, Resources
from repertory.formats.tf.signature import ModelSignature
from repertory.graph.graph import Edge
from repertory.graph.tensors import Array, TensorSpec
from repertory.mailbox.breathing import breathing_here

Tensors = Mapping[str, tuple[Edge, TensorSpec]]


class Request(NamedTuple):
    """A signature as a file gives it. `lacks` has the dtypes of it that we cannot represent."""

    inputs: Tensors
    outputs: Tensors
    defaults: Mapping[str, Array] = {}
    lacks: frozenset[str] = frozenset()
    targets: Sequence[str] = ()


@contextlib.contextmanager
def loading(path: Path) -> Iterator[None]:
    """A graph that parses can still be wrong in any way: an attr absent, an input too few."""
    try:
        with reporting_os_errors(path), breathing_here():
            yield
    except Unsupported as what:
        raise errors.UnimplementedError(f"{path} uses {what}, which is not supported") from None
    except RecursionError:
        raise errors.ResourceExhaustedError(f"{path} nests its functions too deeply") from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        DecodeError,
    ) as error:
        raise errors.InvalidArgumentError(
            f"{path} holds a malformed graph ({type(error).__name__}: {error}). Export it again"
        ) from error


def assemble(
    functions: Functions, resources: Resources, requests: Mapping[str, Request]
) -> dict[str, ModelSignature]:
    """A signature that cannot run says why when it is called, and does not affect the others."""
    signatures, bodies = {}, {}
    for name, request in requests.items():
        inputs = {key: spec for key, (_, spec) in request.inputs.items()}
        outputs = {key: spec for key, (_, spec) in request.outputs.items()}
        signature = signatures[name] = ModelSignature(name, inputs, outputs, request.defaults)
        try:
            edges = [edge for edge, _ in request.outputs.values()]
            body = functions.cut(name, list(request.inputs.values()), edges, request.targets)
            if lacks := functions.unsupported(body.nodes.values()) | request.lacks:
                signature.lack(lacks)
            else:
                _check_is_fed(body)
                bodies[name] = body
        except (errors.InvalidArgumentError, errors.NotFoundError) as error:
            signature.fail(error)
    mutable: set[Resource] = set()
    while True:  # Twice at most: the first round finds which resources are written.
        converter = Converter(functions, resources, mutable)
        converted = {name: converter.entry(body) for name, body in bodies.items()}
        if converter.needs_handles <= mutable:
            break
        mutable = converter.needs_handles | mutable
    for name, function in converted.items():
        _complete(signatures[name], function, converter, mutable)
    return signatures


def _check_is_fed(body: Body) -> None:
    placeholders = [node.name for node in body.nodes.values() if node.op == "Placeholder"]
    if unfed := [name for name in placeholders if "#" not in name]:
        raise errors.InvalidArgumentError(
            f"The outputs need the placeholders {', '.join(map(repr, unfed))}, which are not "
            "among the inputs"
        )


def _complete(
    signature: ModelSignature, function: Converted, converter: Converter, mutable: set[Resource]
) -> None:
    if lacks := {op for resource in function.resources for op in resource.lacks}:
        signature.lack(lacks)
    else:
        written = function.resources & mutable
        cells = [resource.cell for resource in written if resource.is_initialized]
        signature.complete(converter.library, function.ref, cells)
