"""The folder of a JavaScript SSB installation, as `move-in` finds it."""

import hashlib

from ebt_node.storage.keys.identity import write_secret
from tests.support.signed import ANN


def flume_log(records, deleted=()):
    log = b""
    for number, record in enumerate(records, 1):
        data = b'{"value":%b,"timestamp":1}' % record.body
        size = len(data).to_bytes(4)
        log += size + (bytes(len(data)) if number in deleted else data) + size
        log += (len(log) + 4).to_bytes(4)
    return log


def dot_ssb(place, log=None, blobs=()):
    folder = place / "dot-ssb"
    (folder / "flume").mkdir(parents=True)
    write_secret(folder / "secret", ANN)
    if log is not None:
        (folder / "flume" / "log.offset").write_bytes(log)
    for data in blobs:
        blob_path(folder, data).parent.mkdir(parents=True, exist_ok=True)
        blob_path(folder, data).write_bytes(data)
    return folder


def blob_path(folder, data):
    name = hashlib.sha256(data).hexdigest()
    return folder / "blobs" / "sha256" / name[:2] / name[2:]


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }
