"""One experiment on one device and on eight."""

import jax
import pytest
from helpers import command, run, smoke, untimed

import rljax

EIGHT = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
# Three prompts do not divide among four lanes, and a tight budget forces several micro-batches.
SETTINGS = {"rollout.prompts": 3, "recipe.losses.kl.coef": 0.1, "compute.micro_batch_tokens": 60, "steps": 4}


@pytest.mark.parametrize("prompts", [3, 1])
def test_a_mesh_gives_the_metrics_of_one_device_and_its_checkpoint_restores_on_another(prompts, tmp_path):
    settings = SETTINGS | {"rollout.prompts": prompts}
    rljax.train(smoke(settings), tmp_path / "one")
    flags = [
        f"--config.{key}={value}" for key, value in (settings | {"mesh.fsdp": 4, "mesh.tp": 2, "steps": 2}).items()
    ]
    run(command("train", "--config=arithmetic:smoke", *flags, f"--workdir={tmp_path / 'eight'}"), EIGHT)
    state = rljax.train(smoke(settings), tmp_path / "eight")
    assert all(len(x.devices()) == jax.device_count() for x in state["params"].values())
    for one, eight in zip(untimed(tmp_path / "one"), untimed(tmp_path / "eight"), strict=True):
        assert {key: eight[key] for key in one} == pytest.approx(one, rel=1e-3, abs=1e-5)
