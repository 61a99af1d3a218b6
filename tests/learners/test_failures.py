"""Runs whose rewards and environments misbehave."""

import dataclasses
import itertools
import math
import random

import jax
import numpy as np
import pytest
from helpers import call, collect, collected, lines, played, playing, update

import rljax
from rljax import UsageError
from rljax.collection.assembly import with_rewards

WORDS = ["".join(letters) for letters in itertools.product("abcd", repeat=3)]
SETTINGS = {"model.name": "scratch", "model.alphabet": "abcd=", "rollout.max_new_tokens": 4}
SETTINGS |= {"correct.reward": "", "correct.at": 1.0}


def two_tasks(split):
    words = WORDS[:8] if split == "test" else WORDS[8:]
    return [{"prompt": mark + word, "task": mark} for word in words for mark in ("", "=")]


def config_of(method, *rewards, **changes):
    config = rljax.text_config(f"{method},smoke", source=two_tasks, rewards=list(rewards))
    del config.rewards["lower_case"]  # which `smoke` adds
    return rljax.config.override(config, SETTINGS | changes)


@dataclasses.dataclass
class Trial:
    """Scores and failures that are drawn anew for each seed, and depend on nothing but the reply."""

    seed: int = 0
    failing: bool = False

    def rng(self, *about):
        return random.Random(repr((self.seed, about)))

    def fails(self, reply):
        return self.rng("fails", reply).random() < self.rng("share").uniform(0.1, 0.6)

    def score(self, name, reply):
        return self.rng("mean", name).choice([-3, 0, 3]) + self.rng(name, reply).uniform(-1, 1)

    def outcome(self, name, reply):
        culprit = self.rng("culprit", reply).choice(["task", "bonus"])
        if not (self.failing and self.fails(reply) and name in (culprit, "env")):
            return self.score(name, reply)
        return self.rng("how", reply).choice([lambda: int("x"), lambda: math.nan, lambda: math.inf, lambda: "?"])()


TRIAL = Trial()


def task(completions):
    return [TRIAL.outcome("task", reply) for reply in completions]


def bonus(completions):
    return [TRIAL.outcome("bonus", reply) for reply in completions]


class Fragile:
    prompt = "Go. "

    def tasks(self, split):
        return [{"number": n} for n in (range(8) if split == "test" else range(8, 16))]

    def reset(self, task, seed):
        return 2, "."

    def step(self, left, action):
        return left - 1, ".", TRIAL.outcome("env", action), left == 1


def advantages(learner, state, batch):
    """The first token's, which is the whole reply's under every estimator."""
    found = np.asarray(learner.trainer.prepare(state.train.policy, batch, 1, jax.random.key(0))["advantages"])
    return found.reshape(*batch.valid.shape, -1)[..., 0]


def scored_lowest(scores, failed):
    return np.where(failed, scores.min(where=~failed, initial=0), scores)


@pytest.mark.parametrize(
    ("method", "of_environment"),
    [("grpo", False), ("rloo", False), ("reinforce_pp", False), ("dr_grpo", True), ("rloo", True)],
)
def test_whichever_replies_fail_they_do_no_better_than_if_they_had_been_scored_lowest(method, of_environment):
    config = playing(method, {"env.workers": 0}, Fragile) if of_environment else config_of(method, task, bonus)
    TRIAL.failing = False
    learner, state, _ = collected(config)
    seen = 0
    for TRIAL.seed in range(12):
        TRIAL.failing = False
        honest = collect(learner, state, TRIAL.seed + 1)[1]
        honest_evaluation = learner.evaluate(state, 0)
        TRIAL.failing = True
        batch = collect(learner, state, TRIAL.seed + 1)[1].data
        evaluation = learner.evaluate(state, 0)

        def failing(result):
            replies = [sample.get("actions", [sample["completion"]]) for sample in result.samples]
            return np.reshape([any(map(TRIAL.fails, own)) for own in replies], result.data.valid.shape)

        failed = failing(honest)
        seen += failed.sum()
        twin = with_rewards(honest.data, scored_lowest(honest.data.rewards, failed))
        assert batch.valid.all() and not batch.correct[failed].any()
        np.testing.assert_allclose(batch.rewards[~failed], honest.data.rewards[~failed], rtol=1e-6)
        assert (batch.rewards[failed] <= twin.rewards[failed] + 1e-5).all()
        assert (advantages(learner, state, batch)[failed] <= advantages(learner, state, twin)[failed] + 1e-4).all()

        failed = failing(honest_evaluation)
        bound = scored_lowest(honest_evaluation.data.extras["task_scores"], failed).mean()
        assert evaluation.metrics["score"] <= bound + 1e-5
        assert (evaluation.metrics["failures"], evaluation.metrics["replies"]) == (failed.sum(), failed.size)
    assert seen > 30


def begins_with_a(completions):
    return [float(reply[:1] == "a") for reply in completions]


def raises_unless_right(completions):
    return [{"a": 1.0}[reply[:1]] for reply in completions]


def test_a_reward_that_raises_on_wrong_replies_trains_and_reports_as_one_that_gives_0(tmp_path, messages):
    for reward in (begins_with_a, raises_unless_right):
        rljax.train(config_of("grpo", reward, **{"rollout.group_size": 8}), tmp_path / reward.__name__)
    plain, raising = lines(tmp_path / "begins_with_a"), lines(tmp_path / "raises_unless_right")
    for name in ("eval/score", "reward/mean", "grad_norm"):
        assert [line.get(name) for line in raising] == [line.get(name) for line in plain]
    assert 0 < raising[0]["eval/score"] < 1 and raising[1]["grad_norm"] > 0
    assert any("KeyError" in line and "test_failures.py, line" in line for line in messages)
    assert any(f"{raising[0]['eval/failures']} of 16 replies failed" in line for line in messages)


def test_a_batch_in_which_every_row_fails_stops_the_run():
    with pytest.raises(UsageError, match=r"Every row of step 1 failed.*ZeroDivisionError"):
        collected(config_of("grpo", lambda completions: 1 / 0))


def first_task(completions, task):
    return [None if own else float("a" in reply) for reply, own in zip(completions, task, strict=True)]


def second_task(completions, task):
    return [float("b" in reply) if own else None for reply, own in zip(completions, task, strict=True)]


def test_dapo_trains_on_both_of_two_tasks_and_the_score_is_of_both():
    learner, state, batch = collected(config_of("dapo", first_task, second_task, **{"rollout.prompts": 8}))
    second = np.array([learner.source.tasks[i].row["task"] == "=" for i in batch.data.extras["task_ids"]])
    assert 0 < second.sum() < 8 and batch.data.correct[second].any()
    metrics = learner.evaluate(state, 0).metrics
    assert metrics["score"] == pytest.approx((metrics["rewards/first_task"] + metrics["rewards/second_task"]) / 2, 0.3)
    assert (
        metrics["tasks"] == len(learner.source.held_out.chosen(learner.config.eval.tasks)) and metrics["failures"] == 0
    )


def graded(completions):
    return [random.Random(reply).uniform(0, 0.9) for reply in completions]


def test_dapo_keeps_groups_whose_graded_rewards_differ():
    _, _, batch = collected(config_of("dapo", graded))
    assert batch.data.valid.all() and len(batch.samples) <= 2 * batch.data.valid.size


@pytest.mark.parametrize("method", ["psr", "pass_at_k"])
def test_a_method_that_reads_correct_stops_if_graded_rewards_never_reach_it(method):
    learner, state, _ = collected(config_of(method, graded))
    state, _ = collect(learner, state, 19)
    with pytest.raises(UsageError, match=r"correct\.at is 1"):
        collect(learner, state, 20)


@pytest.mark.parametrize(("method", "reward"), [("grpo", graded), ("psr", lambda completions: [0] * len(completions))])
def test_other_runs_in_which_no_reply_is_correct_go_on(method, reward):
    learner, state, _ = collected(config_of(method, reward))
    assert not collect(learner, state, 20)[1].data.correct.any()


@rljax.marks.adds(goals=2)
def with_three_goals(rollout, tasks):
    return rollout(tasks).adding(goals=np.zeros((len(tasks), 3), np.float32))


def with_goals(logprobs, goals):
    return logprobs * goals.sum()


def test_an_array_of_a_collector_that_does_not_fit_the_groups_is_refused(tmp_path):
    config = config_of("grpo", graded, **{"rollout.group_size": 2})
    config.recipe.collect = rljax.bind(with_three_goals)
    config.recipe.losses.policy = rljax.term(with_goals)
    with pytest.raises(UsageError, match=r"'goals'.*\(\d+, 3\)"):
        rljax.train(config, tmp_path)


def test_a_failure_stays_lowest_where_a_models_rewards_take_the_place_of_the_rules():
    learner, state, batch = collected(config_of("grpo", raises_unless_right, **{"rollout.group_size": 8}))
    failed = ~batch.data.correct
    pleased = batch.data.replace(rewards=np.where(failed, np.float32(5), batch.data.rewards))
    _, of_rule = update(learner, state, batch.data, 1)
    learner, state, _ = collected(learner.config)
    assert update(learner, state, pleased, 1)[1]["grad_norm"] == of_rule["grad_norm"] > 0


def test_a_tool_that_cannot_be_reached_is_no_answer_to_the_call():
    class Shop:
        def reset(self, **row):
            pass

        def price(self) -> int:
            raise ConnectionError("down")

        def get_reward(self):
            return 0.0

    task = {"prompt": [{"role": "user", "content": "Buy."}]}
    last = played(rljax.envs.TRL(Shop), [call("price")], task)[-1]
    assert not last.of_reply and "down" in last.cause


def test_a_prompt_whose_reference_responses_met_an_outage_is_tried_again():
    def flaky(completions):
        if len(completions) != 16:  # the size of the policy's own batch
            raise ConnectionError
        return graded(completions)

    _, state, batch = collected(config_of("par", flaky))
    assert not batch.data.valid.any() and not state.actor.memory
