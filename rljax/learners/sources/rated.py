"""Batches of responses with a rating for each of several dimensions, for a reward model with as many outputs."""

import logging
import pathlib
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.data import ratings
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.errors import require
from rljax.evaluation import dimensions
from rljax.evaluation.by_set import SetScores
from rljax.learners.sources.written import Written
from rljax.marks import adds
from rljax.training import Objective
from rljax.types import Batch, Field, Rollouts

log = logging.getLogger("rljax")

_RATINGS = Field("PG", (None,), padding=np.nan)


@adds(ratings=_RATINGS)
def as_rated(batch_of: Callable[[Sequence[Example]], Rollouts], examples: Sequence[Example]) -> Rollouts:
    """The step's examples, with their `ratings` [P, G, K]. A missing one is NaN."""
    return batch_of(examples)


class Rated(Written):
    """The `Source` of a reward model whose outputs are `recipe.dimensions`. Each is the name of a column."""

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None, objective: Objective):
        self.dimensions = tuple(config.recipe.dimensions)
        require(
            len(set(self.dimensions)) == len(self.dimensions) > 1,
            "recipe.dimensions must name two or more different columns of ratings, such as "
            f"\"('helpfulness', 'verbosity')\", not {self.dimensions}.",
        )
        super().__init__(config, assets, objective)

    def _grouped(self, row: Row) -> Row:
        return ratings.with_ratings(row, self.dimensions)

    def _arranged(self, rows: list[Row], split: str, train: list[Row]) -> list[Row]:
        if split == "train":
            ratings.require_rated(rows, self.dimensions)
        rated = [row for row in rows if any(value is not None for own in row[ratings.RATINGS] for value in own)]
        if len(rated) < len(rows):
            log.warning(f"Left out {len(rows) - len(rated)} of {len(rows)} {split} rows, which have no rating.")
        return super()._arranged(self._gathered(rated), split, train)

    def _gathered(self, rows: Sequence[Row]) -> list[Row]:
        return ratings.gathered(rows, ratings.RATINGS, self.input_template.columns if self.input_template else ())

    def _writer(self) -> Callable[[Row], list[Example]]:
        write = super()._writer()

        def fits(examples: Sequence[Example]) -> bool:
            return all(example.length <= self._most_tokens for example in examples)

        def write_apart_if_too_long(group: Row) -> list[Example]:
            """A response that is too long becomes an example of its own, so that only that response is dropped."""
            examples = write(group)
            if fits(examples):
                return examples
            fitting = []
            too_long = []
            for response, own in zip(group["responses"], group[ratings.RATINGS], strict=True):
                alone = group | {"responses": [response], ratings.RATINGS: [own], "scores": [0.0]}
                examples = write(alone)
                if fits(examples):
                    fitting.append(alone)
                else:
                    too_long += examples
            return [example for row in self._gathered(fitting) for example in write(row)] + too_long

        return write_apart_if_too_long

    def _compares(self, rows: Sequence[Row]) -> bool:
        return False

    def batch_of(self, examples: Sequence[Example]) -> Rollouts:
        batch = super().batch_of(examples).adding(ratings=dimensions.ratings_of(examples, self.group_size))
        return batch.declaring(ratings=_RATINGS)

    def _summary(self, examples: Sequence[Example], scores: np.ndarray, by_set: SetScores) -> Batch:
        return dimensions.summarise(examples, scores, self.dimensions, by_set)
