"""Validates each request's host, origin, token and size, and sets security headers on each response."""

import hmac
import socket
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_BODY_BYTES = 4096
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types server-html"
    ),
    "Cache-Control": "no-cache",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class SecurityMiddleware:
    """`token` is the first segment of every path, since a cookie would also be sent to other ports."""

    app: ASGIApp
    host: str
    token: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        if error_response := self._check_request(scope):
            await error_response(scope, receive, send_with_headers)
        else:
            root_path = f"/{self.token}" if self.token else ""
            await self.app({**scope, "root_path": root_path}, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> PlainTextResponse | None:
        """Return the error response for a request that is not allowed."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._is_allowed_host(host):
            return PlainTextResponse("This host name is not allowed. Use the URL that was printed.", 403)
        # Another site may link to the page, but may not fetch from it.
        is_navigation = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_same_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        if (is_cross_site and not is_navigation) or not is_same_origin:
            return PlainTextResponse("Cross-origin requests are not allowed.", 403)
        request_token = scope["path"].removeprefix("/").partition("/")[0]
        if self.token and not hmac.compare_digest(request_token.encode(), self.token.encode()):
            message = (
                "This link is incomplete, or expired when the server restarted. Ask for the current one."
            )
            return PlainTextResponse(message, 403)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES:
            return PlainTextResponse(f"A request needs a Content-Length of at most {_MAX_BODY_BYTES}.", 413)
        return None

    def _is_allowed_host(self, host: str) -> bool:
        """Prevent DNS rebinding: allow known host names, loopback addresses, and with a token any address."""
        allowed_names = {"localhost", self.host.lower()}
        if self.token:
            allowed_names.add(socket.gethostname().lower())
        try:
            hostname = urlsplit(f"//{host}").hostname or ""
            # `ip_address` raises for any other host name.
            return hostname in allowed_names or ip_address(hostname).is_loopback or bool(self.token)
        except ValueError:
            return False
