"""What the claims' tasks have in common: a small model, light logs, and three sets of rows that never overlap."""

import zlib
from collections.abc import Sequence

Settings = dict[str, object]  # by dotted key

# A model of 20,000 weights, and no more logging than `rljax report` needs.
SMALL: Settings = {
    "model.name": "scratch",
    "model.scratch.hidden_size": 32,
    "model.scratch.intermediate_size": 64,
    "optimizer.learning_rate": 1e-3,
    "compute.micro_batch_tokens": 1024,
    "checkpoint.every": 0,
    "checkpoint.best": False,
    "log.show_every": 0,
    "log.sample_bytes": 0,
}


def for_episodes(words: Sequence[str], *, turns: int, tokens: int, stop: str = ".") -> Settings:
    """`SMALL`, for an environment in this process. A turn is at most `tokens` of the environment's own `words`."""
    return SMALL | {
        "model.alphabet": stop,
        "model.words": words,
        "env.workers": 0,
        "env.max_turns": turns,
        "rollout.max_new_tokens": tokens,
        "rollout.stop": (stop,),
    }


def belongs(key: object, split: str, validation: bool) -> bool:
    """Whether the row with this key is in a split. A sixth are the test's, and another sixth the search's."""
    sixth = zlib.crc32(str(key).encode()) % 6
    if split == "train":
        return sixth >= 2
    return sixth == (1 if validation else 0)
