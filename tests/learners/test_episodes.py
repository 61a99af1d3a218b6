"""Playing episodes, and training on them."""

import threading

import jax
import numpy as np
import pytest
from helpers import (
    Counter,
    assert_same_gradient,
    collected,
    gradient,
    lines,
    plain_turn_logprobs,
    playing,
    tiny,
    untimed,
    update,
)

import rljax
from rljax import envs
from rljax.collection.turn_index import TurnIndex
from rljax.experiments import maze, tools
from rljax.sampling import Sampler
from rljax.sampling.sampler import row_keys
from rljax.sampling.session import Session

TEN = {"env.make.turns": 10, "env.make.uneven": False, "env.max_turns": 10}


@pytest.mark.parametrize("history", [-1, 2, 0])
def test_ten_turns_give_the_plain_log_probabilities_and_gradient(history):
    learner, state, batch = collected(playing("dr_grpo", TEN | {"env.history": history, "rollout.prompts": 2}))
    data = batch.data
    assert batch.metrics["length/turns"] == 10 and data.extras["context_ids"].max() == {-1: 0, 2: 7, 0: 9}[history]
    lead = (data.rewards - data.rewards.mean(1, keepdims=True))[..., None] / 8 / 40

    def loss(params):
        logprobs = plain_turn_logprobs(learner.policy.holding(params), data)
        return -(lead * logprobs).sum(), logprobs

    expected, logprobs = jax.jit(jax.grad(loss, has_aux=True))(state.train.policy.params)
    np.testing.assert_allclose(logprobs, data.sampler_logprobs, atol=1e-4)
    found, sums = gradient(learner, state, data)
    assert sums["gap"] / sums["sampled"] < 1e-4
    assert_same_gradient(found, expected)
    if history == -1:  # each token is read at most once, and a group's prompt once for all
        assert batch.metrics["read_tokens"] < (data.turn_ids >= 0).sum()


def test_with_fresh_contexts_the_work_grows_with_the_turns_and_not_their_square():
    def work(turns):
        changes = TEN | {"env.history": 0, "env.make.turns": turns, "rollout.prompts": 2}
        batch = collected(playing(changes=changes | {"env.max_turns": turns}))[2]
        return np.array([batch.metrics["read_tokens"], (batch.data.turn_ids >= 0).sum()])

    np.testing.assert_allclose(work(40) / work(10), 4, rtol=0.15)


def test_a_session_samples_as_a_fresh_call_would_while_rows_leave_and_change():
    model, rng = tiny()[0], np.random.default_rng(0)
    sampler, prompts = Sampler(3), {row: [1 + row // 8, 2, 3] for row in range(64)}
    session = Session(sampler, model)
    for turn, count in enumerate((64, 40, 9)):
        prompts = {row: prompts[row] for row in sorted(rng.choice(list(prompts), count, replace=False).tolist())}
        key = jax.random.key(turn)
        found = session(prompts, np.asarray(row_keys(key, 64, 1))[:, 0])
        expected = sampler(model, [prompts.get(row, [1]) for row in range(64)] + [[1] * 192], key)  # in one shape
        np.testing.assert_array_equal(found.tokens, expected.tokens[list(prompts), 0])
        np.testing.assert_allclose(found.logprobs, expected.logprobs[list(prompts), 0], atol=1e-4)
        prompts = {
            r: x[: rng.integers(1, 200)] + rng.integers(1, 8, rng.integers(90)).tolist() for r, x in prompts.items()
        }


def test_limits_cut_episodes_off_and_a_value_is_read_there():
    learner, state, batch = collected(playing("ppo", {"env.max_turns": 2, "rollout.prompts": 6}))
    data, cut = batch.data, ~batch.data.finished
    assert cut.any() and not cut.all() and (data.extras["bootstrap"].sum(-1) == cut).all()
    assert not (data.mask & data.extras["bootstrap"]).any()
    state.train.policy.params["critic/value_bias"] += 5
    arrays = learner.trainer.prepare(state.train.policy, data, 1, jax.random.key(0))
    first = np.take_along_axis(arrays["returns"], data.mask.argmax(-1)[..., None], -1)[..., 0]
    np.testing.assert_allclose(first, arrays["token_rewards"].sum(-1) + 5 * cut, atol=1e-5)
    assert np.abs(arrays["token_rewards"].sum(-1) - data.rewards).max() < 0.01  # but for the KL penalty

    data = collected(playing(changes=TEN | {"env.max_tokens": 24}))[2].data
    assert data.valid.all() and not data.finished.any()
    assert (data.prompt_mask.sum(-1)[:, None] + (data.turn_ids >= 0).sum(-1) <= 24 + 1).all()


class Troubled(Counter):
    fixed_tasks = True

    def tasks(self, split):
        return [{"trouble": x} for x in ("raise", "hang", "nan", "")]

    def reset(self, task, seed):
        return task["trouble"], "a"

    def step(self, trouble, action):
        if trouble == "raise":
            raise OSError("the disk is gone")
        threading.Event().wait(60 * (trouble == "hang"))
        return trouble, "b", float(trouble or 1), True


def test_an_episode_that_raises_or_hangs_costs_only_itself(messages):
    learner, _, batch = collected(playing(changes={"env.timeout": 1.0}, env=Troubled))
    fine = [not learner.source.tasks[i].row["trouble"] for i in batch.data.extras["task_ids"]]
    assert batch.data.valid.all() and (fine == (batch.data.rewards.T > 0)).all() and batch.metrics["env/errors"] == 12
    reasons = " ".join(x.get("failure") or "" for x in batch.samples)
    for reason in ("OSError: the disk is gone", "no answer in 1 s (env.timeout)", "must be a finite number, not nan"):
        assert reasons.count(reason) == 4
    assert batch.metrics["rewards/env"] == 0.25 and "failed on 12 of 16" in messages[-1]


def test_only_the_models_own_words_are_graded_and_the_reward_is_on_its_last_token():
    class Telling(Counter):
        def step(self, left, action):
            return left - 1, "the answer is 4217", 1.0, left == 1

    def has_answer(completions, transcript):
        assert all("4217" in messages[-1]["content"] for messages in transcript)
        return [10.0 * ("4217" in text) + 0.5 for text in completions]

    changes = {"env.make.turns": 2, "env.make.uneven": False, "rewards.lower_case.weight": 0.0}
    data = collected(playing(changes=changes, env=Telling, rewards=has_answer))[2].data
    assert (data.rewards == 2.5).all() and (data.extras["turn_rewards"][..., :2] == [1, 1.5]).all()
    placed = rljax.advantages.token_rewards(data.rewards, data.mask, data.extras["turn_rewards"], data.turn_ids)[0, 0]
    ends = [np.flatnonzero(data.mask[0, 0] & (data.turn_ids[0, 0] == turn))[-1] for turn in (0, 1)]
    assert np.flatnonzero(placed).tolist() == ends and placed[ends[1]] == 1.5


def test_a_recorded_episode_is_shown_as_it_was_played():
    config = rljax.config.override(maze.get_config("ilql,smoke"), {"env.history": 1, "rollout.prompts": 16})
    learner = config.recipe.learner(config)
    data = learner.collect(None, learner.source.first_state(), 1)[1].data
    p = int((~data.finished).argmax())
    row, decode = learner.source.tasks[data.extras["task_ids"][p]].row, learner.policy.tokenizer.decode
    seen, actions = row["observations"], [action + "\n" for action in row["actions"]]
    assert decode(data.tokens[p, 0][data.mask[p, 0]]) == "".join(actions)
    contexts = [
        decode(data.tokens[p, 0][(data.extras["context_ids"][p, 0] == i) & (data.turn_ids[p, 0] >= 0)]) for i in (1, 2)
    ]
    assert contexts == [seen[1] + actions[1] + seen[2] + actions[2], seen[2] + actions[2] + seen[3] + "<|end|>"]


@pytest.mark.parametrize("method", ["gigpo", "archer", "spa", "oprl"])
def test_it_resumes_exactly_and_logs_whole_transcripts(method, tmp_path):
    config = playing(method, {"steps": 3, "eval.every": 2, "env.history": 0})
    rljax.train(config, tmp_path / "whole")
    rljax.train(rljax.config.override(config, {"steps": 2}), tmp_path / "parts")
    rljax.train(config, tmp_path / "parts")
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")
    last = lines(tmp_path / "whole")[-1]
    assert last["grad_norm"] > 0 and last["logprob_gap"] < 1e-4
    rows = rljax.data.read(tmp_path / "whole/samples.jsonl", "episodes")
    assert max(len(row["actions"]) for row in rows) > 1 and all(row["observations"][0][0] == "<" for row in rows)


def test_ilql_starts_from_a_clone_and_is_evaluated_from_its_workdir(tmp_path):
    sizes = {"rollout.prompts": 3, "eval.tasks": 3}  # test_mesh.py compiles the programs of these
    config = rljax.config.override(maze.get_config("ilql,smoke"), sizes)
    state = rljax.train(config, tmp_path)
    clone = rljax.runtime.load_model(tmp_path / "start")[0]
    np.testing.assert_array_equal(state.train.policy.reference["embedding"], clone.embedding[...])
    name = "critic/own/v_out"
    assert 0 < np.abs(state.train.policy.delayed[name]).sum() < np.abs(state.train.policy.params[name]).sum()
    assert rljax.evaluate(config, tmp_path)["score"] == lines(tmp_path)[-1]["eval/score"]


def test_the_first_reply_is_graded_by_toolrl_and_beliefs_are_those_of_the_plain_model():
    changes = {"rollout.prompts": 2, "rollout.group_size": 2}
    for weight in (0.0, 2.0):
        config = rljax.config.override(tools.get_config("toolrl,smoke"), {"recipe.collect.task_weight": weight})
        data = collected(rljax.config.override(config, changes))[2].data
        assert data.extras["reward_lower_case"].any()
        np.testing.assert_allclose(data.rewards, -3 + weight * data.extras["reward_lower_case"], atol=1e-6)

    rows = [{"prompt": "Go. ", "answer": 42}] * 4
    learner, state, batch = collected(playing("igpo", changes | {"env.make.uneven": False}, source=lambda split: rows))
    turns, lead = TurnIndex.of(batch.data), learner.source.encoder.template.vocabulary.ids("The answer is 42")
    tokens = np.array([[*turns.tokens(1)[0], *lead]])
    logprobs = jax.nn.log_softmax(learner.model(state)(tokens))[0, np.arange(-4, -1), lead[-3:]]
    assert batch.data.extras["beliefs"][0, 0, 1] == pytest.approx(float(logprobs.mean()), abs=1e-4)


@pytest.mark.parametrize("method", ["vcpo", "dapo"])
def test_other_online_recipes_train_on_episodes(method):
    learner, state, batch = collected(playing(method, {"env.history": 0}))
    assert update(learner, state, batch.data, 1)[1]["grad_norm"] > 0


def test_replayed_episodes_are_trained_on_their_replies_alone():
    rows = [{"prompt": "Go. "}] * 4
    _, state, first = collected(playing("dno", {"env.history": 0}, source=lambda split: rows))
    (earlier,) = state.actor.memory["earlier"]
    assert (earlier.extras["given"] == first.data.mask).all()


def test_a_file_of_tasks_gets_the_environments_prompt(tmp_path):
    (tmp_path / "starts.csv").write_text("row,column\n1,1\n1,2\n5,6\n")
    config = rljax.config.override(maze.get_config("smoke"), {"data.path": str(tmp_path / "starts.csv")})
    assert [task.row["prompt"] for task in rljax.learners.TextLearner(config).source.tasks] == [envs.Maze.prompt] * 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: playing("dpo"), "which an environment does not have"),
        (lambda: playing("score"), "takes no environment"),
        (lambda: playing("ilql"), "needs recorded episodes"),
        (lambda: playing(env=object), r"needs a method reset\(task, seed\)"),
        (lambda: playing(changes={"env.name": "a"}), "takes no name"),
        (lambda: playing(changes={"env.max_tokens": 8}), "Every row of step 1 failed.*env.max_tokens"),
        (lambda: playing(env=envs.Tools(functions=[envs.calculator]), source=lambda split: ["a"]), "Set data.chat"),
        (lambda: rljax.text_config("ilql,smoke"), "needs an experiment with an environment"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(rljax.UsageError, match=message):
        collected(config())


def test_a_limited_rollout_and_its_original_never_draw_the_same_key():
    learner = rljax.learners.TextLearner(playing())
    rollout = learner.engine.rollout(learner.policy.model, learner.source.first_state(), jax.random.key(0), 0, 2)
    short = rollout.limited(1)
    keys = [each.next_key() for each in (short, short, rollout, short)]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == 4
