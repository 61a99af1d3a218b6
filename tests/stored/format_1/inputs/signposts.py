"""A Gymnasium environment whose observation is a Dict with an image inside."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Signposts(gymnasium.Env):
    observation_space = spaces.Dict(
        sign=spaces.Box(0, 255, (36, 36), np.uint8), place=spaces.Tuple([spaces.Discrete(6), spaces.Box(0, 1)])
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(1, 5))
        return self.observe(), {}

    def step(self, action):
        self.place += 1 if action else -1
        return self.observe(), float(self.place == 5), self.place in (0, 5), False, {}

    def observe(self):
        sign = np.zeros((36, 36), np.uint8)
        sign[0, self.place] = 2
        return {"sign": sign, "place": (self.place, np.float32([self.place / 5]))}


gymnasium.register("Signposts-v0", Signposts)
