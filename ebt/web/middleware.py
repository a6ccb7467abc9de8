"""What every HTTP request passes: the checks before it, and the one shape of its errors."""

from contextvars import ContextVar

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from ebt_node.errors import EbtError, GapError, InvalidInputError
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.node.node import services_of
from ebt_node.node.runtime import log
from ebt_node.web import cors, error_codes, home_socket, json_codec
from ebt_node.web.access import SIGN_IN_PATH, Access, Caller
from ebt_node.web.bodies import ACCESS, CUT_SHORT, NODE
from ebt_node.web.error_codes import ForbiddenError, UnauthorizedError
from ebt_node.web.operation import CURSOR_HEADER
from ebt_node.web.roles import Role

ASSETS_PATH = "/dashboard/"
# The dashboard's page and its assets are the same for every node, and hold no secret.
OPEN_PATHS = ("/", "/healthz", SIGN_IN_PATH)
# A browser can set no header on a WebSocket, so it offers this subprotocol, and then its token.
TOKEN_PROTOCOL = "bearer"

# The least role of each route.
ROLES = web.AppKey("roles", dict[web.AbstractRoute, Role])
# Who sent the request, once it is admitted. aiohttp gives each request a context of its own.
CALLER = ContextVar[Caller]("caller")

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NO_SESSIONS = "only the dashboard signs in; a page of another origin sends a token"
_REFUSALS = {
    400: ("invalid_input", "the request is malformed; see /openapi.json"),
    404: ("not_found", "there is no such route; see /openapi.json"),
    405: ("method_not_allowed", "this route takes another method; see the Allow header"),
    413: ("too_large", "the body is over the limit; send it in parts"),
}


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        body=json_codec.dumps(value), status=status, content_type="application/json"
    )


def refusal(status: int, code: str, message: str) -> web.Response:
    response = json_response(error_codes.form(code, message), status)
    if status == 401:
        response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    return response


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await _admit(request, handler)
    except Exception as error:
        return _unless_begun(_answer_to(error, request), request)


@web.middleware
async def guard_socket(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Only the home's owner can open its socket, so no token is asked for."""
    try:
        _check_network(request)
        return await handler(request)
    except EbtError as error:
        answer = json_response(error, error_codes.status_and_code(error)[0])
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        answer = refusal(404, "failed", error_codes.OTHER_VERSION)
    except Exception as error:
        answer = _answer_to(error, request)
    return _unless_begun(answer, request)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


async def sign_in(request: web.Request) -> web.Response:
    """The page keeps the session itself. A cookie would go to every port of the host."""
    access = request.app[ACCESS]
    if not access.codes.spend(request.query.get("code", "")):
        return refusal(401, "unauthorized", "the link is used or old; run `ebt-node dashboard`")
    return json_response({"session": access.sessions.issue()})


def _caller_of(request: web.Request, access: Access) -> Caller:
    scheme, _, bearer = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if not scheme:
        scheme, _, bearer = request.headers.get(hdrs.SEC_WEBSOCKET_PROTOCOL, "").partition(",")
        is_bearer = scheme.strip() == TOKEN_PROTOCOL
    else:
        is_bearer = scheme.lower() == "bearer"
    caller = access.caller(bearer.strip()) if is_bearer else None
    if caller is None:
        raise UnauthorizedError(
            "send `Authorization: Bearer TOKEN`, with a token from `ebt-node token create` or the"
            " file `token` of the node's home, or sign in with `ebt-node dashboard`"
        )
    return caller


async def _admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    app, path = request.app, request.path
    access = app[ACCESS]
    is_foreign = _check_host_and_origin(request, access)
    if is_foreign and cors.is_preflight(request):
        return cors.preflight()
    if is_foreign and path == SIGN_IN_PATH:
        raise ForbiddenError(_NO_SESSIONS)
    if path in OPEN_PATHS or path.startswith(ASSETS_PATH):
        return await handler(request)
    caller = _caller_of(request, access)
    if is_foreign and caller.role is Role.DASHBOARD:
        raise ForbiddenError(_NO_SESSIONS)
    if (unknown := request.match_info.http_exception) is not None:
        raise unknown
    caller.check(app[ROLES].get(request.match_info.route, Role.READ_WRITE))
    CALLER.set(caller)
    if caller.token is None:
        return await handler(request)
    return await access.until_revoked(caller.token, handler(request))


def _check_host_and_origin(request: web.Request, access: Access) -> bool:
    """Returns whether the request is from a page of another origin, which is then a listed one."""
    headers = request.headers
    host, origin = headers.get(hdrs.HOST, "localhost"), headers.get(hdrs.ORIGIN)
    if not access.is_own_host(host):
        raise ForbiddenError("that Host is not this node; add it to `http_hosts`")
    # A proxy may rewrite Host. The browser still knows its own page, and no script can set this.
    is_own_page = headers.get("Sec-Fetch-Site") == "same-origin"
    if origin is None or is_own_page or origin in (f"http://{host}", f"https://{host}"):
        return False
    if origin not in access.origins:
        raise ForbiddenError(
            f"a page of {origin[:200]!r} may not call this node; add it to `http_origins`"
        )
    return True


def _check_network(request: web.Request) -> None:
    if (caps := request.headers.get(home_socket.NETWORK_HEADER)) is None:
        return
    own = services_of(request.app[NODE]).present_config().caps
    if parse_caps(caps) != parse_caps(own):
        raise InvalidInputError(
            "the running node is on another network; leave --caps out, or restart `serve` with it"
        )


def _unless_begun(failure: web.Response, request: web.Request) -> web.Response:
    """Once an answer has begun, only a broken connection can say that it is not whole."""
    if request.writer.output_size:
        raise ConnectionAbortedError from None
    return failure


def _answer_to(error: Exception, request: web.Request) -> web.Response:
    if isinstance(error, EbtError):
        answer = refusal(*error_codes.status_and_code(error), str(error))
        if isinstance(error, GapError) and error.cursor is not None:
            answer.headers[CURSOR_HEADER] = error.cursor
        return answer
    if isinstance(error, web.HTTPException):
        answer = refusal(error.status, *_REFUSALS.get(error.status, ("failed", error.reason)))
        if hdrs.ALLOW in error.headers:
            answer.headers[hdrs.ALLOW] = error.headers[hdrs.ALLOW]
        return answer
    if isinstance(error, ConnectionError | web.RequestPayloadError):
        return refusal(400, "invalid_input", CUT_SHORT)
    log.error("%s %s failed", request.method, request.path, exc_info=error)
    return refusal(500, "internal", error_codes.BUG)
