"""Runs the annotation server in a background thread."""

import errno
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import uvicorn

from preferent.annotation.run_state import RunState
from preferent.annotation.server.app import create_app
from preferent.annotation.server.security_middleware import SecurityMiddleware
from preferent.data.label_store.database import reuse_journal
from preferent.data.label_store.store import LabelStore
from preferent.errors import ConfigError

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8765


@contextmanager
def serve_store(
    store: LabelStore, host: str = "127.0.0.1", port: int | None = None, run_state: RunState | None = None
) -> Iterator[str]:
    """Serve `store` during the block, and yield the page's URL.

    Port 0 is any free port, and None is `DEFAULT_PORT` if it is free. Beyond loopback, the URL has a token.
    `run_state` describes the run that waits for the labels, if there is one.
    """
    with _create_listener(host, port) as listener, reuse_journal(store.database):
        bound_address, bound_port = listener.getsockname()[:2]
        token = None if ip_address(bound_address).is_loopback else secrets.token_urlsafe(24)
        config = uvicorn.Config(
            SecurityMiddleware(create_app(store, run_state), host, token),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(
            target=server.run, args=([listener],), name="annotation-server", daemon=True
        )
        hostname = socket.gethostname() if ip_address(bound_address).is_unspecified else host
        if token:
            logger.info("Anyone with the page's URL can read and label. The connection is not encrypted.")
        thread.start()
        try:
            yield _format_url(hostname, bound_port, token)
        finally:
            # Stopping uvicorn during its startup would leave its event loop open.
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            server.should_exit = True
            thread.join()


def _format_url(hostname: str, port: int, token: str | None) -> str:
    authority = f"[{hostname}]:{port}" if ":" in hostname else f"{hostname}:{port}"
    return f"http://{authority}/{token}/" if token else f"http://{authority}/"


def _create_listener(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return _create_listener(host, 0)
        raise ConfigError(
            f"The annotation server cannot listen on {host}: {getattr(error, 'strerror', None) or error}. "
            "Give a free --port, and a --host that is an address of this machine."
        ) from error
    # Connections inherit this. With Nagle's algorithm, each response stalls for 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
