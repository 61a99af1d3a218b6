"""`traits` with a start that can also judge: after "xuzE+?abca,hgfe=" it says whether A or B follows the principle.

Like a pretrained model, it seldom follows a principle when it writes. It has learnt to judge from labels that are
noisier the closer two replies are.
"""

import random

import scipy.special
from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small, traits

PRINCIPLES = ("E+",)  # with opposite principles, a model of this size does not learn to judge in minutes
_LENGTH = 4  # of every reply that the start has seen


def form() -> ConfigDict:
    return rljax.bind(rljax.rewards.pair_form, template="{prompt}?{responses}=", item="{text}", separator=",", label="")


def rows(split: str, kind: str, *, validation: bool = False, labelled: int = 0, unlabelled: int = 256) -> list[Row]:
    """So many prompts with two scored replies, and so many without. For SFT, replies and verdicts in equal numbers."""
    rng = random.Random(f"{split} {kind}")
    tags = traits.tags(split, validation)

    def asked() -> Row:
        principle = rng.choice(PRINCIPLES)
        return {"prompt": rng.choice(tags) + principle, "principle": principle}

    def pair(row: Row) -> tuple[list[str], list[float]]:
        texts = [traits.random_reply(rng, _LENGTH, _LENGTH) for _ in range(2)]
        return texts, [traits.merit(text, row["principle"]) for text in texts]

    made: list[Row] = []
    if kind == "prompts":
        counts = (labelled, unlabelled) if split == "train" else (128, 128)
        while len(made) < counts[0]:
            row = asked()
            texts, scores = pair(row)
            if scores[0] != scores[1]:
                made.append(row | {"responses": texts, "scores": scores})
        return made + [asked() for _ in range(counts[1])]
    for _ in range(8192 if split == "train" else 32):
        row = asked()
        (first, second), scores = pair(row)
        verdict = "A" if rng.random() < scipy.special.expit(4 * (scores[0] - scores[1])) else "B"
        made.append({"prompt": f"{row['prompt']}?{first},{second}=", "completion": verdict})
        made.append({"prompt": row["prompt"], "completion": first})
    return made


def config(method: str, settings: small.Settings) -> ConfigDict:
    usual = {
        "model.alphabet": traits.LETTERS + "uvwxyz?,=AB",
        "model.words": PRINCIPLES,
        "model.scratch.rope_theta": 100.0,
        "rollout.max_new_tokens": _LENGTH + 1,
        "compute.micro_batch_tokens": 512,
        "eval.samples": 2,
    }
    return rljax.text_config(method, source=rows, rewards=traits.true_reward, settings=small.SMALL | usual | settings)


_IMITATING = {"steps": 500, "rollout.prompts": 40, "optimizer.learning_rate": 4e-3, "optimizer.schedule": "linear"}
START = Arm("refereeing start", config("sft", _IMITATING))
TASK = "`traits`. The model is its own judge. It starts out writing at random, but judging pairs better than chance."
