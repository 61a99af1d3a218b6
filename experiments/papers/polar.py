"""Pre-Trained Policy Discriminators are General Reward Models, arXiv:2507.05197."""

import functools
import random

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import traits

_TEMPLATE = "{prompt}{reference}-{response}0"
_PRINCIPLES = ("E+", "E-", "O+", "O-", "M+", "M-")


def samples_of_policies(split: str, *, validation: bool = False) -> list[Row]:
    """Two replies by each of two policies. Each of the 16 policies favours four letters, which were drawn at random."""
    rng = random.Random("policies")
    favourites = [rng.sample(traits.LETTERS, 4) for _ in range(16)]
    rng = random.Random(split)

    def reply(policy: int) -> str:
        weights = [12 if letter in favourites[policy] else 1 for letter in traits.LETTERS]
        return "".join(rng.choices(traits.LETTERS, weights, k=rng.randint(traits.SHORTEST, traits.LONGEST)))

    rows = traits.rankings(split, "prompts", validation=validation, count=2400, principles=_PRINCIPLES)
    for row in rows:
        row["policy"] = 2 * rng.sample(range(len(favourites)), 2)
        row["responses"] = list(map(reply, row["policy"]))
    return rows


def few_rankings(split: str, *, validation: bool = False) -> list[Row]:
    """Pairs, each with a good reply, the best of 64. In training it leads a ranking, and otherwise is the reference."""
    rng = random.Random(f"references {split} {validation}")
    rows = traits.rankings(split, validation=validation, count=96, principles=_PRINCIPLES)
    for row in rows:
        drafts = [traits.random_reply(rng, shortest=6) for _ in range(64)]
        good = max(drafts, key=functools.partial(traits.merit, principle=row["principle"]))
        if split == "train":
            row["responses"].append(good)
            row["scores"].append(2.0)
        else:
            row["reference"] = good
    return rows


_PRETRAINING = traits.config_on(samples_of_policies, "polar", {"steps": 2400, "optimizer.learning_rate": 5e-3})
_PRETRAINING.recipe = rljax.recipes.with_settings(rljax.recipes.polar_pretraining(), template=_TEMPLATE)
_FEW_STEPS = {"steps": 32, "optimizer.learning_rate": 1e-3}
_POLAR = traits.config_on(few_rankings, "polar", _FEW_STEPS | {"recipe.template": _TEMPLATE})

CLAIM = Claim(
    paper="POLAR",
    statement=(
        "A reward model that is pretrained to tell policies apart, and reads a reference answer, learns preferences "
        "from a few rankings better than a Bradley-Terry model."
    ),
    task="`traits`: 96 rankings of three responses, under six principles. The pretraining has no preferences.",
    arms=[
        Arm("POLAR", _POLAR, uses={"init_from": traits.arm("policy discriminator", _PRETRAINING)}),
        traits.arm("Bradley-Terry", traits.config_on(few_rankings, "bradley_terry", _FEW_STEPS)),
    ],
    beside=[traits.arm("no pretraining", _POLAR)],
    figure=traits.ACCURACY,
    rule=Beats(0.03),
    methods=["polar"],
    versions=2,
    shows=["start/score"],
    note=(
        "Scripts stand in for the policies and give the rankings. Only POLAR gets the pretraining samples, and a "
        "reference for each held-out pair. The paper's RL and its scaling laws are not reproduced. On the search seed, "
        "pretraining gives nearly all of the accuracy, and the lead is only 0.02."
    ),
)
