"""This machine's own addresses, read from its network interfaces. Nothing here sends a packet."""

from ipaddress import IPv4Address, IPv6Address, ip_address

import ifaddr

# Bridges to this machine's own containers and virtual machines, which no other machine can reach.
_INNER_BRIDGES = ("docker", "br-", "virbr", "podman", "cni", "lxc", "lxd", "vboxnet", "vmnet")


def dialable_hosts(host: str) -> list[str]:
    """The hosts, best first, at which others can dial a listener that is bound to `host`.

    That is `host` itself, unless it stands for every interface. A machine that is on no network
    gives its loopback address.
    """
    if not is_every_interface(host):
        return [host]
    found = [
        (adapter.nice_name, ip_address(ip.ip if isinstance(ip.ip, str) else ip.ip[0]))
        for adapter in ifaddr.get_adapters()
        for ip in adapter.ips
        if ip.is_IPv4 or ":" in host
    ]
    found.sort(key=lambda entry: _rank(*entry))
    return [str(ip) for _, ip in found if _is_dialable(ip)] or ["127.0.0.1"]


def is_every_interface(host: str) -> bool:
    """Whether the host is one that can be listened on and never dialled, such as 0.0.0.0."""
    try:
        return ip_address(host).is_unspecified
    except ValueError:
        return not host


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def limited_reach(host: str) -> str | None:
    """Words for where alone a host can be dialled. None if that may be anywhere."""
    if is_loopback(host):
        return "on this machine"
    try:
        return None if ip_address(host).is_global else "on this machine's own network"
    except ValueError:
        return None


def _is_dialable(ip: IPv4Address | IPv6Address) -> bool:
    """A link-local IPv6 address needs a zone, which only the dialler can name."""
    return not (ip.is_loopback or (ip.version == 6 and ip.is_link_local))


def _rank(adapter: str, ip: IPv4Address | IPv6Address) -> tuple[bool, bool, int, bool]:
    return adapter.startswith(_INNER_BRIDGES), ip.is_link_local, ip.version, not ip.is_global
