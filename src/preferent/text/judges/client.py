"""An HTTP client for chat completions, with a deadline per request, retries and cancellation."""

import random
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal

from preferent.common.formatting import escape_control_characters
from preferent.data.images import ImageFile, make_data_url
from preferent.errors import JudgeError
from preferent.text.config import JudgeOptions
from preferent.text.data.image_markers import split_at_markers
from preferent.text.judges.credentials import Origin, get_credentials
from preferent.text.judges.parameters import TOKEN_LIMIT_NAMES, RequestParameters
from preferent.text.judges.responses import ChatCompletion, ErrorKind, ResponseError, parse_response

_MAX_IMAGE_SIDE = 2048
_RETRY_COUNT = 5
MIN_TOKEN_LIMIT = 16
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 60.0
# The server's tokenizer is unknown, so whatever resembles a special token gets a zero-width space.
_SPECIAL_TOKEN_START = re.compile(
    r"<(?=[|\uff5c]|\w+\|>|</?SYS>>|/?(?:s|[be]os|[se]op|pad|think\w*|tools|tool_\w+|\w+_of_\w+"
    r"|extra_id_\d+|SPECIAL_\d+|seed:\w+)>)|\[(?=/?(?:INST|SYSTEM_PROMPT|THINK|[gs]MASK|\w*TOOL\w+)\])"
)
# Loading the certificates takes longer than a request.
_get_ssl_context = cache(httpx2.create_ssl_context)


class ChatClient:
    def __init__(self, model: str, options: JudgeOptions) -> None:
        assert options.server
        self._model, self._server_url, self._timeout = model, options.server, options.timeout
        self._credentials = get_credentials(options.server)
        self.parameters = RequestParameters(options.get_request_fields())
        self._has_succeeded = False
        self._http: httpx2.AsyncClient | None = None

    def run_session[Result](self, function: Callable[[], Awaitable[Result]]) -> Result:
        """Run `function` on an event loop thread. An exception here, such as Ctrl-C, cancels its requests."""

        async def run_with_connections() -> Result:
            async with httpx2.AsyncClient(
                base_url=self._server_url,
                verify=_get_ssl_context(),
                timeout=None,
                limits=httpx2.Limits(max_connections=None),
                follow_redirects=True,
                event_hooks={"request": [self._set_credentials]},
            ) as self._http:
                return await function()

        with start_blocking_portal() as portal:
            return portal.call(run_with_connections)

    async def complete(
        self,
        turns: Sequence[str],
        settings: Mapping[str, Any],
        settings_after_timeout: Mapping[str, Any] | None = None,
    ) -> ChatCompletion:
        """`turns` alternate between user and assistant. Raises the `ResponseError` of the last attempt."""
        messages = [
            {
                "role": "user" if index % 2 == 0 else "assistant",
                "content": _build_content(turn),
            }
            for index, turn in enumerate(turns)
        ]
        attempt = 0
        while True:
            parameters, response = self.parameters.build(settings), None
            try:
                response = await self._post({"model": self._model, "messages": messages, **parameters})
                token_limit = next(filter(None, map(parameters.get, TOKEN_LIMIT_NAMES)), None)
                return self._parse(response)._replace(token_limit=token_limit)
            except ResponseError as error:
                if self.parameters.adapt(parameters, error):
                    continue
                if _rejects_token_limit(error, settings["max_tokens"]):
                    settings = {**settings, "max_tokens": max(settings["max_tokens"] // 4, MIN_TOKEN_LIMIT)}
                    continue
                if attempt == _RETRY_COUNT or not self._is_retryable(error):
                    raise
                if error.kind is ErrorKind.TIMEOUT:
                    settings = settings_after_timeout or settings
            await anyio.sleep(_get_backoff_seconds(response, attempt))
            attempt += 1

    def create_judge_error(self, error: ResponseError, prefix: str = "") -> JudgeError:
        hint = f"Check that it serves {self._model} at that address"
        if error.status in (401, 403):
            hint = f"Put its key in the environment, as {self._credentials.key_variable}"
        elif error.status == 404:
            hint += ", and that the address ends in /v1"
        elif error.status == 429:
            hint = "Wait, or lower --concurrency"
        elif error.kind is ErrorKind.AMBIGUOUS:
            hint += (
                ". To turn a model's reasoning off or set another parameter, use --request-fields KEY=VALUE"
            )
        elif error.kind is ErrorKind.TIMEOUT:
            hint += ", or raise --timeout"
        return JudgeError(
            f"{prefix}The server {self._server_url} failed: {describe_error(error)}. {hint}. "
            "Its responses so far are cached, and repeating the command resumes from them."
        )

    async def _post(self, body: dict[str, Any]) -> httpx2.Response:
        assert self._http, "Requests need a session: see run_session."
        try:
            # The timeouts of httpx2 restart with every byte, so they would never end a slow response.
            with anyio.fail_after(self._timeout):
                return await self._http.post("chat/completions", json=body)
        except TimeoutError:
            message = f"no complete response within --timeout {self._timeout:g} seconds"
            raise ResponseError(ErrorKind.TIMEOUT, message) from None
        except httpx2.HTTPError as error:
            message = self._credentials.redact(f"{type(error).__name__}: {error}")
            raise ResponseError(ErrorKind.TRANSIENT, message) from None

    def _parse(self, response: httpx2.Response) -> ChatCompletion:
        redact = self._credentials.redact
        try:
            completion = parse_response(response.status_code, response.text)
        except ResponseError as error:
            raise ResponseError(error.kind, redact(error.message), error.status) from None
        tokens = "".join(token for token, _ in completion.steps)
        completion = completion._replace(
            content=redact(completion.content),
            reasoning=redact(completion.reasoning),
            steps=completion.steps if redact(tokens) == tokens else (),
        )
        if not (completion.content.strip() or completion.reasoning or completion.finish_reason == "length"):
            raise ResponseError(ErrorKind.AMBIGUOUS, f"an empty response ({completion.describe()})")
        self._has_succeeded = True
        return completion

    async def _set_credentials(self, request: httpx2.Request) -> None:
        """Also runs for each redirect, which inherits the headers of the request before it."""
        is_configured_server = Origin.from_url(str(request.url)) == Origin.from_url(self._server_url)
        for name, value in self._credentials.headers.items():
            if is_configured_server:
                request.headers[name] = value
            else:
                request.headers.pop(name, None)

    def _is_retryable(self, error: ResponseError) -> bool:
        # While a server restarts, its proxy may respond with 404.
        is_restarting = error.kind is ErrorKind.ACCESS and self._has_succeeded
        return is_restarting or error.kind in (ErrorKind.TRANSIENT, ErrorKind.TIMEOUT, ErrorKind.AMBIGUOUS)


def _build_content(turn: str) -> str | list[dict[str, Any]]:
    """Return a string, or parts if `turn` has image markers."""
    segments = split_at_markers(_SPECIAL_TOKEN_START.sub("\\g<0>\u200b", turn))
    if len(segments) == 1:
        return str(segments[0])
    return [
        {"type": "text", "text": segment}
        if isinstance(segment, str)
        else {"type": "image_url", "image_url": {"url": _encode_image(segment)}}
        for segment in segments
        if segment
    ]


def _encode_image(image: ImageFile) -> str:
    return make_data_url(image, _MAX_IMAGE_SIDE, "JPEG" if image.suffix == ".jpg" else "PNG")


def describe_error(error: ResponseError) -> str:
    return escape_control_characters(" ".join(str(error)[:2000].split())[:300].rstrip("."))


def _rejects_token_limit(error: ResponseError, token_limit: int) -> bool:
    """Whether the prompt might fit the context with a lower limit on the completion."""
    mentions_limit = re.search(rf"\b{token_limit}\b|max_\w*tokens", error.message)
    return error.kind is ErrorKind.TOO_LONG and token_limit > MIN_TOKEN_LIMIT and bool(mentions_limit)


def _get_backoff_seconds(response: httpx2.Response | None, attempt: int) -> float:
    headers: Mapping[str, str] = response.headers if response else {}
    for header, unit_seconds in (("Retry-After-Ms", 1e-3), ("Retry-After", 1.0)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[header]) * unit_seconds) >= 0:
                return min(seconds, _MAX_BACKOFF_SECONDS)
    return _FIRST_BACKOFF_SECONDS * 2**attempt * random.uniform(0.75, 1.0)
