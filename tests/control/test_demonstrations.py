"""Recorded `info` and states, episodes that start from saved states, and the agents that learn from a second source."""

import dataclasses
import json
import math
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import update

import rljax
from rljax import UsageError, control
from rljax.control import _recordings, _saved_states, _setup
from rljax.control._recordings import Recordings
from rljax.control.restarts import Progress, Restart, Restarting
from rljax.control.rows import where_rows
from rljax.control.simulators.making import make_simulator
from rljax.recipes.control import demonstrations
from rljax.recipes.control._ppo import PPO, Minibatch

# A corridor, along which x is observed as -0.8, -0.4, 0, 0.4 and 0.8. The second step costs 1, and the fourth pays.
CORRIDOR = {
    "env.name": "point_maze",
    "env.args.layout": "S.H.G",
    "env.args.stride": 1.0,
    "env.args.jitter": 0.0,
    "normalize.observations": False,
    "normalize.rewards": False,
    "eval.episodes": 1,
}
ROW = {"observations": [[0, 0, 0, 0]] * 3, "actions": [[1, 0]] * 2, "rewards": [0, 1], "terminated": True}
KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Walker(control.Replaying):
    """It walks right, and reports the cost of the steps from x = -0.4 in a batch of both sources."""

    warmup: int = 0
    capacity: int = 16
    info_keys = ("cost",)

    def init(self, key, returns):
        return {}

    def act(self, state, memory, seen, key, explore):
        return jnp.zeros((len(seen.first), 2)).at[:, 0].set(1), memory, {}

    def learn(self, state, experience, key):
        batch = self.sample(experience, key)
        return state, {"wrong": batch.info["cost"] != jnp.isclose(batch.obs[:, 0], -0.4), "cost": batch.info["cost"]}


def learner_of(variant, settings, **parts):
    config = rljax.control_config(variant, settings=CORRIDOR | settings, **parts)
    return config.recipe.learner(config)


def read(tmp_path, row, **wanted):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    simulator = make_simulator(rljax.control_config(settings=CORRIDOR).env)
    return Recordings(simulator, **wanted).read(str(tmp_path / "a.jsonl"))


def test_early_episodes_start_from_recorded_states_and_bootstrap_at_the_cutoff(tmp_path):
    teacher = learner_of("sac", {"eval.record": True}, agent=Walker)
    (row,) = teacher.evaluate(teacher.init(), 0).samples
    assert row["info"]["cost"] == [0, 1, 0, 0] and [x for x, _ in row["states"]["position"]] == [0.5, 1.5, 2.5, 3.5]
    # Only the step from x = -0.4 is kept, so that is where every restart must be.
    short = {"observations": row["observations"][1:3], "actions": row["actions"][1:2], "rewards": [0]}
    short |= {column: {name: each[1:2] for name, each in row[column].items()} for column in ("info", "states")}
    (tmp_path / "a.jsonl").write_text(json.dumps(short | {"terminated": False}))
    settings = {"data.path": str(tmp_path / "a.jsonl"), "seeds": 2, "rollout.length": 4, "rollout.rounds": 3}
    settings |= {"recipe.wrappers.snapshots.until": 4, "recipe.wrappers.snapshots.cutoff": 2}
    student = learner_of("sac,snapshots", settings, agent=Walker)
    state = student.init()
    assert student.evaluate(state, 0).metrics["length/mean"] == 4  # from the maze's own start, and not cut off
    state, metrics = update(student, state, None, 1)
    steps = jax.tree.map(lambda ring: np.asarray(ring)[1, 0, :12], state.train.arrays.replay.steps)
    assert (2.5 * steps.obs[:, 0] + 2).round().tolist() == [0, 1, 1, 2, 1, 2, 3, 0, 1, 2, 3, 0]
    np.testing.assert_allclose(steps.next_obs[:, 0], steps.obs[:, 0] + 0.4, atol=1e-6)
    assert np.flatnonzero(steps.truncated).tolist() == [1, 3] and np.flatnonzero(steps.terminated).tolist() == [6, 10]
    assert metrics["wrong"] == 0 and metrics["cost"] > 0.5


def test_a_restart_with_one_frame_in_place_of_a_stack_is_refused():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Unstacked(Restarting):
        def restart(self, state, data, progress, key):
            maze = control.mazes.PointMaze(layout="S.H.G")
            starts = jax.vmap(maze.reset)(key[None])
            return Restart(progress.ended, starts, jax.vmap(maze.observe)(starts))

    learner = learner_of("sac", {"env.frames": 2}, agent=Walker, wrappers={"own": Unstacked})
    rounds = learner._rounds
    with pytest.raises(UsageError, match=r"Unstacked.restart must give the shapes {'obs': \(1, 2, 4\)"):
        jax.eval_shape(rounds._all_rounds, rounds.layout, learner._datasets, 0, 1, 0.1)


def test_info_may_be_nested_or_unreported_and_counts_only_if_it_is_read(tmp_path):
    row = ROW | {"info": {"cost": [None, True], "arm": {"force": [2, 3]}, "note": "unread"}, "states": {"time": [0, 1]}}
    (episode,) = read(tmp_path, row, info_keys=("cost", "arm/force"))
    np.testing.assert_equal(episode.info, {"cost": np.array([np.nan, 1]), "arm/force": np.array([2, 3])})
    plain = _recordings.fingerprint(read(tmp_path, ROW))
    assert _recordings.fingerprint(read(tmp_path, row)) == plain != _recordings.fingerprint([episode])
    chunks = _recordings.with_same_info([episode._replace(info={}), episode])
    assert np.isnan(chunks[0].info["arm/force"]).all() and chunks[1].info["arm/force"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("columns", "wanted", "words"),
    [
        ({}, {"info_keys": ["cost"]}, r"info\['cost'\], which .*line 1 does not have. Its info has nothing"),
        ({"info": {"costs": [0, 1]}}, {"info_keys": ["cost"]}, "Its info has costs"),
        ({"info": {"cost": [0, 0, 1]}}, {"info_keys": ["cost"]}, "for each of the 2 rewards"),
        ({"info": {"cost": ["no", "yes"]}}, {"info_keys": ["cost"]}, "finite number or null"),
        ({}, {"reads_states": True}, "has no 'states'"),
        ({"states": {"theta": [0, 1]}}, {"reads_states": True}, r"states of \['theta'\], and point_maze has"),
    ],
)
def test_an_episode_that_lacks_what_is_read_is_named(columns, wanted, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, ROW | columns, **wanted)


class Counting(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(4, np.float32), {"cost": 0.0}

    def step(self, action):
        self.time += 1
        return np.zeros(4, np.float32), 0.0, self.time == 2, False, {"cost": float(self.time)}


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minaris_info_of_the_reset_is_no_steps(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(Counting(), record_infos=True)
    env.reset(seed=0)
    for _ in range(2):
        env.step(np.zeros(2, np.float32))
    env.create_dataset("mine/count-v0")
    simulator = make_simulator(rljax.control_config(env=Counting).env)
    (episode,) = Recordings(simulator, info_keys=["cost"]).read("minari:mine/count-v0")
    assert episode.info["cost"].tolist() == [1, 2]


def test_a_state_with_a_random_key_survives_as_plain_arrays_and_a_large_one_is_not_recorded():
    class State(NamedTuple):
        key: jax.Array
        parts: dict

    state = State(jax.random.split(KEY, (1, 2)), {"time": np.int32([[3, 4]])})
    arrays = _saved_states.in_extras(_saved_states.to_record(state))
    assert sorted(arrays) == ["key", "parts/time"]
    restored = _saved_states.in_structure_of(state, arrays, "Mine")
    assert (restored.key == state.key).all() and restored.parts["time"].tolist() == [[3, 4]]
    swapped = jax.tree.map(lambda array: array[:, ::-1], state)
    mixed = jax.jit(where_rows)(np.array([[True, False]]), swapped, restored)
    assert (mixed.key == state.key[0, 1]).all() and mixed.parts["time"].tolist() == [[4, 4]]
    assert _saved_states.to_record({"grid": np.zeros((1, 2, 257))}) == {}
    with pytest.raises(UsageError, match="A state of Mine has the arrays"):
        _saved_states.in_structure_of(state, {"key": arrays["key"]}, "Mine")


@pytest.mark.parametrize(
    ("variant", "settings", "words"),
    [
        ("sac,snapshots", {"env.name": "gymnasium:Pendulum-v1"}, "its state cannot be set"),
        ("bc,snapshots", {}, "BC learns offline"),
        ("ppo,snapshots", {}, "Set data.path"),
        ("h2o", {"recipe.agent.data_share": 1.0}, "both real and simulated"),
        ("h2o", {"env.name": "point_maze", "env.args.observation": "picture"}, "has images"),
    ],
)
def test_what_cannot_work_is_refused(variant, settings, words):
    config = rljax.control_config(variant, settings=settings)
    with pytest.raises(UsageError, match=words):
        config.recipe.learner(config)


def transitions(count, **fields):
    zeros = np.zeros(count, np.float32)
    obs = np.zeros((count, 4), np.float32)
    steps = control.Transitions(obs, obs[:, :2], zeros, obs, zeros > 0, zeros > 0, zeros == 0, {})
    return steps._replace(**fields)


def test_each_cluster_of_values_is_started_from_equally_often():
    # The discounted returns are 1, 2 and 4; then nine zeros; and then 100.
    rewards = np.float32([0, 0, 4, *[0] * 9, 100])
    ended = np.isin(np.arange(13), [2, 11, 12])
    steps = transitions(13, reward=rewards, truncated=ended, extras={"state/slot": np.arange(13)})
    data = _recordings.joined([steps])
    settings = {"data.path": "unread", "recipe.agent.gamma": 0.5, "recipe.wrappers.snapshots.clusters": 3}
    agent = learner_of("sac,snapshots", settings, agent=Walker).agent

    @jax.jit
    def starts(data):
        state = agent.with_data(agent.init(KEY, None), data)
        progress = Progress(jnp.ones(3000, bool), jnp.ones(3000, int), 0)
        return agent.restart(state, data, progress, KEY).state["slot"]

    # The middle cluster stays empty, so the one step of value 100 is drawn as often as all the others together.
    np.testing.assert_allclose(np.bincount(starts(data)) / 3000, [1 / 24] * 12 + [1 / 2], atol=0.02)
    returns = demonstrations._snapshots._discounted_returns(rewards, ended, 0.5)
    assert returns.tolist() == [1, 2, 4, *[0] * 9, 100]


def test_snapshots_do_not_fall_into_step_with_equally_long_episodes():
    spread = jax.jit(demonstrations._snapshots._evenly_by_cluster, static_argnums=(1, 2))
    slots = np.asarray(spread(np.zeros(64 * 4, int), 1, 64))  # 64 episodes of 4 steps
    assert (slots // 4).tolist() == list(range(64)) and set(slots % 4) == {0, 1, 2, 3}


@dataclasses.dataclass
class Fixed:
    """Stands in for a net."""

    outputs: object

    def __call__(self, *inputs):
        return self.outputs(*inputs) if callable(self.outputs) else self.outputs

    @property
    def target(self):
        return self


def test_rlpds_targets_count_the_entropy_only_if_asked():
    agent = learner_of("rlpd", {"recipe.agent.critics": 2, "recipe.agent.first_alpha": 0.25}).agent
    batch = transitions(1, reward=np.float32([1]), extras={"discount": np.float32([0.5])})
    critic = Fixed(jnp.array([[[4.0]], [[6.0]]]))

    @jax.jit
    def targets():
        state = {"actor": Fixed(jnp.zeros((1, 4))), "log_alpha": agent.init(KEY, None)["log_alpha"]}
        _, logprobs = control.networks.Gaussian.from_outputs(jnp.zeros((1, 4))).squashed(jax.random.split(KEY)[0])
        without = dataclasses.replace(agent, backup_entropy=False)
        return without.targets(state, critic, batch, KEY), agent.targets(state, critic, batch, KEY), logprobs

    plain, soft, logprobs = targets()
    assert plain == 3 and soft == pytest.approx(3 - 0.5 * 0.25 * logprobs) != 3


def test_rpd_adds_the_squared_error_from_the_teacher_on_valid_steps():
    agent = learner_of("rpd", {"recipe.agent.teacher_coef": 2.0}).agent
    zeros = np.zeros((1, 2), np.float32)
    teacher = np.float32([[[1, -0.5], [9, 9]]])
    valid = np.array([[True, False]])
    batch = Minibatch(zeros, zeros > 0, teacher, valid, zeros, zeros, zeros, zeros, {"teacher": teacher})
    net = Fixed(((), control.networks.Gaussian(jnp.full((1, 2, 2), 0.5), jnp.zeros(2)), zeros))
    added = jax.jit(lambda: agent.loss(net, (), batch)[0] - PPO.loss(agent, net, (), batch)[0])()
    assert added == pytest.approx(2 * (0.25 + 1) / 2)


def test_rpd_asks_the_teacher_about_the_observation_that_the_student_acted_on(monkeypatch):
    monkeypatch.setattr(PPO, "learn", lambda self, state, experience, key: ({}, experience.fresh.extras))
    steps = transitions(1, obs=np.float32([[0.5, -0.25, 0, 0]]))
    fresh = jax.tree.map(lambda array: array[None], steps)
    experience = control.Experience(fresh, (), None, None, None, 0, None, None, 0.5, None)
    state = {"teacher": Fixed(lambda obs: control.networks.Gaussian(obs[..., :2], np.zeros(2)))}
    _, extras = learner_of("rpd", {}).agent.learn(state, experience, KEY)
    assert extras["teacher"].tolist() == [[[0.5, -0.25]]]


def test_h2o_discounts_and_penalises_the_transitions_that_reality_would_not_give():
    agent = learner_of("h2o", {"recipe.agent.batch": 4, "recipe.agent.penalty": 0.1}).agent
    # The first two are simulated. The change in an observation's first number stands for the log of the ratio.
    batch = transitions(4, next_obs=np.zeros((4, 4), np.float32))
    batch.obs[:2, 0] = [4, 1]
    batch.next_obs[:2, 0] = [3, 3]
    state = {"classifiers": Fixed(lambda obs, action, next_obs: (None, (next_obs - obs)[..., 0]))}
    critic = Fixed(jnp.array([[[3.0], [5.0], [1.0], [2.0]]]))
    loss, _ = jax.jit(lambda: agent.critic_loss(state, critic, batch, jnp.zeros(4), KEY))()
    fit = (9 * math.exp(-1) + 25) / 2 + (1 + 4) / 2
    assert loss == pytest.approx(fit + 0.1 * (3 - 1.5))  # only the first has a gap, so the penalty is all on its value


def test_h2os_classifiers_learn_the_odds_that_a_transition_is_real():
    agent = learner_of("h2o", {"recipe.agent.batch": 2}).agent
    # The odds are even from the pairs. With the next observation they are 1 to 3 if simulated, and 4 to 1 if real.
    loss = jax.jit(agent._cross_entropy)(np.zeros(2), np.log([1 / 3, 4]))
    assert loss == pytest.approx(-math.log(0.5 * 0.5 * 0.75 * 0.8))


@pytest.mark.parametrize(
    ("variant", "key", "longest", "words"),
    [
        ("sac,snapshots", "recipe.wrappers.snapshots.until", 191, "never trains on whole episodes"),
        ("sac", "recipe.agent.warmup", 192, "the agent never learns"),
        ("residual", "recipe.agent.critic_rounds", 11, "the policy never learns"),
        ("diffusion_ppo", "recipe.agent.critic_rounds", 11, "the policy never learns"),
    ],
)
def test_a_run_that_ends_within_an_opening_phase_is_warned_of(variant, key, longest, words, messages):
    config = rljax.control_config(f"{variant},smoke", settings=CORRIDOR)  # 12 rounds of 16 steps
    spec = make_simulator(config.env).spec
    for length, warnings in ((longest, []), (longest + 1, [True])):
        changed = rljax.config.override(config, {key: length})
        _setup.warn_if_too_short(_setup.make_agent(changed, spec), changed)
        assert [words in line for line in messages] == warnings
