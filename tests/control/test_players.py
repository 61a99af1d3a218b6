"""Games of several players: the adapters, the axis of players, and what each method is taught."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import rljax
from rljax import UsageError
from rljax.control import Experience, Seen, Transitions, players
from rljax.control._evaluator import evaluation_settings
from rljax.control._frames import FrameStack
from rljax.control._scales import Scales
from rljax.control._setup import make_agent
from rljax.control.networks import Categorical
from rljax.control.simulators.making import make_simulator
from rljax.recipes.control import PPO
from rljax.recipes.control._ppo import Minibatch
from rljax.recipes.control.players._networks import GRU, PaddedGaussian
from rljax.recipes.control.players._qmix import TeamValues
from rljax.stepping._replay import Replayable

KEYS = np.zeros((1, 1, 2), np.uint32)


class Clock(NamedTuple):
    step: jax.Array
    seen: jax.Array


class Duel:
    """A game with JaxMARL's interface. Each player is paid its action. Action 2 takes "b" out, and 1 of "a" ends it."""

    agents = ("a", "b")
    max_steps = 2

    def observation_space(self, player):
        return None

    def action_space(self, player):
        return spaces.Discrete(2 if player == "a" else 3)

    def get_avail_actions(self, state):
        return {"a": jnp.array([1, 1]), "b": jnp.array([0, 1, 1])}

    def reset(self, key):
        return {"a": jnp.zeros(1), "b": jnp.zeros(2)}, Clock(jnp.zeros((), int), jnp.zeros(()))

    def step_env(self, key, state, actions):
        state = Clock(state.step + 1, state.seen + 1)
        done = (actions["a"] == 1) | (state.step >= self.max_steps)
        dones = {"a": done, "b": done | (actions["b"] == 2), "__all__": done}
        views = {"a": jnp.full(1, state.seen), "b": jnp.full(2, -state.seen)}
        return views, state, actions, dones, {"cost": jnp.array([1.0, 3.0])}


class Leavers(pettingzoo.ParallelEnv):
    """Each player is paid 1 more than its action. Action 1 terminates it, and the third step truncates the rest."""

    possible_agents = ("a", "b")

    def observation_space(self, player):
        return spaces.Box(0, 9, (1,)) if player == "a" else spaces.Discrete(4)

    def action_space(self, player):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        self.time = 0
        self.luck = np.random.default_rng(seed).random(1, np.float32)
        return {"a": self.luck, "b": 0}, {"a": {}, "b": {"action_mask": np.array([0, 1])}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        views = {player: self.luck + self.time if player == "a" else self.time for player in actions}
        terminated = {player: action == 1 for player, action in actions.items()}
        truncated = dict.fromkeys(actions, self.time == 3)
        self.agents = [player for player in actions if not (terminated[player] or truncated[player])]
        paid = {player: action + 1 for player, action in actions.items()}
        return views, paid, terminated, truncated, {player: {"cost": paid[player]} for player in actions}


def config_of(variant="mappo", env=Duel, **settings):
    return rljax.control_config(variant, env=env, settings={"model.widths": (4,), **settings})


def agent_of(config):
    agent = make_agent(config, FrameStack(config.env.frames).spec(make_simulator(config.env).spec))
    agent.check(config.rollout)
    return agent


def played(simulator, actions):
    """The observations to act on next, and the outcomes, of one game's steps."""

    def step(state, action):
        state, obs, outcome = simulator.step(state, KEYS, action[None, None])
        return state, (obs, outcome)

    results = jax.jit(lambda: jax.lax.scan(step, simulator.reset(KEYS)[0], jnp.array(actions))[1])()
    return jax.tree.map(lambda array: np.asarray(array)[:, 0, 0], results)


def test_jaxmarl_tells_limits_from_endings_and_keeps_last_observations():
    obs, outcome = played(make_simulator(config_of().env), [[0, 2], [0, 1], [0, 1], [1, 1], [1, 1]])
    assert outcome.truncated.tolist() == [False, True, False, False, False]
    assert outcome.terminated.tolist() == [False, False, False, True, True]  # the first of them at the limit
    assert outcome.next_obs["views"][0].ravel().tolist() == [1, 2, 1, 2, 1]
    assert obs["views"][0].ravel().tolist() == [1, 0, 1, 0, 0]
    assert outcome.next_obs["acting"].tolist() == [[1, 0], [1, 1], [1, 1], [0, 0], [0, 0]]
    assert outcome.reward.tolist() == [1, 0.5, 0.5, 1, 1]
    assert outcome.info["return/1"].tolist() == [2, 3, 1, 2, 1]
    assert outcome.info["cost"].tolist() == [2] * 5


def test_a_fixed_player_takes_its_seat_in_evaluation_only():
    config = config_of(**{"eval.args.seat_1": "random", "env.max_steps": 1})
    assert not config.env.args
    obs, outcome = played(make_simulator(evaluation_settings(config)), [[0, 0]])
    assert outcome.info["reward/1"] in (1, 2)  # a legal action, in place of the agent's
    assert outcome.reward == outcome.info["reward/team"] == 0
    assert obs["acting"].tolist() == [[1, 0]]
    assert outcome.truncated


def test_simple_spread_steps_as_jaxmarl_does_and_is_truncated():
    settings = {"env.name": "jaxmarl:MPE_simple_spread_v3", "env.args.max_steps": 1, "env.args.num_agents": 2}
    simulator = make_simulator(config_of(env=None, **settings).env)
    obs, outcome = played(simulator, [[1, 4], [1, 4]])
    assert outcome.truncated.tolist() == [False, True]  # JaxMARL plays one step more than max_steps
    assert not outcome.terminated.any()
    assert outcome.next_obs["acting"].all()
    velocities = np.stack([view[1, :2] for view in outcome.next_obs["views"]])
    np.testing.assert_allclose(velocities, [[-0.875, 0], [0, 0.875]], atol=0.02)  # 0.5, damped by a quarter, and 0.5
    assert not obs["views"][0][1, :2].any()  # a new game stands still


def test_pettingzoo_players_leave_one_by_one():
    game = players.as_gymnasium(Leavers())
    obs, _ = game.reset(seed=0)
    assert [mask.tolist() for mask in obs["legal"]] == [[1, 1], [0, 1]]
    obs, reward, terminated, truncated, info = game.step((0, 1))
    assert (reward, terminated, truncated, info["cost"]) == (1.5, False, False, 1.5)
    assert obs["acting"].tolist() == [1, 0]
    game.step((0, 1))
    obs, reward, terminated, truncated, info = game.step((0, 1))
    assert (reward, terminated, truncated, info["return/0"], info["return/1"]) == (0.5, False, True, 3, 2)
    assert obs["acting"].tolist() == [1, 0]
    assert obs in game.observation_space
    assert obs["views"][0] > 3
    assert obs["views"][1] == 0
    game.reset()
    assert game.step((1, 1))[2:4] == (True, False)


def test_a_later_pettingzoo_episode_with_a_random_player_is_replayed():
    game = Replayable(players.as_gymnasium(Leavers(), {1: "random"}))
    first, _ = game.reset(seed=3)
    second, _ = game.reset()
    obs, reward, *_ = game.step((np.int32(0), np.int32(0)))
    assert first["views"][0] != second["views"][0]
    assert (reward, obs["acting"].tolist()) == (1, [1, 0])
    again = Replayable(players.as_gymnasium(Leavers(), {1: "random"})).replay(game.episode())
    assert again["views"][0] == obs["views"][0]


def test_mpe2_plays_through_the_gymnasium_simulator():
    settings = {"env.name": "pettingzoo:mpe2.simple_speaker_listener_v4", "env.args.max_cycles": 1}
    simulator = make_simulator(config_of(env=None, **settings).env)
    simulator.reset(KEYS)
    simulator.advance(np.array([[[2, 4]]]))
    outcome = simulator.outcomes()
    assert outcome.truncated.all()
    assert not outcome.terminated.any()
    assert outcome.next_obs["views"][1][0, 0, 0, -3:].tolist() == [0, 0, 1]  # the listener has heard word 2
    assert outcome.next_obs["state"].shape == (1, 1, 1, 14)


def test_players_of_different_sizes_are_padded_and_masks_are_the_newest():
    axis = agent_of(config_of(**{"env.frames": 2})).players
    obs = {
        "views": (np.array([[1.0], [2]]), np.array([[3.0, 4], [5, 6]])),
        "acting": np.array([[1, 1], [1, 0]]),
        "legal": (np.array([[1, 1], [0, 1]]), np.array([[1, 0, 0], [0, 1, 1]])),
    }
    views, acting, legal = jax.jit(lambda obs: (axis.views(obs), axis.acting(obs), axis.legal(obs)))(obs)
    assert views.tolist() == [[1, 2, 0, 0], [3, 4, 5, 6]]
    assert acting.tolist() == [True, False]
    assert legal.tolist() == [[False, True, False], [False, True, True]]


def test_the_padding_of_a_continuous_action_has_no_probability():
    gaussian = rljax.control.networks.Gaussian(np.zeros(2), np.zeros(2))
    logprob = jax.jit(lambda: PaddedGaussian(gaussian, np.array([True, False])).logprob(np.array([1.0, 5.0])))()
    assert logprob == pytest.approx(-0.5 - 0.5 * np.log(2 * np.pi))


def test_the_gru_forgets_where_an_episode_begins():
    params = {"Dense_0": {"kernel": np.ones((1, 3)), "bias": np.zeros(3)}, "recurrent": np.ones((1, 3))}
    first = np.array([[False], [True]])
    _, outputs = jax.jit(GRU().apply)({"params": params}, np.ones((1, 1)), np.zeros((2, 1, 1)), first)
    gate = 1 / (1 + np.exp(-1))
    np.testing.assert_allclose(outputs.ravel(), [gate + (1 - gate) * np.tanh(gate), 0], rtol=1e-5)


def one_step(agent, **extras):
    """An experience of one step of one `Duel`, which paid the players 1 and 3."""
    obs = jax.tree.map(lambda array: jnp.ones((1, *array.shape)), agent.obs)
    one = jnp.ones((1, 1))
    extras |= {"first": one > 0, "logprobs": jnp.zeros((1, 1, 2))}
    info = {"reward/team": 2 * one, "reward/0": one, "reward/1": 3 * one}
    steps = Transitions(obs, jnp.ones((1, 1, 2), int), 2 * one, obs, one < 0, one < 0, one > 0, extras, info)
    scales = Scales(None, None)
    return Experience(steps, agent.first_memory(1), None, None, None, 0, None, scales, 0.9, None, raw_fresh=steps)


def filled_state(agent, value=0.0):
    shapes = jax.eval_shape(agent.init, jax.random.key(0), np.zeros(2))
    return jax.tree.map(lambda like: np.full(like.shape, value, like.dtype), shapes)


@pytest.mark.parametrize(("own", "rewards"), [(True, [11, 13]), (False, [12, 12])])
def test_each_player_learns_from_its_reward_and_a_wrappers_bonus(monkeypatch, own, rewards):
    monkeypatch.setattr(PPO, "learn", lambda self, state, experience, key: ({}, experience.fresh))
    agent = agent_of(config_of(**{"recipe.agent.own_rewards": own}))

    @jax.jit
    def rows():
        experience = one_step(agent, is_learner=jnp.array([[[True, False]]]))
        with_bonus = experience.relabelled(lambda steps: steps._replace(reward=steps.reward + 10))
        return agent.learn({"reward_scale": None}, with_bonus, None)[1]

    assert rows().reward.tolist() == [rewards]
    assert rows().valid.tolist() == [[True, False]]


@pytest.mark.parametrize("terminated", [False, True])
def test_a_players_row_ends_in_the_way_that_its_game_does(terminated):
    agent = agent_of(config_of())
    flags = dict(terminated=np.full((1, 1), terminated), truncated=np.full((1, 1), not terminated))
    steps = jax.jit(lambda: one_step(agent, rewards=jnp.ones((1, 1, 2))).fresh)()
    rows = jax.jit(agent.transitions_by_row)(steps._replace(**flags))
    assert rows.terminated.tolist() == [[terminated] * 2]
    assert rows.truncated.tolist() == [[not terminated] * 2]


def test_ippos_loss_trains_the_actor_on_those_who_acted_and_the_critic_on_all_valid_rows():
    # The third row did not act, and the fourth is not valid. The first two advantages whiten to -+ 1 / sqrt(2).
    acting, valid = np.array([[[1, 1, 0, 1]], [[1, 1, 1, 0]]], bool)
    zeros = np.zeros((1, 4), np.float32)
    old_logprobs = np.log(0.5 / np.float32([[0.9, 1.1, 1, 1]]))
    advantages, returns = np.float32([[[1, 3, 50, 70]], [[1, 2, 5, 70]]])
    batch = Minibatch({"acting": acting}, None, zeros.astype(int), valid, old_logprobs, zeros, advantages, returns, {})

    def net(memory, obs, first):
        return memory, Categorical(jnp.zeros((1, 4, 2))), zeros

    agent = agent_of(config_of("ippo", **{"recipe.agent.value_coef": 0.3, "recipe.agent.entropy_coef": 0.2}))
    loss, _ = jax.jit(lambda: agent.loss(net, (), batch))()
    gain = (1.1 - 0.9) / np.sqrt(2) / 2
    assert loss == pytest.approx(-gain + 0.3 * (1 + 4 + 25) / 3 / 2 - 0.2 * np.log(2), rel=1e-5)


@pytest.mark.parametrize(("method", "is_central"), [("ippo", False), ("mappo", True)])
def test_only_mappos_critic_reads_another_players_view(method, is_central):
    agent = agent_of(config_of(method))
    net = filled_state(agent, 0.1)["net"]

    @jax.jit
    def first_player(others_view):
        obs = jax.tree.map(lambda array: jnp.ones((1, *array.shape)), agent.obs)
        obs["views"] = (obs["views"][0], others_view * obs["views"][1])
        _, policy, values = net((), agent.rows_of(obs, 1), None)
        return policy.logits[0, 0], values[0, 0]

    logits, value = first_player(0.0)
    other_logits, other_value = first_player(1.0)
    assert logits.tolist() == other_logits.tolist()
    assert logits[2] < -1e8  # it has only two actions
    assert (value != other_value) == is_central


def test_the_mixer_is_monotonic_and_agrees_with_a_case_worked_by_hand():
    weights = [[[-1.0, 0.5], [2.0, 0.0]]] * 2
    mixed = jax.jit(
        lambda: players.monotonic_mix([[1.0, 1], [-2, 1]], weights, [[0.0, 0]] * 2, [[1.0, -2]] * 2, [1.0, 1])
    )()
    np.testing.assert_allclose(mixed, [3 + 2 * 0.5 + 1, 0 + 2 * (np.exp(-1) - 1) + 1], rtol=1e-6)


def test_qmix_targets_take_legal_choices_of_the_trained_net_at_the_target_nets_values():
    legal = np.array([[[True, True, False], [True, True, True]]])
    acting = np.array([[True, False]])

    class Q:
        def __call__(self, obs):
            return TeamValues(obs * jnp.array([[[0.0, 1, 9], [0, 0, 1]]]), legal, acting, ())

        def target(self, obs):
            return TeamValues(obs * jnp.array([[[8.0, 4, 16], [32, 32, 32]]]), legal, acting, ())

    batch = Transitions(-1.0, None, np.ones(1), 1.0, None, None, None, {"discount": np.array([0.5])})
    agent = agent_of(config_of("qmix"))
    assert jax.jit(lambda: agent.targets(Q(), batch))().tolist() == [1 + 0.5 * 4]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counting(rljax.recipes.control.players.IPPO):
    """It plays the number of times that it has learned."""

    def init(self, key, returns):
        return {"count": jnp.zeros((), int)}

    def act(self, state, memory, seen, key, explore):
        return jnp.full((len(seen.first), 2), state["count"]), memory, {}

    def learn(self, state, experience, key):
        return {"count": state["count"] + 1}, {}


def test_self_play_seats_a_past_copy_and_keeps_a_window_of_them():
    settings = {f"recipe.wrappers.self_play.{key}": value for key, value in dict(copies=2, every=2).items()}
    agent = agent_of(rljax.control_config("ippo,self_play", agent=Counting, env=Duel, settings=settings))

    @jax.jit
    def run(key):
        def learn(state, number):
            return agent.learn(state, dataclasses.replace(one_step(agent), round=number), key)

        state, _ = jax.lax.scan(learn, agent.init(key, None), jnp.arange(6))
        memory = agent.first_memory(2) | {"meets_past": jnp.array([True, False])}
        seen = Seen(None, jnp.zeros(2, bool), None, None)
        return state, agent.act(state, memory, seen, key, True), agent.act(state, memory, seen, key, False)[0]

    state, (action, _, extras), evaluated = run(jax.random.key(0))
    past = state["opponent"]["count"]
    assert state["pool"]["count"].tolist() == [4, 2]
    assert past in (2, 4)
    assert action.tolist() == [[6, past], [6, 6]]
    assert extras["is_learner"].tolist() == [[True, False], [True, True]]
    assert evaluated.tolist() == [[6, 6], [6, 6]]


def test_self_play_seats_a_past_copy_only_at_an_episodes_start_and_once_one_is_saved():
    settings = {"recipe.wrappers.self_play.past_share": 1.0}
    agent = agent_of(rljax.control_config("ippo,self_play", agent=Counting, env=Duel, settings=settings))

    @jax.jit
    def actions(saved):
        state = {"inner": {"count": 6}, "opponent": {"count": 2}, "saved": saved}
        seen = Seen(None, jnp.array([True, False]), None, None)
        return agent.act(state, agent.first_memory(2), seen, jax.random.key(0), True)[0]

    assert actions(0).tolist() == [[6, 6], [6, 6]]
    assert actions(1).tolist() == [[6, 2], [6, 6]]


@pytest.mark.parametrize(
    ("variant", "env", "settings", "cause"),
    [
        ("mappo", None, {"env.name": "point_maze"}, "needs a game of several players"),
        ("mappo", Duel, {"env.args.seat_2": "random"}, r"no seat 2. Its seats are 0 \(a\), 1 \(b\)"),
        ("mappo", Leavers, {"env.args.seat_0": "best"}, "must be 'random' or a function"),
        ("mappo", None, {"env.name": "pettingzoo:json"}, "has no parallel_env"),
        ("mappo", type("Logged", (Duel,), {"step": lambda self: None}), {}, "`step` of its own"),
        ("qmix", Duel, {"recipe.agent.mixer": "max"}, "recipe.agent.mixer"),
        ("qmix,self_play", Duel, {}, "goes around ippo or mappo"),
        ("ippo,self_play", Duel, {"recipe.wrappers.self_play.opponents": (0, 1)}, "but not all"),
    ],
)
def test_what_cannot_work_is_refused(variant, env, settings, cause):
    with pytest.raises(UsageError, match=cause):
        agent_of(config_of(variant, env, **settings))


def test_normalised_observations_are_refused():
    agent = agent_of(config_of("qmix"))
    experience = Experience(None, (), None, None, None, 0, None, Scales({}, None), 0.9, None)
    with pytest.raises(UsageError, match=r"normalize\.observations"):
        agent.learn({}, experience, None)
