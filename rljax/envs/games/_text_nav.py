"""LMRL Gym's text navigation, without TextWorld."""

import dataclasses
import random
from typing import Any, NamedTuple

from rljax.envs.protocol import Step, normalised

_EAST = {"backyard": "kitchen", "kitchen": "dining room", "dining room": "living room", "living room": "bedroom"}
_EAST |= {"office": "bathroom"}
_SOUTH = {"garden": "kitchen", "living room": "office", "bedroom": "bathroom"}
_WEST, _NORTH = ({there: here for here, there in doors.items()} for doors in (_EAST, _SOUTH))
_DOORS = {"go east": _EAST, "go west": _WEST, "go south": _SOUTH, "go north": _NORTH}
_ROOMS = sorted({room for doors in _DOORS.values() for room in doors})
_BOXES = {"fridge": "kitchen", "chest": "office"}
_STALE = "stale food"
_HAND = "hand"
_THINGS = {_STALE: "living room", "fresh food": "living room", "bowl": "bedroom", "cup": "dining room"}
_THINGS |= {"plate": "dining room", "utensils": "chest", "fruit": "fridge"}
_FOOD = (_STALE, "fresh food", "fruit")


class House(NamedTuple):
    room: str
    places: dict[str, str]  # of each thing that is not eaten: a room, a box or the hand
    opened: frozenset[str]


def _commands(house: House) -> dict[str, House]:
    """What can be done, and the house after it."""
    room, places, opened = house
    found = {command: house._replace(room=doors[room]) for command, doors in _DOORS.items() if room in doors}
    boxes = [box for box, where in _BOXES.items() if where == room]
    found |= {f"{'close' if box in opened else 'open'} {box}": house._replace(opened=opened ^ {box}) for box in boxes}
    reachable = [box for box in boxes if box in opened]
    for thing, place in places.items():
        moves = {f"take {thing}": _HAND} if place in (room, *reachable) else {}
        if place == _HAND:
            moves = {f"drop {thing}": room} | {f"insert {thing} into {box}": box for box in reachable}
            if thing in _FOOD:
                found[f"eat {thing}"] = house._replace(places={x: y for x, y in places.items() if x != thing})
        found |= {command: house._replace(places=places | {thing: to}) for command, to in moves.items()}
    return found


def _towards(room: str, goal: str) -> str:
    first = {room: ""}
    queue = [room]
    for here in queue:
        for command, doors in _DOORS.items():
            if here in doors and doors[here] not in first:
                first[doors[here]] = first[here] or command
                queue.append(doors[here])
    return first[goal]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextNav:
    """Shutting the stale food in the fridge earns 1. Eating it ends the episode with nothing.

    Attributes:
      partial: hides the room's name.
      skill: how often `demonstrate` gives the best command. Otherwise it gives any that can be carried out.
    """

    partial: bool = False
    skill: float = 0.33

    prompt = "Take the stale food from the living room, put it into the fridge in the kitchen, and close that.\n"
    fixed_tasks = True  # the published score is over all of them
    words = (
        prompt, "Commands: ", ", ", *(f"You are in the {room}. " for room in _ROOMS), *_DOORS, *_THINGS, *_BOXES,
        "open ", "close ", "take ", "drop ", "eat ", "insert ", " into ",
    )  # fmt: skip

    def tasks(self, split: str) -> list[dict[str, Any]]:
        """Every room as the start, in both splits."""
        return [{"room": room} for room in _ROOMS]

    def reset(self, task: dict[str, Any], seed: int) -> tuple[House, str]:
        if task["room"] not in _ROOMS:
            raise ValueError(f"the house has no {task['room']!r}")
        house = House(task["room"], _THINGS, frozenset())
        return house, self._seen(house)

    def step(self, state: House, action: str) -> Step:
        house = _commands(state).get(action.strip(), state)
        won = house.places.get(_STALE) == "fridge" and "fridge" not in house.opened
        done = won or _STALE not in house.places
        return Step(house, self._seen(house), float(won), done, legal=house is not state, solved=won)

    def demonstrate(self, state: House, rng: random.Random) -> str:
        if rng.random() >= self.skill:
            return rng.choice(list(_commands(state)))
        place = state.places[_STALE]
        box = "fridge" if place == _HAND else place
        if state.room != _BOXES.get(box, place):
            return _towards(state.room, _BOXES.get(box, place))
        if box in _BOXES and box not in state.opened:
            return f"open {box}"
        return {_HAND: f"insert {_STALE} into fridge", "fridge": "close fridge"}.get(place, f"take {_STALE}")

    def score(self, mean_return: float) -> float:
        return normalised(mean_return, 0, 0.26, 1)

    def _seen(self, house: House) -> str:
        return f"You are in the {house.room}. " * (not self.partial) + f"Commands: {', '.join(_commands(house))}\n"
