"""Runs the server until it is told to stop."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, closing
from typing import TYPE_CHECKING

from aiohttp import web

from otel_witness import listening
from otel_witness.addresses import Address
from otel_witness.extras import require
from otel_witness.log.servers import may_be_served, serving
from otel_witness.maintenance.notes import login_name
from otel_witness.runtime import Runtime
from otel_witness.server import (
    api,
    approvals_route,
    console_route,
    events_route,
    evidence_route,
    openapi_route,
    tokens_route,
    tools_route,
    verdicts_route,
)
from otel_witness.server.access import Access
from otel_witness.server.callers import Callers
from otel_witness.server.hooks import refuse_hook
from otel_witness.server.intakes import Intakes
from otel_witness.server.operations import Announce, Operations, keep_indexed
from otel_witness.server.otlp_http import build_app
from otel_witness.server.site import Site
from otel_witness.server.tokens import Tokens
from otel_witness.settings import Settings
from otel_witness.sources.coding_agents.install import HTTP_PATH
from otel_witness.sources.otlp.batch import collect_less_often
from otel_witness.sources.otlp.receiver import Receiver
from otel_witness.sources.spans.assembly.assembler import Assembler

if TYPE_CHECKING:
    from otel_witness.server.oidc import Provider


def serve(
    assembler: Assembler,
    access: Access,
    http: Address,
    grpc: Address | None,
    *,
    say: Callable[[str], None],
    operations: Operations,
    announce: Announce = lambda *_: None,
    keep_held: bool = False,
    site: Site,
    provider: "Provider | None" = None,
    routes: Iterable[web.AbstractRouteDef] = (),
) -> None:
    """Receive spans until a signal comes. `routes` are served too."""
    collect_less_often()
    receiver = Receiver(assembler)
    app = build_app(receiver, Callers(access, Tokens(assembler.settings)))
    app[api.INTAKES] = Intakes(Runtime(assembler.settings, route=None))
    if (watcher := app[api.INTAKES].runtime.watcher) is not None:
        watcher.on_problem = lambda why: announce(
            f"A server keeps its earlier rules in force: {why}", {"type": "rules_stale"}
        )
    app.cleanup_ctx.append(operations.running)
    app.add_routes([*routes, *events_route.ROUTES])
    app.add_routes([*tools_route.ROUTES, *verdicts_route.ROUTES])
    app.add_routes([*approvals_route.SENDERS_ROUTES, *tokens_route.ROUTES, *openapi_route.ROUTES])
    _add_what_the_console_calls(app, announce)
    console_route.add_to(app, site, provider)
    app[api.REFUSALS][HTTP_PATH] = refuse_hook
    with closing(assembler), serving(assembler.settings.store) as is_last:
        asyncio.run(_listen(receiver, app, access, http, grpc, say))
        receiver.losses.record(everything=True)
        if is_last() and not keep_held:
            assembler.record_all()


def _add_what_the_console_calls(app: web.Application, announce: Announce) -> None:
    evidence_route.add_to(app)
    approvals_route.add_to(app, announce)


def serve_console(
    settings: Settings, address: Address, site: Site, say: Callable[[str], None]
) -> None:
    """Serve only the console until a signal comes. `say` is given a link that logs in once."""
    app, link = web.Application(middlewares=[api.authenticate]), console_route.Link(login_name())
    app[api.CALLERS], app[api.REFUSALS] = Callers(Access(), Tokens(settings)), {}
    app[api.INTAKES] = Intakes(Runtime(settings, route=None))
    _add_what_the_console_calls(app, lambda *_: None)
    console_route.add_to(app, site, link=link)
    # Only the first to find a failure announces it, so a store with a server is left to that.
    verify = not may_be_served(settings.store)

    async def listen() -> None:
        with listening.bind(address) as listener:
            async with keep_indexed(settings, verify=verify), listening.serving(app, listener):
                say(f"http://{address._replace(port=listener.getsockname()[1])}{link.path}")

    asyncio.run(listen())


async def _listen(
    receiver: Receiver,
    app: web.Application,
    access: Access,
    http: Address,
    grpc: Address | None,
    say: Callable[[str], None],
) -> None:
    tls = access.tls()
    async with AsyncExitStack() as running:
        listener = running.enter_context(listening.bind(http))
        bound = http._replace(port=listener.getsockname()[1])
        where = f"{'https' if tls else 'http'}://{bound}/v1/traces"
        await running.enter_async_context(app[api.INTAKES].running())
        receiver.start()
        running.callback(receiver.stop)
        async with listening.serving(app, listener, tls) as connections:
            if grpc is not None:
                os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or a line for each bad handshake
                require("grpc", "server")
                from otel_witness.server import otlp_grpc

                listener = running.enter_context(listening.bind(grpc))
                server = await otlp_grpc.start(
                    receiver, access, app[api.CALLERS], connections, listener
                )
                running.push_async_callback(server.stop, listening.GRACE_SECONDS)
                where += f" and gRPC {grpc._replace(port=listener.getsockname()[1])}"
            say(f"Listening on {where}")
