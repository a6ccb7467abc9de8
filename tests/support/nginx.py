"""A real nginx on loopback, as a reverse proxy."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.programs import need

_BUFFERS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
_CONFIG = """
daemon off; pid pid; events {{}}
http {{
    access_log off; proxy_max_temp_file_size 0; {buffers}
    server {{ listen 127.0.0.1:{port}; location /node/ {{ proxy_pass {url}/; {more} }} }}
}}
"""


@asynccontextmanager
async def nginx_before(url, more=""):
    """Gives the URL, with a path, under which it serves `url`. `more` are more directives."""
    program = need("nginx", "/usr/sbin/nginx", package="nginx")
    with TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        buffers = " ".join(f"{kind}_temp_path {kind};" for kind in _BUFFERS)
        config = Path(folder, "nginx.conf")
        config.write_text(_CONFIG.format(buffers=buffers, port=port, url=url, more=more))
        listener.setblocking(False)
        process = await asyncio.create_subprocess_exec(
            *(program, "-p", folder, "-c", config, "-e", "errors"),
            # nginx takes over the sockets named here, so there is no wait for it to listen.
            env=os.environ | {"NGINX": f"{listener.fileno()};"},
            pass_fds=[listener.fileno()],
        )
        try:
            yield f"http://localhost:{port}/node"
        finally:
            process.terminate()
            await process.wait()
