"""Text2Grad: Reinforcement Learning from Natural Language Feedback, arXiv:2505.22338."""

import random
import re

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments import topics
from rljax.experiments.papers.tasks import small
from rljax.rewards import ScriptedJudge, span_judge


def critique(question: str, rng: random.Random) -> str:
    """Quotes the words on the topic as good, and the faults as poor."""
    topic, reply = re.findall(r"(\w+):\n</conversation>\s*<response>\n(.*)\n", question)[0]
    good = [f'+"{word}"' for word in topics.words_of(reply, topic)]
    poor = [f'-"{word}"' for word in topics.words_of(reply, topics.OPPOSITES[topic])]
    return f"{len(good)} words suit the topic, and {len(poor)} are faults.\nSpans: {', '.join(good + poor) or 'none'}"


def critic() -> ScriptedJudge:
    return ScriptedJudge(critique)


def arm(name: str, method: str) -> Arm:
    settings = topics.SETTINGS | small.SMALL | {"steps": 24, "optimizer.learning_rate": 3e-3}
    config = rljax.text_config(
        method, source=topics.prompts, rewards=[span_judge], needs={"judge": critic}, settings=settings
    )
    return Arm(name, config)


CLAIM = Claim(
    paper="Text2Grad",
    statement=(
        "PPO learns more when a critique's span scores are assigned to their own tokens than when their sum is given "
        "at the end."
    ),
    task=(
        "`topics`: lists of up to 16 words, where a quarter of the words suit the prompt and a quarter are faults. A "
        "script writes the critiques, so this tests the training loop and not a critic model."
    ),
    arms=[arm("Text2Grad", "text2grad"), arm("PPO on the sum", "ppo")],
    figure="Good words minus faults in a new list, after training on 768 lists; at most 8",
    rule=Beats(0.5),
    methods=["text2grad"],
    versions=2,
    shows=["start/score", "eval/length/mean"],
    note=(
        "Both arms get the same total reward for a list. Each has its own GAE lambda: 0.95 for Text2Grad, and 1 for "
        "PPO. The paper also fine-tunes its critic. Both arms learn here, where the two prompts do not conflict. If "
        "each word is good under one prompt and a fault under another, neither arm learns (seeds 0 to 2)."
    ),
)
