"""Carries out the moves that coalescing left: by copying, or in a loop by exchanging memory.

A loop that cannot update its state in place, such as a stencil, so takes turns with two buffers.
"""

from __future__ import annotations

from typing import Any

from repertory.executors.native.nests import Nest
from repertory.executors.native.plan import Plan
from repertory.executors.native.steps import Branch, Compound, Exchange, Loop, Move, Statement
from repertory.executors.native.views import Buffer, View
from repertory.graph.tensors import INT32

_WORTH_EXCHANGING = 2**11  # Bytes.


def carry_out_moves(plan: Plan, block: list[Any]) -> set[Buffer]:
    """Give the homes that are exchanged. Each can be in one loop only, so inner ones come first."""
    exchanged: set[Buffer] = set()
    items, block[:] = list(block), []
    for item in items:
        if isinstance(item, Move):
            block.append(_copy_for(plan, item))
        elif isinstance(item, Compound):
            block += _compound(plan, item, exchanged)
        else:
            block.append(item)
    return exchanged


def _compound(plan: Plan, compound: Compound, exchanged: set[Buffer]) -> list[Any]:
    body = compound.blocks[-1]
    moves = _take_last_moves(body) if isinstance(compound, Loop) else []
    inner = set().union(*[carry_out_moves(plan, block) for block in compound.blocks])
    exchanged |= inner
    taken = inner | {buffer.home for buffer in (compound.test, *compound.results)}
    written = {buffer.home for item in body for buffer in item.writes()}
    chosen = []
    for number, move in enumerate(moves):
        source, target = move.source.home, move.target.home
        later = {buffer.home for other in moves[number + 1 :] for buffer in other.buffers()}
        is_free = source in written - taken and target not in inner | later
        if is_free and source.nbytes >= _WORTH_EXCHANGING:
            chosen.append(move)
            taken.add(source)
        else:
            body.append(_copy_for(plan, move))
    if not chosen or not isinstance(compound, Loop):
        return [compound]
    pairs = {move.source.home: move.target.home for move in chosen}
    flag = plan.new(INT32, ())
    compound.exchange = Exchange(flag.buffer, pairs | {b: a for a, b in pairs.items()})
    exchanged.update(compound.exchange.partners)
    # After an odd number of trips, the results are in their partners' memory.
    copies = [_copy_for(plan, move) for move in chosen]
    restoring = Branch(flag.buffer, [[], copies], [*pairs.values()])
    return [_copy(plan, plan.constant(0, INT32), flag), compound, restoring]


def _take_last_moves(block: list[Any]) -> list[Move]:
    moves = []
    while block and isinstance(block[-1], Move):
        moves.append(block.pop())
    return moves[::-1]


def _copy_for(plan: Plan, move: Move) -> Nest:
    return _copy(plan, *(access.view for access in move.accesses))


def _copy(plan: Plan, source: View, target: View) -> Nest:
    return Nest([Statement("Cast", [source], target)], {target.buffer}, plan.target)
