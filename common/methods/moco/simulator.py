"""Frames from a Gymnasium environment, walked at random or by the user's policy."""

import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.core.errors import UserError, first_line, missing_extra
from common.core.keys import key
from common.core.randomness import seed_everything
from common.vision.files import Framing

SMALLEST_PICTURE = 16
"""An observation with a shorter side is a grid of symbols or a table, not a picture."""
FRAME_BATCH_SIZE = 8
MAX_STATE = 32


@dataclass(frozen=True)
class Simulator:
    """A Gymnasium environment, and how it is walked."""

    name: str
    options: str
    """A JSON object of arguments for `gymnasium.make`."""
    frame_skip: int
    framing: Framing
    seed: int
    time_gap: int = 0
    policy: str | None = None

    @property
    def record(self) -> np.dtype:
        """A moment of a walk: its frame, one `time_gap` later if any, and the true state or NaN."""
        frames = (1 + bool(self.time_gap), self.framing.side, self.framing.side, 3)
        return np.dtype([("frames", np.uint8, frames), ("state", np.float32, MAX_STATE)])

    def walk(self, count: int, stream: str, *counters: int) -> Iterator[np.ndarray]:
        """Yield `count` records, a few at a time, that depend on the seed and the key alone."""
        seed = key(self.seed, stream, *counters) % 2**31
        seed_everything(torch.device("cpu"), seed, "walk")  # some environments use the global ones
        environment, renders = self._make()  # a new one, since a reset need not forget everything
        with closing(environment):
            environment.action_space.seed(seed + 1)
            walker = Walker(environment, renders, self.policy and load_policy(self.policy), seed)
            for start in range(0, count, FRAME_BATCH_SIZE):
                size = min(FRAME_BATCH_SIZE, count - start)
                yield np.array([self._advance(walker) for _ in range(size)], self.record)

    def _advance(self, walker: "Walker") -> tuple[list[np.ndarray], np.ndarray]:
        for _ in range(self.frame_skip):
            if walker.act():
                walker.reset()
        frames = [self._frame(walker)]
        state = walker.state()
        if self.time_gap:
            has_ended = any(walker.act() for _ in range(self.time_gap))
            frames.append(self._frame(walker))
            if has_ended:
                walker.reset()
        return frames, np.pad(state, (0, MAX_STATE - len(state)), constant_values=np.nan)

    def _frame(self, walker: "Walker") -> np.ndarray:
        shown = walker.environment.render() if walker.renders else walker.observation
        if (pixels := _picture(shown, 1)) is None:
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


class Walker:
    """Acts in an environment, by a policy or else at random."""

    def __init__(self, environment: Any, renders: bool, policy: Any, seed: int) -> None:
        self.environment = environment
        self.renders = renders
        self.policy = policy
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode."""
        self.observation, self.info = self.environment.reset(seed=seed)

    def act(self) -> bool:
        """Take one action, and return whether that has ended the episode."""
        space = self.environment.action_space
        action = self.policy(self.observation) if self.policy else space.sample()
        self.observation, _, has_ended, is_cut_off, self.info = self.environment.step(action)
        return has_ended or is_cut_off

    def state(self) -> np.ndarray:
        """Return the info's or the observation's `state`, or an observation of a few numbers."""
        named = (
            source.get("state")
            for source in (self.info, self.observation)
            if isinstance(source, dict)
        )
        for candidate in (*named, self.observation):
            if not isinstance(candidate, dict | None) and np.ndim(candidate) == 1:
                return np.asarray(candidate, np.float32)[:MAX_STATE]
        return np.zeros(0, np.float32)


def load_policy(name: str) -> Callable[[Any], Any]:
    """Import MODULE:FUNCTION, also from the current folder."""
    sys.path += [] if str(Path.cwd()) in sys.path else [str(Path.cwd())]
    try:
        policy = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"--policy {name} cannot be imported: {first_line(error)}.") from None
    if not callable(policy):
        raise UserError(f"--policy {name} must be a function from an observation to an action.")
    return policy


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
