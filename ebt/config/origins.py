"""Reads the setting `http_origins`."""

import re
from ipaddress import IPv6Address
from urllib.parse import urlsplit

from ebt_node import pasted
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.interfaces import is_loopback

_DEFAULT_PORTS = {"http": 80, "https": 443}
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")


def parse_origin(text: str) -> str:
    """An origin as a browser writes it in the header `Origin`, from what a person typed.

    With no scheme it is https, or http on loopback.
    """
    typed = pasted.unwrap(text)
    refusal = InvalidInputError(
        f"{typed[:100]!r} in http_origins is not one app's origin; name each in full, such as"
        " https://app.example.org or http://localhost:5173"
    )
    try:
        parts = urlsplit(typed if "://" in typed else f"//{typed}")
        host, port = parts.hostname or "", parts.port
        scheme = parts.scheme or ("http" if is_loopback(host) else "https")
        host = f"[{IPv6Address(host)}]" if ":" in host else host.encode("idna").decode().lower()
    except ValueError:
        raise refusal from None
    has_port = port not in (None, _DEFAULT_PORTS.get(scheme))
    origin = f"{scheme}://{host}:{port}" if has_port else f"{scheme}://{host}"
    # Any file or sandboxed frame has the origin "null".
    if not _ORIGIN.fullmatch(origin) or "@" in parts.netloc or scheme == "file" or host == "null":
        raise refusal
    if parts.path.strip("/") or parts.query or parts.fragment:
        raise InvalidInputError(
            f"a browser cannot tell one page of {origin} from another; write just that in"
            " http_origins, to let them all in"
        )
    return origin
