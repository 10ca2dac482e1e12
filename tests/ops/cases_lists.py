import numpy as np

from tests.ops.array_samples import MOVABLE, filled, i32, i64
from tests.ops.case import Case
from tests.ops.samples import draw

ANY = i32(-1)


def _typed(x):
    return {"element_dtype": x.dtype}


def _stack(ops, items, like):
    return ops.TensorListStack(items, ANY, **_typed(like))


def set_and_get(ops, item, shape, index):
    empty = ops.TensorListReserve(shape, i32(3), **_typed(item))
    items = ops.TensorListSetItem(empty, index, item)
    read = [ops.TensorListGetItem(items, i32(i), ANY, **_typed(item)) for i in (0, 1)]
    facts = ops.TensorListLength(items), ops.TensorListElementShape(items, shape_type=np.int64)
    return _stack(ops, items, item), read, facts


def stack_unset(ops, shape, hint, count, expected=-1):
    items = ops.TensorListReserve(shape, count, element_dtype=np.float32)
    return ops.TensorListStack(items, hint, element_dtype=np.float32, num_elements=expected)


def overwrite(ops, x, item, index, grow=False):
    old = ops.TensorListFromTensor(x, ANY)
    new = ops.TensorListSetItem(old, index, item, resize_if_index_out_of_bounds=grow)
    return _stack(ops, new, x), _stack(ops, old, x)


def push_and_pop(ops, first, second, limit, pops=1):
    items = ops.EmptyTensorList(ANY, limit, **_typed(first))
    items = ops.TensorListPushBack(ops.TensorListPushBack(items, first), second)
    popped = []
    for _ in range(pops):
        items, item = ops.TensorListPopBack(items, ANY, **_typed(first))
        popped.append(item)
    return popped, _stack(ops, ops.TensorListPushBack(items, first), first)


def gather_items(ops, x, indices):
    return ops.TensorListGather(ops.TensorListFromTensor(x, ANY), indices, ANY, **_typed(x))


def scatter_items(ops, x, indices, count):
    return _stack(ops, ops.TensorListScatterV2(x, indices, ANY, count), x)


def scatter_twice(ops, x, indices):
    items = ops.TensorListScatter(x, i32([2, 0]), ANY)
    return _stack(ops, ops.TensorListScatterIntoExistingList(items, x, indices), x)


def resize(ops, x, size):
    smaller = ops.TensorListResize(ops.TensorListFromTensor(x, ANY), size)
    return _stack(ops, ops.TensorListResize(smaller, i32(4)), x)


def split_and_join(ops, x, lengths):
    items = ops.TensorListSplit(x, ANY, lengths)
    last = ops.TensorListGetItem(items, i32(1), ANY, **_typed(x))
    return last, ops.TensorListConcat(items, **_typed(x))


def join_unset(ops, item, shape, leading):
    items = ops.TensorListSetItem(
        ops.TensorListReserve(shape, i32(3), **_typed(item)), i32(1), item
    )
    return ops.TensorListConcatV2(items, shape, leading, **_typed(item))


def add_lists(ops, x, y):
    first, second = ops.TensorListFromTensor(x, ANY), ops.TensorListFromTensor(y, ANY)
    zeros = ops.ZerosLike(first)
    return _stack(ops, ops.AddN([first, zeros, second]), x), _stack(ops, zeros, x)


def append_lists(ops, x, y):
    lists = [ops.TensorListFromTensor(part, ANY) for part in (x, y)]
    return _stack(ops, ops.TensorListConcatLists(*lists, **_typed(x)), x)


def nested_lists(ops, x):
    inner = ops.TensorListFromTensor(x, ANY)
    outer = ops.TensorListPushBack(ops.EmptyTensorList(i32([]), ANY, **_typed(inner)), inner)
    return _stack(ops, ops.TensorListPopBack(outer, ANY, **_typed(inner))[1], x)


def wrong_dtype(ops, x):
    return ops.TensorListStack(ops.TensorListFromTensor(x, ANY), ANY, element_dtype=np.int32)


def optional(ops, x, y):
    some = ops.OptionalFromValue([x, y])
    types = {"output_types": [x.dtype, y.dtype], "output_shapes": [(3, 2), (2,)]}
    values = ops.OptionalGetValue(ops.AddN([some, ops.ZerosLike(some), some]), **types)
    return values, ops.OptionalHasValue(some), ops.OptionalHasValue(ops.OptionalNone())


def missing_optional(ops):
    return ops.OptionalGetValue(ops.OptionalNone(), output_types=[np.float32], output_shapes=[()])


def _indices(*values):
    return map(i32, values)


def cases(rng):
    for dtype in MOVABLE:
        for shape in [(), (2, 3)]:
            item = filled(rng, shape, dtype)
            yield Case(set_and_get, [item, ANY, i32(1)])
            yield Case(overwrite, [filled(rng, (3, *shape), dtype), item, i32(2)])
    x, item = draw(rng, (3, 2)), draw(rng, (2,))
    for shape, index in [([2], 0), ([-1], 2), ([3], 0), ([-1, -1], 0), ([2], 3)]:
        yield Case(set_and_get, [item, *_indices(shape, index)])
    for arguments in [
        ([2], -1, 3),
        ([-1, 2], [3, -1], 2),
        ([-1], -1, 2),
        ([2], [3], 1),
        ([2], -1, 0),
    ]:
        yield Case(stack_unset, list(_indices(*arguments)))
    yield Case(stack_unset, list(_indices([2], -1, -1)))
    yield Case(stack_unset, list(_indices([2], -1, 3)), {"expected": 2})
    yield Case(overwrite, [x, item, i32(40)], {"grow": True})
    yield Case(overwrite, [x, item[:1], i32(0)])
    yield Case(overwrite, [draw(rng, (1100,)), item[0], i32(1050)])
    for limit, pops in [(-1, 1), (2, 2), (1, 1), (-1, 3)]:
        yield Case(push_and_pop, [item, draw(rng, (3, 1)), i32(limit)], {"pops": pops})
    for indices in _indices([2, 0, 2], [3]):
        yield Case(gather_items, [x, indices])
    for indices, count in [
        ([4, 0, 1], -1),
        ([1, 0, 1], 3),
        ([0, 1, 3], 3),
        ([0, -1, 1], -1),
        ([0], 3),
    ]:
        yield Case(scatter_items, [x, *_indices(indices, count)])
    for indices in _indices([1, 2], [3, 1], [0]):
        yield Case(scatter_twice, [x[:2], indices])
    for size in _indices(1, 2, 5, -1):
        yield Case(resize, [x, size])
    for lengths in ([1, 2], [0, 1, 2], [1, 1], [4, -1]):
        yield Case(split_and_join, [x, i64(lengths)])
    for shape, leading in [([3, 2], []), ([-1, 2], [1, 3, 2])]:
        yield Case(join_unset, [x, i32(shape), i64(leading)])
    for shape in [(3, 2), (2, 2), (3, 1)]:
        yield Case(add_lists, [x, draw(rng, shape)])
    yield Case(append_lists, [x, x[:1] + 1], gradient=False)
    yield Case(nested_lists, [x])
    yield Case(wrong_dtype, [x])
    yield Case(optional, [x, item])
    yield Case(missing_optional, [])
