"""What the router and its endpoints say to each other. Each `reply` is settled exactly once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from repertory.graph.attrs import FunctionRef
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import DType, Tensor
from repertory.graph.variables import Cell
from repertory.mailbox.call import Call

if TYPE_CHECKING:
    from repertory.actors.handles import Handle, InstantiateOptions
    from repertory.actors.invocation import Invocation


# To the router. A device passes these on, so a handle works from any device.


class Instantiate(NamedTuple):
    function: FunctionRef
    options: InstantiateOptions
    reply: Call[Handle]
    source: str = ""
    """The device that an empty or partial target is relative to."""


class Run(NamedTuple):
    handle: Handle
    args: Sequence[Tensor]
    reply: Invocation


class Release(NamedTuple):
    handle: Handle
    reply: Call[None] | None = None


# From a running function to the router. `parent` is the `reply` of that function's `RunItem`.


class CallRemote(NamedTuple):
    """The router cancels the callee if `parent` fails."""

    parent: Invocation
    target: str
    function: FunctionRef
    args: Sequence[Tensor]
    reply: Call[Sequence[Tensor]]


class SendTensor(NamedTuple):
    parent: Invocation
    key: str
    tensor: Tensor


class RecvTensor(NamedTuple):
    parent: Invocation
    key: str
    reply: Call[Tensor]


# From the router to an endpoint. `item` is a local handle, which the router counts up from 0.

READ_VARIABLES = -2
"""An item that every device has: from resource handles to their values."""
ASSIGN_VARIABLE = -3
"""Another: it takes a resource handle and a value."""


class CreateItem(NamedTuple):
    """The reply is the dtype of each argument. Nothing else names the item until it has come."""

    item: int
    function: FunctionRef
    library: FunctionLibrary
    executor_type: str
    state_handle: str
    reply: Call[tuple[DType, ...]]


class BuildItem(NamedTuple):
    """Create the kernels now, not at the first run."""

    item: int
    reply: Call[None]


class RunItem(NamedTuple):
    """The endpoint ends `reply` with `offer` or `fail`, and calls its `stop` once work has ceased.

    To learn of cancellation, it uses `reply.when_settled`. `args` are borrowed until then.
    """

    item: int
    args: Sequence[Tensor]
    reply: Invocation


class FreeItem(NamedTuple):
    """It comes only after every run of the item has stopped."""

    item: int


class PlaceVariable(NamedTuple):
    """Hold this variable for as long as `cell` lives, which the endpoint must not prolong.

    An endpoint in another process takes `cell.value` away, and leaves None.
    """

    cell: Cell


def fail(message: Any, error: BaseException) -> None:
    """Answer a message that will not be handled."""
    if (reply := getattr(message, "reply", None)) is not None:
        reply.fail(error)
    if type(message) in (Run, RunItem):
        message.reply.stop()
