"""Searches against brute force, and branching and guided decoding against plain passes of the model."""

import collections
import itertools

import jax
import numpy as np
import pytest
import scipy.stats
from helpers import plain_logprobs, shaken, tiny

import rljax
from rljax import UsageError, sampling
from rljax.models import Decoder, scratch, weights
from rljax.models.architecture import as_scorer
from rljax.sampling import Boundaries, Brancher, Sampler, Solution

KEY, STARTS = jax.random.key(0), [Solution(task) for task in range(20)]
VALUES = np.random.default_rng(0).random((20, 4, 4, 4))  # by task and three steps, where 3 is no step yet


def value(task, tokens):
    return VALUES[(task, *tokens, 3, 3, 3)[:4]]


def score(solutions):
    return [value(x.task, x.tokens) for x in solutions]


class Enumerator:
    """Goes through the ways on in order. A solution has three steps of one token, of three kinds."""

    tokens = 0

    def __call__(self, prefixes, count, whole):
        return [list(itertools.islice(self.ways(x, 3 - len(x.tokens) if whole else 1), count)) for x in prefixes]

    def ways(self, prefix, steps):
        for new in itertools.cycle(itertools.product(range(3), repeat=steps)):
            tokens, self.tokens = prefix.tokens + new, self.tokens + steps
            yield Solution(prefix.task, tokens, (1, 2, 3)[: len(tokens)], len(tokens) == 3, len(tokens) == 3)


def by_layers(task, kept):
    """The best leaf, if only so many of each depth's prefixes go on."""
    layer = [()]
    for _ in range(3):
        layer = sorted(((*x, step) for x in layer for step in range(3)), key=lambda x: -value(task, x))[:kept]
    return layer[0]


@pytest.mark.parametrize(
    ("search", "settings", "kept"),
    [
        (sampling.best_of_n, dict(budget=27), 27),
        (sampling.beam_search, dict(budget=27, width=3), 27),
        (sampling.beam_search, dict(budget=6, width=3), 2),
        (sampling.beam_search, dict(budget=3, width=3), 1),
        (sampling.beam_search, dict(budget=27, width=27, rounds=1), 27),
        (sampling.dvts, dict(budget=9, width=3), 1),  # its searches do not compete, so here they all agree
        (sampling.mcts, dict(budget=13, width=3, enough=2), 27),
        (sampling.mcts, dict(budget=1, width=3), 1),
    ],
)
def test_a_search_returns_what_brute_force_says_and_counts_its_tokens(search, settings, kept):
    generate = Enumerator()
    found = search(generate, score, STARTS, **settings)
    assert [x.best.tokens for x in found] == [by_layers(task, kept) for task in range(20)]
    assert sum(x.tokens for x in found) == generate.tokens


def test_dvts_keeps_a_worse_start_alive_where_beam_search_would_not():
    def generate(prefixes, count, whole):  # the two searches begin with 0 and 1, and with 2 and 2
        found = Enumerator()(prefixes, 3, whole)
        return [x[:2] if i % 2 == 0 or prefixes[0].tokens else [x[2]] * 2 for i, x in enumerate(found)]

    def late(solutions):
        return [float(x.tokens[0] == 2) if x.done else 0.5 - 0.1 * x.tokens[0] for x in solutions]

    assert sampling.dvts(generate, late, STARTS[:1], budget=4, width=2)[0].best.tokens[0] == 2
    assert sampling.beam_search(generate, late, STARTS[:1], budget=4, width=2)[0].best.tokens[0] == 0


def test_mcts_tries_the_most_promising_unvisited_step_next_and_stops_at_enough():
    (found,) = sampling.mcts(Enumerator(), score, STARTS[:1], budget=4, width=3, enough=2)
    firsts = sorted(range(3), key=lambda step: -value(0, (step,)))
    assert {x.solution.tokens[0] for x in found.candidates} == set(firsts[:2])
    assert sampling.mcts(Enumerator(), score, STARTS[:1], budget=13, width=3, enough=0)[0].tokens == 9


def test_votes_add_up_equivalent_answers():
    def answers(solutions):
        return [sum(x.tokens) if sum(x.tokens) != 3 else None for x in solutions]

    plain = sampling.majority_vote(Enumerator(), answers, STARTS, budget=27)
    assert {sum(x.best.tokens) for x in plain} == {2}  # 3 abstains, and 4 ties but comes later
    for task, found in enumerate(sampling.weighted_vote(Enumerator(), score, answers, STARTS, budget=27)):
        totals = collections.Counter()
        for tokens in itertools.product(range(3), repeat=3):
            totals[sum(tokens)] += value(task, tokens) * (sum(tokens) != 3)
        assert sum(found.best.tokens) == totals.most_common(1)[0][0]
    with pytest.raises(UsageError, match="0 or more"):
        sampling.weighted_vote(Enumerator(), lambda x: [-1] * len(x), answers, STARTS)
    texts = [r"So \boxed{1/2}", "The answer is 0.5", "It is 3", "", r"\boxed{\frac{2}{4}}", "#### 3.0"]
    assert rljax.rewards.math_classes(texts) == [0, 0, 1, None, 0, 1]


def test_an_unscored_or_cut_off_solution_loses():
    group = [Solution(0, (i,), (1,), True, i != 1) for i in range(3)]
    (found,) = sampling.best_of_n(lambda *_: [group], lambda _: [np.nan, 0.9, 0.1], STARTS[:1])
    assert found.best == group[2]


def test_steps_are_found_among_tokens_that_encoding_would_not_give():
    _, tokenizer = scratch.describe_scratch("", {}, ["\n\n", ".\n\nA"])
    pieces = ["\n\n", "é", "\n", "\n", "b", ".\n\nA", "c", "\n\n", "\n\n", "d"]  # the two newlines would be one token
    tokens = [token for piece in pieces for token in tokenizer(piece)["input_ids"]]
    assert Boundaries()(tokenizer, tokens, None) == [5, 7, 9]
    texts = Boundaries().texts(tokenizer, Solution(0, (*tokens, 0), (5, 7, 9, 12)), (0,))
    assert texts == ["\n\né", "b.\n\nA", "c", "\n\nd"]
    assert Boundaries(length=4)(tokenizer, tokens, None) == [4, 8]
    assert Boundaries(unlikely=2)(tokenizer, tokens, np.log([0.95, 0.5, 0.95, 0.1, 0.2, 0.3, 0.99, 0.4])) == [4, 6]


def chi_square(counts, logprobs):
    """The p-value of some counts of sequences, with the rare ones taken together."""
    seen, expected = np.array(counts), np.exp(logprobs, dtype=np.float64) * sum(counts)
    common = expected > 5
    seen, expected = (np.append(x[common], sum(counts) - x[common].sum()) for x in (seen, expected))
    return scipy.stats.chisquare(seen[expected > 0.1], expected[expected > 0.1], sum_check=False).pvalue


@pytest.mark.parametrize("rule", [Boundaries("a"), Boundaries(length=2), Boundaries(unlikely=1, below=0.3)], ids=repr)
def test_sampling_step_by_step_is_sampling(rule):
    model, tokenizer = tiny("ab")
    generate = Brancher(Sampler(4, tokenizer=tokenizer), model, [[1, 2, 1]], KEY, rule)
    growing, whole = [Solution(0)] * 1000, []
    while growing:
        grown = [x for (x,) in generate(growing, 1)]
        growing, whole = [x for x in grown if not x.done], whole + [x for x in grown if x.done]
    counts = collections.Counter(whole)
    tokens = np.array([[(*x.tokens, 0, 0, 0)[:4] for x in counts]])
    for x, expected in zip(counts, plain_logprobs(model, [[1, 2, 1]], tokens)[0], strict=True):
        np.testing.assert_allclose(x.measures[:, 0], expected[: len(x.tokens)], atol=2e-5)
        assert x == generate.extended(Solution(0), x.tokens, x.measures) and x.finished == (x.tokens[-1] == 0)
    assert chi_square(list(counts.values()), [x.measures[:, 0].sum() for x in counts]) > 0.001


def test_branches_read_only_what_is_new_and_do_not_depend_on_other_tasks():
    model, tokenizer = tiny("ab")
    sampler, prompts = Sampler(6, stop_ids=(), tokenizer=tokenizer), [[1, 2] * 20, [2] * 30]
    generate, alone = (Brancher(sampler, model, prompts, KEY, Boundaries(length=2)) for _ in range(2))
    found = sampling.beam_search(generate, lambda xs: [sum(x.tokens) for x in xs], STARTS[:2], budget=4, width=2)
    assert generate.session.read <= 39 + 29 + 2 * (2 * 2 * 2)  # each prompt once, then each kept step
    for own, prompt in zip(found, prompts, strict=True):
        expected = plain_logprobs(model, [prompt], np.array([[own.best.tokens]]))[0, 0]
        np.testing.assert_allclose(own.best.measures[:, 0], expected, atol=2e-5)
    assert (
        sampling.beam_search(alone, lambda xs: [sum(x.tokens) for x in xs], STARTS[1:2], budget=4, width=2) == found[1:]
    )


def test_a_stop_string_may_begin_in_an_earlier_step():
    model, tokenizer = tiny("ab")
    generate = Brancher(Sampler(4, stop=("ab",), tokenizer=tokenizer), model, [[1, 2, 1]], KEY, Boundaries("a"))
    grown = [x for (x,) in generate([Solution(0, (1,), (1,), measures=np.zeros((1, 3)))] * 1000, 1)]
    assert {x for x in grown if x.tokens[1] == 2} == {Solution(0, (1, 2), (1, 2), True, True)}


SEQUENCES = np.array(list(itertools.product(range(3), repeat=3)))


def after_each_prefix(model):
    """[27, 4, outputs]: after the prompt, and after each token of each sequence."""
    return np.asarray(model(np.pad(SEQUENCES, [(0, 0), (2, 0)], constant_values=1)))[:, 1:]


def assert_samples(guided, logits, temperature):
    expected = np.take_along_axis(jax.nn.log_softmax(logits / temperature), SEQUENCES[..., None], -1)[..., 0]
    samples = Sampler(3, temperature, stop_ids=())(guided, [[1, 1]], KEY, 2000)
    drawn = samples.tokens[0] @ [9, 3, 1]
    np.testing.assert_allclose(samples.logprobs[0], expected[drawn], atol=1e-4)
    assert chi_square(np.bincount(drawn, minlength=27), expected.sum(-1)) > 0.001


def test_a_blend_samples_its_formula():
    base = tiny("ab")[0]
    trained = shaken(base, seed=1, scale=0.05)
    p, q = (jax.nn.log_softmax(after_each_prefix(model)[:, :3]) for model in (base, trained))
    assert_samples(sampling.blended(trained, base, strength=1.5), -0.5 * p + 1.5 * q, 1.0)


def test_value_augmented_sampling_samples_its_formula():
    model = tiny("ab")[0]
    hollow = Decoder(as_scorer(model.architecture, None), "float32")
    values = shaken(weights.filled(hollow, scratch.random_weights(hollow, None, 1)))
    logits, found = after_each_prefix(model)[:, :3].copy(), after_each_prefix(values)[:, 1:, 0]
    for (row, sequence), t in itertools.product(enumerate(SEQUENCES), range(3)):
        top = np.argsort(logits[row, t])[-2:]
        ahead = [found[[*sequence[:t], token, 0, 0][:3] @ np.array([9, 3, 1]), t] for token in top]
        logits[row, t, top] += 2.0 * (ahead - np.mean(ahead))
    assert_samples(sampling.value_augmented(model, values, strength=2.0, top_k=2), logits, 0.7)
