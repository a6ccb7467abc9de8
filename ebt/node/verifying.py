"""Verifies a store, and repairs it."""

from dataclasses import dataclass

from ebt_node.storage.auditing import Damage, Findings


@dataclass(frozen=True, slots=True)
class Verification:
    # Feeds and logs, and their messages and entries, that were found sound.
    feeds: int
    messages: int
    damage: list[Damage]

    @property
    def ok(self) -> bool:
        """The store is sound now."""
        return not self.damage


def report(findings: Findings) -> Verification:
    return Verification(findings.feeds, findings.messages, findings.damage)
