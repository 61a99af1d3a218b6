"""A reward learned from comparisons of segments."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control import Descent, Experience, LearnedReward, Net, Report, Transitions, Tree, within
from rljax.control.agent import first_learning_round
from rljax.control.networks import MLP, Ensemble
from rljax.control.reward_learning import comparable_steps, preference_loss
from rljax.errors import require
from rljax.recipes.control.rewards import _training as training


class _Pairs(NamedTuple):
    """N pairs of segments of L steps."""

    obs: Tree  # [N, 2, L, ...]
    action: Array  # [N, 2, L, A], as vectors
    valid: Array  # [N, 2, L]


class _Comparisons(NamedTuple):
    pairs: _Pairs
    preference: Array  # [N]
    counts: Array  # [N, members] how often each member's resample has it; 0 if the teacher gave no answer


class _Model(NamedTuple):
    ensemble: Net
    obs: Tree  # the moments of observations
    gains: Array  # [members] that bring each one's rewards to a root mean square of 1
    comparisons: _Comparisons  # with room for the whole budget
    asked: Array  # how many of those places are filled
    report: Report  # of the last session


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preferences(LearnedReward[_Model]):
    """Christiano et al. 2017, "Deep Reinforcement Learning from Human Preferences", arXiv:1706.03741.

    In each session, `teacher` compares the pairs of segments on which an ensemble of reward networks disagrees most.
    Each network then trains on its own resample of all the comparisons, and the agent gets their mean reward.
    Segments come from the replay buffer, or from the last round if the agent has none.

    In the paper, asking and both kinds of training run side by side, and questions become rarer. Here the sessions
    after the opening ones are evenly spaced until the budget is spent, and the reward then stays as it is. The resample
    is a Poisson bootstrap, and no penalty on the weights is tuned on held-out pairs. Rewards are scaled but not
    centred: the paper's episodes have no early end, and where episodes do have one, a shift changes the best policy.

    Attributes:
      budget: the comparisons of a whole run. It must be a multiple of `queries`.
      queries: the comparisons of a session.
      every: the environment steps between sessions, rounded to whole rounds. The first is when the agent first learns.
      opening_share: of the sessions, which are all held at that first time. An agent soon exploits a reward that has
        been fitted to few comparisons, and may not recover.
      segment: the steps of a segment, at most. See `comparable_steps`.
      candidates: a session draws this many pairs for each that it asks about. 1 asks about random ones.
      members: of the ensemble.
      lapse: the share of answers that the loss takes to be random.
      updates: of the ensemble in each session.
      batch: the comparisons of an update.
      rate_scale: multiplies the run's learning rate, for the ensemble.
    """

    budget: int = within(1000, 1)
    queries: int = within(50, 1)
    every: int = within(10_000, 1)
    opening_share: float = within(0.25, 0, 1)
    segment: int = within(25, 1)
    candidates: int = within(10, 1)
    members: int = within(3, 1)
    lapse: float = within(0.1, 0, 0.99)
    updates: int = within(200, 1)
    batch: int = within(32, 1)
    rate_scale: float = within(1.0, 0)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        training.check_inner(self, rollout)
        name = type(self).__name__
        require(
            self.budget % self.queries == 0,
            f"{name}'s budget, {self.budget}, must be a multiple of the queries of a session, {self.queries}.",
        )
        require(
            self.members > 1 or self.candidates == 1,
            f"{name} chooses among candidates by its members' disagreement. With one member, set candidates=1.",
        )

    def teacher(self, first: Transitions, second: Transitions, key: Array) -> Array:
        """Compares segments [N, segment], whose `valid` steps count. This one prefers the environment's higher return.

        Returns [N]: 1 where it prefers the first, 0 where the second, 0.5 for a tie, and NaN to leave a pair out. It is
        traced, and runs once in a session.
        """
        gap = first.reward.sum(1, where=first.valid) - second.reward.sum(1, where=second.valid)
        return (jnp.sign(gap) + 1) / 2

    def torso(self, layer_norm: bool = False) -> Callable[..., Array]:
        """ReLU whatever the agent has, near the paper's leaky ReLU. With tanh, a distance is learned slowly."""
        return MLP(tuple(self.model.widths), "relu", layer_norm)

    def init_model(self, key: Array) -> _Model:
        shape = (self.budget, 2, self.segment)
        obs = jax.tree.map(lambda array: jnp.zeros((*shape, *array.shape[1:])), self.obs)
        pairs = _Pairs(obs, jnp.zeros((*shape, self.spec.actions)), jnp.zeros(shape, bool))
        return _Model(
            ensemble=Net.of(Ensemble(self.mlp(1, gain=0.1), self.members), key, self.obs, self.action),
            obs=training.first_moments(self.obs),
            gains=jnp.zeros(self.members),  # so it pays nothing before the first session
            comparisons=_Comparisons(pairs, jnp.zeros(self.budget), jnp.zeros((self.budget, self.members))),
            asked=jnp.zeros((), int),
            report={"loss": jnp.zeros(()), "accuracy": jnp.zeros(())},
        )

    def reward(self, model: _Model, steps: Transitions) -> Array:
        rewards = model.ensemble(*training.inputs_of(self, steps, model.obs))[..., 0]
        return jnp.tensordot(model.gains, rewards, 1) / self.members

    def update(self, model: _Model, experience: Experience, key: Array) -> tuple[_Model, Report]:
        size = training.round_size(experience)
        first_round = first_learning_round(self, size)
        period, rounds_since = jnp.divmod(experience.round - first_round, max(round(self.every / size), 1))
        sessions = self.budget // self.queries
        opening_sessions = max(round(self.opening_share * sessions), 1)
        # This round holds the sessions from `start` up to `stop`. All seeds share those, so none runs idly under vmap.
        stop = opening_sessions + period
        start = jnp.where(period == 0, 0, stop - 1)
        is_due = (rounds_since == 0) & (period >= 0) & (stop <= sessions)

        def hold_session(session: Array, carried: tuple[_Model, Array]) -> tuple[_Model, Array]:
            model, key = carried
            asking_key, training_key, next_key = jax.random.split(key, 3)
            model = self._asked(model, experience, session * self.queries, asking_key)
            return self._trained(model, experience.optimizer, training_key), next_key

        model, _ = jax.lax.fori_loop(start, jnp.where(is_due, stop, start), hold_session, (model, key))
        return model, model.report | {"comparisons": model.asked}

    def _asked(self, model: _Model, experience: Experience, place: Array, key: Array) -> _Model:
        """The model with a session's new comparisons, which are stored from `place` on."""
        segment_key, teacher_key, resample_key = jax.random.split(key, 3)
        count = self.candidates * self.queries
        steps = experience.windows(training.played(self, experience), segment_key, 2 * count, self.segment)
        moments = training.with_observations(model.obs, steps.obs, steps.valid)
        steps = jax.tree.map(lambda array: array.reshape(count, 2, *array.shape[1:]), steps)
        steps = steps._replace(valid=comparable_steps(steps.valid, steps.terminated))
        pairs = _Pairs(steps.obs, self.spec.action.as_vector(steps.action), steps.valid)

        chances = jax.nn.sigmoid(_gaps(model.ensemble, model.obs, pairs))
        _, chosen = jax.lax.top_k(chances.var(0), self.queries)
        first = jax.tree.map(lambda array: array[chosen, 0], steps)
        second = jax.tree.map(lambda array: array[chosen, 1], steps)
        answers = jnp.asarray(self.teacher(first, second, teacher_key), jnp.float32)
        require(
            answers.shape == (self.queries,),
            f"{type(self).__name__}.teacher must give one number for each pair, in the shape ({self.queries},), "
            f"not {answers.shape}.",
        )

        counts = jnp.ones((self.queries, self.members))
        if self.members > 1:
            counts = jax.random.poisson(resample_key, 1.0, counts.shape).astype(float)
        is_answered = ~jnp.isnan(answers)
        preference = jnp.where(is_answered, answers, 0.5)
        new = _Comparisons(jax.tree.map(lambda array: array[chosen], pairs), preference, counts * is_answered[:, None])

        def store(kept: Array, added: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(kept, added, place, 0)

        is_decided = preference != 0.5
        is_right = (chances.mean(0)[chosen] > 0.5) == (preference > 0.5)
        return model._replace(
            obs=moments,
            comparisons=jax.tree.map(store, model.comparisons, new),
            asked=jnp.maximum(model.asked, place + self.queries),  # `init_from` may have brought more
            report=model.report | {"accuracy": is_right.sum(where=is_decided) / jnp.maximum(is_decided.sum(), 1)},
        )

    def _trained(self, model: _Model, optimizer: Descent, key: Array) -> _Model:
        """The model after a session's updates."""

        def update(ensemble: Net, chosen: Array) -> tuple[Net, Array]:
            batch = jax.tree.map(lambda array: array[chosen], model.comparisons)

            def loss(ensemble: Net) -> tuple[Array, Report]:
                losses = preference_loss(_gaps(ensemble, model.obs, batch.pairs), batch.preference, lapse=self.lapse)
                return (batch.counts.T * losses).sum() / jnp.maximum(batch.counts.sum(), 1), {}

            ensemble, report = ensemble.descend(loss, optimizer, self.rate_scale)
            return ensemble, report["loss"]

        batches = jax.random.randint(key, (self.updates, self.batch), 0, model.asked)
        ensemble, losses = jax.lax.scan(update, model.ensemble, batches)
        pairs = model.comparisons.pairs
        squares = jnp.square(_rewards(ensemble, model.obs, pairs)).mean((1, 2, 3), where=pairs.valid)
        # Until the teacher has preferred something, the rewards are noise, which is not to be scaled up.
        has_learned = (model.comparisons.counts.T * (model.comparisons.preference != 0.5)).any(1)
        gains = jnp.where(has_learned, jax.lax.rsqrt(squares + 1e-8), 0)
        return model._replace(ensemble=ensemble, gains=gains, report=model.report | {"loss": losses.mean()})


def _rewards(ensemble: Net, moments: Tree, pairs: _Pairs) -> Array:
    """Each member's rewards [members, N, 2, L]."""
    return ensemble(training.standardised(pairs.obs, moments), pairs.action)[..., 0]


def _gaps(ensemble: Net, moments: Tree, pairs: _Pairs) -> Array:
    """By how much each member puts the first segment's return above the second's: [members, N]."""
    returns = _rewards(ensemble, moments, pairs).sum(-1, where=pairs.valid)
    return returns[..., 0] - returns[..., 1]
