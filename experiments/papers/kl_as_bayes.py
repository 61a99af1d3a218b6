"""RL with KL Penalties is Better Viewed as Bayesian Inference, arXiv:2205.11275."""

import itertools

import numpy as np
import scipy.special

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import ciphers
from rljax.learners import Reader
from rljax.types import Metrics

_BETA = 0.5
_LETTERS = ciphers.UNKNOWN[0]


def rises(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """How many of a reply's digits exceed the one before. A reply that is not spelt out as usual gets 0."""
    scores = []
    for prompt, reply in zip(prompts, completions, strict=True):
        digits = ciphers.digits_of(reply)
        is_usual = len(digits) == ciphers.LENGTH and reply == ciphers.spelt_out(prompt[:-1], digits)
        scores.append(float(is_usual * sum(first < second for first, second in itertools.pairwise(digits))))
    return scores


def against_posterior(trial: Trial) -> Metrics:
    """Sums exactly over the 256 usual replies to some held-out prompts. The prior has next to no mass on any other."""
    assert trial.run
    words = ciphers.words("test", _LETTERS, 100, trial.searching)[:4]
    choices = ["".join(digits) for digits in itertools.product(ciphers.DIGITS, repeat=ciphers.LENGTH)]
    prompts = [f"{word}=" for word in words for _ in choices]
    replies = [ciphers.spelt_out(word, digits) for word in words for digits in choices]
    shape = (len(words), len(choices))
    log_prior = rljax.runtime.load_reader(trial.paths["init_from"]).logprobs(prompts, replies).reshape(shape)
    posterior = scipy.special.softmax(log_prior + np.reshape(rises(prompts, replies), shape) / _BETA, axis=1)
    policy = np.exp(Reader(*trial.run.model()).logprobs(prompts, replies)).reshape(shape)
    return {
        "overlap": np.minimum(policy, posterior).sum(1).mean(),
        "prior's overlap": np.minimum(np.exp(log_prior), posterior).sum(1).mean(),
        "entropy": scipy.special.entr(policy).sum(1).mean(),
        "posterior's entropy": scipy.special.entr(posterior).sum(1).mean(),
    }


def _arm(name: str, beta: float) -> Arm:
    settings = {
        "steps": 80,
        "optimizer.schedule": "linear",
        "data.source.letters": _LETTERS,
        "recipe.derive.rewards.beta": beta,
    }
    config = ciphers.config("rloo", settings, rewards=[rises])
    return Arm(name, config, uses={"init_from": ciphers.START}, measure=against_posterior)


CLAIM = Claim(
    paper="KL as Bayes",
    statement=(
        "With a KL penalty, RL approaches the posterior, which is the starting model times exp(reward / beta). Without "
        "the penalty, it collapses onto a few responses with the highest reward."
    ),
    task=(
        "`ciphers` with unknown letters, for which the model writes four random digits. The reward counts how often a "
        "digit exceeds the one before. There are so few possible responses that the posterior is known exactly."
    ),
    arms=[_arm("RLOO with a KL penalty", _BETA), _arm("RLOO without", 0.0)],
    figure="1 minus the total variation distance between the policy and the posterior",
    metric="overlap",
    rule=Beats(0.05),
    shows=["prior's overlap", "entropy", "posterior's entropy"],
    note="The search lets the baseline choose a learning rate so low that the run ends before it collapses.",
)
