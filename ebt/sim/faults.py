"""What the `broadcast` and `membership` scenarios have in common."""

from random import Random


def choose_behind_nat(random: Random, nodes: int, share: float) -> set[int]:
    """The first node can always be dialled, so that there is a way in."""
    return set(random.sample(range(1, nodes), min(round(share * nodes), nodes - 1)))


def describe_faults(settings: object) -> list[str]:
    """For a plot's title, such as "loss 5%"."""
    names = ("loss", "fail", "churn", "nat", "partition")
    return [f"{name} {share:.0%}" for name in names if (share := getattr(settings, name))]
