"""The endpoints by which a call waits for approval, and an approver sees and answers it."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

import msgspec
from aiohttp import web

from otel_witness.api.approvals import NOT_WAITING, PATH, Asking, Pending, PendingList, Reply
from otel_witness.api.verdicts import CallFacts
from otel_witness.guard.approval_store import Approvals
from otel_witness.guard.sent_calls import SentCall
from otel_witness.maintenance.approvers import why_not
from otel_witness.records.payload import encode_payload, parse_json
from otel_witness.records.schema import Event
from otel_witness.server import api, background
from otel_witness.server.callers import BESIDE_STORE
from otel_witness.server.intakes import Intakes
from otel_witness.server.operations import Announce
from otel_witness.server.resumed_calls import give_back

_ASKING, _REPLY = msgspec.json.Decoder(Asking), msgspec.json.Decoder(Reply)
_STORE = web.AppKey("approvals", tuple[Approvals, Announce])


def add_to(app: web.Application, announce: Announce) -> None:
    """Add the endpoints of approvers. `SENDERS_ROUTES` need them."""
    settings = app[api.INTAKES].runtime.settings
    app[_STORE] = Approvals(settings.store, settings.key), announce
    app.cleanup_ctx.append(_sweeping)
    app.add_routes([web.get(PATH, _list, allow_head=False)])
    one = PATH + "/{id}"
    app.add_routes([web.get(one, _show, allow_head=False), web.post(one, _answer)])


async def _sweeping(app: web.Application) -> AsyncIterator[None]:
    async with background.tasks(background.keep_sweeping(app[_STORE][0].sweep_if_due, 60, 60)):
        yield


def announce_request(announce: Announce, new: Pending) -> None:
    text = f"Approval {new.id}: {new.service} waits to call {new.tool}"
    fields = {"id": new.id, "service": new.service, "tool": new.tool or ""}
    announce(f"{text}, because of {', '.join(new.reasons)}.", {"type": "approval"} | fields)


async def _ask(request: web.Request) -> web.Response:
    caller, intakes = api.require(request, "write", None), request.app[api.INTAKES]
    asking, (approvals, announce) = await api.read(request, _ASKING), request.app[_STORE]
    caller.require("write", asking.service)
    intakes.check_service(asking.service)
    asking.call.record_content &= intakes.runtime.settings.record_content
    resumptions = intakes.runtime.recorder.resumptions
    await asyncio.to_thread(give_back, resumptions, asking.service, [asking.call])
    sent, on_request = SentCall(asking.call), partial(announce_request, announce)
    standing = await asyncio.to_thread(approvals.ask, asking, on_request, intakes.redacted)
    if standing.status != "pending":
        payload = standing.payload(asking.reasons)
        record = sent.attestation(Event.APPROVAL, standing.status, True, asking.policy, payload)
        await intakes.record(asking.service, [record], asking.call.origin, [asking.call])
    return api.answer(standing)


async def _list(request: web.Request) -> web.Response:
    caller, approvals = api.require(request, "approve", None), request.app[_STORE][0]
    return api.answer(PendingList(await asyncio.to_thread(approvals.listed, caller.service)))


async def _find(request: web.Request) -> Pending:
    pending = await asyncio.to_thread(request.app[_STORE][0].find, request.match_info["id"])
    if pending is None:
        raise api.ApiError(404, NOT_WAITING)
    api.require(request, "approve", pending.service)
    return pending


async def _show(request: web.Request) -> web.Response:
    api.require(request, "approve", None)
    pending = await _find(request)
    await api.record_access(request, "read", pending.service, {"approval": pending.id})
    return api.answer(pending)


def _kept_comment(intakes: Intakes, pending: Pending, reply: Reply) -> str | None:
    """Apply the server's settings to a comment, which waits in the store for its call."""
    if not (reply.comment and intakes.runtime.settings.record_content):
        return None
    content = msgspec.Raw(encode_payload({"comment": reply.comment}))
    return str(parse_json(intakes.redacted(CallFacts(pending.id, content=content)))["comment"])


async def _answer(request: web.Request) -> web.Response:
    caller = api.require(request, "approve", None)
    reply, pending = await api.read(request, _REPLY, api.SMALL_BYTES), await _find(request)
    if why := why_not(caller.name, pending, by_token=caller.id != BESIDE_STORE):
        raise api.ApiError(403, why)
    reply.comment = await asyncio.to_thread(_kept_comment, request.app[api.INTAKES], pending, reply)
    answer = request.app[_STORE][0].answer
    if (standing := await asyncio.to_thread(answer, pending.id, reply, caller.name or "")) is None:
        raise api.ApiError(404, NOT_WAITING)
    return api.answer(standing)


SENDERS_ROUTES = [web.post(PATH, _ask)]
