"""Where the daemon's socket is. Clients import this, so it stays light."""

import os
import warnings
from pathlib import Path

import platformdirs

SYSTEM_SOCKET = Path("/run/colibrid/colibrid.sock")


def default_socket() -> Path:
    """Where a daemon listens when no path is given."""
    if named := os.environ.get("COLIBRID_SOCKET"):
        return Path(named)
    with warnings.catch_warnings(action="ignore"):  # cron and containers have no XDG_RUNTIME_DIR, and that is fine
        return platformdirs.user_runtime_path("colibrid") / "colibrid.sock"


def client_sockets() -> list[Path]:
    """Where a client looks for a daemon when no path is given, in order."""
    return [default_socket()] if os.environ.get("COLIBRID_SOCKET") else [default_socket(), SYSTEM_SOCKET]
