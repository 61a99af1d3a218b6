"""`traits`: write a short string that follows a principle. A script ranks the replies, so the true reward is known.

A string has eight traits, each from 0 to 1. A principle names one and a direction: "E+" asks for early letters, and
"E-" for late ones. A prompt such as "xuzE+" is a tag, which only tells prompts apart, and then a principle.
"""

import functools
import itertools
import random
from collections.abc import Callable, Sequence

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.learners import Rollout, Task
from rljax.marks import adds, compares_group
from rljax.models import LanguageModel
from rljax.types import Rollouts

LETTERS = "abcdefgh"
SHORTEST = 3
LONGEST = 8
_TAGS = "uvwxyz"


def _share(text: str, letters: str) -> float:
    return sum(letter in letters for letter in text) / len(text)


def _share_of_neighbours(text: str, holds: Callable[[str, str], bool]) -> float:
    return sum(itertools.starmap(holds, itertools.pairwise(text))) / (len(text) - 1)


TRAITS: dict[str, Callable[[str], float]] = {
    "E": lambda text: _share(text, "abcd"),  # early letters
    "O": lambda text: _share(text, "aceg"),  # letters at odd places of the alphabet
    "M": lambda text: _share(text, "cdef"),  # middle letters
    "R": lambda text: _share_of_neighbours(text, str.__lt__),  # rising
    "D": lambda text: _share_of_neighbours(text, str.__eq__),  # doubled
    "V": lambda text: (len(set(text)) - 1) / (min(len(text), len(LETTERS)) - 1),  # varied
    "F": lambda text: LETTERS.index(text[0]) / (len(LETTERS) - 1),  # a late first letter
    "L": lambda text: LETTERS.index(text[-1]) / (len(LETTERS) - 1),  # a late last letter
}
PRINCIPLES = ("E+", "E-", "O+", "R+")  # those that prompts have by default


def merit(text: str, principle: str) -> float:
    """How well a string follows a principle, from 0 to 1."""
    trait, direction = tuple(principle)
    value = TRAITS[trait](text)
    return value if direction == "+" else 1 - value


def is_well_formed(text: str) -> bool:
    return SHORTEST <= len(text) <= LONGEST and set(text) <= set(LETTERS)


def true_reward(completions: list[str], principle: list[str]) -> list[float]:
    """The merit of a reply that is well formed, and 0 for any other. It need not have stopped by itself."""
    asked = zip(completions, principle, strict=True)
    return [merit(text, wanted) if is_well_formed(text) else 0.0 for text, wanted in asked]


def random_reply(rng: random.Random, shortest: int = SHORTEST, longest: int = LONGEST) -> str:
    return "".join(rng.choices(LETTERS, k=rng.randint(shortest, longest)))


def tags(split: str, validation: bool) -> list[str]:
    every = map("".join, itertools.product(_TAGS, repeat=3))
    return [tag for tag in every if small.belongs(tag, split, validation)]


def rankings(
    split: str,
    kind: str = "rankings",
    *,
    validation: bool = False,
    count: int = 1024,
    responses: int = 2,
    principles: tuple[str, ...] = PRINCIPLES,
    noise: float = 0.0,
    length_bias: float = 0.0,
    users: bool = False,
    shift: bool = False,
) -> list[Row]:
    """Prompts, each with random replies and their scores. Held-out scores are always the true ones.

    Args:
      split: "train" or "test".
      kind: of the rows that the method reads. "prompts" have no replies.
      validation: holds out the search's prompts, and not the test's.
      count: of training rows. 512 are held out.
      responses: to each prompt. They never all tie.
      principles: those that the rows take in turn.
      noise: the share of training rows whose scores are in reverse order, which turns a pair round.
      length_bias: what each letter adds to a training score.
      users: each principle is the taste of one `user`, and the prompt does not show it.
      shift: held-out replies are longer than any that is trained on, as if another model had written them.
    """
    is_train = split == "train"
    rng = random.Random(split if is_train else f"{split} {validation}")
    flips = random.Random("flips")  # apart, so that noise changes no reply
    own_tags = tags(split, validation)
    lengths = (LONGEST + 1, LONGEST + 4) if shift and not is_train else (SHORTEST, LONGEST)
    rows = []
    for principle in itertools.islice(itertools.cycle(principles), count if is_train else 512):
        row: Row = {"prompt": rng.choice(own_tags), "principle": principle}
        if users:
            row["user"] = principles.index(principle)
        else:
            row["prompt"] += principle
        scores: list[float] = []
        while len(set(scores)) < 2:
            texts = [random_reply(rng, *lengths) for _ in range(responses)]
            scores = [merit(text, principle) for text in texts]
        if is_train:
            scores = [score + length_bias * len(text) for score, text in zip(scores, texts, strict=True)]
        if is_train and flips.random() < noise:
            scores.reverse()
        if kind == "prompts":
            rows.append(row)
        else:
            rows.append(row | {"responses": texts, "scores": scores})
    return rows


def documents(split: str, kind: str, *, validation: bool = False, count: int = 1024) -> list[Row]:
    """Text for pretraining. Three replies in ten are the best of eight, and the others take no notice of the prompt."""
    rng = random.Random(f"documents {count} {split}")
    rows = rankings(split, "prompts", validation=validation, count=count)
    if kind == "prompts":
        return rows
    for row in rows:
        drafts = [random_reply(rng) for _ in range(8 if rng.random() < 0.3 else 1)]
        row["completion"] = max(drafts, key=functools.partial(merit, principle=row["principle"]))
    return rows


_SETTINGS: small.Settings = small.SMALL | {
    "steps": 48,
    "model.alphabet": LETTERS + _TAGS + "0123456789-",
    "model.words": (*(trait + direction for trait in TRAITS for direction in "+-"), "Yes", "No"),
    "model.chat_template": "{% for message in messages %}{{ message['content'] + eos_token }}{% endfor %}",
    "rollout.prompts": 32,
    "rollout.group_size": 2,
    "rollout.max_new_tokens": LONGEST,
    "optimizer.learning_rate": 3e-3,
    "optimizer.schedule": "linear",
    "eval.reward": "true_reward",
    "eval.tasks": 512,
    "eval.samples": 2,
}


def config(method: str, settings: small.Settings | None = None, **dials: object) -> ConfigDict:
    """A method's config on `rankings`, whose settings are the `dials`. A policy's score is its samples' true reward."""
    source = rljax.bind(rankings, **dials)
    return rljax.text_config(method, source=source, rewards=true_reward, settings=_SETTINGS | (settings or {}))


def arm(name: str, config: ConfigDict, **more: object) -> Arm:
    """An arm that begins with `START`. `more` are the other fields of `Arm`."""
    return Arm(name, config, uses={"init_from": START}, **more)  # type: ignore[arg-type]


def pretraining(settings: small.Settings, count: int) -> ConfigDict:
    result = config("sft", settings)
    result.data.source = rljax.bind(documents, count=count)
    return result


def _rlhf() -> ConfigDict:
    rewards = {
        "true_reward": rljax.rewards.weighted(true_reward, 0.0),
        "reward_model": rljax.rewards.weighted(rljax.rewards.reward_model),
    }
    settings = _SETTINGS | {"recipe.minibatches": 1, "recipe.derive.token_rewards,kl_coef.beta": 0.1}  # as in DPO
    needs = {"reward_model": rljax.rewards.pretrained}
    return rljax.text_config("ppo", source=rankings, rewards=rewards, needs=needs, settings=settings)


best_against_worst = rljax.recipes.iterative_dpo().collect.fn


@compares_group
@adds(beats=3)
def pairs_of_the_start(rollout: Rollout, tasks: Sequence[Task], reference: LanguageModel) -> Rollouts:
    """Pairs the best and worst of the first model's samples, as a data set that was made beforehand would."""
    batch = best_against_worst(lambda tasks: rollout(tasks, model=reference), tasks)
    return batch.adding(given=batch.mask)


def _offline_dpo() -> ConfigDict:
    result = config("iterative_dpo", SAMPLING)
    result.recipe.collect = rljax.bind(pairs_of_the_start)
    return result


SAMPLING: small.Settings = {"steps": 24, "rollout.prompts": 16, "rollout.group_size": 8}  # for the online methods
SCORING: small.Settings = {"steps": 96, "eval.reward": ""}  # for models that are judged by their accuracy on pairs

# Like a pretrained model, it knows what the principles mean, and seldom follows them.
START = Arm("start", pretraining({"steps": 800, "rollout.prompts": 64, "optimizer.learning_rate": 1e-2}, count=16384))
# A new head is slow to learn principles that contradict each other, so the one that other runs use trains for longer.
REWARD_MODEL = arm("reward model", config("bradley_terry", SCORING | {"steps": 400}))
SFT = arm("SFT on the preferred", config("sft"))
BEST_OF_FOUR = arm("SFT on the best of 4", config("sft", responses=4))
DPO = arm("DPO", config("dpo"))
OFFLINE_DPO = arm("offline DPO", _offline_dpo())
PPO = Arm("PPO", _rlhf(), uses={"init_from": START, "needs.reward_model.path": REWARD_MODEL})

REWARD = "True reward on held-out prompts"
ACCURACY = "Fraction of held-out pairs that are ranked correctly"


def rated(
    split: str, *, validation: bool = False, count: int = 1024, traits: tuple[str, ...] = ("E", "O"), given: float = 1.0
) -> list[Row]:
    """Prompts that are only tags, each with two random replies. Their `scores` are the means of some `traits`.

    Each of those traits is also a column, which rates both replies from 0 to 4, in whole numbers. A training row has
    each such column with the chance `given`.
    """
    is_train = split == "train"
    rng = random.Random(f"rated {split} {validation and not is_train}")
    own_tags = tags(split, validation)
    rows: list[Row] = []
    while len(rows) < (count if is_train else 512):
        texts = [random_reply(rng) for _ in range(2)]
        scores = [round(sum(TRAITS[trait](text) for trait in traits) / len(traits), 6) for text in texts]
        row: Row = {"prompt": rng.choice(own_tags), "responses": texts, "scores": scores}
        for trait in traits:
            if rng.random() < given or not is_train:
                row[trait] = [round(4 * TRAITS[trait](text)) for text in texts]
        if scores[0] != scores[1]:
            rows.append(row)
    return rows


def config_on(source: Callable[..., list[Row]], method: str, settings: small.Settings, **dials: object) -> ConfigDict:
    """A reward model's config on other rows than `rankings`. The `dials` are the settings of their `source`."""
    result = config(method, SCORING | settings)
    result.data.source = rljax.bind(source, **dials)
    return result
