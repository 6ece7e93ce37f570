"""The short form of the chaos test. support/chaos.py has its checks, and runs the full form."""

import pytest

from chaos import run_chaos, save_model
from faults import Fault

EPISODES = {
    "rows": [[Fault("kill", 0)], [Fault("pause", 1), Fault("kill", 2)], [Fault("cut", 2)]],
    "stages": [[Fault("freeze", 0), Fault("kill", 1)], [Fault("cut", 1)], [Fault("kill", 2)]],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("chaos"))


@pytest.mark.parametrize("cut", EPISODES)
def test_no_client_can_tell_that_ranks_were_lost(cluster, model, cut):
    figures = run_chaos(cluster, model, cut, EPISODES[cut], requests=200)
    assert figures["faults during a recovery"] == 1
    assert figures["recoveries"] >= 3
    assert figures["returns"] >= 3
    assert figures["streams resumed in the middle"] > 0
    assert figures["drafted tokens accepted"] > 0
