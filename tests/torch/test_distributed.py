"""Two processes under DistributedDataParallel, on one server that restarts under them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from testing.servers import ServerProcess, wait_until
from tests.torch import ranks


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Each rank's state_dicts by job, and a client of their server."""
    folder = tmp_path_factory.mktemp("launch")
    with ServerProcess(folder) as server:
        command = [sys.executable, "-m", "tests.torch.ranks", folder, server.address]
        options = {
            "cwd": Path(__file__).parents[2],
            "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        }
        workers = [subprocess.Popen([*command, rank], **options) for rank in "01"]
        try:
            for job in ranks.RESTARTED:
                paused = folder / f"{job}.paused"
                wait_until(lambda p=paused: p.exists() or any(w.poll() for w in workers), 120)
                server.kill()
                (folder / f"{job}.killed").touch()
                server.start()
            assert [worker.wait(120) for worker in workers] == [0, 0]
        finally:
            for worker in workers:
                worker.kill()
        with server.connect() as client:
            yield [torch.load(folder / f"rank{rank}.pt") for rank in "01"], client


@pytest.mark.parametrize("job", [*ranks.JOBS, *ranks.SHARDED, "sync_batch_norm", "compiled"])
def test_synced_ranks_match_one_process_on_the_whole_batch(launch, job):
    results, client = launch
    ranks.train(whole := ranks.Net())

    for result in results:
        assert_close(result[job], whole.state_dict(), rtol=1e-10, atol=1e-12)
    state = client.session(job, "stem.1").state()
    assert_close(torch.from_numpy(state.variance), whole.stem[1].running_var)
    assert state.batches == ranks.STEPS


def test_a_new_conversion_does_not_meet_the_rounds_of_an_old_one(launch):
    ranks.train(whole := ranks.Net())
    assert_close(launch[0][1]["relaunched"], whole.state_dict(), rtol=1e-10, atol=1e-12)


def test_the_broadcast_of_buffers_is_not_taken_for_an_edit(launch):
    summaries = launch[1].model("unsynced").layers()
    assert [summary.batches for summary in summaries] == [2 * ranks.STEPS] * 2


@pytest.mark.parametrize("job", ranks.SHARDED)
def test_push_gathers_sharded_parameters(launch, job):
    ranks.train(whole := ranks.Net())
    scale = launch[1].session(job, "stem.1").state().scale
    assert_close(torch.from_numpy(scale), whole.stem[1].weight.detach())
