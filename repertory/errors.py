"""One exception class for each of TensorFlow's status codes."""

from __future__ import annotations

import enum
from typing import ClassVar, Self

_MAX_PLACES = 12  # Deep recursion would otherwise list every frame.


class Code(enum.IntEnum):
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Error(Exception):
    """The base of every error that repertory reports. `code` says which kind it is."""

    code: ClassVar[Code] = Code.UNKNOWN

    @property
    def message(self) -> str:
        return str(self)

    def reworded(self, message: str) -> Self:
        """Return a copy with no cause or traceback. A subclass's `__init__` may take anything."""
        error = type(self).__new__(type(self))
        error.args = (message,)
        vars(error).update(vars(self))
        return error

    def within(self, place: str) -> Self:
        """Return the same kind of error, with a line that says where it happened."""
        if str(self).count("\n  in ") >= _MAX_PLACES:
            return self
        error = self.reworded(f"{self}\n  in {place}")
        error.__cause__ = self.__cause__
        return error.with_traceback(self.__traceback__)


class CancelledError(Error):
    code = Code.CANCELLED


class UnknownError(Error):
    code = Code.UNKNOWN


class InvalidArgumentError(Error):
    code = Code.INVALID_ARGUMENT


class DeadlineExceededError(Error):
    code = Code.DEADLINE_EXCEEDED


class NotFoundError(Error):
    code = Code.NOT_FOUND


class AlreadyExistsError(Error):
    code = Code.ALREADY_EXISTS


class PermissionDeniedError(Error):
    code = Code.PERMISSION_DENIED


class ResourceExhaustedError(Error):
    code = Code.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error):
    code = Code.FAILED_PRECONDITION


class AbortedError(Error):
    code = Code.ABORTED


class OutOfRangeError(Error):
    code = Code.OUT_OF_RANGE


class UnimplementedError(Error):
    code = Code.UNIMPLEMENTED


class InternalError(Error):
    code = Code.INTERNAL


class UnavailableError(Error):
    code = Code.UNAVAILABLE


class DataLossError(Error):
    code = Code.DATA_LOSS


class UnauthenticatedError(Error):
    code = Code.UNAUTHENTICATED


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def from_code(code: int, message: str) -> Error:
    return _BY_CODE[Code(code)](message)


def from_exception(exception: BaseException) -> Error:
    """Classify whatever a kernel raised. The original stays attached as the cause."""
    if isinstance(exception, Error):
        return exception
    kind: type[Error] = UnknownError
    if isinstance(exception, MemoryError):
        kind = ResourceExhaustedError
    elif isinstance(exception, NotImplementedError):
        kind = UnimplementedError
    elif isinstance(exception, ValueError | TypeError | IndexError | ArithmeticError):
        kind = InvalidArgumentError
    error = kind(f"{type(exception).__name__}: {exception}")
    error.__cause__ = exception
    return error


def twin_of(exception: BaseException) -> BaseException:
    """For one of several callers to raise, or their tracebacks would pile up in one error."""
    if not isinstance(exception, Error):
        return exception
    twin = exception.reworded(str(exception))
    twin.__cause__ = exception.__cause__
    return twin
