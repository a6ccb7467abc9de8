"""The compact tables give the answers that a dict and a set would."""

from hypothesis import given
from hypothesis import strategies as st

from ebt_node.netproto.ebt.frames import MAX_NUMBER
from ebt_node.replication import heads
from ebt_node.replication.tables import FeedMap, FeedNumbers, FeedSet
from ebt_node.storage.formats.records import EMPTY, Head

FEEDS = "abcd"
_feeds = st.sampled_from(FEEDS)
_values = st.sampled_from([-1, 0, 1, MAX_NUMBER])


@given(st.dictionaries(_feeds, _values), st.lists(st.tuples(_feeds, st.none() | _values)))
def test_a_map_and_a_set_that_share_their_numbers(model, changes):
    numbers = FeedNumbers()
    numbers.of("c")
    table, members = FeedMap(numbers, model), FeedSet(numbers, model)
    for feed, value in changes:
        if value is None:
            assert table.discard(feed) == (model.pop(feed, None) is not None)
            members.discard(feed)
        else:
            table[feed] = model[feed] = value
            members.add(feed)
    assert dict(table) == dict(table.copy()) == model
    assert len(table) == len(members) == len(model) and bool(members) == bool(model)
    for feed in FEEDS:
        assert table.get(feed) == model.get(feed)
        assert (feed in table) == (feed in members) == (feed in model)
    assert [model[feed] for feed in table.by_value()] == sorted(model.values())
    assert table.of_each(FeedSet(numbers, FEEDS)) == {feed: model.get(feed) for feed in FEEDS}
    assert sorted([*table, *table.others()]) == sorted(numbers.feeds)
    assert [*members.take(1), *members.take(9), *members] == list(table)


_heads = st.builds(
    Head, st.sampled_from([2, MAX_NUMBER]), st.binary(max_size=32), st.integers(1, 3)
)


@given(st.lists(st.tuples(_feeds, st.just(EMPTY) | _heads)))
def test_heads_come_back_as_they_were_set(changes):
    model = {feed: head for feed, head in dict(changes).items() if head.sequence}
    table = heads.Heads(changes)
    assert dict(table) == dict(table.copy()) == model
    assert table.messages == sum(head.messages for head in model.values())
    assert table.firsts == {feed: head.first for feed, head in model.items() if head.first > 1}
