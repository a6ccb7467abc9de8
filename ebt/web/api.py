"""Which handler answers which route, over TCP and on the home's socket."""

from aiohttp import web

from ebt_node.web import (
    blob_route,
    cors,
    dashboard,
    events,
    home_socket,
    metrics,
    middleware,
    openapi,
    routes,
)
from ebt_node.web.access import SIGN_IN_PATH
from ebt_node.web.bodies import MAX_JSON_BYTES
from ebt_node.web.operation import EVENTS
from ebt_node.web.operations import every_operation
from ebt_node.web.operations.blobs import get_blob
from ebt_node.web.roles import Role


def http_application() -> web.Application:
    app = web.Application(middlewares=[middleware.guard], client_max_size=MAX_JSON_BYTES)
    app[events.SOCKETS] = set()
    app.on_response_prepare.append(middleware.add_headers)
    app.on_response_prepare.append(cors.add_headers)
    app.on_shutdown.append(events.close_all)
    app.router.add_get("/", dashboard.page)
    app.router.add_get(middleware.ASSETS_PATH + "{name}", dashboard.asset)
    app.router.add_get("/healthz", _health)
    app.router.add_get(SIGN_IN_PATH, dashboard.page)
    app.router.add_post(SIGN_IN_PATH, middleware.sign_in)
    roles = app[middleware.ROLES] = {
        app.router.add_get("/metrics", metrics.handle): Role.READ_ONLY,
        app.router.add_get("/openapi.json", _openapi): Role.READ_ONLY,
        app.router.add_get("/api/events", events.handle, allow_head=False): events.events.role,
    }
    for operation in every_operation().values():
        if operation.is_public:
            handler = blob_route.handle if operation is get_blob else routes.handler_of(operation)
            roles[app.router.add_route(operation.method, operation.path, handler)] = operation.role
    return app


def socket_application() -> web.Application:
    app = web.Application(
        middlewares=[middleware.guard_socket], client_max_size=home_socket.MAX_BODY_BYTES
    )
    for operation in every_operation().values():
        if operation.route != EVENTS:
            handler = routes.handler_of(operation, on_socket=True)
            app.router.add_route(operation.method, operation.path, handler)
    return app


async def _health(request: web.Request) -> web.Response:
    return middleware.json_response({"ok": True})


async def _openapi(request: web.Request) -> web.Response:
    return middleware.json_response(openapi.document())
