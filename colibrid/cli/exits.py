"""How a command ends: one line for a failure, and a status that tells a supervisor whether to try again."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from colibrid.errors import BudgetError, ColibridError, StorageError

EXIT_STATUS = {"format": os.EX_CONFIG, "unsupported": os.EX_CONFIG, "io": os.EX_TEMPFAIL, "nomem": os.EX_TEMPFAIL}
INTERRUPTED = 130
USER_FAILURES = (ColibridError, OSError, MemoryError)


def explain(error: ColibridError | OSError | MemoryError) -> ColibridError:
    if isinstance(error, OSError):
        return StorageError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    if isinstance(error, MemoryError):
        return BudgetError("out of memory")
    return error


def one_line(error: Exception) -> str:
    return " ".join(str(error).splitlines())


def report(error: ColibridError | OSError | MemoryError) -> int:
    """Print the failure, and return its exit status."""
    failure = explain(error)
    print(f"colibrid: {one_line(failure)}", file=sys.stderr)
    return EXIT_STATUS[failure.kind]


@contextmanager
def exit_afterwards() -> Iterator[None]:
    """End the process when the block ends. A normal exit joins every thread, and a read on a dead drive never ends."""
    try:
        yield
    except KeyboardInterrupt:
        _exit_now(INTERRUPTED)
    except BrokenPipeError:
        _exit_now(1)
    except USER_FAILURES as error:
        _exit_now(report(error))
    _exit_now(0)


def _exit_now(status: int) -> NoReturn:
    with suppress(OSError):
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(status)
