"""Log lines go to stderr, one per event: stdout belongs to answers and to the protocol."""

import logging
import os
import time
from contextlib import suppress
from functools import partial

import structlog
from structlog.typing import EventDict

from colibrid.errors import SettingError

LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
SYSLOG_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
BARE_PREFIXES = ("[MIRROR]", "MIRROR:")  # scripts written for colibri match these at the start of a line

_render_fields = structlog.processors.LogfmtRenderer(bool_as_flag=False)


class _Stderr:
    """A log that cannot be written must not stop the work."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = exception = write


def configure_logging(default_level: str = "info") -> None:
    level = os.environ.get("COLIBRID_LOG") or default_level
    if level not in LEVELS:
        raise SettingError(f"COLIBRID_LOG must be one of {', '.join(LEVELS)}, not {level!r}")
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            partial(_render, journal=_stderr_is_journal()),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(LEVELS[level]),
        logger_factory=lambda *_: _Stderr(),
    )


def _stderr_is_journal() -> bool:
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


def _render(logger: object, method: str, fields: EventDict, *, journal: bool) -> str:
    event, level, traceback = str(fields.pop("event")), fields.pop("level"), fields.pop("exception", "")
    if event.startswith(BARE_PREFIXES):
        return event
    # The journal has its own clock, and reads a line's priority from this prefix.
    prefix = f"<{SYSLOG_PRIORITIES[level]}>" if journal else f"{time.strftime('%F %T')} {level:<7} "
    line = f"{prefix}{event} {_render_fields(logger, method, fields)}".rstrip()
    return f"{line}\n{traceback}" if traceback else line
