"""Behavior Knowledge Merge in Reinforced Agentic Models, arXiv:2601.13572."""

import functools
import statistics
import tempfile
from typing import cast

import numpy as np
import optax

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import ciphers
from rljax.learners import Reader
from rljax.models import Decoder
from rljax.optimizers import Weights
from rljax.types import Metrics


def sparse_adam(learning_rate: float, *, share: float = 0.2, seed: int = 0) -> optax.GradientTransformation:
    """Adam on a fixed random share of the weights."""

    def masked(updates: Weights, _: object) -> Weights:
        rng = np.random.default_rng(seed)
        return {name: updates[name] * (rng.random(updates[name].shape) < share) for name in sorted(updates)}

    return optax.chain(optax.adam(learning_rate), optax.stateless(masked))


def digits_right(completions: list[str], solution: list[str], **_: object) -> list[float]:
    pairs = zip(map(ciphers.digits_of, completions), solution, strict=True)
    return [sum(map(str.__eq__, given, wanted)) / max(len(given), len(wanted)) for given, wanted in pairs]


@functools.cache  # so that both arms merge the same agents
def _agent(letters: str, start: str, seed: int, steps: int) -> Decoder:
    settings = {
        "seed": seed,
        "steps": steps,
        "init_from": start,
        "data.source.letters": letters,
        "data.source.validation": True,
        "optimizer.learning_rate": 5e-3,
    }
    optimizer = rljax.bind(sparse_adam, seed=len(ciphers.UNKNOWN) * seed + ciphers.UNKNOWN.index(letters))
    config = ciphers.config("grpo", settings, rewards=[digits_right], optimizer=optimizer)
    with tempfile.TemporaryDirectory() as folder, rljax.Run(config, folder) as run:
        list(run)
        return cast(Decoder, run.model()[0])


def merged(method: str, trial: Trial) -> Metrics:
    start = trial.paths["start"]
    base, tokenizer = rljax.runtime.load_model(start)
    agents = [_agent(letters, start, trial.seed, 2 if trial.smoke else 40) for letters in ciphers.UNKNOWN]
    whole = rljax.models.merge(cast(Decoder, base), agents, method=method)

    def score(model: Decoder, letters: str) -> float:
        rows = ciphers.problems("test", letters=letters, validation=trial.searching)[:128]
        replies = Reader(model, tokenizer).replies([row["prompt"] for row in rows], 2 * ciphers.LENGTH + 1, trial.seed)
        return statistics.fmean(digits_right(replies, [row["solution"] for row in rows]))

    return {
        "merged": statistics.fmean(score(whole, letters) for letters in ciphers.UNKNOWN),
        "specialists": statistics.fmean(map(score, agents, ciphers.UNKNOWN)),
    }


CLAIM = Claim(
    paper="RAM",
    statement=(
        "A merge that preserves the weight changes made by only one RL agent keeps more of the agents' skills than "
        "averaging, which dilutes them."
    ),
    task="`ciphers`: three agents start from one model, each learn six different letters by GRPO, and are merged.",
    arms=[
        Arm(name, uses={"start": ciphers.START}, measure=functools.partial(merged, method))
        for name, method in (("RAM+", "ram"), ("averaging", "average"))
    ],
    figure="The merged model's fraction of correct digits, over the three held-out tasks",
    metric="merged",
    rule=Beats(0.05),
    shows=["specialists"],
    note=(
        "The paper finds that RL changes few of a large model's weights. RL changes nearly all of a tiny model's "
        "weights, which would make RAM an average, so each agent here may change only a random fifth. Each seed trains "
        "its own agents. Both merges fall far below the specialists' 0.59."
    ),
)
