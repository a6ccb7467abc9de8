"""Three real nodes, driven at random beside a model of what each has signed, holds and may read."""

import asyncio
import itertools
import math
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from ebt_node import (
    Entry,
    InvalidInputError,
    NetworkError,
    Node,
    NotFoundError,
    PrivateLogError,
    PublishRefusedError,
)
from tests.support.nodes import PATIENCE_SECONDS, collect, post

RUNS, STEPS = (1000, 80) if os.environ.get("EBT_NODE_LONG") else (16, 40)
LOG = "log"
QUIET = {"on_gap": lambda _: None, "on_closed": lambda _: None}
NAMES = ("ann", "bob", "cat")
# The one whose log is public.
PUBLIC = "ann"
anyone = st.sampled_from(NAMES)
PAIRS = list(itertools.permutations(NAMES, 2))
pairs = st.sampled_from(PAIRS)
ways_to_trim = st.sampled_from(["force", "safe", "everywhere"])
private_pairs = st.sampled_from([pair for pair in PAIRS if pair[0] != PUBLIC])


@dataclass(eq=False)
class Model:
    """What is known of one node from the answers that it has given."""

    name: str
    node: Node = None
    # All that it has acknowledged: the ids of its messages, and the values of its log.
    messages: list = field(default_factory=list)
    entries: list = field(default_factory=list)
    # Its contact verbs, as (sequence, verb, contact, private).
    verbs: list = field(default_factory=list)
    # What it has requested, each with its `keep`.
    requests: dict = field(default_factory=dict)
    # Its heads, which only `forget` and `restore` may lower, and the highest that each has been.
    clock: dict = field(default_factory=dict)
    highest: dict = field(default_factory=dict)
    # The requests that its backup has, and the stores that restoring has set aside.
    backed_up: dict = None
    set_aside: list = field(default_factory=list)
    # The entries that it holds of each log, and all that it has ever held.
    held: dict = field(default_factory=dict)
    ever_held: set = field(default_factory=set)
    # The names of its log's readers. For each name and entry that is open to it: a length of the
    # main feed by which the grant had been made.
    readers: set = field(default_factory=set)
    opened: dict = field(default_factory=dict)
    first_grants: dict = field(default_factory=dict)
    # Its trims of every replica, as (sequence on the main feed, before).
    trims: list = field(default_factory=list)
    # Its place in `changes`, and the entries that this has given and that it still holds.
    cursor: str = None
    seen: set = field(default_factory=set)

    @property
    def id(self):
        return self.node.id

    @property
    def log(self):
        return f"{self.id}/{LOG}"

    def is_whole(self):
        heads = self.clock.get(self.id, 0), self.clock.get(self.log, 0)
        return heads == (len(self.messages), len(self.entries))

    def holds(self, author):
        return self.held.get(author.log, range(1, 1))

    def trimmed_before(self, author):
        """By the trims that it holds of the author's main feed."""
        held = self.clock.get(author.id, 0)
        return max((before for at, before in author.trims if at <= held), default=1)

    def may_read(self, author, sequence):
        return author is self or author.name == PUBLIC or (self.name, sequence) in author.opened

    def must_read(self, author, sequence):
        granted_by = author.opened.get((self.name, sequence), 0)
        return self.may_read(author, sequence) and granted_by <= self.clock.get(author.id, 0)

    def is_reader(self, author):
        granted_by = author.first_grants.get(self.name, math.inf)
        return author.name == PUBLIC or granted_by <= self.clock.get(author.id, 0)

    def open_to(self, names, sequences):
        for pair in itertools.product(names, sequences):
            self.opened.setdefault(pair, len(self.messages))

    def blocks(self, contact, reader, sequence=None):
        """By the most that `reader` has ever held of this feed. Only its author reads it all."""
        sequence = reader.highest.get(self.id, 0) if sequence is None else sequence
        blocking = False
        for at, verb, whom, private in self.verbs:
            if whom is contact and at <= sequence and (reader is self or not private):
                blocking = {"block": True, "unblock": False}.get(verb, blocking)
        return blocking

    def may_block(self, contact, reader):
        """While part of the feed is missing, a block that was lifted may count again."""
        held, highest = reader.clock.get(self.id, 0), reader.highest.get(self.id, 0)
        places = [highest] if held == highest else range(highest + 1)
        return any(self.blocks(contact, reader, sequence) for sequence in places)

    def wants(self, author, key):
        if author is self:
            return True
        if self.may_block(author, self):
            return False
        held = self.clock.get(self.id, 0)
        said = [v for at, v, whom, _ in self.verbs if whom is author and at <= held and "foll" in v]
        follows = said[-1:] == ["follow"] or author.log in self.requests
        return key in self.requests or (key == author.id and follows)


class ThreeNodes(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.runner = asyncio.Runner()
        self.models = {name: Model(name) for name in NAMES}
        for model in self.models.values():
            self.start(model)

    def teardown(self):
        try:
            for model in self.models.values():
                self.recover_own(model)
        finally:
            for model in self.models.values():
                self.run(model.node.__aexit__())
            self.runner.close()
            shutil.rmtree(self.folder)

    def run(self, work):
        return self.runner.run(asyncio.wait_for(work, PATIENCE_SECONDS))

    def start(self, model):
        model.node = self.run(Node(self.folder / model.name, listen="127.0.0.1:0").__aenter__())

    def observe(self, model, *, may_shrink=False, trims_own=False):
        clock = self.run(model.node.clock())
        for key, before in model.clock.items():
            assert may_shrink or clock.get(key, 0) >= before, f"{model.name} lost part of {key}"
        model.clock = clock
        for key, head in clock.items():
            model.highest[key] = max(head, model.highest.get(key, 0))
        logs = self.run(model.node.logs())
        held = {f"{one.author}/{LOG}": range(one.first, one.last + 1) for one in logs if one.last}
        for author in self.models.values():
            before, now = model.holds(author), held.get(author.log, range(1, 1))
            is_kept = author is model or (
                model.is_reader(author) and not model.requests.get(author.log)
            )
            if is_kept and before and not (may_shrink or trims_own):
                assert now.start <= max(before.start, model.trimmed_before(author)), "it jumped"
            model.ever_held |= {(author.name, sequence) for sequence in now}
        model.held = held
        self.run(self.follow_changes(model))

    async def follow_changes(self, model):
        """An entry may come again only if it was dropped in between."""
        by_id = {author.id: author for author in self.models.values()}
        model.seen = {(id, at) for id, at in model.seen if at in model.holds(by_id[id])}
        for cursor, item in await collect(model.node.changes(model.cursor, **QUIET)):
            model.cursor = cursor
            if isinstance(item, Entry):
                assert (item.author, item.sequence) not in model.seen, "an entry came twice"
                model.seen.add((item.author, item.sequence))

    def sign(self, model, call, **observing):
        """What `call` returns, or True. None if the node is held, and the model agrees."""
        before = len(model.messages)
        try:
            signed = self.run(call(force=False))
        except PublishRefusedError:
            assert model.set_aside, "a node that was never restored is held"
            if not model.is_whole():
                return None
            signed = self.run(call(force=True))
        new = self.run(collect(model.node.read("me", start=model.clock.get(model.id, 0) + 1)))
        assert [m.sequence for m in new] == list(range(before + 1, before + 1 + len(new))), "a fork"
        model.messages += [message.id for message in new]
        self.observe(model, **observing)
        return signed or True

    def recover_own(self, model):
        """All that a node has acknowledged is in its store, or in one that a restore set aside."""

        async def fetch_from(store):
            node = Node(tempfile.mkdtemp(dir=self.folder), secret=secret)
            await node.restore(store)
            async with node, Node(None, listen="127.0.0.1:0") as relay:
                await relay.request(model.id, log=LOG)
                await node.sync(relay.address)
                try:
                    await model.node.sync(relay.address)
                except NetworkError as gap:  # It says how to pass over what was trimmed.
                    before = int(re.search(r"before ([0-9]+) with --force", str(gap))[1])
                    await model.node.trim(LOG, before=before, force=True)
                    await model.node.sync(relay.address)

        secret = self.folder / model.name / "secret"
        for store in reversed(model.set_aside):
            if not model.is_whole():
                self.run(fetch_from(store))
                self.observe(model, trims_own=True)
        assert model.is_whole(), f"{model.name} has lost something that it acknowledged"

    @initialize(keeps=st.lists(st.sampled_from(["nothing", None, 2]), min_size=6, max_size=6))
    def begin(self, keeps):
        """Few random steps would do anything among nodes that hold and want nothing."""
        for name in NAMES:
            self.append(name, 3)
        for pair, keep in zip(PAIRS, keeps, strict=True):
            if keep != "nothing":
                self.request(pair, LOG, keep)
        for pair in (("bob", "ann"), ("cat", "bob")):
            self.share(pair, from_now=False)
        for name in NAMES:
            self.backup(name)

    @rule(name=anyone)
    def publish(self, name):
        model = self.models[name]
        self.sign(model, lambda force: model.node.publish(post(), force=force))

    @rule(name=anyone, blocks=st.integers(1, 4))
    def append(self, name, blocks):
        model = self.models[name]
        for _ in range(blocks):
            value = len(model.entries) * 10
            entry = self.sign(model, partial(model.node.append, LOG, value, public=name == PUBLIC))
            if entry is not None:
                model.entries.append(value)
                assert entry.sequence == len(model.entries), "a fork"
                model.open_to(model.readers, [entry.sequence])

    @rule(pair=private_pairs, from_now=st.booleans())
    def share(self, pair, from_now):
        model, reader = map(self.models.get, pair)
        share = partial(model.node.share, LOG, reader.id, from_now=from_now)
        if not model.may_block(reader, model) and self.sign(model, share):
            model.readers.add(reader.name)
            model.first_grants.setdefault(reader.name, len(model.messages))
            model.open_to([reader.name], [] if from_now else range(1, len(model.entries) + 1))

    @rule(pair=private_pairs)
    def unshare(self, pair):
        model, reader = map(self.models.get, pair)
        if self.sign(model, partial(model.node.unshare, LOG, reader.id)):
            model.readers.discard(reader.name)

    @rule(name=anyone, keep=st.integers(0, 3), how=ways_to_trim)
    def trim(self, name, keep, how):
        model = self.models[name]
        held, signed = model.holds(model), len(model.messages)
        before = max(1, held.stop - keep)
        trim = partial(model.node.trim, LOG, before=before)
        if how == "everywhere":
            if self.sign(model, partial(trim, everywhere=True), trims_own=True) is None:
                return
            if len(model.messages) > signed:
                model.trims.append((len(model.messages), before))
        else:
            try:
                self.run(trim(force=how == "force"))
            except InvalidInputError as error:
                assert how == "safe" and "only copy" in str(error)
                before = held.start
            self.observe(model, trims_own=True)
        assert model.holds(model) == range(max(before, held.start), held.stop)
        if how == "safe":
            copies = set().union(*(m.ever_held for m in self.models.values() if m is not model))
            assert {(name, sequence) for sequence in range(held.start, before)} <= copies

    @rule(pair=pairs, keep=st.integers(0, 1), how=ways_to_trim)
    def leave_behind(self, pair, keep, how):
        """Single steps seldom trim past the end of a copy, and then meet its holder."""
        self.sync([pair])
        self.append(pair[0], 2)
        self.trim(pair[0], keep, how)
        self.sync([pair])

    @rule(pair=pairs, verb=st.sampled_from(["follow", "unfollow", "unblock"]))
    def relate(self, pair, verb, **options):
        model, other = map(self.models.get, pair)
        method = getattr(model.node, verb)
        if message := self.sign(model, lambda force: method(other.id, force=force, **options)):
            private = isinstance(message.content, str)
            model.verbs.append((message.sequence, verb, other, private))
            if verb == "block":
                model.readers.discard(other.name)

    @rule(pair=pairs, private=st.booleans())
    def block(self, pair, private):
        self.relate(pair, "block", private=private)

    @rule(pair=pairs, log=st.sampled_from([None, LOG]), keep=st.none() | st.integers(1, 3))
    def request(self, pair, log, keep):
        model, author = map(self.models.get, pair)
        self.run(model.node.request(author.id, log=log, keep=keep if log else None))
        model.requests[author.log if log else author.id] = keep if log else None
        self.observe(model)

    @rule(route=st.lists(pairs, min_size=1, max_size=4))
    def sync(self, route):
        for pair in route:
            self.sync_once(*map(self.models.get, pair))

    def sync_once(self, one, other):
        ways, everyone = ((one, other), (other, one)), self.models.values()
        forbidden = [
            (taker, key, taker.clock.get(key, 0))
            for giver, taker in ways
            for author in everyone
            if author.blocks(taker, giver) or giver.blocks(taker, giver)
            for key in (author.id, author.log)
        ]
        failure, own_starts = None, [model.holds(model).start for model in (one, other)]
        try:
            missing = self.run(one.node.sync(other.node.address)).missing
        except NetworkError as error:
            failure = str(error)
        self.run(self.parted(other.node))
        for model in (one, other):
            self.observe(model)
        for taker, key, before in forbidden:
            assert taker.clock.get(key, 0) == before, f"{taker.name} was served against a block"
        for model, start in zip((one, other), own_starts, strict=True):
            assert model.set_aside or model.holds(model).start == start, "a trim was undone"
        if failure is None:
            for giver, taker in ways:
                self.check_level(giver, taker, missing)
        else:
            is_blocked = any(giver.may_block(taker, giver) for giver, taker in ways)
            has_gap = any(m.holds(author).start > 1 for m in (one, other) for author in everyone)
            assert is_blocked or (has_gap and "not level" in failure), failure

    def check_level(self, giver, taker, missing):
        for author in self.models.values():
            if author.may_block(taker, giver) or not giver.wants(author, author.id):
                continue
            if taker.wants(author, author.id):
                assert taker.clock.get(author.id, 0) >= giver.clock.get(author.id, 0), "not level"
            if taker.wants(author, author.log):
                self.check_log(giver.holds(author), taker, author, missing)

    def check_log(self, theirs, taker, author, missing):
        ours, keep = taker.holds(author), taker.requests.get(author.log)
        if ours.stop < theirs.stop:
            assert theirs.start > ours.stop, "not level"
            assert (keep and not theirs) or any(author.log in text for text in missing), "silence"
        elif author is not taker and theirs.stop >= ours.start:
            start = max(theirs.start, taker.trimmed_before(author), ours.stop - (keep or math.inf))
            assert ours.start <= start, "the past was not fetched"

    async def parted(self, node):
        while await node.peers():
            await asyncio.sleep(0.001)

    @rule(name=anyone)
    def backup(self, name):
        model = self.models[name]
        (self.folder / f"{name}.backup").unlink(missing_ok=True)
        self.run(model.node.backup(self.folder / f"{name}.backup"))
        model.backed_up = dict(model.requests)

    @rule(name=anyone)
    def restore(self, name):
        model = self.models[name]
        self.run(model.node.__aexit__())
        done = self.run(Node(self.folder / name).restore(self.folder / f"{name}.backup"))
        model.set_aside.append(done.set_aside)
        model.requests, model.cursor, model.seen = dict(model.backed_up), None, set()
        self.start(model)
        self.observe(model, may_shrink=True)

    @precondition(lambda self: not all(model.is_whole() for model in self.models.values()))
    @rule()
    def recover(self):
        for model in self.models.values():
            self.recover_own(model)

    @rule(pair=pairs, log=st.sampled_from([None, LOG]))
    def forget(self, pair, log):
        model, author = map(self.models.get, pair)
        keys = {author.log} if log else {author.id, author.log}
        try:
            self.run(model.node.forget(author.id, log=log))
        except NotFoundError:
            assert not keys & {*model.clock, *model.requests}
        for key in keys:
            model.clock.pop(key, None)
            model.held.pop(key, None)
            model.requests.pop(key, None)
        self.observe(model)
        assert not keys & model.clock.keys()

    @rule(name=anyone)
    def restart(self, name):
        self.run(self.models[name].node.__aexit__())
        self.start(self.models[name])
        self.observe(self.models[name])

    @invariant()
    def every_copy_is_of_what_was_acknowledged(self):
        self.run(self.check_copies())

    async def check_copies(self):
        for model, author in itertools.product(self.models.values(), repeat=2):
            ids = [message.id async for message in model.node.read(author.id)]
            assert ids == author.messages[: model.clock.get(author.id, 0)]
            held, entries = model.holds(author), []
            with suppress(PrivateLogError):
                entries = await collect(model.node.read(author.id, log=LOG, **QUIET))
            read = {entry.sequence for entry in entries}
            assert held.stop - 1 == model.clock.get(author.log, 0)
            assert all(entry.value == author.entries[entry.sequence - 1] for entry in entries)
            assert {at for at in held if model.must_read(author, at)} <= read, "it cannot read"
            assert read <= {at for at in held if model.may_read(author, at)}, "a leak"
            assert read == {at for id, at in model.seen if id == author.id}, "changes differs"
            has_blocked = any(verb[1:3] == ("block", author) for verb in model.verbs)
            if held and author is not model and not has_blocked:
                assert held.start >= model.trimmed_before(author), "a trim was not obeyed"


@pytest.mark.slow
@pytest.mark.timeout(0 if RUNS > 100 else 300)
def test_nothing_is_lost_or_leaks_and_a_sync_that_succeeds_is_level():
    phases = (Phase.generate,)  # Shrinking real nodes takes hours. The seed replays a failure.
    chosen = settings(max_examples=RUNS, stateful_step_count=STEPS, phases=phases)
    run_state_machine_as_test(ThreeNodes, settings=chosen)
