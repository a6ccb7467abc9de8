"""Runs commands in forks of one process that has loaded the package, at a fifth of the cost.

As a program, `fork_server.py serve SOCKET [MODULE…]` is that process, and ends with its input.
`fork_server.py run SOCKET ARGUMENT…` stands in for the command: it lends a fork its own standard
streams, folder and environment, and exits as the fork did.
"""

import marshal
import os
import sys
from _socket import AF_UNIX, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, socket  # It loads at once.

MAX_REQUEST_BYTES = 1 << 20
STREAMS = (0, 1, 2)


def start(path, arguments, streams):
    """The id of a new fork, and a socket that gives its status. Closing that kills the fork."""
    server = socket(AF_UNIX, SOCK_SEQPACKET)
    server.connect(path)
    os.umask(umask := os.umask(0o077))
    request = marshal.dumps((arguments, os.getcwd(), dict(os.environ), umask))
    lent = b"".join(stream.to_bytes(4, sys.byteorder) for stream in streams)
    server.sendmsg([request], [(SOL_SOCKET, SCM_RIGHTS, lent)])
    return next_number(server), server


def next_number(server):
    return marshal.loads(server.recv(100))


def run(path, *arguments):
    _, server = start(path, arguments, STREAMS)
    status = next_number(server)
    sys.exit(status if status >= 0 else 128 - status)


def serve(path, *modules):
    import gc
    import importlib
    import pkgutil
    import select
    import signal
    import socket

    from ebt_node.cli import commands
    from ebt_node.cli.main import main
    from ebt_node.node import node  # noqa: F401
    from ebt_node.node.pubsub import service  # noqa: F401

    for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        importlib.import_module(module.name)
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(AF_UNIX, SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request, streams, _, _ = socket.recv_fds(client, MAX_REQUEST_BYTES, len(STREAMS))
            if command := os.fork():
                client.send(marshal.dumps(command))
                ended = os.pidfd_open(command)
                if ended not in select.select([ended, client], [], [])[0]:
                    os.kill(command, signal.SIGKILL)  # The test has given up on it.
                client.send(marshal.dumps(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])))
                os._exit(0)
        become(streams, *marshal.loads(request))
        main()


def become(streams, arguments, folder, environment, umask):
    for stream, lent in zip(STREAMS, streams, strict=True):
        os.dup2(lent, stream)
        os.close(lent)
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
