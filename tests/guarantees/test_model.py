"""Three real nodes, driven at random beside a model of what each has signed, holds and knows."""

import asyncio
import io
import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass, field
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

from ebt_node import NetworkError, Node, NotFoundError, PublishRefusedError
from tests.support.nodes import PATIENCE_SECONDS, collect, post

RUNS, STEPS = (1000, 80) if os.environ.get("EBT_NODE_LONG") else (25, 50)
LOG = "log"
NAMES = ("ann", "bob", "cat")
anyone = st.sampled_from(NAMES)
pairs = st.sampled_from(list(itertools.permutations(NAMES, 2)))


@dataclass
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

    @property
    def id(self):
        return self.node.id

    @property
    def log(self):
        return f"{self.id}/{LOG}"

    def is_whole(self):
        heads = self.clock.get(self.id, 0), self.clock.get(self.log, 0)
        return heads == (len(self.messages), len(self.entries))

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

    def observe(self, model, *, may_shrink=False):
        clock = self.run(model.node.clock())
        for key, before in model.clock.items():
            assert may_shrink or clock.get(key, 0) >= before, f"{model.name} lost part of {key}"
        model.clock = clock
        for key, head in clock.items():
            model.highest[key] = max(head, model.highest.get(key, 0))

    def sign(self, model, call):
        """What `call` returns, or None if the node is held and the model agrees that it must be."""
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
        self.observe(model)
        return signed

    def recover_own(self, model):
        """All that a node has acknowledged is in its store, or in one that a restore set aside."""

        async def import_from(store):
            node = Node(tempfile.mkdtemp(dir=self.folder), secret=secret)
            await node.restore(store)
            async with node:
                if model.id in await node.clock():
                    await node.export_archive(archive := io.BytesIO(), "me")
                    await model.node.import_archive(io.BytesIO(archive.getvalue()))

        secret = self.folder / model.name / "secret"
        for store in reversed(model.set_aside):
            if not model.is_whole():
                self.run(import_from(store))
                self.observe(model)
        assert model.is_whole(), f"{model.name} has lost something that it acknowledged"

    @initialize(keeps=st.lists(st.sampled_from(["nothing", None, 2]), min_size=6, max_size=6))
    def begin(self, keeps):
        """Few random steps would do anything among nodes that hold and want nothing."""
        for name in NAMES:
            self.append(name, 3)
        for pair, keep in zip(itertools.permutations(NAMES, 2), keeps, strict=True):
            if keep != "nothing":
                self.request(pair, LOG, keep)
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
            entry = self.sign(model, lambda force: model.node.append(LOG, value, force=force))  # noqa: B023
            if entry is not None:
                model.entries.append(value)
                assert entry.sequence == len(model.entries), "a fork"

    @rule(pair=pairs, verb=st.sampled_from(["follow", "unfollow", "unblock"]))
    def relate(self, pair, verb, **options):
        model, other = map(self.models.get, pair)
        method = getattr(model.node, verb)
        if message := self.sign(model, lambda force: method(other.id, force=force, **options)):
            private = isinstance(message.content, str)
            model.verbs.append((message.sequence, verb, other, private))

    @rule(pair=pairs, private=st.booleans())
    def block(self, pair, private):
        self.relate(pair, "block", private=private)

    @rule(pair=pairs, log=st.sampled_from([None, LOG]), keep=st.none() | st.integers(1, 3))
    def request(self, pair, log, keep):
        model, author = map(self.models.get, pair)
        self.run(model.node.request(author.id, log=log, keep=keep if log else None))
        model.requests[author.log if log else author.id] = keep if log else None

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
        failure = None
        try:
            self.run(one.node.sync(other.node.address))
        except NetworkError as error:
            failure = str(error)
        self.run(self.parted(other.node))
        for model in (one, other):
            self.observe(model)
        for taker, key, before in forbidden:
            assert taker.clock.get(key, 0) == before, f"{taker.name} was served against a block"
        if failure is None:
            for giver, taker in ways:
                self.check_level(giver, taker)
        else:
            is_blocked = any(giver.may_block(taker, giver) for giver, taker in ways)
            has_gap = any(self.first(m, author) > 1 for m in (one, other) for author in everyone)
            assert is_blocked or (has_gap and "not level" in failure), failure

    def check_level(self, giver, taker):
        for author in self.models.values():
            if author.may_block(taker, giver) or not giver.wants(author, author.id):
                continue
            for key in (author.id, author.log):
                # A tail is not offered by a node that is looking for the whole log.
                if taker.wants(author, key) and self.offers(giver, author, key):
                    assert taker.clock.get(key, 0) >= giver.clock.get(key, 0), "they are not level"

    def offers(self, giver, author, key):
        is_whole = key == author.id or self.first(giver, author) == 1
        return is_whole or giver.requests.get(key, "unwanted") is not None

    def first(self, model, author):
        """Where its copy of the author's log starts."""
        entries = self.run(collect(model.node.read(author.id, log=LOG, limit=1)))
        return entries[0].sequence if entries else 1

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
        model.requests = dict(model.backed_up)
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
            values = [entry.value async for entry in model.node.read(author.id, log=LOG)]
            last = model.clock.get(author.log, 0)
            assert values == author.entries[last - len(values) : last]
            assert bool(values) == bool(last)


@pytest.mark.slow
@pytest.mark.timeout(0 if RUNS > 100 else 300)
def test_nothing_is_lost_no_block_leaks_and_a_sync_that_succeeds_is_level():
    phases = (Phase.generate,)  # Shrinking real nodes takes hours. The seed replays a failure.
    chosen = settings(max_examples=RUNS, stateful_step_count=STEPS, phases=phases)
    run_state_machine_as_test(ThreeNodes, settings=chosen)
