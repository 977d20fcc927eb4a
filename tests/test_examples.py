"""The scripts in examples/, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def run(name):
    script = Path(__file__).parents[1] / "examples" / name
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(pattern, output):
    return [float(figure) for figure in re.findall(pattern, output)]


@pytest.mark.usefixtures("resnet18_file")
def test_a_published_model_normalizes_what_it_was_trained_on():
    output = run("published_model.py")
    assert "loaded 20 layers" in output
    gaps = figures(r"within (\S+)", output)
    assert len(gaps) == 4
    assert max(gaps) < 0.1


def test_three_sites_merge_to_their_joined_data_and_roll_back():
    output = run("federated_sites.py")
    assert figures(r"off by (\S+)", output)[0] < 1e-6
    assert "the outlier is site-c" in output
    good, spoiled, restored = figures(r"accuracy (\S+)%", output)[-3:]
    assert restored == good > max(90, spoiled + 10)


def test_synced_training_learns_and_counts_each_step_once():
    output = run("synced_training.py")
    first, last = figures(r"loss (\S+)", output)
    assert last < first / 4
    assert f"30 batches and {30 * 2 * 32} samples" in output


def test_ppo_actors_count_every_observation_through_a_restart():
    assert f"{3 * 1537} of {3 * 1537} observations counted" in run("rl_actors.py")
