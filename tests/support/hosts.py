"""A process that serves many tests from a Unix socket, so that only the first pays to start it."""

import atexit
import subprocess
import tempfile


def start_host(command_for):
    """The process and its socket's path. It must print "ready", and stop when its input ends."""
    folder = tempfile.TemporaryDirectory()
    path = f"{folder.name}/socket"
    process = subprocess.Popen(command_for(path), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(lambda: (process.communicate(), folder.cleanup()))
    assert process.stdout.readline() == b"ready\n"
    return process, path
