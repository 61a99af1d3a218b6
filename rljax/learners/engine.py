"""The rollout engine: a run's sampler and its other models, on the devices that sample."""

import contextlib
import dataclasses
import enum
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rljax.collection import Reader, Rollout
from rljax.collection.carried_episodes import OpenEpisodes
from rljax.collection.playing import Playing
from rljax.config import Stage
from rljax.data.order import Order
from rljax.data.tasks import reworded
from rljax.learners.encoder import Encoder
from rljax.learners.state import ActorState, Snapshot
from rljax.models import LanguageModel
from rljax.models import weights as weights_lib
from rljax.models.weights import Weights
from rljax.policies.placement import Placement
from rljax.policies.protocol import Model
from rljax.rewards.grading import Grader
from rljax.rewards.scorer import Scorer, TrainerState
from rljax.sampling import Boundaries, Sampler
from rljax.training import Trainer, TrainState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Stream(enum.IntEnum):
    """Of a run's random numbers."""

    SAMPLING = 0
    UPDATING = 1
    EVALUATING = 2
    REPLAYING = 3


def run_key(seed: int, stream: Stream, step: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(stream)), step)


def sampler_of(config: ConfigDict) -> Sampler:
    """As `config.rollout` says, but for the stop strings, which need a tokenizer."""
    others = ("prompts", "group_size", "carry_over", "stop")
    return Sampler(**{key: value for key, value in config.rollout.items() if key not in others})


class DeviceLock:
    """Keeps sampling and an update, run by two threads, off the same devices at the same time.

    Programs that two threads launch could reach the devices in different orders, and then wait for each other for ever.
    Sampling goes first, so that the update runs while the samples are scored.
    """

    def __init__(self, shared: bool):
        self.lock = threading.Lock() if shared else contextlib.nullcontext()
        self.shared = shared
        self.unreserved = threading.Event()
        self.unreserved.set()

    def reserve_for_sampling(self) -> None:
        """Makes the next update wait until sampling has begun, or until `end_reservation`."""
        if self.shared:
            self.unreserved.clear()

    def end_reservation(self) -> None:
        """Lets the update have the devices once they are free."""
        self.unreserved.set()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Holds the devices for sampling."""
        with self.lock:
            self.end_reservation()
            yield

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Holds the devices for an update, after any sampling that they were reserved for."""
        self.unreserved.wait()
        with self.lock:
            yield


class BaseEngine(Generic[Model]):
    """What a source makes its batches and evaluations with: the policy's models, and the devices.

    Attributes:
      lent: the run's other models by name, each a `Reader` or a stand-in such as a judge's endpoint.
    """

    def __init__(self, config: ConfigDict, trainer: Trainer[Model], placement: Placement):
        self.config = config
        self.trainer = trainer
        self.placement = placement
        self.lock = DeviceLock(placement.shares_devices)
        self.lent: dict[str, Any] = {}

    def on_sampling_device(self) -> contextlib.AbstractContextManager[None]:
        """A context for host code. On the usual default device, even making a key would wait for an update."""
        return jax.default_device(self.placement.sampling.local_devices[0])

    def snapshot(
        self,
        state: TrainState,
        names: Collection[str],
        copied: bool = False,
        others: Mapping[str, TrainState] | None = None,
    ) -> Snapshot[Model]:
        """The policy's copies of those names, and the `others`, which are further trained models of the same shape.

        An update overwrites what it trains, so sampling meanwhile needs them `copied`.
        """
        models = {name: self.model(state, name, copied and name == "policy") for name in sorted(names)}
        models |= {name: self.model(other, copied=copied) for name, other in (others or {}).items()}
        if not copied:
            return Snapshot(models, state)
        jax.block_until_ready(models)
        self.lock.reserve_for_sampling()
        return Snapshot(models, None)

    def model(self, state: TrainState, name: str = "policy", copied: bool = False) -> Model:
        """The "policy", the "reference" or the "delayed" copy."""
        trained = state.params if name == "policy" else getattr(state, name)
        return self.trainer.policy.holding(jax.tree.map(jnp.copy, trained) if copied else trained, state.frozen)


class Engine(BaseEngine[LanguageModel]):
    """That of a language model, with its sampler."""

    def __init__(
        self,
        config: ConfigDict,
        encoder: Encoder,
        scorer: Scorer | None,
        trainer: Trainer,
        placement: Placement,
        order: Order,
    ):
        super().__init__(config, trainer, placement)
        self.encoder = encoder
        self.policy = encoder.policy
        self.scorer = scorer
        self.order = order
        self.sampler = dataclasses.replace(
            sampler_of(config), stop=config.rollout.stop, tokenizer=encoder.policy.tokenizer, mesh=placement.sampling
        )
        self.boundaries = Boundaries(**config.boundaries)
        if scorer:  # a run that samples nothing need not leave room for a response
            self._reworded = functools.partial(reworded, encoder.encode_prompts, encoder.room_for_prompts)
        self.open_episodes = OpenEpisodes(encoder.env) if encoder.env and config.rollout.carry_over else None
        self._readouts: dict[Hashable, Stage] = {}
        self._kept_frozen: list[tuple[Weights, Weights]] = []  # a trainer's, and their copy

    def model(self, state: TrainState, name: str = "policy", copied: bool = False) -> LanguageModel:
        """The "policy", the "reference" or the "delayed" copy, on the sampling mesh."""
        policy = self.policy
        trained = policy.without_heads(state.params if name == "policy" else getattr(state, name))
        if self.placement.only_samples:  # the pipeline has brought them here
            return policy.holding(trained, state.frozen)
        moves = self.placement.sampling != self.placement.training
        if moves or copied:
            trained = self.placement.to_sampling(policy.model, trained)
        return policy.holding(trained, self._frozen(state) if moves else state.frozen)

    def _frozen(self, state: TrainState) -> Weights:
        """The frozen weights on the sampling mesh. Devices that only sample keep them; others need the room."""
        for frozen, moved in self._kept_frozen:
            if frozen is state.frozen:
                return moved
        moved = self.placement.to_sampling(self.policy.model, state.frozen)
        if not self.placement.shares_devices:
            self._kept_frozen.insert(0, (state.frozen, moved))
            del self._kept_frozen[1 + len(self.config.recipe.trainers) :]
        return moved

    def for_sampling(self, model: LanguageModel) -> LanguageModel:
        """Another model, moved to the sampling mesh and narrowed to its compute type."""
        if self.placement.only_trains:  # it will not run here, so only its shapes are kept
            return weights_lib.filled(model, weights_lib.layout(model, None))
        if self.placement.sampling == self.placement.training and model.dtype == np.float32:
            return model
        return weights_lib.filled(model, self.placement.to_sampling(model, weights_lib.weights_of(model)))

    def reader(
        self, model: LanguageModel, tokenizer: "PreTrainedTokenizerBase", reference: LanguageModel | None = None
    ) -> Reader:
        """For models that are on the sampling mesh."""
        arguments = self.config.model.template_args.to_dict()
        return Reader(model, tokenizer, self.placement.sampling, arguments, self.lock.sampling, reference)

    def rollout(
        self,
        model: LanguageModel,
        actor: ActorState,
        key: jax.Array,
        steps_done: int,
        group_size: int,
        temperature: float | None = None,
    ) -> Rollout:
        """What samples from `model` and scores, for one step or one evaluation."""
        assert self.scorer
        config = self.config
        encoder = self.encoder
        sampler = self.sampler if temperature is None else dataclasses.replace(self.sampler, temperature=temperature)
        kind: Callable[..., Rollout] = Rollout
        if encoder.env:
            kind = functools.partial(Playing, env=encoder.env, open_episodes=self.open_episodes)
        return kind(
            model=model,
            sampler=sampler,
            scorer=self.scorer,
            grader=Grader.of(config, self.scorer, actor.reward_history),
            group_size=group_size,
            key=key,
            trainer_state=TrainerState(steps_done, config.steps, actor.cursor / self.order.epoch_size),
            device_lock=self.lock.sampling,
            reworded=self._reworded,
            budget=self.trainer.budget,
            contexts=encoder.contexts,
            boundaries=self.boundaries,
            readouts=self._readouts,
        )
