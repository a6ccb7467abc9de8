from ebt_node.storage.archive import sorting
from ebt_node.storage.formats import logs
from tests.support.signed import SENSOR, blocks


def verdicts_on(bodies):
    in_order = sorted(enumerate(bodies), key=lambda item: logs.LOGS.parse(item[1]).first)
    found = sorting.check([sorting.Candidate(SENSOR, body, [(at, None)]) for at, body in in_order])
    runs = [[line for _, [line] in run] for run in found.runs]
    return runs, [line for line, _ in found.rejected]


def test_a_forged_block_beside_the_real_one_costs_only_itself():
    real = blocks([1, 2], badly_signed={0})
    forged = real[1][:-64] + bytes(64)
    assert verdicts_on([real[0], forged, real[1]]) == ([[0, 2]], [1])


def test_a_block_beyond_the_reach_of_any_signature_costs_only_itself():
    half = bytes(logs.SEAL_WINDOW // 2)
    assert verdicts_on(blocks([half, half, 3], badly_signed={0, 1})) == ([[1, 2]], [0])
