"""What every executor does around a kernel: constructing it, and reporting its errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from repertory import errors
from repertory.graph.graph import Graph, Node
from repertory.graph.running import BuildContext
from repertory.graph.tensors import STRING


def node_error(exception: Exception, node: Node, graph: Graph) -> errors.Error:
    return errors.from_exception(exception).within(node.describe(graph.name))


def prepare_kernel(node: Node, graph: Graph, context: BuildContext) -> Callable[..., Any]:
    op = node.op
    try:
        kernel = op.prepare(context._replace(path=context.path + node.name))
    except Exception as exception:
        raise node_error(exception, node, graph) from exception.__cause__
    if STRING not in op.output_dtypes or op.resumable:
        return kernel

    def keep_strings_in_arrays(*inputs: Any) -> Any:
        """NumPy gives a bare `bytes` where it would give a scalar of any other dtype."""
        results = op.flatten(kernel(*inputs))
        return op.unflatten([np.array(r, STRING) if type(r) is bytes else r for r in results])

    return keep_strings_in_arrays
