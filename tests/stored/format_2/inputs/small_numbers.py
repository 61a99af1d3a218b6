"""A Gymnasium environment whose observations are small whole numbers."""

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 5, (2,), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(1, 4))
        return np.array([self.place, 5 - self.place], np.uint8), {}

    def step(self, action):
        self.place += 1 if action else -1
        ended = self.place in (0, 5)
        return np.array([self.place, 5 - self.place], np.uint8), float(self.place == 5), ended, False, {}


gymnasium.register("Corridor-v0", Corridor)
