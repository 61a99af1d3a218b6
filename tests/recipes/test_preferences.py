"""The offline and preference recipes: on a table of logits, and against slow forms written from the papers."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import table
from formulas import advantages, losses

from rljax.recipes import METHODS
from rljax.recipes.preference import _rankings, _sampled_pairs

RNG = np.random.default_rng(0)
LOGPROBS, REFERENCE = -0.2 - RNG.random((2, 2, 4, 5), np.float32)
MASK = np.arange(5) < np.array([[5, 2, 3, 4], [1, 4, 5, 0]])[..., None]
SCORES = np.float32([[0.1, 0.9, 0.4, 0.3], [2, 0, 1, 9]])
ALL_PAIRS = np.array(list(itertools.combinations(range(9), 2)))
ON_A_TABLE = [name for name, method in METHODS.items() if method.experiment == "preference" and name != "align_distil"]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def written(method, params, pairs):
    """A batch of pairs of the nine responses, with what each method's collector would add."""
    tokens = table.PAIRS[pairs]
    rewards, yes = table.REWARD.ravel()[pairs], np.ones(pairs.shape, bool)
    if method in ("sft", "dpa", "a_lol", "kto"):  # these take single responses, which are good or bad
        good = rewards >= 0.6
        rewards, yes = np.float32(good), yes if method == "kto" else good
    now = table.logprobs(params, tokens)
    arrays = dict(tokens=tokens, mask=tokens >= 0, given=tokens < 0, valid=yes, rewards=rewards, model_scores=rewards)
    arrays |= dict(ref_logprobs=table.logprobs(jnp.asarray(table.REFERENCE), tokens), step_ids=0 * tokens)
    arrays |= dict(logprobs=now, old_logprobs=now, mismatched_logprobs=now, hidden=np.ones((*tokens.shape, 2)))
    return arrays | dict(verdicts=np.sign(rewards - rewards[:, ::-1]), step=1, key=jax.random.key(0))


def trainer(method, pairs, changes=None, steps=100, more=None):
    objective, tx = table.objective_of(method, changes)[1], optax.adam(optax.cosine_decay_schedule(0.1, steps))

    @jax.jit
    def train(sign):
        def step(carry, _):
            params, moments = carry
            arrays = jax.tree.map(jnp.asarray, written(method, params, pairs) | (more or {}))
            arrays["key"] = jax.random.key_data(arrays["key"])
            now, backward = jax.vjp(lambda params: table.logprobs(params, arrays["tokens"]), params)
            slopes = table.loss_and_gradient(objective, arrays, {}, {"logprobs": now})[1]["logprobs"]
            updates, moments = tx.update(sign * backward(slopes)[0], moments)
            return (params + updates, moments), None

        return jax.lax.scan(step, (table.REFERENCE, tx.init(table.REFERENCE)), length=steps)[0][0]

    return lambda sign=1.0: table.distribution(train(sign))


@pytest.mark.parametrize("method", ["sft", *ON_A_TABLE])
def test_it_raises_the_reward_and_with_the_gradient_flipped_lowers_it(method):
    train = trainer(method, np.concatenate([ALL_PAIRS, ALL_PAIRS[:, ::-1]]))
    start = (table.distribution(table.REFERENCE) * table.REWARD).sum()
    assert (train(1.0) * table.REWARD).sum() > start + 0.2 and (train(-1.0) * table.REWARD).sum() < start


def test_dpo_reaches_the_closed_form_optimum():
    """Every pair comes up 100 times, and each side wins as often as Bradley and Terry's model says."""
    wins = np.round(100 * jax.nn.sigmoid(-np.diff(table.REWARD.ravel()[ALL_PAIRS]))).astype(int)
    pairs = np.where((np.arange(100) < wins)[..., None], ALL_PAIRS[:, None], ALL_PAIRS[:, None, ::-1]).reshape(-1, 2)
    first_wins = {"rewards": np.tile(np.float32([1, 0]), (len(pairs), 1))}
    found = trainer("dpo", pairs, {"recipe.losses.policy.beta": 0.5}, 300, first_wins)()
    optimum = table.distribution(table.REFERENCE) * np.exp(table.REWARD / 0.5)
    assert np.abs(found - optimum / optimum.sum()).sum() / 2 < 0.01


def test_dpo_by_hand():
    logprobs, reference, mask = [[-1.0, -2.0], [-3.0, 9.0]], [[-2.0, -2.0], [-1.0, 0.0]], [[1, 1], [1, 0]]
    assert losses.dpo(logprobs, reference, mask, beta=0.5) == pytest.approx(-math.log(sigmoid(1.5)))
    assert losses.dpo(logprobs, reference, mask, beta=1, per_token=True) == pytest.approx(-math.log(sigmoid(2.5)))
    smoothed = -0.9 * math.log(sigmoid(1.5)) - 0.1 * math.log(sigmoid(-1.5))
    assert losses.dpo(logprobs, reference, mask, beta=0.5, label_smoothing=0.1) == pytest.approx(smoothed)


def test_a_ranking_counts_as_the_mean_of_its_pairs():
    arrays = dict(logprobs=LOGPROBS, ref_logprobs=REFERENCE, mask=MASK, valid=MASK.any(-1), rewards=SCORES)
    arrays["key"] = jax.random.key_data(jax.random.key(0))
    found = table.loss_and_gradient(table.objective_of("dpo")[1], arrays, {}, {"logprobs": LOGPROBS})[0]
    each = [
        [losses.dpo(*(x[p, [i, j]] for x in (LOGPROBS, REFERENCE, MASK)))
         for i, j in itertools.permutations(range(n), 2) if SCORES[p, i] > SCORES[p, j]]
        for p, n in enumerate((4, 3))
    ]  # fmt: skip
    assert found == pytest.approx(np.mean([np.mean(x) for x in each]), rel=1e-5)


def test_pro_against_a_loop():
    found = losses.pro(LOGPROBS, MASK, SCORES)
    for p, count in enumerate((4, 3)):
        order = sorted(range(count), key=lambda g: -SCORES[p, g])
        means, scores = [LOGPROBS[p, g][MASK[p, g]].mean() for g in order], SCORES[p, order]
        expected = -0.05 * (count - 1) ** 2 * LOGPROBS[p, order[0]][MASK[p, order[0]]].sum()
        for k in range(count - 1):
            own = math.exp(means[k] * (scores[k] - scores[-1]))
            rest = sum(math.exp(means[i] * (scores[k] - scores[i])) for i in range(k + 1, count))
            expected -= math.log(own / (own + rest))
        assert found[p] == pytest.approx(expected, rel=1e-5)
    tied = losses.pro(LOGPROBS, MASK, 0 * SCORES, sft=0, by_gap=False)
    np.testing.assert_allclose(tied, 0, atol=1e-6)


def test_tpo_against_a_loop():
    hidden, steps = RNG.standard_normal((2, 4, 5, 3)), np.broadcast_to(np.arange(5) // 2, MASK.shape)
    found = losses.tpo(LOGPROBS, REFERENCE, hidden, MASK, steps, SCORES)[0]
    parts = [[MASK[0, g] & (steps[0, g] == k) for k in range(3)] for g in range(4)]
    gains = np.array([[0.5 * (LOGPROBS - REFERENCE)[0, g][part].sum() for part in parts[g]] for g in range(4)])
    sums = np.array([[hidden[0, g][part].sum(0) for part in parts[g]] for g in range(4)])
    units = sums / np.maximum(np.linalg.norm(sums, axis=-1, keepdims=True), 1e-8)
    quality, ranks = (SCORES[0] - 0.1) / 0.8, [1 + (gains.sum(-1) > x).sum() for x in gains.sum(-1)]
    expected = 0
    for i, j in itertools.permutations(range(4), 2):
        weight = max(2 ** quality[i] - 2 ** quality[j], 0) * abs(
            1 / math.log(1 + ranks[i]) - 1 / math.log(1 + ranks[j])
        )
        margin = sum((1 + units[i, k] @ units[j, k]) * (gains[i, k] - gains[j, k]) for k in range(3))
        expected -= weight * math.log(sigmoid(margin))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("lead", [-3.0, -1.0, 0.5, 2.0, 6.0])
def test_madpos_weight(lead):
    pair = LOGPROBS[0, :2], REFERENCE[0, :2], MASK[0, :2]
    c = 0.5 + 1.5 / (1 + 2 * math.exp(abs(lead) - 2))
    weight = sigmoid(c * lead) / sigmoid(lead) if lead > -2 else 1
    found = losses.madpo(*pair, jnp.array([lead, 0]))
    assert found == pytest.approx(weight * float(losses.dpo(*pair)), rel=1e-5)


def test_a_lol_draws_by_advantage_and_clips_a_constant_ratio():
    rows = [{"responses": list("abc"), "scores": [3.0, 1.0, -1.0], "value": 0}] * 50
    drawn = [row["responses"][0] for row in _rankings.by_advantage(rows, "train", RNG)]
    assert (len(drawn), "c" in drawn) == (100, False) and 60 < drawn.count("a") < 90
    slopes = jax.grad(lambda x: losses.a_lol(x, jnp.zeros((2, 1)), np.ones((2, 1)), 2.0).sum())
    np.testing.assert_allclose(slopes(jnp.array([[-0.5], [-9.0]])), [[-2 * math.exp(-0.5)], [-0.2]], rtol=1e-5)


def test_goals_and_directions_are_written_into_the_prompt():
    row = {"prompt": "Q", "responses": ["long one", "x"], "scores": [9.0, 4.0]}
    found = _rankings.with_goals([row], "train", [row], goal="Score {}")
    assert [(x["prompt"], x["comparisons"]) for x in found] == [("Score 9\n\nQ", [[0, 1]]), ("Score 4\n\nQ", [[1, 0]])]
    assert _rankings.with_goals([row], "test", [row], goal="Score {}")[0]["prompt"] == "Score 9\n\nQ"
    row["objectives"] = [[60, 90], [50, 10]]
    for angle, expected in ((0, ("100 and 0\n\nQ", ["long one"])), (-45, ("71 and -71\n\nQ", ["x"]))):
        (found,) = _rankings.along_directions([row], "train", RNG, draws=1, low=angle, high=angle, goal="{}")
        assert (found["prompt"], found["responses"]) == expected


def test_rejection_sampling_follows_the_optimal_policy():
    scores = np.array([0.0, -0.5, -5.0])
    kept = [_sampled_pairs.rejection_sample(scores, 2, 0.5, RNG) for _ in range(300)]
    assert all(len(set(pair)) == 2 for pair in kept) and sum(2 in pair for pair in kept) < 5
    assert _sampled_pairs.rejection_sample(np.array([1.0, 3.0, 2.0]), 2, 0.0, RNG) == [1, 2]


def test_dno_takes_only_clear_leads():
    scores = np.array([[5.0, 4.0, 0.0, 5.0]])  # 6, 5, 1 and 6 points; the last is the teacher's
    assert np.argwhere(_sampled_pairs.clear_leads(scores, scores < 9, 3)[0]).tolist() == [
        [0, 1],
        [0, 2],
        [1, 2],
        [3, 2],
    ]


def test_align_distil_is_a_weighted_kl_to_the_extrapolated_teacher():
    dpo, reverse, policy = np.log([[0.5, 0.5], [0.4, 0.6], [0.3, 0.7]])
    push = 15 * 0.2 + 1e-3
    odds = (0.6 / 0.4) ** push
    expected = 0.1 / push * (0.3 * math.log(0.3 * (1 + odds) / odds) + 0.7 * math.log(0.7 * (1 + odds)))
    assert losses.align_distil(policy, dpo, reverse) == pytest.approx(expected, rel=1e-4)


def test_brpo_leaves_out_one_sided_groups():
    verdicts = jnp.array([[0, 1, 1, 1], [0, 1, -1, 1]])
    assert advantages.filter_one_sided(verdicts, np.ones((2, 4), bool))[1][:, 0].tolist() == [False, True]


def test_each_of_crms_models_trains_on_what_the_other_finds_easiest():
    first, second = (jnp.stack([jnp.array(x), jnp.zeros(4)], 1)[..., None] for x in ([1, -2, 3, 0], [-1, 2, 3, 0]))
    chosen = losses.crm_peer_review(first, second, np.ones((4, 2, 1), bool), noise=0.5)
    assert [np.flatnonzero(x).tolist() for x in chosen] == [[1, 2], [0, 2]]
