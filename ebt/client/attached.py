"""`Node`'s methods, on the `serve` that runs in a home.

`progress` and `rate_peer` hold up the caller's loop for one round trip. The node checks an
iterator's arguments at its first step, and a validator runs in the caller's process.
"""

import asyncio
import io
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from dataclasses import replace
from functools import wraps
from itertools import islice
from typing import IO, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from ebt_node.client import archives
from ebt_node.client.arguments import FOR_EVER_SECONDS, binder, finite_seconds, sendable
from ebt_node.client.client import Client
from ebt_node.client.read_method import ReadMethod
from ebt_node.client.subscription import AttachedSubscription
from ebt_node.errors import InvalidInputError, NetworkError, StorageError
from ebt_node.node.arguments import (
    FilePath,
    blob_bytes,
    bytes_or_text,
    check_decryptable,
    check_published,
    check_validator,
    feed_list,
    path_of,
    true_or_false,
    whole_number,
)
from ebt_node.node.attached_files import Attachable, sources_of
from ebt_node.node.feeds import notices
from ebt_node.node.feeds.publisher import MAX_CONTENTS
from ebt_node.node.invites.codes import InviteCode
from ebt_node.node.invites.host import DEFAULT_INVITE_DAYS, shared_logs
from ebt_node.node.logs.retention import Retained, rule_from
from ebt_node.node.maintenance.archive_import import ImportResult
from ebt_node.node.maintenance.backups import Backup
from ebt_node.node.maintenance.migrate import MoveResult, check_folder
from ebt_node.node.maintenance.restore import Restored
from ebt_node.node.node import Node
from ebt_node.node.pubsub.subscriptions import BUFFER_EVENTS, Subscription, Validator
from ebt_node.replication.fetching import Progress
from ebt_node.storage.files.home import Home
from ebt_node.storage.formats import values as log_values
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.keys.box import unseal
from ebt_node.storage.keys.identity import Identity, read_secret
from ebt_node.storage.keys.ids import to_base64
from ebt_node.web.operation import OnProgress, Operation
from ebt_node.web.operations import (
    attachments,
    maintenance,
    migrate,
    network,
    private,
    pub,
    publishing,
    reading,
    retention,
    sharing,
)
from ebt_node.web.operations import blobs as blob_operations
from ebt_node.web.operations import tokens as token_operations
from ebt_node.web.operations import topics as topic_operations
from ebt_node.web.operations.publishing import Content

# How long a method that is no coroutine may hold up its caller's event loop.
BLOCKING_SECONDS = 10

Params = ParamSpec("Params")
Result = TypeVar("Result")


def _calling(
    method: Callable[Concatenate[Node, Params], Coroutine[Any, Any, Result]],
    operation: Operation[..., Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["AttachedNode", Params], Coroutine[Any, Any, Result]]:
    """A coroutine of `Node`, done by an operation that takes the same arguments."""
    by_name = binder(method, operation)

    @wraps(method)
    async def call(self: "AttachedNode", /, *arguments: Any, **keywords: Any) -> Result:
        given = by_name(self, *arguments, **keywords)
        if "timeout" in given:
            given["timeout"] = finite_seconds(given["timeout"])
        return await self._client.call(operation, **given)

    return call


def _iterating(
    method: Callable[Concatenate[Node, Params], AsyncIterator[Result]],
    operation: Operation[..., AsyncIterator[Any]],
) -> Callable[Concatenate["AttachedNode", Params], AsyncIterator[Result]]:
    """An iterator of `Node`, done by a stream that takes the same arguments."""
    by_name = binder(method, operation)

    async def items(client: Client, given: dict[str, Any]) -> AsyncIterator[Result]:
        try:
            async with aclosing(client.stream(operation, **given)) as stream:
                async for item in stream:
                    yield item
        except StorageError:
            if not (given["live"] and client.is_closed):  # A live one ends when its node closes.
                raise

    @wraps(method)
    def iterate(self: "AttachedNode", /, *arguments: Any, **keywords: Any) -> AsyncIterator[Result]:
        given = by_name(self, *arguments, **keywords)
        if "on_closed" in given:  # Or the warning would be in the log of `serve` alone.
            given["on_closed"] = given["on_closed"] or notices.warn
        return items(self._client, given)

    return iterate


class AttachedNode:
    """What `Node.attach` gives: the methods of `Node`, on the `serve` that runs in a home."""

    def __init__(self, home: FilePath) -> None:
        if not (isinstance(home, str | os.PathLike) and os.fspath(home)):
            raise InvalidInputError("the home must be the path of a folder in which `serve` runs")
        self._home = Home.at(home)
        self._opened: tuple[Client, network.Addresses] | None = None
        self._identity: Identity | None = None

    async def __aenter__(self) -> Self:
        if self._opened is not None and not self._client.is_closed:
            raise StorageError("the node is already open")
        client = Client(self._home)
        try:
            self._opened = client, await client.call(network.addresses)
        except BaseException:
            client.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        """`serve` goes on."""
        self._client.close()

    @property
    def id(self) -> str:
        """The node's feed id."""
        return self._when_open()[1].id

    @property
    def address(self) -> str:
        """Where SSB peers and other ebt-nodes could dial the node when it was attached."""
        if (address := self._when_open()[1].address) is None:
            raise NetworkError("this node listens nowhere; start `serve` with --listen HOST:PORT")
        return address

    @property
    def ws_address(self) -> str:
        """Where peers could dial the node by WebSocket when it was attached."""
        if (address := self._when_open()[1].ws_address) is None:
            raise NetworkError("this node takes no WebSockets; start `serve` with --ws")
        return address

    @property
    def libp2p_address(self) -> str:
        """The multiaddr at which libp2p peers could dial the node when it was attached."""
        if (address := self._when_open()[1].libp2p_address) is None:
            raise NetworkError("this node takes no libp2p peers; start `serve` with --libp2p")
        return address

    # Writing.

    follow = _calling(Node.follow, publishing.follow)
    unfollow = _calling(Node.unfollow, publishing.unfollow)
    block = _calling(Node.block, publishing.block)
    unblock = _calling(Node.unblock, publishing.unblock)

    async def publish(
        self, content: Content, *, expect: int | None = None, force: bool = False
    ) -> Message:
        return await self._client.call(publishing.publish, sendable(content), expect, bool(force))

    async def publish_many(
        self, contents: Iterable[Content], *, expect: int | None = None, force: bool = False
    ) -> list[Message]:
        if isinstance(contents, dict | str):
            raise InvalidInputError("publish_many takes a list of contents; use publish for one")
        batch = list(islice(contents, MAX_CONTENTS + 1))
        for index, content in enumerate(batch):
            try:
                batch[index] = sendable(content)
            except InvalidInputError as error:
                position = f"item {index + 1}: " if len(batch) > 1 else ""
                raise InvalidInputError(f"{position}{error}") from None
        return await self._client.call(publishing.publish_many, batch, expect, bool(force))

    async def publish_private(
        self, content: dict[str, Any], to: str | Sequence[str], *, force: bool = False
    ) -> Message:
        readers = list(to) if isinstance(to, list | tuple) else [cast(str, to)]
        sent = sendable(content) if isinstance(content, dict) else {}
        return await self._client.call(private.publish_private, readers, sent, bool(force))

    async def append(
        self,
        log: str,
        *values: object,
        attach: Sequence[Attachable] = (),
        public: bool = False,
        expect: int | None = None,
        force: bool = False,
    ) -> Entry:
        # Through msgpack first, which turns tuples and the like into what a reader will get.
        forms = [log_values.to_json(log_values.unpack(log_values.pack(one))) for one in values]
        options = true_or_false("public", public), expect, bool(force)
        if sources := sources_of(attach):
            body = attachments.files_body(log, forms, sources, *options)
            last = await self._client.call(attachments.append_files, body)
        else:
            last = await self._client.call(publishing.append_entries, log, forms, *options)
        return Entry(
            last.author, last.log, last.sequence, last.timestamp, values[-1], last.attachments
        )

    async def share(
        self, log: str, *feeds: str, from_now: bool = False, force: bool = False
    ) -> None:
        await self._client.call(sharing.share, log, list(feeds), bool(from_now), bool(force))

    async def unshare(self, log: str, *feeds: str, force: bool = False) -> None:
        await self._client.call(sharing.unshare, log, list(feeds), bool(force))

    async def retain(
        self,
        log: str,
        *,
        until_held_by: str | Sequence[str] = (),
        entries: int | None = None,
        days: float | None = None,
        all: bool = False,
    ) -> Retained:
        readers = feed_list("until_held_by", until_held_by)
        rule_from(readers, entries, days, keep_all=bool(all))
        return await self._client.call(retention.retain, log, readers, entries, days, bool(all))

    async def request(
        self, *feeds: str, log: str | None = None, keep: int | None = None, stop: bool = False
    ) -> None:
        await self._client.call(publishing.request, list(feeds), log, keep, bool(stop))

    # Reading.

    get = _calling(Node.get, reading.get)
    clock = _calling(Node.clock, reading.clock)
    logs = _calling(Node.logs, sharing.logs)
    names = _calling(Node.names, reading.names)

    read = cast(
        ReadMethod[AsyncIterator[Message], AsyncIterator[Entry]],
        _iterating(Node.read, reading.read),
    )
    changes = _iterating(Node.changes, reading.read_changes)
    private_messages = _iterating(Node.private_messages, private.read_private)

    def decrypt(self, message: Message) -> Any | None:
        """Done in this process, with the home's secret, which whoever can attach can read."""
        check_decryptable(message)
        self._when_open()
        self._identity = self._identity or read_secret(self._home.secret)
        return unseal(self._identity, message.content)

    # Peers.

    connect = _calling(Node.connect, network.connect)
    disconnect = _calling(Node.disconnect, network.disconnect)
    peers = _calling(Node.peers, network.peers)
    rooms = _calling(Node.rooms, network.rooms)
    sync = _calling(Node.sync, network.sync)
    caught_up = _calling(Node.caught_up, network.caught_up)
    status = _calling(Node.status, network.status)

    async def held_by(
        self,
        message: Message | Entry,
        peers: int = 1,
        *,
        by: str | Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        check_published(message)
        form = (replace(message, value=None) if isinstance(message, Entry) else message).to_json()
        seconds = None if timeout is None else finite_seconds(timeout)
        readers = None if by is None else feed_list("by", by)
        return await self._client.call(network.held_by, form, peers, readers, seconds)

    def progress(self) -> Progress:
        return self._call_blocking(network.progress)

    # Topics.

    topics = _calling(Node.topics, topic_operations.topics)

    def subscribe(
        self, topic: str, *, validator: Validator | None = None, buffer: int = BUFFER_EVENTS
    ) -> Subscription:
        check_validator(validator)
        return AttachedSubscription(self._client, topic, validator, whole_number("buffer", buffer))

    async def broadcast(
        self, topic: str, data: bytes | str, *, min_peers: int = 0, timeout: float | None = None
    ) -> int:
        data = bytes_or_text(data)
        text, encoded = (data, None) if isinstance(data, str) else (None, to_base64(data))
        seconds = FOR_EVER_SECONDS if timeout is None else finite_seconds(timeout)
        sent = await self._client.call(
            topic_operations.broadcast, topic, text, encoded, min_peers, seconds
        )
        return sent.peers

    def rate_peer(self, peer: str, score: float) -> None:
        self._call_blocking(topic_operations.rate_peer, peer, score)

    # Invites and blobs.

    invites = _calling(Node.invites, pub.invites)
    revoke_invite = _calling(Node.revoke_invite, pub.revoke_invite)
    use_invite = _calling(Node.use_invite, pub.use_invite)
    pubs = _calling(Node.pubs, pub.pubs)
    remove_blob = _calling(Node.remove_blob, blob_operations.remove_blob)

    async def create_invite(
        self,
        uses: int = 1,
        *,
        days: float | None = DEFAULT_INVITE_DAYS,
        note: str | None = None,
        share: str | Sequence[str] = (),
    ) -> InviteCode:
        if days == 0:  # To the route, it means for ever.
            raise InvalidInputError("days must be a number above 0, or None for no end")
        logs = shared_logs(share)
        made = await self._client.call(
            pub.create_invite, uses, 0 if days is None else days, note, logs
        )
        return InviteCode(made.invite)

    async def add_blob(self, data: bytes) -> str:
        blob = io.BytesIO(blob_bytes(data))
        return (await self._client.call(blob_operations.add_blob, blob)).id

    async def get_blob(self, id: str, *, timeout: float = 30) -> bytes:
        return b"".join([piece async for piece in self.read_blob(id, timeout=timeout)])

    def read_blob(self, id: str, *, timeout: float = 30) -> AsyncIterator[bytes]:
        seconds = float(timeout) if isinstance(timeout, float) else timeout  # Such as NumPy's.
        return self._client.stream(blob_operations.get_blob, id, seconds)

    blobs = _calling(Node.blobs, blob_operations.blobs)
    gc_blobs = _calling(Node.gc_blobs, blob_operations.gc_blobs)

    # Tokens for the HTTP API.

    tokens = _calling(Node.tokens, token_operations.tokens)
    revoke_token = _calling(Node.revoke_token, token_operations.revoke_token)

    async def create_token(self, *, read_only: bool = False, note: str | None = None) -> str:
        return (await self._client.call(token_operations.create_token, bool(read_only), note)).token

    # Archives and maintenance.

    explain = _calling(Node.explain, maintenance.explain)
    forks = _calling(Node.forks, maintenance.forks)
    verify = _calling(Node.verify, maintenance.verify)
    trim = _calling(Node.trim, retention.trim)
    forget = _calling(Node.forget, maintenance.forget)

    async def export_archive(
        self, output: FilePath | IO[bytes], *feeds: str, on_progress: OnProgress = None
    ) -> int:
        """This process writes the file, so it may lie where `serve` cannot write."""
        return await archives.export_to(self._client, output, feeds, on_progress)

    async def import_archive(
        self,
        source: FilePath | IO[bytes],
        *,
        on_rejected: Callable[[int, str], object] | None = None,
        on_progress: OnProgress = None,
    ) -> ImportResult:
        return await archives.import_from(self._client, source, on_rejected, on_progress)

    async def backup(self, file: FilePath, *, on_progress: OnProgress = None) -> Backup:
        path = path_of(file)
        done = await self._client.call(maintenance.backup, os.path.realpath(path), on_progress)
        return replace(done, path=str(path))

    async def restore(
        self, file: FilePath, *, repair: bool = False, on_progress: OnProgress = None
    ) -> Restored:
        """Always refused, since it replaces the store that `serve` has open."""
        raise StorageError(
            "restore cannot run on an attached node; stop `serve`, then use `Node(home).restore`"
        )

    async def move_in(
        self,
        folder: FilePath,
        *,
        on_problem: Callable[[str], object] | None = None,
        on_progress: OnProgress = None,
    ) -> MoveResult:
        path = str(check_folder(folder, self._home))
        return await self._client.call(migrate.move_in, path, on_problem, on_progress)

    @property
    def _client(self) -> Client:
        return self._when_open()[0]

    def _when_open(self) -> tuple[Client, network.Addresses]:
        if self._opened is None:
            raise StorageError("the node is not open; use it inside `async with Node.attach(...)`")
        return self._opened

    def _call_blocking(
        self,
        operation: Operation[Params, Coroutine[Any, Any, Result]],
        /,
        *arguments: Params.args,
        **keywords: Params.kwargs,
    ) -> Result:
        """For a method that is no coroutine. The caller's loop is busy, so a thread has its own."""
        self._client.check_open()

        async def call() -> Result:
            with closing(Client(self._home)) as client:
                try:
                    async with asyncio.timeout(BLOCKING_SECONDS):
                        return await client.call(operation, *arguments, **keywords)
                except TimeoutError:
                    raise NetworkError(
                        f"the node did not answer in {BLOCKING_SECONDS} s; see its log"
                    ) from None

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, call()).result()
