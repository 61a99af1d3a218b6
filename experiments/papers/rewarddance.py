"""RewardDance: Reward Scaling in Visual Generation, arXiv:2509.08826."""

import functools
import itertools
import random
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image
import scipy.special

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import edits
from rljax.types import Metrics

_CANDIDATES = 6
_REFERENCES = 2


def question(edit: str, picture: str, reference: str) -> str:
    """Asks whether the first picture does the edit better than the second."""
    return edit + picture + reference + "Q"


def preferences(split: str) -> list[Row]:
    """Pairs of the editor's pictures for one edit, in their true order. Each picture is in four."""
    rows = edits.attempts(split)
    scores = edits.true_score([row["prompt"] for row in rows], [row["image"] for row in rows])
    tags = [edits.tag_of(row["image"]) for row in rows]
    pairs = []
    for i, distance in itertools.product(range(len(rows)), (1, 2)):
        worse, better = sorted([i, (i + distance * len(edits.EDITS)) % len(rows)], key=scores.__getitem__)
        pairs.append({"prompt": rows[i]["prompt"], "chosen": tags[better], "rejected": tags[worse]})
    return pairs


def comparisons(split: str) -> list[Row]:
    """The same pairs as questions, each in a random order."""
    rng = random.Random(split)
    rows = []
    for pair in preferences(split):
        first, second = rng.sample([pair["chosen"], pair["rejected"]], 2)
        answer = "y" if first == pair["chosen"] else "n"
        rows.append({"prompt": question(pair["prompt"], first, second), "completion": answer})
    return rows


def _shown(picture: str) -> list[Row]:
    """A picture as a response. A reply may hold no image, so the picture comes between two."""
    reply = {"role": "assistant", "content": "Q"}
    return [reply, {"role": "user", "content": picture}, reply]


def ranked_pictures(split: str) -> list[Row]:
    """The same pairs for a reward model. Held-out prompts get a mark, or their edits would be left out of training."""
    mark = "" if split == "train" else "Q"
    return [
        {
            "prompt": [{"role": "user", "content": mark + pair["prompt"]}],
            "chosen": _shown(pair["chosen"]),
            "rejected": _shown(pair["rejected"]),
        }
        for pair in preferences(split)
    ]


def _chances(path: str, questions: Sequence[str]) -> np.ndarray:
    return scipy.special.expit(edits.reader(path).choose(questions, "y", "n"))


@functools.cache
def _references(path: str) -> dict[str, list[str]]:
    """For each edit, those of a few of the editor's pictures that the judge prefers to the others most often."""
    rows = edits.attempts("train", count=_CANDIDATES)
    best = {}
    for edit in edits.EDITS:
        tags = [edits.tag_of(row["image"]) for row in rows if row["prompt"] == edit]
        chances = _chances(path, [question(edit, *pair) for pair in itertools.permutations(tags, 2)])
        wins = chances.reshape(len(tags), -1).mean(-1)
        best[edit] = [tags[place] for place in np.argsort(-wins)[:_REFERENCES]]
    return best


def beats_references(
    prompts: Sequence[str],
    completions: Sequence[PIL.Image.Image],
    *,
    path: str = "",
) -> list[float]:
    """The judge's mean probability of "yes", asked whether a picture is better than each reference."""
    pairs = zip(prompts, map(edits.tag_of, completions), strict=True)
    asked = [question(edit, picture, reference) for edit, picture in pairs for reference in _references(path)[edit]]
    return _chances(path, asked).reshape(len(prompts), -1).mean(-1).tolist()


def head_score(prompts: Sequence[str], completions: Sequence[PIL.Image.Image], *, path: str = "") -> list[float]:
    return edits.reader(path).scores(prompts, [_shown(edits.tag_of(picture)) for picture in completions]).tolist()


def _picks(reward: Callable[..., list[float]], trial: Trial) -> Metrics:
    return edits.best_of_8(trial, functools.partial(reward, path=trial.paths["judge"]))


def arm(name: str, reward: Callable[..., list[float]], judge: Arm) -> Arm:
    return Arm(name, uses={"judge": judge}, measure=functools.partial(_picks, reward))


CLAIM = Claim(
    paper="RewardDance",
    statement=(
        'A judge\'s probability of answering "yes" to whether an image beats a reference selects better images than a '
        "Bradley-Terry head on the same network."
    ),
    task=(
        "`edits`: 4 by 4 images, in which a careless script has repainted a quarter. Both reward models are small "
        "vision-language models, trained on the same pairs, which a script has ranked."
    ),
    arms=[
        arm("RewardDance", beats_references, edits.judge("comparer of edits", "sft", comparisons)),
        arm("Bradley-Terry", head_score, edits.judge("scorer of edits", "bradley_terry", ranked_pictures)),
    ],
    figure="True score, from 0 to 1, of the image that the reward model selects among eight",
    metric="picked",
    rule=Beats(0.02),
    shows=["any", "best"],
    note=(
        "The paper compares its reward models by training against them, and here they only select. The references are "
        "the judge's best two of six other images. Each judge is trained once, at one learning rate, so the seeds vary "
        "only the images. The paper's scaling from 1B to 26B parameters and its judge's reasoning are not reproduced. "
        "The comparing judge does not learn in its 400 steps: its held-out loss stays at chance, while the head ranks "
        "89% of pairs correctly."
    ),
)
