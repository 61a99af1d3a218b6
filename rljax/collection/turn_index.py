"""Finding the turns of a batch, for methods that treat each as an example of its own."""

from typing import NamedTuple

import numpy as np

from rljax.types import Rollouts, one_turn


class TurnIndex(NamedTuple):
    """The N turns of a batch's valid rows, in order.

    An episode that a limit cut off has one more turn, with an empty reply, at which a value can be bootstrapped.
    """

    batch: Rollouts
    places: np.ndarray  # [N, 3] the indices of the prompt, the response and the turn
    spans: np.ndarray  # [N, 3] where in its row the context begins, the reply begins, and the reply ends

    @classmethod
    def of(cls, batch: Rollouts) -> "TurnIndex":
        """Finds the turns of a batch."""
        arrays = one_turn(batch.named()) | batch.named()
        in_reply = (batch.mask | arrays["given"] | arrays["bootstrap"]) & batch.valid[..., None]
        turn_ids = np.where(in_reply, batch.turn_ids, -1)
        is_first = in_reply & (np.diff(turn_ids, prepend=-1) != 0)
        is_last = in_reply & (np.diff(turn_ids, append=-1) != 0)
        begins_context = np.diff(arrays["context_ids"], prepend=0) != 0
        context_starts = np.maximum.accumulate(np.where(begins_context, np.arange(turn_ids.shape[-1]), 0), -1)

        prompts, responses, reply_starts = is_first.nonzero()
        reply_ends = np.where(arrays["bootstrap"][is_first], reply_starts, is_last.nonzero()[2] + 1)
        places = np.stack([prompts, responses, turn_ids[is_first]], -1)
        spans = np.stack([context_starts[is_first], reply_starts, reply_ends], -1)
        return cls(batch, places, spans)

    def tokens(self, i: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens of turn `i`: its context, which includes the prompt, and its reply."""
        p, g, _ = self.places[i]
        context_start, reply_start, reply_end = self.spans[i]
        prompt = self.batch.prompt_tokens[p, self.batch.prompt_mask[p]]
        row = self.batch.tokens[p, g]
        return np.concatenate([prompt, row[context_start:reply_start]]), row[reply_start:reply_end]
