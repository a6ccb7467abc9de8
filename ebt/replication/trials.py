"""Finds out whether another peer would send a feed much faster than its source does.

Only asking shows how fast a peer is. So while a feed stays behind, an idle peer that offers it is
now and then asked as well. This *challenger* replaces the source if it brings several times as
many new messages. The source goes on sending meanwhile, so a false claim delays nothing.

A feed's *pace* is the number of messages that it gains in one `timeout`, whoever sends them. Peers
therefore gain nothing by taking turns, or by being fast on another feed.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf

from ebt_node.netproto.ebt.frames import Run

# How many times faster a challenger must be. Peers that are about as fast never swap.
SPEEDUP = 4
# A trial can waste a timeout's worth of messages. For each so many of them, a feed must lack one
# more timeout's worth, and must wait one more timeout after a lost trial.
PACE_PER_STEP = 5
MAX_STEPS = 10
# Timeouts until a loser is tried again. Each further loss makes it four times as long.
RETRY_TIMEOUTS = 16
MAX_RETRY_TIMEOUTS = 256


@dataclass(slots=True)
class _Growth:
    """What a feed that is behind has gained since a given time."""

    since: float
    reached: int
    messages: int
    # At some moment all that had arrived was stored, so the disk is not what holds the feed up.
    disk_was_idle: bool


@dataclass(slots=True)
class _Trial:
    challenger: str
    pace: float
    deadline: float
    # It follows a win, so the challenger is busy and a loss says little about it.
    is_follow_up: bool
    new_messages: int = 0
    # How many more duplicates it may send while it catches up with the source.
    duplicates_left: int | None = None


@dataclass(slots=True)
class _Standing:
    """When a peer may next be a challenger."""

    due_at: float
    losses: int = 0
    lost_to_pace: float = 0


class Trials:
    """Measures the feeds that are behind, starts trials for the slowest, and judges them."""

    def __init__(
        self,
        timeout: float,
        tell: Callable[[str, str], None],
        idle_rivals: Callable[[str], Iterable[str]],
        lead: Callable[[str, str], int],
    ) -> None:
        """`tell(peer, feed)` is called when a peer starts or stops being a challenger.

        `lead(peer, feed)` is how many messages a peer that is not the source offers beyond ours.
        """
        self._timeout = timeout
        self._tell = tell
        self._idle_rivals = idle_rivals
        self._lead = lead
        self._growth: dict[str, _Growth] = {}
        self._measure_at = inf
        # The paces last measured, each with its feed. The slowest is last.
        self._paces: list[tuple[float, str]] = []
        # In the order of their deadlines.
        self._trials: OrderedDict[str, _Trial] = OrderedDict()
        self._standings: dict[str, _Standing] = {}
        self._lost_at = -inf

    def challenger(self, feed: str) -> str | None:
        trial = self._trials.get(feed)
        return None if trial is None else trial.challenger

    def next_deadline(self) -> float:
        if not self._trials:
            return self._measure_at
        return min(self._measure_at, next(iter(self._trials.values())).deadline)

    def stored(self, peer: str, run: Run, now: float, *, disk_is_idle: bool) -> bool:
        """A run of a feed that is behind has been stored. True if its sender wins by that."""
        growth = self._growth.get(run.feed)
        if growth is None:
            # How long the first run took is unknown, so it counts only as a sign of life.
            self._growth[run.feed] = _Growth(now, run.last, 1, disk_is_idle)
            self._measure_at = min(self._measure_at, now + self._timeout)
            return False
        new = max(0, run.last - max(growth.reached, run.first - 1))
        growth.reached = run.last
        growth.messages += new
        growth.disk_was_idle |= disk_is_idle
        trial = self._trials.get(run.feed)
        if trial is None or trial.challenger != peer:
            return False
        trial.new_messages += new
        has_more = self._lead(peer, run.feed) > 0
        return trial.new_messages > trial.pace * (SPEEDUP if has_more else 1)

    def reward(self, winner: str, feed: str, now: float) -> None:
        """A challenger has become the source. Each win earns it trials on two more slow feeds."""
        self._standings[winner] = _Standing(now)
        self.stop_measuring(feed)
        started = 0
        while self._paces and started < 2:
            pace, other = self._paces.pop()
            if self._is_worth_trying(winner, other, pace):
                self._start(other, winner, pace, now, is_follow_up=True)
                started += 1

    def duplicated(self, peer: str, run: Run, reached: int, now: float) -> None:
        """A run brought nothing new. A challenger that does not catch up loses early."""
        trial = self._trials.get(run.feed)
        if trial is None or trial.challenger != peer:
            return
        if trial.duplicates_left is None:
            trial.duplicates_left = 2 * (reached - run.first + 1)
        trial.duplicates_left -= run.last - run.first + 1
        if trial.duplicates_left < 0:
            self._lose(run.feed, now)

    def stop_measuring(self, feed: str) -> None:
        """No peer but the source has more of the feed. One that is on trial is still measured."""
        if feed in self._growth and feed not in self._trials:
            del self._growth[feed]
            if not self._growth:
                self._measure_at = inf

    def feeds_measured(self) -> list[str]:
        return list(self._growth)

    def cancel(self, feed: str) -> None:
        """End a feed's trial with no verdict. The caller tells the challenger, if need be."""
        del self._trials[feed]

    def remove_peer(self, peer: str) -> None:
        self._standings.pop(peer, None)
        for feed in [feed for feed, trial in self._trials.items() if trial.challenger == peer]:
            del self._trials[feed]

    def on_timer(self, now: float) -> None:
        while self._trials and self._trials[feed := next(iter(self._trials))].deadline <= now:
            self._lose(feed, now)
        if self._measure_at <= now:
            self._measure(now)
            self._challenge_slowest(now)

    def _measure(self, now: float) -> None:
        self._paces.clear()
        for feed, growth in list(self._growth.items()):
            if growth.since + self._timeout > now:
                continue
            if not growth.messages and feed not in self._trials:
                del self._growth[feed]  # A feed that stands still is for its own timer.
                continue
            if growth.messages and growth.disk_was_idle:
                self._paces.append((growth.messages * self._timeout / (now - growth.since), feed))
            growth.since, growth.messages, growth.disk_was_idle = now, 0, False
        self._paces.sort(reverse=True)
        self._measure_at = now + self._timeout if self._growth else inf

    def _challenge_slowest(self, now: float) -> None:
        """Start at most one trial. The peer that has been due longest goes first."""
        on_trial = {trial.challenger for trial in self._trials.values()}
        for pace, feed in reversed(self._paces):
            if now < self._lost_at + self._timeout * _steps(pace):
                return
            rivals = [
                peer
                for peer in self._idle_rivals(feed)
                if peer not in on_trial
                and self._is_due(peer, pace, now)
                and self._is_worth_trying(peer, feed, pace)
            ]
            if rivals:
                challenger = min(rivals, key=lambda peer: self._standings[peer].due_at)
                self._start(feed, challenger, pace, now, is_follow_up=False)
                return

    def _is_due(self, peer: str, pace: float, now: float) -> bool:
        """A loss to a fast source does not count against a much slower one."""
        standing = self._standings.setdefault(peer, _Standing(now))
        return standing.due_at <= now or pace * SPEEDUP <= standing.lost_to_pace

    def _is_worth_trying(self, peer: str, feed: str, pace: float) -> bool:
        is_free = feed in self._growth and feed not in self._trials
        return is_free and self._lead(peer, feed) > pace * (1 + _steps(pace))

    def _start(self, feed: str, peer: str, pace: float, now: float, *, is_follow_up: bool) -> None:
        self._trials[feed] = _Trial(peer, pace, now + self._timeout, is_follow_up)
        self._tell(peer, feed)

    def _lose(self, feed: str, now: float) -> None:
        trial = self._trials.pop(feed)
        self._tell(trial.challenger, feed)
        self._lost_at = now
        if not trial.is_follow_up:
            losses = self._standings[trial.challenger].losses
            wait = self._timeout * min(RETRY_TIMEOUTS * 4**losses, MAX_RETRY_TIMEOUTS)
            self._standings[trial.challenger] = _Standing(now + wait, losses + 1, trial.pace)


def _steps(pace: float) -> int:
    return min(int(pace) // PACE_PER_STEP, MAX_STEPS)
