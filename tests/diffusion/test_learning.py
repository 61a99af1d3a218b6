"""What the methods reach from a Gaussian start, through the real collectors and the real trainer."""

import jax.numpy as jnp
import numpy as np
import pytest
from gaussians import STEPS, config_of, trained

import rljax
from rljax.runtime import pipeline


def chain(learner, state):
    """Each step is x -> slope x + offset + deviation z. Gives the end's mean, and each step's part of its variance."""
    model = learner.model(state)
    sampler = learner.trainer.policy.sampler
    x = jnp.tile(jnp.array([[0.0], [1.0]]), (STEPS, 1))
    times = (np.repeat(sampler.times[:-1], 2), np.repeat(sampler.times[1:], 2))
    step = sampler.transition(model.predictor(jnp.zeros(len(x), int)), model.process, x, *times)
    offsets, at_one = np.asarray(step.mean).reshape(STEPS, 2).T
    slopes = at_one - offsets
    effects = np.array([slopes[index + 1 :].prod() for index in range(STEPS)])
    return effects @ offsets, np.square(effects * step.deviation[::2]), slopes.prod() ** 2


SETTLING = {"steps": 80, "optimizer.schedule": "linear", "optimizer.learning_rate": 0.08}


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("dr_grpo", {"recipe.losses.kl.coef": 0.5}),
        ("rloo", {"recipe.derive.rewards.beta": 0.5}),
        ("prdp", {"recipe.losses.policy.beta": 0.5, "recipe.losses.policy.clip": 0.5, "recipe.epochs": 2}),
    ],
)
def test_a_linear_reward_moves_the_mean_by_the_variance_given_the_first_noise_over_beta(method, changes):
    mean, variances, _ = chain(*trained(config_of(method, SETTLING | changes)))
    assert mean == pytest.approx(variances.sum() / 0.5, rel=0.06)


def test_flow_grpo_reaches_the_optimum_of_its_own_penalty():
    """It divides rewards by their deviation, weighs a step's KL by its length, and leaves the last step alone."""
    changes = {"recipe.losses.kl.coef": 4.0, "recipe.minibatches": 1}
    mean, variances, of_first_noise = chain(*trained(config_of("flow_grpo", SETTLING | changes, "flow")))
    deviation = np.sqrt(variances.sum() + of_first_noise)
    assert mean == pytest.approx(variances[:-1].sum() / (4.0 * deviation / STEPS), rel=0.06)


@pytest.mark.parametrize("method", ["ddpo", "dance_grpo", "dragon", "gspo"])
def test_the_reward_rises(method):
    mean, _, _ = chain(*trained(config_of(method, {"steps": 6, "rollout.prompts": 16, "rollout.group_size": 4})))
    assert mean > 0.2


def to_the_right(split, kind):
    rng = np.random.default_rng(len(split))
    if kind == "pairs":
        return [dict(chosen=[1 + x], rejected=[x]) for x in rng.standard_normal(64)]
    return [dict(sample=[1 + x]) for x in rng.standard_normal(64)]


@pytest.mark.parametrize("method", ["sft", "diffusion_dpo", "seppo"])
def test_the_samples_move_towards_the_preferred_data(method):
    config = config_of(method, {"steps": 10, "rollout.prompts": 32}, "flow", (), to_the_right)
    if method != "sft":
        config.recipe.losses.policy.beta = 1.0
    learner, state = trained(config)
    assert chain(learner, state)[0] > 0.2
    before = learner.evaluate(learner.init(), 0).metrics
    assert learner.evaluate(state, 10).metrics["score"] > before["score"]


def collected(config, step=1, state=None):
    learner = config.recipe.learner(config)
    return pipeline.collect(learner, state or learner.init(), step)[1].data


def test_dance_grpo_shares_the_first_noise_and_trains_on_some_steps_of_each_path():
    batch = collected(config_of("dance_grpo", {"sampler.steps": 11}, "flow"))
    first = batch.extras["states"][:, :, 0, 0]
    assert not np.ptp(first, axis=1).any() and len(set(first[:, 0])) == 4
    assert np.ptp(batch.extras["samples"], axis=1).all()
    assert (batch.mask.sum(-1) == 6).all() and not batch.mask[..., -1].any() and batch.mask[..., :-1].any((0, 1)).all()


def test_dragon_makes_the_better_set_and_not_the_better_samples():
    @rljax.rewards.of_set
    def balanced(samples):
        return -abs(np.sum(samples))

    batch = collected(config_of("dragon", {"rollout.prompts": 8}, rewards=[balanced]))
    samples = batch.extras["samples"][..., 0]
    chosen = np.full(8, int(abs(samples[:, 1].sum()) < abs(samples[:, 0].sum())))
    for prompt in range(8):
        swapped = chosen.copy()
        swapped[prompt] ^= 1
        if abs(samples[range(8), swapped].sum()) < abs(samples[range(8), chosen].sum()):
            chosen = swapped
    np.testing.assert_array_equal(batch.extras["beats"].any(2).argmax(1), chosen)
    assert len(set(chosen)) == 2
    for name in ("times", "noise"):
        np.testing.assert_array_equal(batch.extras[name][:, 0], batch.extras[name][:, 1])


def test_dragon_scores_only_the_rows_of_a_rewards_own_data_set():
    def two_sets(split):
        return [{"prompt": "", "data_source": name} for name in "ab"]

    spread = rljax.rewards.weighted(rljax.rewards.of_set(lambda samples: np.var(samples)), sets="b")
    rewards = {"spread": spread, "nothing": rljax.rewards.weighted(lambda samples: [0] * len(samples), sets="a")}
    batch = collected(config_of("dragon", {"rollout.prompts": 8}, rewards=rewards, source=two_sets))
    np.testing.assert_array_equal(batch.extras["beats"].any((1, 2)), batch.extras["task_ids"] == 1)


def test_each_data_set_is_evaluated_and_a_diverged_model_is_never_scored():
    rows = [{"prompt": "", "data_source": name} for name in "aaaab"]
    config = config_of("grpo", {"eval.tasks": 2}, source=lambda split: rows)
    learner = config.recipe.learner(config)
    state = learner.init()
    metrics = learner.evaluate(state, 0).metrics
    assert metrics["tasks/a"] == metrics["tasks/b"] == 2
    state.train.policy.params["params/shifts"] *= np.nan
    with pytest.raises(rljax.UsageError, match="not finite"):
        learner.evaluate(state, 0)


def test_seppo_samples_from_an_earlier_checkpoint_which_is_also_its_reference():
    config = config_of("seppo", {"recipe.collect.round_steps": 5}, "flow", (), to_the_right)
    learner = config.recipe.learner(config)
    state = learner.init()
    memory = {"checkpoints": [{}, {"params/shifts": np.full(STEPS, 10, np.float32)}], "chosen": 1}
    state = state.replace(actor=state.actor.replace(memory=memory))
    batch = pipeline.collect(learner, state, 7)[1].data
    assert (batch.extras["samples"][:, 1] < -2).all() and (batch.extras["ref_logprobs"][:, 0] < -20).all()
    assert len(pipeline.collect(learner, state, 11)[0].actor.memory["checkpoints"]) == 3
