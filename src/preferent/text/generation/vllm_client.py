"""HTTP transport to a vLLM server: concurrent requests, retries, and detection of a server that hangs."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import httpx2
from anyio.from_thread import start_blocking_portal

from preferent.errors import ServerError

# Generation may take any time, so a request has no timeout. Instead /health must respond meanwhile.
HEALTH_INTERVAL_SECONDS, HEALTH_TIMEOUT_SECONDS = 30.0, 120.0
RETRY_DELAYS_SECONDS = (0.1, 0.5, 2.0)
_TRANSIENT_STATUSES = (429, 502, 503, 504)
_MAX_QUOTED_LENGTH = 400
# What the server must be started with to have each route.
_ROUTE_REQUIREMENTS = {
    "/v1/load_lora_adapter": "--enable-lora, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment",
    "/reset_prefix_cache": "VLLM_SERVER_DEV_MODE=1 in its environment",
}
# Loading the certificates takes longer than a request.
_get_ssl_context = cache(httpx2.create_ssl_context)

# Sends a JSON body to a path, or a GET request if the body is None. The result is the response's JSON.
SubmitFunction = Callable[[str, Mapping[str, Any] | None], Future]


class ModelCard(NamedTuple):
    """An entry of /v1/models. `root` is the path or the Hub name that the server loaded."""

    name: str
    root: str
    max_length: int | None
    is_adapter: bool


class VLLMClient:
    """It is thread-safe. Messages name the server by `flag`, and pass its responses through `redact`."""

    def __init__(
        self, url: str, flag: str, headers: Mapping[str, str], redact: Callable[[str], str], key_variable: str
    ) -> None:
        self._base_url = url.rstrip("/").removesuffix("/v1")
        self._name = f"{flag} {url}"
        self._headers, self._redact, self._key_variable = dict(headers), redact, key_variable

    def build_error(self, problem: str) -> ServerError:
        return ServerError(f"The server ({self._name}) {problem}")

    @contextmanager
    def open_connections(self) -> Iterator[SubmitFunction]:
        """Leaving the block cancels the pending requests, which the server then aborts."""
        http = httpx2.AsyncClient(
            base_url=self._base_url,
            headers=self._headers,
            verify=_get_ssl_context(),
            timeout=httpx2.Timeout(None, connect=HEALTH_TIMEOUT_SECONDS),
            limits=httpx2.Limits(max_connections=None),
        )
        pending: set[Future] = set()
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(http):

            def submit_request(path: str, body: Mapping[str, Any] | None) -> Future:
                future = portal.start_task_soon(self._request_json, http, path, body)
                pending.add(future)
                future.add_done_callback(pending.discard)
                return future

            try:
                yield submit_request
            finally:
                for future in pending.copy():
                    future.cancel()

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with self.open_connections() as submit_request:
            return wait_for_result(submit_request(path, body))

    def list_models(self) -> list[ModelCard]:
        response = self.request("/v1/models")
        with self.report_malformed_response("/v1/models"):
            return [
                ModelCard(
                    card["id"],
                    card.get("root") or card["id"],
                    card.get("max_model_len"),
                    bool(card.get("parent")),
                )
                for card in response["data"]
            ]

    @contextmanager
    def report_malformed_response(self, path: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self.build_error(
                f"sent a response to {path} that is not in vLLM's format ({type(error).__name__}: "
                f"{self._quote_text(str(error))}). It must be a recent release of vLLM."
            ) from None

    async def _request_json(self, http: httpx2.AsyncClient, path: str, body: Mapping[str, Any] | None) -> Any:
        # Only generation is idempotent.
        for delay in (*(RETRY_DELAYS_SECONDS if path == "/v1/completions" else ()), None):
            try:
                response = await self._send_request(http, path, body)
            except httpx2.HTTPError as error:
                if delay is None:
                    raise self._build_outage_error(f"{type(error).__name__}: {error}") from None
            else:
                if delay is None or response.status_code not in _TRANSIENT_STATUSES:
                    break
            await asyncio.sleep(delay)
        if not response.is_success:
            raise self._build_status_error(path.partition("?")[0], response)
        try:
            return response.json()
        except ValueError:  # Some routes respond with plain text.
            return response.text

    async def _send_request(
        self, http: httpx2.AsyncClient, path: str, body: Mapping[str, Any] | None
    ) -> httpx2.Response:
        task = asyncio.create_task(http.get(path) if body is None else http.post(path, json=body))
        try:
            while not (await asyncio.wait([task], timeout=HEALTH_INTERVAL_SECONDS))[0]:
                try:
                    health = await http.get("/health", timeout=HEALTH_TIMEOUT_SECONDS)
                except httpx2.TimeoutException:
                    raise self._build_outage_error(
                        f"/health timed out after {HEALTH_TIMEOUT_SECONDS:g} seconds"
                    ) from None
                if health.is_server_error:
                    raise self._build_outage_error(f"/health returned status {health.status_code}")
            return task.result()
        finally:
            task.cancel()

    def _build_outage_error(self, cause: str) -> ServerError:
        return self.build_error(
            f"is not responding ({self._quote_text(cause)}). Start it, and run the same command to resume."
        )

    def _build_status_error(self, path: str, response: httpx2.Response) -> ServerError:
        status, hint = response.status_code, "Check its log, and run the same command to resume."
        if status in (401, 403):
            hint = f"Put its API key in the environment variable {self._key_variable}."
        elif status in (404, 405) and path in _ROUTE_REQUIREMENTS:
            hint = (
                f"Start it with {_ROUTE_REQUIREMENTS[path]}. It must see the run directory at the same path."
            )
        return self.build_error(
            f"returned status {status} for {path}: {self._quote_text(response.text)}. {hint}"
        )

    def _quote_text(self, text: str) -> str:
        return " ".join(self._redact(text).split())[:_MAX_QUOTED_LENGTH]


def wait_for_result(future: Future) -> Any:
    # On Windows, signal handlers do not run during a wait without a timeout.
    while not wait([future], timeout=1).done:
        pass
    return future.result()
