"""What to tell the user when code needs the values of a traced array."""

from __future__ import annotations

import traceback
from types import FrameType

from repertory.tracer.text_flow import is_only_shown
from repertory.tracer.user_code import is_library, package_of

USE_CONTROL_FLOW = (
    "Python cannot branch on a traced array, whose values are known only when it runs. "
    "Use rp.cond, rp.while_loop or np.where; np.sort for sorted; & and | for `and` and `or`"
)
USE_ARRAYS = (
    "a traced array cannot become a Python number, since its values are known only when it runs. "
    "Keep it an array (use x.astype(float) and np.exp), fill an "
    "array made by np.zeros(shape, like=x), use rp.cond or np.where for decisions, or move this "
    "code into an @rp.kernel"
)
USE_AN_INDEX_ARRAY = (
    "a traced integer cannot be a shape, a Python range or an index into a list or a plain array. "
    "Use np.take(table, i, axis=0), np.where or rp.while_loop, pass a Python int, or move this "
    "code into an @rp.kernel"
)
USE_PRINT = (
    "text made from a traced array would not have its values, which are known only when it runs. "
    "Pass the text straight to print or a logger, return the array and format it outside, or move "
    "this code into an @rp.kernel"
)
USE_A_FIXED_SIZE = (
    "the size of this array depends on values, as that of x[mask] does. Python cannot loop over "
    "it, and some functions need it. Loop over a fixed range, keep the shape fixed with np.where, "
    "or move this code into an @rp.kernel"
)
_USE_LIKE = (
    "a traced array cannot become a plain one, since its values are known only when it runs. "
    "Add like=x to np.array, np.asarray or np.zeros; use np.stack for a list, np.dot(w, x) for "
    "w.dot(x), np.take(table, i, axis=0) for table[i] and np.where for table[mask]; or move code "
    "that needs real arrays into an @rp.kernel"
)
_RANDOM = frozenset({"random", "choice", "permutation", "normal", "uniform", "poisson", "binomial"})


def for_a_number(frame: FrameType) -> str:
    if is_only_shown(frame):
        return (
            "a traced array has no value for %f or %d to show. Use %s or an f-string, which show "
            "a placeholder, or print in an @rp.kernel to see the value on each run"
        )
    return USE_ARRAYS


def for_a_plain_array(frame: FrameType) -> str:
    """`frame` asks for it. If that is inside a library, name the one that the user called."""
    called = ""
    for outer, _ in traceback.walk_stack(frame):
        if not is_library(outer.f_globals):
            break
        package = package_of(outer.f_globals)
        if package != "repertory":
            called = package
    if called:
        return (
            f"this function of {called} needs a real array, and a traced one has values only when "
            "it runs. Write it with array operations, or call it from an @rp.kernel(outputs=...)"
        )
    if not _RANDOM.isdisjoint(frame.f_code.co_names):
        return f"{_USE_LIKE}. To draw from or around a traced array, use rp.random"
    return _USE_LIKE
