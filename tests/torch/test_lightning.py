"""Converted nets under Lightning's and accelerate's own training loops."""

import copy
import signal
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch.testing import assert_close

import bnserve
from tests.torch.jobs import KILL_STEP, STEPS, Job, fit
from tests.torch.nets import assert_stored, conv_net, train

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def plain(tmp_path):
    fit(job := Job(), tmp_path)
    return job.net


def test_a_killed_job_resumes_from_its_checkpoint(server, model, stored, plain, tmp_path):
    command = [sys.executable, "-m", "tests.torch.jobs", server.address, model, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert stored()["1"].batches == 1 + KILL_STEP

    fit(job := Job(server.address, model, state="module"), tmp_path, tmp_path / "saved.ckpt")

    assert_close(job.net.state_dict(), plain.state_dict())
    assert_stored(stored(), plain, affine=True)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_validating_an_ema_leaves_the_sessions_to_the_trained_net(
    server, model, stored, plain, tmp_path, use_buffers
):
    jobs, losses = (Job(), Job(server.address, model)), []
    for job in jobs:
        trainer = fit(
            job, tmp_path, callbacks=[EMAWeightAveraging(decay=0.5, use_buffers=use_buffers)]
        )
        losses.append(trainer.callback_metrics["loss"])

    assert_close(*losses)
    assert_close(*(job.net.state_dict() for job in jobs))
    assert_stored(stored(), plain)


def test_ddp_spawn_syncs_a_net_that_each_rank_converts(
    server, model, stored, plain, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    fit(job := Job(server.address, model, sync=True), tmp_path, strategy="ddp_spawn", devices=2)

    assert_close(job.net.state_dict(), plain.state_dict())
    assert_stored(stored(), plain, affine=True)
    assert stored()["1"].batches == 1 + STEPS


def test_ddp_spawn_refuses_a_net_that_is_converted_already(local, tmp_path):
    local((job := Job()).net)
    with pytest.raises(bnserve.FailedPrecondition, match="convert it there"):
        fit(job, tmp_path, strategy="ddp_spawn", devices=2)


def test_accelerate_saves_and_loads_a_prepared_net(local, stored, tmp_path):
    accelerator, plain = accelerate.Accelerator(cpu=True), conv_net()
    served = accelerator.prepare(local(copy.deepcopy(plain)))
    train(plain, served)
    accelerator.save_state(tmp_path)
    train(served, steps=2)

    with torch.random.fork_rng():
        accelerator.load_state(tmp_path)

    assert_close(*train(plain, served))
    assert_stored(stored(), plain)
