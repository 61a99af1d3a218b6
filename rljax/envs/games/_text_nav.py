"""LMRL Gym's text navigation, without TextWorld."""

import dataclasses
import random
from typing import NamedTuple

from rljax.data.json_rows import Row
from rljax.envs.games._lmrl_score import normalised_score
from rljax.envs.protocol import Step

# The room that lies in each direction.
_EAST = {
    "backyard": "kitchen",
    "kitchen": "dining room",
    "dining room": "living room",
    "living room": "bedroom",
    "office": "bathroom",
}
_SOUTH = {"garden": "kitchen", "living room": "office", "bedroom": "bathroom"}
_WEST = {there: here for here, there in _EAST.items()}
_NORTH = {there: here for here, there in _SOUTH.items()}
_DOORS = {"go east": _EAST, "go west": _WEST, "go south": _SOUTH, "go north": _NORTH}
_ROOMS = sorted({room for doors in _DOORS.values() for room in doors})
_BOXES = {"fridge": "kitchen", "chest": "office"}  # and the room that each stands in
_STALE = "stale food"
_HAND = "hand"
# Where each thing starts.
_THINGS = {
    _STALE: "living room",
    "fresh food": "living room",
    "bowl": "bedroom",
    "cup": "dining room",
    "plate": "dining room",
    "utensils": "chest",
    "fruit": "fridge",
}
_FOOD = (_STALE, "fresh food", "fruit")


class House(NamedTuple):
    """The state of an episode."""

    room: str  # that the player is in
    places: dict[str, str]  # of each thing that is not eaten: a room, a box or the hand
    opened: frozenset[str]  # the boxes that are open

    def with_thing_at(self, thing: str, place: str) -> "House":
        return self._replace(places=self.places | {thing: place})

    def without(self, eaten: str) -> "House":
        return self._replace(places={thing: place for thing, place in self.places.items() if thing != eaten})


def _commands(house: House) -> dict[str, House]:
    """Returns each command that can be carried out, with the house after it."""
    commands = {}
    for command, doors in _DOORS.items():
        if house.room in doors:
            commands[command] = house._replace(room=doors[house.room])

    open_boxes = []
    for box, room in _BOXES.items():
        if room == house.room and box in house.opened:
            open_boxes.append(box)
            commands[f"close {box}"] = house._replace(opened=house.opened - {box})
        elif room == house.room:
            commands[f"open {box}"] = house._replace(opened=house.opened | {box})

    for thing, place in house.places.items():
        if place == _HAND:
            if thing in _FOOD:
                commands[f"eat {thing}"] = house.without(thing)
            commands[f"drop {thing}"] = house.with_thing_at(thing, house.room)
            for box in open_boxes:
                commands[f"insert {thing} into {box}"] = house.with_thing_at(thing, box)
        elif place == house.room or place in open_boxes:
            commands[f"take {thing}"] = house.with_thing_at(thing, _HAND)
    return commands


def _towards(room: str, goal: str) -> str:
    """The first command of a shortest path between two rooms, by breadth-first search."""
    first_command = {room: ""}
    queue = [room]
    for here in queue:
        for command, doors in _DOORS.items():
            if here in doors and doors[here] not in first_command:
                first_command[doors[here]] = first_command[here] or command
                queue.append(doors[here])
    return first_command[goal]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextNav:
    """LMRL Gym's text navigation, in which the model carries stale food through a house to the fridge.

    Shutting the food in the fridge earns 1. Eating it ends the episode with nothing.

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

    def tasks(self, split: str) -> list[Row]:
        """A task for each room to start in, in either split."""
        return [{"room": room} for room in _ROOMS]

    def reset(self, task: Row, seed: int) -> tuple[House, str]:
        if task["room"] not in _ROOMS:
            raise ValueError(f"the house has no {task['room']!r}")
        house = House(task["room"], _THINGS, frozenset())
        return house, self._observation(house)

    def step(self, state: House, action: str) -> Step:
        house = _commands(state).get(action.strip(), state)
        won = house.places.get(_STALE) == "fridge" and "fridge" not in house.opened
        done = won or _STALE not in house.places
        return Step(house, self._observation(house), float(won), done, legal=house is not state, solved=won)

    def demonstrate(self, state: House, rng: random.Random) -> str:
        if rng.random() >= self.skill:
            return rng.choice(list(_commands(state)))
        place = state.places[_STALE]
        target = "fridge" if place == _HAND else place  # a box or a room
        target_room = _BOXES.get(target, target)
        if state.room != target_room:
            return _towards(state.room, target_room)
        if target in _BOXES and target not in state.opened:
            return f"open {target}"
        if place == _HAND:
            return f"insert {_STALE} into fridge"
        if place == "fridge":
            return "close fridge"
        return f"take {_STALE}"

    def score(self, mean_return: float) -> float:
        return normalised_score(mean_return, worst=0, average=0.26, best=1)

    def _observation(self, house: House) -> str:
        commands = f"Commands: {', '.join(_commands(house))}\n"
        return commands if self.partial else f"You are in the {house.room}. {commands}"
