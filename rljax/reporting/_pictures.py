"""Pictures of the episodes that a control run's best and latest checkpoints play."""

import base64
import dataclasses
import io
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from rljax.errors import UsageError
from rljax.reporting._runs import ReportedRun
from rljax.runtime import agents

_MOST_RUNS = 4  # playing an episode takes some seconds, mostly to compile
_MOST_FRAMES = 150
_MOST_FILM_BYTES = 500_000
_LONGEST_SIDE = 360  # pixels
_STILLS = 6


@dataclasses.dataclass(frozen=True)
class Episode:
    """One episode of a checkpoint. Pictures are `data:` URLs."""

    checkpoint: str  # "Best", "Latest" or both
    step: int
    reward: float
    length: int
    film: str
    stills: list[tuple[int, str]]  # each with its time step


@dataclasses.dataclass(frozen=True)
class Pictures:
    """A control run's episodes, or why it has none."""

    run: ReportedRun
    episodes: list[Episode]
    problem: str = ""


def pictures_of(runs: Sequence[ReportedRun], trust: bool, config: ConfigDict | None) -> list[Pictures]:
    """Plays episodes of the first few control runs."""
    control_runs = [run for run in runs if run.is_control]
    pictures = [_played(run, trust, config) for run in control_runs[:_MOST_RUNS]]
    problem = f"A report plays the episodes of its first {_MOST_RUNS} control runs. Name this run sooner, or alone."
    return pictures + [Pictures(run, [], problem) for run in control_runs[_MOST_RUNS:]]


def _played(run: ReportedRun, trust: bool, config: ConfigDict | None) -> Pictures:
    episodes = []
    try:
        for step, checkpoint in _checkpoints(run).items():
            film = agents.episode_pictures(
                run.logged.path, step=step, trust=trust, config=config, most_frames=_MOST_FRAMES
            )
            frames = [_resized(frame) for frame in film.frames]
            places = np.unique(np.linspace(0, len(frames) - 1, _STILLS).round().astype(int)).tolist()
            stills = [(place * film.stride, _url(_webp([frames[place]], 1))) for place in places]
            animation = _url(_small_film(frames, film.frame_rate))
            episodes.append(Episode(checkpoint, step, film.reward, film.length, animation, stills))
    except UsageError as error:
        return Pictures(run, episodes, str(error))
    except Exception as error:  # of an environment's own drawing, say, or a live run has just removed the checkpoint
        return Pictures(run, episodes, f"Playing an episode raised {type(error).__name__}: {error}")
    return Pictures(run, episodes)


def _checkpoints(run: ReportedRun) -> dict[int, str]:
    """Returns the steps to play, and what each checkpoint is called."""
    latest = run.checkpoints.latest()
    best = run.checkpoints.best()
    if best is None:
        return {latest: "Latest"}
    if best.step == latest:
        return {latest: "Best and latest"}
    return {best.step: "Best", latest: "Latest"}


def _resized(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(frame)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image


def _small_film(frames: list[Image.Image], frame_rate: float) -> bytes:
    """Returns an animation at the environment's own speed, which skips as many frames as it must to be small."""
    film = _webp(frames, frame_rate)
    if len(film) <= _MOST_FILM_BYTES or len(frames) == 1:
        return film
    return _small_film(frames[::2], frame_rate / 2)


def _webp(frames: list[Image.Image], frame_rate: float) -> bytes:
    file = io.BytesIO()
    milliseconds = max(round(1000 / frame_rate), 20)  # browsers slow down a film that is any faster
    frames[0].save(file, "WEBP", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    return file.getvalue()


def _url(webp: bytes) -> str:
    return f"data:image/webp;base64,{base64.b64encode(webp).decode()}"
