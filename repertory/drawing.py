"""Draws functions with Graphviz."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from repertory.actors.handles import Handle
from repertory.errors import FailedPreconditionError, InvalidArgumentError
from repertory.extend import graph_of
from repertory.graph.attrs import format_attrs
from repertory.graph.function_def import FunctionDef
from repertory.graph.graph import Graph, Node
from repertory.tracer.function_object import FunctionObject

MAX_NODES = 3000  # Graphviz takes minutes over more.
_MAX_LINE = 60
_MAX_TOOLTIP = 400
_MAX_VALUES_SHOWN = 4
_FONT = {"fontname": "Helvetica", "fontsize": "10"}
_FILLS = {"argument": "#dbeafe", "result": "#dcfce7", "op": "#f4f4f5", "stateful": "#fef3c7"}


def draw(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return a `graphviz.Digraph`: a notebook shows it, and its `render` writes a file.

    `function` is a traced function with example arguments, a model's signature, a handle, a
    FunctionDef or a graph. Given example arguments, a signature is drawn with their shapes.
    """
    if isinstance(function, Handle) and function.function is not None:
        function = function.function
    if isinstance(function, FunctionDef):
        canvas = _Canvas(f"{function.name}{function.signature}")
        canvas.add_definition(function)
    elif isinstance(function, Graph | FunctionObject):
        graph = function if isinstance(function, Graph) else _graph_of(function, args, kwargs)
        canvas = _Canvas(function.name)
        names = (list(getattr(function, side, None) or ()) for side in ("inputs", "outputs"))
        canvas.add_graph(canvas.root, graph, *(() if function is graph else names))
    else:
        hint = "; pick one of its .signatures" if hasattr(function, "signatures") else ""
        hint = hint or "; wrap it in rp.function" * callable(function)
        raise InvalidArgumentError(f"Cannot draw a {type(function).__name__}{hint}")
    return canvas.root


def _graph_of(function: FunctionObject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
    try:
        return graph_of(function, *args, **kwargs)
    except Exception as error:
        if not args and not kwargs:
            error.add_note(f"To draw it, give example arguments: draw({function.name}, x)")
        raise


class _Canvas:
    """Nodes get numbers for names, so that what users wrote appears only as escaped text."""

    def __init__(self, title: str) -> None:
        try:
            import graphviz
        except ImportError:
            raise FailedPreconditionError(
                "Drawing needs `pip install 'repertory[draw]'`, and Graphviz's `dot` program"
            ) from None
        self._escape = graphviz.escape
        self._plain = graphviz.nohtml
        self._numbers = itertools.count()
        self.root = graphviz.Digraph(
            graph_attr={**_FONT, "label": self._text([title]), "labelloc": "t", "ranksep": "0.3"},
            node_attr={**_FONT, "shape": "box", "style": "rounded,filled", "color": "#71717a"},
            edge_attr={**_FONT, "color": "#71717a", "arrowsize": "0.6"},
        )
        self.root.attr(compound="true")
        self.root.attr("node", height="0.3")

    def add_definition(self, definition: FunctionDef) -> None:
        dot = self.root
        boxes = {x.name: self._box(dot, "argument", [x.name]) for x in definition.signature.inputs}
        for node in definition.nodes:
            lines = [node.op + format_attrs(node.attrs), node.name, node.device]
            boxes[node.name] = self._box(dot, "op", lines, node.source)

        def connect(source: str, box: str) -> None:
            if (origin := boxes.get(source.lstrip("^").partition(":")[0])) is None:
                origin = self._box(dot, "stateful", [source, "(not defined)"])
            dot.edge(origin, box, style="dashed" if source.startswith("^") else None)

        for node in definition.nodes:
            for source in node.inputs:
                connect(source, boxes[node.name])
        for name, source in definition.ret.items():
            connect(source, self._box(dot, "result", [name]))
        for name, source in definition.control_ret.items():
            connect(f"^{source}", self._box(dot, "result", [name]))

    def add_graph(
        self, dot: Any, graph: Graph, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> str | None:
        """Constants are written inside the nodes that read them. Returns one of its boxes."""
        boxes: dict[str, str] = {}
        for position, node in enumerate(graph.arguments):
            name = inputs[position] if position < len(inputs) else node.name
            boxes[node.name] = self._box(dot, "argument", [name, str(node.specs[0])])
        for node in graph.body:
            if node.kind != "Const":
                boxes[node.name] = self._add_node(dot, graph, node, boxes)
        for position, edge in enumerate(graph.outputs):
            name = outputs[position] if position < len(outputs) else f"result {position}"
            box = self._box(dot, "result", [name, _operand(graph, edge) or str(graph.spec(edge))])
            if edge.node in boxes:
                dot.edge(boxes[edge.node], box)
        return next(iter(boxes.values()), None)

    def _add_node(self, dot: Any, graph: Graph, node: Node, boxes: dict[str, str]) -> str:
        operands = [_operand(graph, edge) for edge in node.inputs]
        head = str(node.attrs.get("function") or node.attrs.get("callee") or node.kind)
        if any(operands):
            head += f"({', '.join(operand or '·' for operand in operands)})"
        lines = [head, ", ".join(map(str, node.specs)), node.device]
        tooltip = " ".join(filter(None, (node.name, node.source)))
        box = self._box(dot, "stateful" if node.stateful else "op", lines, tooltip)
        for edge in node.inputs:
            if edge.node in boxes:
                slot = str(edge.slot) if len(graph.by_name[edge.node].specs) > 1 else None
                dot.edge(boxes[edge.node], box, label=slot)
        for name in node.control_inputs:
            if name in boxes:
                dot.edge(boxes[name], box, style="dashed")
        for role, held in node.attrs.items():
            for inner in held if type(held) is tuple else (held,):
                if isinstance(inner, Graph):
                    name = f"cluster_{next(self._numbers)}"
                    with dot.subgraph(name=name) as cluster:
                        cluster.attr(label=self._text([role]), color="#a1a1aa", style="rounded")
                        first = self.add_graph(cluster, inner)
                    if first is not None:
                        dot.edge(box, first, lhead=name, style="dotted", minlen="2")
        return box

    def _box(self, dot: Any, kind: str, lines: Iterable[str], tooltip: str = "") -> str:
        if (number := next(self._numbers)) >= MAX_NODES:
            raise InvalidArgumentError(
                f"This has more than {MAX_NODES} nodes, too many to lay out. Draw a part of it"
            )
        # Graphviz reads a tooltip's escapes twice, so one has no backslashes at all.
        hint = self._text([tooltip.replace("\\", "/") or kind], _MAX_TOOLTIP)
        dot.node(f"n{number}", self._text(lines), fillcolor=_FILLS[kind], tooltip=hint)
        return f"n{number}"

    def _text(self, lines: Iterable[str], most: int = _MAX_LINE) -> Any:
        shown = []
        for line in filter(None, lines):
            short = line if len(line) <= most else f"{line[: most - 1]}…"
            printable = "".join(letter if letter.isprintable() else "�" for letter in short)
            shown.append(self._escape(printable.replace("&", "&amp;")))
        return self._plain(r"\n".join(shown))


def _operand(graph: Graph, edge: Any) -> str:
    """A constant's values if they are few, or else its shape. Empty for any other tensor."""
    node = graph.by_name[edge.node]
    if node.kind != "Const":
        return ""
    value = node.attrs["value"]
    if value.size > _MAX_VALUES_SHOWN or value.ndim > 1:
        return str(node.specs[0])
    items = [f"{x:.4g}" if type(x) is float else str(x) for x in value.ravel().tolist()]
    return f"[{', '.join(items)}]" if value.ndim else items[0]
