"""Asks one peer which of our wanted blobs it holds, and sees those through."""

import hashlib
from functools import partial
from typing import NamedTuple

from ebt_node.errors import NetworkError
from ebt_node.netproto.ssb import blobs
from ebt_node.node.blobs.fetching import Fetcher, ask
from ebt_node.node.blobs.wants import OWN_WANT, Wants
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.network.blob_surveys import last_survey, record_survey


class Survey(NamedTuple):
    """How far a peer has answered."""

    # The wants that the peer has answered for, and its fingerprint when it was asked.
    answered: set[bytes]
    fingerprint: str | None
    # Why it has not answered for all.
    error: NetworkError | None = None


class Surveyor:
    """Surveys one peer. An ebt-node is not asked again until its blobs or our wants change."""

    def __init__(
        self,
        peer: SsbPeer,
        fetcher: Fetcher,
        blob_store: BlobStore,
        wants: Wants,
        store: Store,
        committer: Committer,
    ) -> None:
        self._peer = peer
        self._store = store
        self._committer = committer
        self._wants = wants
        self._fetcher = fetcher
        # What was left for these limits is asked for again once they change.
        self._limits = blob_store.max_blob_bytes, blob_store.budget

    async def ask(self, fingerprint: str | None, *, barrier: bool = False) -> Survey:
        """With `barrier` we call even with nothing to ask, which JavaScript never answers."""
        wanted, state = self._wants.own(), self._state(fingerprint)
        # An attachment is on its way, so the peer has to know of the want when it comes.
        attached = [digest for digest in wanted if self._wants.number(digest) != OWN_WANT]
        named = [digest for digest in wanted if self._wants.number(digest) == OWN_WANT]
        if named and await self._store.read(last_survey, self._peer.id) == state:
            wanted, named = attached, []
        options = [] if fingerprint is None else [blobs.NOT_TO_PASS_ON]
        try:
            for at in range(0, len(attached), blobs.IDS_A_PACKET):
                await self._ask_about(attached[at : at + blobs.IDS_A_PACKET], *options)
            for at in range(0, max(len(named), barrier), blobs.IDS_A_PACKET):
                await self._ask_about(named[at : at + blobs.IDS_A_PACKET])
        except NetworkError as error:
            return Survey(set(), fingerprint, error)
        return Survey(set(wanted), fingerprint)

    async def finish(self, survey: Survey) -> None:
        """Wait for the downloads. Only a survey that left nothing to fetch is remembered."""
        await self._fetcher.finish()
        is_whole = survey.answered and survey.answered >= set(self._wants.own())
        if is_whole and survey.fingerprint is not None and self._fetcher.failure() is None:
            state = self._state(survey.fingerprint)
            await self._committer.submit(partial(record_survey, peer=self._peer.id, state=state))

    async def _ask_about(self, digests: list[bytes], *options: object) -> None:
        held = await ask(self._peer, blobs.HAS, list(map(blobs.blob_id, digests)), *options)
        self._peer.progress_count += 1
        for digest, has in zip(digests, held if isinstance(held, list) else (), strict=False):
            if has is True:
                self._fetcher.offer(digest)

    def _state(self, fingerprint: str | None) -> bytes:
        rest = repr((fingerprint, self._limits)).encode()
        return hashlib.sha256(self._wants.fingerprint() + rest).digest()
