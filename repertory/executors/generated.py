"""Runs a graph as straight-line Python, which frees each tensor at its last use.

The source holds only names that we make up. Kernels and constants reach it as globals.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from repertory.executors.buffers import reusable_inputs
from repertory.executors.interpreter import last_uses
from repertory.executors.kernel_calls import node_error, prepare_kernel
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.running import PAUSE, BuildContext, Program, RunContext, Steps
from repertory.graph.tensors import Tensor
from repertory.mailbox.breathing import breathe

NODES_PER_FUNCTION = 100  # `compile` holds the GIL, so it gets a millisecond's work at a time.
# Work is counted in array elements, which take about a nanosecond each.
_WORK_PER_NODE = 1_000
_WORK_BETWEEN_CHECKS = 100_000
_BRIEF_WORK = 2_000_000
_WORTH_FREEING = 1_000
_WORTH_BLOCKS = 2**18


def is_one_kernel(graph: Graph) -> bool:
    """Whether it only calls a `@kernel`, so that it can neither pause nor be compiled."""
    return len(graph.body) == 1 and graph.body[0].kind == "_RunKernel"


def _is_large(spec: Any) -> bool:
    return bool(spec.is_dense and math.prod(spec.shape) >= _WORTH_BLOCKS)


def generate(graph: Graph, context: BuildContext) -> Program:
    if any(_is_large(spec) for node in graph.body for spec in node.specs):
        from repertory.executors.blocks import in_blocks

        graph = in_blocks(graph)
    writer = _Writer(graph, context._replace(compile=generate))
    work = sum(writer.work.values())
    is_brief = work <= _BRIEF_WORK or is_one_kernel(graph)
    direct = writer.function(pausing=False) if is_brief else None
    if direct is None or work > _WORK_BETWEEN_CHECKS:
        return Program(writer.function(pausing=True), direct)

    def steps(run: RunContext, *args: Tensor) -> Steps:
        results: Sequence[Tensor] = direct(run, *args)
        return results
        yield  # This makes it a generator.

    return Program(steps, direct)


class _Writer:
    def __init__(self, graph: Graph, context: BuildContext) -> None:
        self._graph = graph
        self._globals: dict[str, Any] = {"clock": perf_counter, "PAUSE": PAUSE}
        self._names: dict[Edge, str] = {}
        self._kernels: dict[str, str] = {}
        nodes = []
        for number, node in enumerate(graph.body):
            breathe()
            if node.kind == "Const":
                self._names[Edge(node.name)] = f"c{number}"
                self._globals[f"c{number}"] = node.attrs["value"]
            else:
                self._kernels[node.name] = f"k{number}"
                self._globals[f"k{number}"] = prepare_kernel(node, graph, context)
                nodes.append(node)
        self._parts = [
            nodes[start : start + NODES_PER_FUNCTION]
            for start in range(0, max(len(nodes), 1), NODES_PER_FUNCTION)
        ]
        self._shared_count = self._name_tensors()
        self._dead_after = last_uses(graph)
        self._reusable = reusable_inputs(graph)
        self.work = {node.name: self._estimate_work(node) for node in nodes}

    def _name_tensors(self) -> int:
        """A tensor is a local, or a slot of the list `s` if it passes between functions."""
        home = {node.name: index for index, part in enumerate(self._parts) for node in part}
        shared = set(self._graph.outputs) if len(self._parts) > 1 else set()
        for node in (node for part in self._parts for node in part):
            shared.update(e for e in node.inputs if home.get(e.node, -1) != home[node.name])
        count = 0
        for edge in (edge for node in self._graph.nodes for edge in node.outputs):
            if edge in self._names:
                continue
            if len(self._parts) > 1 and edge in shared:
                self._names[edge] = f"s[{count}]"
                count += 1
            else:
                self._names[edge] = f"v{len(self._names)}"
        return count

    def _size(self, edge: Edge) -> float:
        spec: Any = self._graph.spec(edge)
        return math.prod(spec.shape) if spec.is_static and not spec.dtype.hasobject else math.inf

    def _estimate_work(self, node: Node) -> float:
        if node.op.resumable or node.op.blocking:
            return math.inf
        edges = [e for e in (*node.inputs, *node.outputs) if self._graph.spec(e).dtype.kind != "V"]
        return _WORK_PER_NODE + sum(map(self._size, edges))

    def function(self, *, pausing: bool) -> Callable[..., Any]:
        graph, names = self._graph, self._names
        results = f"return ({''.join(f'{names[edge]}, ' for edge in graph.outputs)})"
        arguments = [names[Edge(node.name)] for node in graph.arguments]
        if len(self._parts) == 1:
            lines = [*self._statements(self._parts[0], pausing), (results, None)]
            return self._define(", ".join(["run", *arguments]), lines, pausing)
        lines = [(f"s = [None] * {self._shared_count}", None)]
        lines += [(f"{name} = args[{i}]", None) for i, name in enumerate(arguments)]
        for part in self._parts:
            name = f"part{len(self._globals)}"
            self._globals[name] = self._define("run, s", self._statements(part, pausing), pausing)
            lines.append((f"{'yield from ' * pausing}{name}(run, s)", None))
        return self._define("run, *args", [*lines, (results, None)], pausing)

    def _statements(self, nodes: Sequence[Node], pausing: bool) -> list[tuple[str, Node | None]]:
        lines: list[tuple[str, Node | None]] = []
        unchecked_work = 0.0
        for node in nodes:
            if pausing and unchecked_work > _WORK_BETWEEN_CHECKS:
                lines.append(("if clock() > run.deadline: yield PAUSE", None))
                unchecked_work = 0
            unchecked_work += self.work[node.name]
            lines.append((self._call(node), node))
            for edge in self._dead_after.get(node.name, ()):
                if self._names[edge][0] != "c" and self._size(edge) > _WORTH_FREEING:
                    lines.append((f"{self._names[edge]} = None", None))
        if pausing and len(self._parts) > 1:
            lines.append(("if clock() > run.deadline: yield PAUSE", None))
        return lines

    def _call(self, node: Node) -> str:
        op, names = node.op, self._names
        grouped = op.group([names[edge] for edge in node.inputs])
        operands = [item if isinstance(item, str) else f"[{', '.join(item)}]" for item in grouped]
        if op.contextual or op.resumable:
            operands.insert(0, "run")
        if node.name in self._reusable:
            operands.append(f"out={names[self._reusable[node.name]]}")
        call = f"{'yield from ' * op.resumable}{self._kernels[node.name]}({', '.join(operands)})"
        targets = ", ".join(names[edge] for edge in node.outputs)
        if not targets:
            return call
        return f"{targets}{'' if op.definition.has_bare_output else ','} = {call}"

    def _define(
        self, parameters: str, lines: Sequence[tuple[str, Node | None]], is_generator: bool
    ) -> Callable[..., Any]:
        """The line on which an exception arose tells which node failed, at no cost until then."""
        breathe()
        graph, nodes = self._graph, [node for _, node in lines]

        def blame(exception: Exception) -> Exception:
            assert exception.__traceback__ is not None
            node = nodes[exception.__traceback__.tb_lineno - 3]
            return exception if node is None else node_error(exception, node, graph)

        blame_name = f"blame{len(self._globals)}"
        self._globals[blame_name] = blame
        source = [
            f"def function({parameters}):",
            "    try:",
            *(f"        {line}" for line, _ in lines),
            "    except Exception as exception:",
            # Python unbinds this name on the way out. Any other would make a cycle with the frame.
            f"        exception = {blame_name}(exception)",
            "        raise exception from exception.__cause__",
            *(["    return", "    yield"] if is_generator else []),
        ]
        exec(compile("\n".join(source), "<repertory>", "exec"), self._globals)
        function: Callable[..., Any] = self._globals.pop("function")
        return function
