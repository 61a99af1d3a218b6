"""Which observations are divided by 255, and that weights keep the scale that they were trained on."""

import json
import pathlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import gym, lines

import rljax
from rljax import UsageError
from rljax.config import override
from rljax.control._recordings import Recordings
from rljax.control.simulators._spaces import ObservationEncoder
from rljax.control.simulators.making import make_simulator


def box(high, *shape, dtype=np.uint8):
    return spaces.Box(0, high, shape, dtype)


class Cue(gymnasium.Env):
    """It shows 0 or 1 as a byte, and pays for the action that equals it. A continuous action is paid by its size."""

    observation_space = box(1, 1)

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2, size=1, dtype=np.uint8)
        return self.cue, {}

    def step(self, action):
        return self.cue, 1 - abs(float(np.sum(action)) - int(self.cue[0])), True, False, {}


gymnasium.register("Cue-v0", Cue)


@pytest.mark.parametrize(
    ("space", "divisor"),
    [
        (box(255, 210, 160, 3), 255),
        (box(255, 4, 84, 84), 255),
        (box(255, 28, 28), 255),
        (box(5, 2), 1),
        (box(255, 128), 1),  # Atari's RAM
        (box(255, 7, 7, 3), 1),  # MiniGrid
        (box(3, 40, 40), 1),
        (box(255, 40, 40, dtype=np.float32), 1),
    ],
)
def test_only_images_are_divided(space, divisor):
    scaled = ObservationEncoder("", space).pixels().scaled(space.high)
    assert scaled.dtype == np.float32
    np.testing.assert_array_equal(scaled, space.high / divisor)


def test_only_the_images_of_a_nested_observation_are_divided():
    space = spaces.Dict(b=spaces.Tuple([box(255, 2), box(255, 28, 28)]), a=spaces.Discrete(3))
    encoder = ObservationEncoder("", space)
    obs = encoder.encode_each([{"a": 1, "b": (np.uint8([255, 3]), np.full((28, 28), 255, np.uint8))}])
    assert encoder.to_row(encoder.pixels().scaled(obs)).tolist() == [[255, 3, *[1] * 28 * 28, 0, 1, 0]]


def test_dqn_learns_from_small_whole_numbers(tmp_path):
    changes = {"env.name": "Cue-v0", "rollout.rounds": 20, "optimizer.learning_rate": 1e-2, "eval.episodes": 16}
    rljax.train(gym("dqn", changes | {"steps": 6}), tmp_path)
    assert lines(tmp_path)[0]["eval/score"] < 0.7
    assert lines(tmp_path)[-1]["eval/score"] == 1
    assert json.loads((tmp_path / "model/spaces.json").read_text())["divides_bytes"] is False


def test_weights_keep_the_scale_that_they_were_trained_on(tmp_path):
    row = {"observations": [[1], [1]], "actions": [[1]], "rewards": [1], "terminated": True}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    changes = {"env.name": "Cue-v0", "env.args.continuous": True, "normalize.observations": False, "steps": 0}
    changes["data.path"] = str(tmp_path / "a.jsonl")
    config = gym("bc", changes)
    rljax.train(config, tmp_path / "first")
    file = tmp_path / "first/model/spaces.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"divides_bytes": True}))

    score = rljax.evaluate(config, tmp_path / "first")["score"]
    assert score != lines(tmp_path / "first")[0]["eval/score"]
    heirs = {
        "started": override(config, {"init_from": str(tmp_path / "first")}),
        "built": gym("residual", changes | {"needs.base.path": str(tmp_path / "first"), "recipe.agent.critics": 2}),
    }
    for name, heir in heirs.items():
        rljax.train(heir, tmp_path / name)
        assert lines(tmp_path / name)[0]["eval/score"] == score
        assert (tmp_path / name / "model/spaces.json").read_text() == file.read_text()
    assert rljax.train(config, tmp_path / "first").train.arrays.scales.pixels.divides_bytes


def test_a_run_that_starts_from_weights_of_the_first_release_flattens_as_they_were_trained_to(tmp_path, monkeypatch):
    stored = pathlib.Path(__file__).parents[1] / "stored/format_1"
    monkeypatch.syspath_prepend(stored / "inputs")
    config = gym("ppo", {"env.name": "signposts:Signposts-v0", "model.widths": (2,), "steps": 0})
    assert config.recipe.learner(config).agent.spec.observation["sign"].image_axes
    rljax.train(override(config, {"init_from": str(stored / "flattened")}), tmp_path)
    assert lines(tmp_path)[0]["eval/length/mean"] == lines(stored / "flattened")[-1]["eval/length/mean"]
    saved = json.loads((tmp_path / "model/spaces.json").read_text())
    assert saved["flattens"] and saved["observation"] == [36 * 36 + 6 + 1]


@pytest.mark.parametrize("number", [0.5, -1, 256])
def test_a_recorded_observation_that_is_no_byte_is_refused(number, tmp_path):
    row = {"observations": [[1], [number]], "actions": [1], "rewards": [1], "terminated": True}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    with pytest.raises(UsageError, match="line 1: observations must be whole numbers from 0 to 255"):
        Recordings(make_simulator(gym("bc", {"env.name": "Cue-v0"}).env)).read(str(tmp_path / "a.jsonl"))
