"""Drawing one of scikit-learn's 8x8 digits as eight tokens, each one of sixteen letters.

The prompt "41:3" asks for a three. A tokenizer's flow decoder turns the reply into a picture. There are two tokenizers,
with the same networks and training. A *patch* token encodes a block of 2 by 4 pixels, in reading order, and the decoder
always sees all eight. An *ordered* token encodes the whole picture, and the decoder loses sight of the tokens from the
left as the noise falls. So the first token can only hold what the noisiest steps settle. This is Selftok's order. Its
authors' code numbers the tokens the other way round, and reverses them for the language model.

The start imitates the tokens of real digits, most of them under a random prompt. The reward is a linear classifier's
chance of the digit that was asked for. The score is the verdict of a judge of another kind, fitted to other pictures.
"""

import functools
import pathlib
import random
from collections.abc import Sequence
from typing import Any

import chex
import einops
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, serialization
from jax import Array
from ml_collections import ConfigDict
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import rljax
from rljax.claims import Arm, Trial
from rljax.diffusion import Flow, Sampler, denoising_error
from rljax.experiments.papers.tasks import pictured, small
from rljax.experiments.papers.tasks.small import Settings
from rljax.models.denoisers.networks import MLP
from rljax.types import Metrics

TOKENS = 8
LEVELS = 4  # of each of a code's two numbers
LETTERS = "abcdefghijklmnop"  # one for each code
PIXELS = 64
_SHARES_SEEN = (0, 192 / 512, 376 / 512, 448 / 512, 496 / 512, 1)  # at even times from 0 to 1: the authors' schedule
_COPIES = 4  # of each picture, among the written replies
_FILE = "tokenizer.msgpack"


@functools.cache
def digits() -> tuple[np.ndarray, np.ndarray]:
    """The pictures [N, 64], from -1 to 1, and their labels."""
    pictures, labels = load_digits(return_X_y=True)
    return (pictures / 8 - 1).astype(np.float32), labels


class Tokenizer(linen.Module):
    """An encoder of pictures as codes, and a flow that decodes them. They learn together, from the flow's error.

    A code is two numbers, each rounded to one of four levels (Mentzer et al. 2023, arXiv:2309.15505).
    """

    ordered: bool

    def setup(self) -> None:
        self.first_layer = linen.Dense(64)
        self.places = self.param("places", linen.initializers.normal(0.5), (TOKENS, 64))
        self.last_layers = linen.Sequential([jax.nn.silu, linen.Dense(64), jax.nn.silu])
        self.heads = self.param("heads", linen.initializers.normal(0.2), (TOKENS, 64, 2))
        self.decoder = MLP(width=128, depth=2)

    def __call__(self, pictures: Array, noise: Array, times: Array) -> Array:
        """The flow's error on each picture."""
        predict = functools.partial(self.velocity, self.codes(pictures))
        return denoising_error(predict, Flow(), pictures, noise, times)

    def codes(self, pictures: Array) -> Array:
        """[B, TOKENS, 2], in whole numbers from 0. The gradient passes through the rounding."""
        patch_ids = einops.repeat(np.arange(TOKENS), "(h w) -> (h 2 w 4)", w=2)
        reads = self.ordered | (patch_ids == np.arange(TOKENS)[:, None])
        hidden = self.last_layers(self.first_layer(pictures[:, None] * reads) + self.places)
        codes = (LEVELS - 1) * jax.nn.sigmoid(2 * jnp.einsum("bkw,kwc->bkc", hidden, self.heads))
        return codes + jax.lax.stop_gradient(codes.round() - codes)

    def velocity(self, codes: Array, x: Array, network_time: Array) -> Array:
        """The flow's prediction. Of ordered tokens it sees only the last few, and more of them at noisier times."""
        time = network_time / Flow().network_time(1.0)
        share = jnp.interp(time, np.linspace(0, 1, len(_SHARES_SEEN)), np.array(_SHARES_SEEN))
        seen = (not self.ordered) | (np.arange(TOKENS)[::-1] <= TOKENS * share[:, None])
        centred = codes - (LEVELS - 1) / 2  # no level is 0, which stands for a hidden token
        return self.decoder(x, network_time, jax.lax.collapse(centred * seen[..., None], 1))


def trained_weights(tokenizer: Tokenizer, seed: int, steps: int, batch: int = 128) -> chex.ArrayTree:
    pictures = jnp.asarray(digits()[0])
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    def loss(weights: chex.ArrayTree, key: Array) -> Array:
        of_rows, of_noise, of_times = jax.random.split(key, 3)
        clean = jax.random.choice(of_rows, pictures, (batch,))
        times = 1 - jax.random.uniform(of_times, (batch,))
        return jnp.mean(tokenizer.apply(weights, clean, jax.random.normal(of_noise, clean.shape), times))

    def update(state: tuple[Any, Any], key: Array) -> tuple[tuple[Any, Any], None]:
        weights, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(weights, key), moments)
        return (optax.apply_updates(weights, updates), moments), None

    @jax.jit
    def train(key: Array) -> chex.ArrayTree:
        of_weights, of_steps = jax.random.split(key)
        weights = tokenizer.init(of_weights, pictures[:1], pictures[:1], jnp.ones(1))
        (weights, _), _ = jax.lax.scan(update, (weights, optimizer.init(weights)), jax.random.split(of_steps, steps))
        return weights

    return train(jax.random.key(seed))


def train_tokenizer(trial: Trial, *, ordered: bool) -> Metrics:
    """Saves a tokenizer in the trial's folder. Its metric is the share of digits that the judge knows once decoded."""
    weights = trained_weights(Tokenizer(ordered), trial.seed, steps=2 if trial.smoke else 4000)
    (trial.folder / _FILE).write_bytes(serialization.msgpack_serialize({"ordered": ordered, "weights": weights}))
    pictures, labels = digits()
    folder = str(trial.folder)
    return {"recognised": np.mean(judge().predict(decoded(folder, encoded(folder, pictures))) == labels)}


@functools.cache
def _loaded(folder: str) -> tuple[Tokenizer, chex.ArrayTree]:
    saved = serialization.msgpack_restore((pathlib.Path(folder) / _FILE).read_bytes())
    return Tokenizer(saved["ordered"]), saved["weights"]


def encoded(folder: str, pictures: np.ndarray) -> list[str]:
    """The letters of each picture, under the tokenizer in `folder`."""
    tokenizer, weights = _loaded(folder)
    codes = np.rint(np.asarray(tokenizer.apply(weights, pictures, method="codes"))).astype(int)
    return ["".join(LETTERS[LEVELS * high + low] for high, low in picture) for picture in codes]


def decoded(folder: str, texts: Sequence[str]) -> np.ndarray:
    """The picture of each text of eight letters. Its noise is seeded by the text, so a text has one picture."""
    ids = np.array([[LETTERS.index(letter) for letter in text] for text in texts])
    codes = np.stack(np.divmod(ids, LEVELS), -1).astype(np.float32)
    seeds = ids @ len(LETTERS) ** np.arange(TOKENS)
    return np.asarray(_pictures(*_loaded(folder), codes, seeds.astype(np.uint32)))


@functools.partial(jax.jit, static_argnums=0)
def _pictures(tokenizer: Tokenizer, weights: chex.ArrayTree, codes: Array, seeds: Array) -> Array:
    keys = jax.vmap(jax.random.key)(seeds)
    noise = jax.vmap(lambda key: jax.random.normal(key, (PIXELS,)))(keys)
    predict: Any = functools.partial(tokenizer.apply, weights, codes, method="velocity")
    return Sampler(steps=2 * TOKENS, noise=0.0).samples(predict, Flow(), noise, keys).clip(-1, 1)


@functools.cache
def classifier() -> LogisticRegression:
    pictures, labels = digits()
    return LogisticRegression(max_iter=1000).fit(pictures[::2], labels[::2])


@functools.cache
def judge() -> SVC:
    pictures, labels = digits()
    return SVC().fit(pictures[1::2], labels[1::2])


def _drawn(folder: str, completions: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Whether each reply is eight letters, and its picture. Any other reply gets that of a stand-in."""
    is_whole = np.array([len(text) == TOKENS and set(text) <= set(LETTERS) for text in completions])
    return is_whole, decoded(folder, np.where(is_whole, completions, LETTERS[:TOKENS]).tolist())


def likeness(completions: list[str], digit: list[int], *, folder: str = "", **_: Any) -> list[float]:
    """The classifier's chance that the picture shows the digit."""
    is_whole, pictures = _drawn(folder, completions)
    return (is_whole * classifier().predict_proba(pictures)[np.arange(len(digit)), digit]).tolist()


def judged_right(completions: list[str], digit: list[int], *, folder: str = "", **_: Any) -> list[float]:
    """1 if the judge reads the picture as the digit."""
    is_whole, pictures = _drawn(folder, completions)
    return (is_whole & (judge().predict(pictures) == digit)).astype(float).tolist()


def requests(
    split: str, kind: str = "prompts", *, folder: str = "", labelled: float = 0.5, validation: bool = False
) -> list[dict[str, Any]]:
    """Each digit after each of the split's serial numbers, which mean nothing and let prompts be held out.

    Where written replies are wanted, they are real digits. Each is under its own label with the probability `labelled`,
    and otherwise under a random one.
    """
    serials = [f"{serial:02}" for serial in range(100) if small.belongs(serial, split, validation)]
    if kind == "prompts":
        return [{"prompt": f"{serial}:{digit}", "digit": digit} for serial in serials for digit in range(10)]
    pictures, labels = digits()
    rng = random.Random(split)
    rows = []
    for text, label in list(zip(encoded(folder, pictures), labels.tolist(), strict=True)) * _COPIES:
        digit = label if rng.random() < labelled else rng.randrange(10)
        rows.append({"prompt": f"{rng.choice(serials)}:{digit}", "digit": digit, "solution": text})
    return rows


def config(method: str, settings: Settings) -> ConfigDict:
    return rljax.text_config(
        method=method,
        source=requests,
        rewards={"likeness": likeness, "judged": rljax.rewards.weighted(judged_right, 0.0)},
        settings=small.SMALL
        | {
            "model.alphabet": "0123456789:" + LETTERS,
            "model.scratch.hidden_size": 64,
            "model.scratch.intermediate_size": 128,
            "model.scratch.rope_theta": 100.0,  # tells near positions apart, even with small heads
            "rollout.max_new_tokens": TOKENS + 1,
            "eval.reward": "judged",
            "eval.samples": 8,
        }
        | settings,
    )


_IMITATING: Settings = {
    "steps": 600,
    "rollout.prompts": 64,
    "optimizer.learning_rate": 5e-3,
    "optimizer.schedule": "linear",
    "optimizer.warmup_steps": 10,
    "optimizer.b2": 0.98,
}


def arm(name: str, ordered: bool, settings: Settings) -> Arm:
    """An arm of GRPO on one tokenizer's tokens."""
    tokenizer = pictured.preparing(f"{name} tokenizer", functools.partial(train_tokenizer, ordered=ordered))
    uses = dict.fromkeys(["data.source.folder", "rewards.likeness.folder", "rewards.judged.folder"], tokenizer)
    start = Arm(f"{name} start", config("sft", _IMITATING), uses=uses)
    return Arm(name, config("grpo", settings), uses=uses | {"init_from": start})
