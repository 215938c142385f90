"""A Gymnasium environment with pixel observations, which can fail as simulators do."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np


class Dot(gymnasium.Env):
    """$FAULT strikes in the middle of a training walk, $FAULT_TIMES times over all processes."""

    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def __init__(self):
        self.action_space, self.steps = gymnasium.spaces.Discrete(4), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(13, size=2)
        return self._frame(), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 40:  # only training walks are this long
            _strike()
        self.place[action // 2] = (self.place[action // 2] + action % 2 * 2 - 1) % 13
        return self._frame(), 0.0, self.np_random.random() < 0.1, False, {}

    def _frame(self):
        frame = self.np_random.integers(40, size=(16, 16, 3), dtype=np.uint8)
        frame[self.place[0] :][:4, self.place[1] :][:, :4] = 255
        return frame


def _strike():
    for time_ in range(int(os.environ.get("FAULT_TIMES", 0))):
        with suppress(FileExistsError):
            Path(os.environ["FAULT_FOLDER"], f"struck-{time_}").touch(exist_ok=False)
            if os.environ["FAULT"] == "raise":
                raise ZeroDivisionError("the physics broke")
            if os.environ["FAULT"] == "hang":
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL)


gymnasium.register("Dot-v0", Dot)
