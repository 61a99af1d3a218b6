"""Rewards for a denoiser. `completions` are images of Pillow, and `samples` the same as arrays from -1 to 1."""

import functools
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import PIL.Image

from rljax import images
from rljax.config import node
from rljax.data import picture_files
from rljax.data.files import Limits
from rljax.data.json_rows import Row
from rljax.data.samples import Examples, checked_rows
from rljax.errors import require, unknown
from rljax.marks import checks_samples
from rljax.models import load_siglip
from rljax.rewards import sets

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

SIGLIP = "google/siglip-base-patch16-224"
_MOST_EXAMPLES = 10_000  # that are embedded
_KEPT_EMBEDDINGS = 4096  # a reward of a set meets each image many times

# A folder or file of images, or a function that gives rows as a source does. Empty for the run's own training data.
Given: TypeAlias = str | Callable[[], Iterable[Row]]
Shape = tuple[int, ...]

_siglip = functools.cache(load_siglip)


def _check_pictures(shape: Shape, *_: object, **settings: object) -> None:
    require(
        images.is_picture(shape),
        f"This reward needs images, [H, W, 1] or [H, W, 3], but the samples have the shape {shape}.",
    )


@checks_samples(_check_pictures)
def compressibility(completions: Sequence[PIL.Image.Image], *, quality: int = 95) -> list[float]:
    """Minus the kilobytes of each image as a JPEG, as in DDPO. A negative weight asks for detail instead."""
    sizes = []
    for picture in completions:
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=quality)
        sizes.append(-file.tell() / 1000)
    return sizes


def _check_siglip(shape: Shape, prompts: Sequence[str], _: Examples, *, text: str, model: str) -> None:
    _check_pictures(shape)
    for prompt in prompts:
        require(
            prompt or "{}" not in text,
            "Some rows have no prompt to compare their images with. Give the reward a sentence as its `text`.",
        )
        _sentence_embedding(model, text.replace("{}", prompt))


@checks_samples(_check_siglip)
def siglip_likeness(
    prompts: Sequence[str], completions: Sequence[PIL.Image.Image], *, text: str = "{}", model: str = SIGLIP
) -> list[float]:
    """The cosine between SigLIP's embeddings of each image and of a sentence.

    Args:
      text: the sentence, in which "{}" stands for the row's prompt.
      model: a Hugging Face name or folder.
    """
    sentences = np.stack([_sentence_embedding(model, text.replace("{}", prompt)) for prompt in prompts])
    return (_siglip(model).embed_images(completions) * sentences).sum(1).tolist()


@functools.cache
def _sentence_embedding(model: str, sentence: str) -> np.ndarray:
    return _siglip(model).embed_texts([sentence])[0]


def _check_classes(
    shape: Shape, prompts: Sequence[str], training_set: Examples, *, examples: Given, encoder: str
) -> None:
    labels = sorted(set(_examples(examples, shape, training_set).prompts))
    require(len(labels) > 1, "A classifier needs examples of two labels or more, such as a subfolder for each.")
    for prompt in prompts:
        if prompt not in labels:
            raise unknown("label of the classifier's examples", prompt, labels)
    _check_encoder(shape, encoder=encoder)


@checks_samples(_check_classes)
def class_probability(
    prompts: Sequence[str],
    samples: Sequence[np.ndarray],
    training_set: Examples,
    *,
    examples: Given = "",
    encoder: str = "",
) -> list[float]:
    """The probability that a classifier gives to each sample's prompt. It is a small MLP, fitted at its first use.

    Args:
      examples: what it is fitted to: a folder or file of labelled images, or a function that gives such rows. By
        default, the run's training data. At most 10,000 are used.
      encoder: a SigLIP, whose embeddings it then reads in place of the samples' own numbers.
    """
    classifier = _classifier(_examples(examples, samples[0].shape, training_set), encoder)
    probabilities = classifier.predict_proba(_embedded(samples, encoder))
    return probabilities[np.arange(len(prompts)), np.searchsorted(classifier.classes_, prompts)].tolist()


@functools.lru_cache(8)
def _classifier(examples: Examples, encoder: str) -> "Pipeline":
    from sklearn import exceptions, neural_network, pipeline, preprocessing

    places = _used(examples)
    # Only an encoder's features need a common scale. A pixel that is nearly always dark would become huge.
    scaler = preprocessing.StandardScaler(with_std=bool(encoder))
    classifier = pipeline.make_pipeline(scaler, neural_network.MLPClassifier((64,), alpha=1.0, random_state=0))
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        return classifier.fit(_embedded(examples.samples(places), encoder), [examples.prompts[i] for i in places])


def _check_exemplars(shape: Shape, _: Sequence[str], training_set: Examples, *, examples: Given, encoder: str) -> None:
    require(len(_examples(examples, shape, training_set).prompts) > 1, "This reward needs at least two `examples`.")
    _check_encoder(shape, encoder=encoder)


@checks_samples(_check_exemplars)
@sets.of_set
def frechet_closeness(
    samples: Sequence[np.ndarray], training_set: Examples, *, examples: Given = "", encoder: str = ""
) -> float:
    """A reward of a set: minus the squared Frechet distance to some examples, as FID measures it.

    `examples` and `encoder` are as for `class_probability`. Labels are ignored. A smaller set seems further away.
    """
    mean, root = _gaussian(_examples(examples, samples[0].shape, training_set), encoder)
    return -sets.frechet_distance(_embedded(samples, encoder), mean, root)


@functools.lru_cache(8)
def _gaussian(examples: Examples, encoder: str) -> tuple[np.ndarray, np.ndarray]:
    return sets.gaussian_of(_embedded(examples.samples(_used(examples)), encoder))


def _check_encoder(shape: Shape, *_: object, encoder: str) -> None:
    if encoder:
        _check_pictures(shape)
        _siglip(encoder)


@checks_samples(_check_encoder)
@sets.of_set
def vendi_diversity(samples: Sequence[np.ndarray], *, encoder: str = "") -> float:
    """A reward of a set: its Vendi score, the effective number of different samples, by their cosines.

    `encoder` is as for `class_probability`.
    """
    return sets.vendi_score(_embedded(samples, encoder))


def _examples(given: Given, shape: Shape, training_set: Examples) -> Examples:
    return _read(given, shape) if given else training_set


@functools.lru_cache(8)
def _read(given: Given, shape: Shape) -> Examples:
    if callable(given):
        return Examples.of(checked_rows(given(), shape))
    data = node(encoding="utf-8", columns="", image_folder="", image_urls=False, **vars(Limits()))
    path, _ = picture_files.has_splits(given) or (given, "")
    return Examples.of(checked_rows(picture_files.read_pictures(path, data), shape))


def _used(examples: Examples) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(examples.prompts))[:_MOST_EXAMPLES]


def _embedded(samples: Sequence[np.ndarray] | np.ndarray, encoder: str) -> np.ndarray:
    """[N, E]. An image's numbers are cut off as they are when it is shown, so nothing is earned beyond them."""
    array = np.asarray(samples, np.float32)
    if encoder:
        return np.stack([_picture_embedding(encoder, sample.tobytes(), sample.shape) for sample in array])
    if images.is_picture(array.shape[1:]):
        array = array.clip(-1, 1)
    return array.reshape(len(array), -1)


@functools.lru_cache(_KEPT_EMBEDDINGS)
def _picture_embedding(encoder: str, numbers: bytes, shape: Shape) -> np.ndarray:
    return _siglip(encoder).embed_images([images.of_sample(np.frombuffer(numbers, np.float32).reshape(shape))])[0]
