"""How many workers a job asks of a cluster that it shares."""

import random

import pytest

from tokenmill.scheduler.roles import Staffing, workers_to_ask_for


@pytest.mark.parametrize(
    ("threads", "gpus", "placed", "free", "expected"),
    [
        (1, 0, 0, [], 1),
        (1, 0, 5, [{"memory": 1e9}], 5),
        (1, 0, 5, [{"CPU": 2.5}, {"CPU": 0.5}], 7),
        (4, 0, 2, [{"CPU": 3}] * 100, 2),
        (None, 1, 1, [{"CPU": 8}, {"GPU": 4}, {"CPU": 8, "GPU": 2}], 3),
        (1, 0, 0, [{"CPU": 64}] * 100, 16),
        (1, 0, 1000, [{"CPU": 64}] * 100, 1250),
    ],
)
def test_only_what_fits_is_asked_for(threads, gpus, placed, free, expected):
    assert workers_to_ask_for(Staffing(None, threads, gpus), placed, free) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_job_fills_a_cluster_and_then_asks_for_nothing(seed):
    chance = random.Random(seed)
    staffing = Staffing(None, threads=chance.randint(1, 8), gpus=0)
    nodes = [{"CPU": chance.randint(0, 64)} for _ in range(100)]
    placed = 0
    for _ in range(30):
        for _ in range(workers_to_ask_for(staffing, placed, nodes) - placed):
            emptiest = max(nodes, key=lambda node: node["CPU"])
            emptiest["CPU"] -= staffing.threads
            placed += 1
    assert all(0 <= node["CPU"] < staffing.threads for node in nodes)
