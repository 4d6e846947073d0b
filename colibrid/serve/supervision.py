"""Tells the log and systemd how the daemon is doing, while it loads and while it serves."""

import math
import time

import anyio
import structlog

from colibrid.engine.engine import Engine
from colibrid.serve import systemd

NOTICE_EVERY_S = 1.0
LOG_EVERY_S = 10.0
LOAD_PATIENCE_S = 300

log = structlog.get_logger()


class LoadReporter:
    """The engine's progress callback. A load that keeps moving is never timed out, however large the model."""

    def __init__(self) -> None:
        self._stage = ""
        self._noticed_at = self._logged_at = time.monotonic()

    def __call__(self, stage: str, fraction: float) -> None:
        now, text = time.monotonic(), f"{stage}: {fraction:.0%}"
        if stage != self._stage or now - self._noticed_at >= NOTICE_EVERY_S:
            self._stage, self._noticed_at = stage, now
            systemd.notify(STATUS=text, EXTEND_TIMEOUT_USEC=LOAD_PATIENCE_S * 10**6)
        if now - self._logged_at >= LOG_EVERY_S:
            self._logged_at = now
            log.info(text)


def describe(engine: Engine) -> str:
    try:
        status = engine.status()
    except OSError as error:  # it reads /proc, which takes a free descriptor
        return f"serving {engine.name}: {error.strerror}"
    return f"serving {status.model}: {len(status.requests)} requests in progress, {status.totals.finished} answered"


async def watch_until_dead(engine: Engine) -> None:
    """Feed the watchdog for as long as the engine makes progress. Return if its compute thread has died."""
    interval_s, shown = systemd.watchdog_interval_s(), describe(engine)
    while (silent_s := engine.silent_for()) < math.inf:
        if interval_s and silent_s < interval_s:
            systemd.notify(WATCHDOG=1)
        if (text := describe(engine)) != shown:
            systemd.notify(STATUS=(shown := text))
        await anyio.sleep(min(NOTICE_EVERY_S, (interval_s or math.inf) / 4))
