"""The HTTP application: which handler answers which route."""

from aiohttp import web

from ebt_node.web import dashboard, events, guard, metrics, openapi, routes
from ebt_node.web.access import SIGN_IN_PATH
from ebt_node.web.bodies import MAX_JSON_BYTES


def application() -> web.Application:
    app = web.Application(middlewares=[guard.guard], client_max_size=MAX_JSON_BYTES)
    app[events.SOCKETS] = set()
    app.on_response_prepare.append(guard.add_headers)
    app.on_shutdown.append(events.close_all)
    app.router.add_get("/", dashboard.page)
    app.router.add_get(guard.ASSETS_PATH + "{name}", dashboard.asset)
    app.router.add_get("/healthz", _health)
    app.router.add_get("/metrics", metrics.handle)
    app.router.add_get("/openapi.json", _openapi)
    app.router.add_get("/api/events", events.handle, allow_head=False)
    app.router.add_get(SIGN_IN_PATH, dashboard.page)
    app.router.add_post(SIGN_IN_PATH, guard.sign_in)
    for method, path, operation in openapi.routed():
        app.router.add_route(method, path, routes.handler_of(operation))
    return app


async def _health(request: web.Request) -> web.Response:
    return guard.json_response({"ok": True})


async def _openapi(request: web.Request) -> web.Response:
    return guard.json_response(openapi.document())
