"""Who may use the daemon: the Host and Origin of a request, and its API key."""

import hmac
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from colibrid.errors import SettingError
from colibrid.serve.http.problem import Problem

ANY = "*"


class Access:
    def __init__(self, api_key: str | None, hosts: Sequence[str], origins: Sequence[str]) -> None:
        if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise SettingError("the API key must be printable ASCII, with no space at either end")
        self._api_key = api_key
        self._hosts = {"localhost", *map(_allowed_host, hosts)}
        self.origins = [_allowed_origin(origin) for origin in origins]

    def check_site(self, headers: Headers) -> None:
        """Keeps out web pages from elsewhere. Browsers always send a Host, and an Origin with every POST."""
        host, origin = headers.get("host"), headers.get("origin")
        # Another site can point its own name at this machine, but it cannot be served from this machine's address.
        if host is not None and not (_is_address(name := _host_name(host)) or {name, ANY} & self._hosts):
            raise Problem(f"the host name {host!r} is not allowed; add it with --allow-host", status=403)
        if origin is not None and origin.partition("://")[2] != host and not {origin, ANY} & set(self.origins):
            # Any site can make a page whose origin is null, so that one cannot be allowed by name.
            advice = "serve the page over HTTP, and add that origin" if origin == "null" else "add them"
            raise Problem(f"pages from {origin!r} are not allowed; {advice} with --allow-origin", status=403)

    def check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode(), self._api_key.encode()) for key in offered):
            message = "the API key is wrong" if any(offered) else "send the API key as a Bearer token or in x-api-key"
            raise Problem(message, status=401, code="invalid_api_key")


def _host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _allowed_host(host: str) -> str:
    name = host if _is_address(host) else _host_name(host)
    if not name or "/" in host:
        raise SettingError(f"--allow-host takes a name such as llm.example.org, or *, not {host!r}")
    return name


def _allowed_origin(origin: str) -> str:
    scheme, _, authority = origin.removesuffix("/").partition("://")
    if origin != ANY and not (scheme and authority and "/" not in authority):
        raise SettingError(f"--allow-origin takes an origin such as https://chat.example.org, or *, not {origin!r}")
    return origin.removesuffix("/").lower()
