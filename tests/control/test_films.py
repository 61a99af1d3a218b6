"""Films of episodes, as files and as pictures for a report."""

import json

import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium import spaces
from helpers import gym, lines
from PIL import Image, ImageSequence

import rljax
from rljax import UsageError
from rljax.control import films
from rljax.runtime.agents import episode_pictures


class Fading(gymnasium.Env):
    """Its picture is as bright as ten times the time. It has CartPole's spaces, whose programs other tests compile."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = spaces.Box(-1, 1, (4,))
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(4, np.float32), self.np_random.random(), False, False, {}

    def render(self):
        return np.full((9, 15, 3), 10 * self.time, np.uint8)


gymnasium.register("Fading-v0", Fading)


@pytest.fixture(scope="module")
def fading(tmp_path_factory):
    """A run that was started from Python, with a function that its workdir cannot rebuild."""
    workdir = tmp_path_factory.mktemp("fading")
    config = gym("dqn", {"env.name": "Fading-v0", "steps": 0})
    config.env.potential = rljax.bind(lambda obs: obs[0])
    rljax.train(config, workdir)
    return workdir


def test_the_pictures_are_of_the_first_evaluated_episode_and_need_no_trust(fading, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    film = episode_pictures(fading, most_frames=5)
    assert (film.step, film.length, film.stride, film.frame_rate) == (0, 12, 4, 1.25)
    assert [frame[0, 0, 0] for frame in film.frames] == [0, 40, 80]
    assert film.reward == pytest.approx(lines(fading, "samples.jsonl")[0]["reward"])


def test_there_are_no_pictures_of_an_environment_that_draws_nothing_or_is_a_strangers(fading, tmp_path, monkeypatch):
    monkeypatch.setattr(Fading, "render", lambda self: None)
    with pytest.raises(UsageError, match="draws nothing"), pytest.warns(UserWarning, match="numpy array"):
        episode_pictures(fading)
    header = json.loads((fading / "config.json").read_text())
    header["config"]["env"] |= {"name": "theirs:Fading-v0", "potential": None}
    (tmp_path / "config.json").write_text(json.dumps(header))
    (tmp_path / "checkpoints").symlink_to(fading / "checkpoints")
    with pytest.raises(UsageError, match="trust=True"):
        episode_pictures(tmp_path)


def film_of(count, frame_rate):
    frames = [np.full((9, 15, 3), 2 * time, np.uint8) for time in range(count)]
    return films.Film(frames, 1, frame_rate, 0.0, count)


@pytest.mark.parametrize(("count", "frame_rate"), [(1, 4), (30, 30), (120, 125)])
def test_a_gif_lasts_as_long_as_its_episode_in_frames_that_browsers_do_not_slow_down(count, frame_rate, tmp_path):
    films.save(film_of(count, frame_rate), tmp_path / "a.GIF")
    durations = [frame.info["duration"] for frame in ImageSequence.Iterator(Image.open(tmp_path / "a.GIF"))]
    assert sum(durations) == 1000 * count / frame_rate
    assert min(durations) >= 20


def test_an_mp4_has_every_frame_at_the_environments_rate(tmp_path):
    films.save(film_of(40, 125), tmp_path / "a.mp4")
    with imageio.get_reader(tmp_path / "a.mp4") as reader:
        assert reader.get_meta_data()["fps"] == 125
        assert [frame.mean() for frame in reader] == pytest.approx(range(0, 80, 2), abs=3)


def test_another_ending_is_refused():
    with pytest.raises(UsageError, match=r"\.gif or \.mp4"):
        films.check_name("episode.avi")
