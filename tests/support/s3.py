"""An S3 server on loopback: moto, in a process of its own. Run as a program, this is it."""

import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager

# With these, no client looks for an account or a host anywhere else.
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": "the-secret-of-the-tests",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
}
BUCKET = "fleet"


@contextmanager
def serving():
    """The URL of a server that has the one bucket."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-P", __file__], **pipes, text=True) as server:
        url = server.stdout.readline().strip()
        urllib.request.urlopen(urllib.request.Request(f"{url}/{BUCKET}", method="PUT")).close()
        yield url


def _serve():
    import logging

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, lock = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ, start_response):
        """A conditional write must be atomic, and moto's is a check and then a write."""
        with lock:
            return app(environ, start_response)

    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.port}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
