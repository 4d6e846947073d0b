"""The endpoints that show how the daemon is doing, and the live page that draws them."""

import base64
import hashlib
import re
from collections import deque
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from colibrid.engine.engine import Engine
from colibrid.engine.request import Done
from colibrid.serve.http.delivery import json_response
from colibrid.serve.http.metrics import Metrics

WEDGED_AFTER_S = 120.0
RECENT_ANSWERS = 64

_FRESH = {"Cache-Control": "no-store"}


class Monitoring:
    """Every handler only reads a snapshot, so it runs on the event loop and never waits behind a prompt."""

    def __init__(self, engine: Engine) -> None:
        self.metrics = Metrics(engine)
        self._engine = engine
        self._recent: deque[Done] = deque(maxlen=RECENT_ANSWERS)
        self._page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    def record(self, done: Done) -> None:
        self._recent.append(done)
        self.metrics.count_answer(done)

    async def health(self, _: Request) -> Response:
        silent_s = self._engine.silent_for()
        wedged = silent_s > WEDGED_AFTER_S
        report = {"status": "wedged" if wedged else "ok", "silent_s": silent_s}
        return json_response(report, 503 if wedged else 200, _FRESH)

    async def prometheus(self, _: Request) -> Response:
        return Response(self.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def profile(self, _: Request) -> Response:
        return json_response({"status": self._engine.status(), "recent": list(self._recent)}, headers=_FRESH)

    async def experts(self, _: Request) -> Response:
        experts = self._engine.expert_map()
        grids = {"tiers": experts.tiers.tolist(), "usage": experts.usage.tolist(), "routed": experts.routed.tolist()}
        return json_response(grids, headers=_FRESH)

    async def page(self, _: Request) -> Response:
        return HTMLResponse(self._page, headers={"Content-Security-Policy": _policy(self._page), **_FRESH})


def _policy(page: str) -> str:
    """Only the page's own script and style may run, it may reach only this daemon, and no other site may frame it."""
    allowed = [
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
        for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    return "; ".join(["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'", *allowed])
