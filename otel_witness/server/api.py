"""What every endpoint of the API uses: who is calling, and how a request is read or refused."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from otel_witness.api.events import MAX_BATCH_BYTES, PATH
from otel_witness.api.tokens import Role as Role
from otel_witness.api.verdicts import RULES_PATH
from otel_witness.errors import WitnessError
from otel_witness.maintenance import access
from otel_witness.records.payload import Payload
from otel_witness.server import site
from otel_witness.server.callers import ANONYMOUS, Callers, status_of
from otel_witness.server.callers import ApiError as ApiError
from otel_witness.server.callers import Caller as Caller
from otel_witness.server.intakes import Intakes
from otel_witness.server.replies import as_text
from otel_witness.server.sessions import Sessions

Message = TypeVar("Message")
Refuse = Callable[[web.Request, ApiError], web.Response]

INTAKES = web.AppKey("intakes", Intakes)
CALLERS = web.AppKey("callers", Callers)
SESSIONS = web.AppKey("sessions", Sessions)
REFUSALS = web.AppKey("refusals", dict[str, Refuse])
"""How the paths that follow another protocol answer an ApiError."""

OPEN_PATHS = frozenset({"/healthz", "/v1/openapi.json"})
PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
READ_SECONDS = 60
"""How long a request's body may take to arrive."""
SMALL_BYTES = 1 << 20
"""The most for a body that carries no content."""
MAX_ARRIVING_BYTES = 256 << 20
"""Of all bodies that are being read."""

STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}} | {
    n: {"Retry-After": "1"} for n in (429, 503)
}
_CALLER: Any = web.RequestKey("caller", Caller) if hasattr(web, "RequestKey") else "caller"
_arriving = 0


def caller_of(request: web.Request) -> Caller:
    """Return who is calling, whatever their role."""
    caller: Caller = request[_CALLER]
    return caller


def require(request: web.Request, role: Role, service: str | None) -> Caller:
    """Return who is calling, or raise ApiError unless they have that role for that service.

    With None for `service`, the endpoint must itself keep to the caller's, if that is limited.
    """
    return caller_of(request).require(role, service)


async def record_access(
    request: web.Request, action: str, service: str | None, what: Payload, reason: str | None = None
) -> None:
    """Leave a durable `access` record, or raise StorageError. Await it before handing over."""
    settings, who = request.app[INTAKES].runtime.settings, caller_of(request).who(reason)
    await asyncio.to_thread(access.record_access, settings, action, service, who, what)


async def read(
    request: web.Request, decoder: "msgspec.json.Decoder[Message]", limit: int = MAX_BATCH_BYTES
) -> Message:
    """Read a request's JSON body of at most `limit` bytes, or raise ApiError."""
    content = request.content
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ApiError(415, "send JSON that is not compressed")
    body = content.read_nowait() if content.is_eof() else await _await_body(request, limit)
    try:
        return decoder.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"the body is not what this endpoint takes: {error}") from None


async def _await_body(request: web.Request, limit: int) -> bytes:
    global _arriving
    parts, size = [], 0
    try:
        async with asyncio.timeout(READ_SECONDS):
            while part := await request.content.readany():
                parts.append(part)
                size, _arriving = size + len(part), _arriving + len(part)
                if size > limit:
                    raise _too_large(limit)
                if _arriving > MAX_ARRIVING_BYTES:
                    raise ApiError(429, "too many large requests are arriving")
    except (TimeoutError, web.RequestPayloadError):
        raise ApiError(408, "the body did not all arrive") from None
    finally:
        _arriving -= size
    return b"".join(parts)


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the body may have at most {limit >> 20} MiB")


def answer(message: Any, status: int = 200) -> web.Response:
    body, headers = msgspec.json.encode(message), STATUS_HEADERS.get(status)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def _in_session(request: web.Request, handler: Handler) -> web.StreamResponse:
    (sessions := request.app[SESSIONS]).site.check_own_page(request)
    request[_CALLER] = await sessions.identify(request)
    if not (response := await handler(request)).prepared:
        response.headers.update(PRIVATE_HEADERS)
    return response


@web.middleware
async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Find who is calling, and answer every error with its status and `{"message": ...}`."""
    try:
        if (path := request.path) not in OPEN_PATHS and not path.startswith(site.PATH):
            header = request.headers.get("Authorization")
            if header is None and request.headers.get(site.HEADER) == site.HEADER_VALUE:
                return await _in_session(request, handler)
            caller = request[_CALLER] = await request.app[CALLERS].identify(header)
            if caller is ANONYMOUS and "Origin" in request.headers:  # any site can reach loopback
                raise ApiError(403, "a web page may send only with a token")
        return await handler(request)
    except ApiError as error:
        refusal = error
    except WitnessError as error:
        refusal = ApiError(status_of(error), str(error))
    except web.HTTPError as error:
        response = answer({"message": error.reason.lower()}, error.status)
        response.headers.update({k: v for k, v in error.headers.items() if k == "Allow"})
        return _say_if_guarded(request, response)
    if (refuse := request.app[REFUSALS].get(request.path)) is not None:
        return refuse(request, refusal)
    return _say_if_guarded(request, answer({"message": as_text(refusal)}, refusal.status))


def _say_if_guarded(request: web.Request, response: web.Response) -> web.Response:
    """Tell a refused sender that there are rules, or a mistyped token or URL would lift them."""
    if request.path.endswith((PATH, RULES_PATH)) and request.app[INTAKES].runtime.settings.rules:
        response.headers["Witness-Guarded"] = "true"
    return response
