"""A device's function library runtime: it instantiates functions and builds their kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from repertory import errors
from repertory.actors.item import Built, Item, ItemKey, Needs
from repertory.actors.plans import Code
from repertory.executors.registry import find_executor
from repertory.graph.attrs import FunctionRef
from repertory.graph.instantiate import instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.running import BuildContext
from repertory.kernels.variables import VarHandle


class FunctionLibraryRuntime:
    """This work is slow, so the device actor has it all done, in order, on one other thread.

    A *root* is an item that a handle names. A callee that is not inlined is one item for all its
    callers, and lives for as long as some root reaches it.
    """

    def __init__(self, device: str, metadata: Mapping[str, Any], default_executor: str) -> None:
        self._device = device
        self._metadata = metadata
        self._default_executor = default_executor
        self._items: dict[ItemKey, Item] = {}
        self._holders: dict[Item, set[int]] = {}
        self._held: dict[int, list[Item]] = {}  # By local handle; the root comes first.

    def __len__(self) -> int:
        return len(self._holders)

    def create(self, handle: int, key: ItemKey, library: FunctionLibrary) -> Item:
        item = self._items.get(key)
        # An item that is only some handle's root is on its way out: its state must not carry over.
        if item is None or all(self._held[other][0] is item for other in self._holders[item]):
            item = Item(key, library, instantiate(library, key.function))
        self._hold(handle, [item])
        return item

    def build(self, handle: int, root: Item) -> None:
        """Build `root` and all that it calls. A failure leaves no trace."""
        found = {root.key: root}
        reached, built = [root], {}
        for item in reached:
            built[item] = item.built or self._build_one(item, found)
            reached += {c: None for c in built[item].callees.values() if c not in reached}
        for item in reached:
            item.built = built[item]
        if handle in self._held:
            self._hold(handle, reached)
        nodes = [node for entry in built.values() for node in entry.code.graph.walk()]
        root.needs = Needs(
            frozenset(node.op.shared_name for node in nodes if isinstance(node.op, VarHandle)),
            any(node.op.writes_variables for node in nodes),
            any(node.op.blocking for node in nodes) or built[root].executor.blocks,
        )

    def free(self, handle: int) -> None:
        for item in self._held.pop(handle, ()):
            self._holders[item].discard(handle)
            if not self._holders[item]:
                del self._holders[item]
                item.is_freed = True
                if self._items.get(item.key) is item:
                    del self._items[item.key]

    def free_all(self) -> None:
        for handle in list(self._held):
            self.free(handle)

    def _hold(self, handle: int, items: list[Item]) -> None:
        self._held[handle] = items
        for item in items:
            if item not in self._holders:
                self._items[item.key] = item
            self._holders.setdefault(item, set()).add(handle)

    def _build_one(self, item: Item, found: dict[ItemKey, Item]) -> Built:
        library = item.library
        callees: dict[FunctionRef, Item] = {}

        def callee(ref: FunctionRef) -> Item:
            if ref not in callees:
                key = ItemKey(library.token, ref)
                if key not in found:
                    found[key] = self._items.get(key) or Item(
                        key, library, instantiate(library, ref)
                    )
                callees[ref] = found[key]
            return callees[ref]

        try:
            executor = find_executor(item.key.executor_type or self._default_executor)
            graph = link(item.graph, library)
            context = BuildContext(self._device, self._metadata, callee, {})
            program = executor.compile(graph, context)
        except Exception as exception:
            error = errors.from_exception(exception).within(f"function {item.graph.name!r}")
            raise error from error.__cause__
        # Later builds of the same body find the same callees, whatever the library has become.
        context = context._replace(callee=callees.__getitem__)
        return Built(
            executor, context, Code(graph, program, context, trusted=executor.is_ours), callees
        )
