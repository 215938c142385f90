"""Frames from a Gymnasium environment, walked by a random policy."""

import json
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.core.errors import UserError, first_line, missing_extra
from common.core.keys import key
from common.core.randomness import seed_everything
from common.vision.data.files import Framing

SMALLEST_PICTURE = 16
"""An observation with a shorter side is a grid of symbols or a table, not a picture."""
FRAMES_AT_ONCE = 8


@dataclass(frozen=True)
class Simulator:
    name: str
    options: str
    """A JSON object of arguments for `gymnasium.make`."""
    frame_skip: int
    framing: Framing
    seed: int

    def walk(self, count: int, stream: str, *counters: int) -> Iterator[np.ndarray]:
        """Yield `count` frames, a few at a time, that depend on the seed and the key alone."""
        seed = key(self.seed, stream, *counters) % 2**31
        seed_everything(torch.device("cpu"), seed, "walk")  # some environments use the global ones
        environment, renders = self._make()  # a new one, since a reset need not forget everything
        with closing(environment):
            environment.action_space.seed(seed + 1)
            environment.reset(seed=seed)
            for start in range(0, count, FRAMES_AT_ONCE):
                size = min(FRAMES_AT_ONCE, count - start)
                yield np.stack([self._advance(environment, renders) for _ in range(size)])

    def _advance(self, environment: Any, renders: bool) -> np.ndarray:
        for _ in range(self.frame_skip):
            observation, _, ended, cut_off, _ = environment.step(environment.action_space.sample())
            if ended or cut_off:
                observation, _ = environment.reset()
        pixels = _picture(environment.render() if renders else observation, 1)
        if pixels is None:
            raise UserError(f"--env {self.name} renders no picture. Choose another environment.")
        return self.framing.store(Image.fromarray(pixels).convert("RGB"))

    def _make(self) -> tuple[Any, bool]:
        """Make the environment, and say if its frames are rendered rather than observed."""
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # frames are drawn in memory
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        try:
            import gymnasium
        except ImportError:
            raise missing_extra("--env", "Gymnasium", "envs") from None
        options = json.loads(self.options)
        try:
            environment = gymnasium.make(self.name, **options)
            if "render_mode" not in options and _shows_picture(environment.observation_space):
                return environment, False
            with closing(environment):
                if "rgb_array" not in environment.metadata.get("render_modes", ()):
                    raise UserError(
                        f"--env {self.name} has neither pixel observations nor the render mode "
                        "rgb_array. Give it one of them."
                    )
            environment = gymnasium.make(self.name, **options | {"render_mode": "rgb_array"})
            environment.reset(seed=0)
            environment.render()  # this is when a missing drawing library shows
            return environment, True
        except (gymnasium.error.NameNotFound, gymnasium.error.NamespaceNotFound) as error:
            raise UserError(
                f"--env cannot be {self.name}: {first_line(error).rstrip('?')}. For an environment "
                f"that a package or file registers, write MODULE:ID."
            ) from None
        except (gymnasium.error.Error, ImportError) as error:
            raise UserError(f"--env {self.name} cannot be made: {first_line(error)}.") from None
        except TypeError as error:
            if not options:
                raise
            raise UserError(
                f"--env-options do not suit {self.name}: {first_line(error)}."
            ) from None


def _shows_picture(space: Any) -> bool:
    return _picture(space.sample(), SMALLEST_PICTURE) is not None and _has_pixel_range(space)


def _has_pixel_range(space: Any) -> bool:
    if isinstance(parts := getattr(space, "spaces", None), dict):
        return any(_shows_picture(part) for part in parts.values())
    top = 255 if space.dtype == np.uint8 else 1
    return bool(np.min(getattr(space, "low", -1)) == 0 and np.max(space.high) == top)


def _picture(value: Any, smallest: int) -> np.ndarray | None:
    """Return an observation as uint8 (height, width[, 3]), or None if it is no picture."""
    if isinstance(value, dict):
        parts = (_picture(part, SMALLEST_PICTURE) for _, part in sorted(value.items()))
        return next((part for part in parts if part is not None), None)
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3):
        return None
    if value.ndim == 3:
        if value.shape[2] > 4 >= value.shape[0]:
            value = value.transpose(1, 2, 0) if len(value) == 3 else value[-1, :, :, None]
        if value.shape[2] > 4:
            return None
        value = value[..., :3] if value.shape[2] >= 3 else value[..., -1]
    if min(value.shape[:2]) < smallest:
        return None
    if value.dtype.kind == "f":
        value = (value.clip(0, 1) * 255).round()
    return np.ascontiguousarray(value, np.uint8)
