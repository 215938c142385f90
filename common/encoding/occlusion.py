"""Importance by occlusion (Zeiler and Fergus 2014): hide a part, and see how far the answer falls.

It asks the model only for its logits, so it works for every model, and for fixed features too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np
from torch import nn

from common.core.samples import new_figure, to_png

Hide = Callable[[np.ndarray, slice, slice], None]
"""Overwrites a block of an example's first two axes."""


@dataclass(frozen=True)
class Grid:
    """Cells over an example's first two axes, by their edges."""

    down: Sequence[int]
    across: Sequence[int]

    @classmethod
    def over(cls, spans: Iterable[range], cells: tuple[int, int]) -> "Grid":
        """Divide two spans into at most so many cells."""
        pairs = zip(spans, cells, strict=True)
        edges = (
            np.linspace(span.start, span.stop, 1 + min(n, len(span))).round() for span, n in pairs
        )
        return cls(*(edge.astype(int).tolist() for edge in edges))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.down) - 1, len(self.across) - 1


class Occlusion(ABC):
    """What a model says of one example, and how much less it says so of changed ones."""

    model: nn.Module
    values: np.ndarray
    label: str
    title: str
    cells: tuple[int, int] | None = None
    """The rows and columns that a picture is explained in, where the model has its own."""

    @abstractmethod
    def falls(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Return how far the answer falls for each of these changed examples."""

    def importance(self, grid: Grid, block: tuple[int, int], hide: Hide) -> np.ndarray:
        """Hide each block of so many cells in turn. A cell gets its share of their falls."""
        (rows, columns) = grid.shape
        (high, wide) = np.minimum(block, grid.shape).tolist()
        corners = list(product(range(rows - high + 1), range(columns - wide + 1)))
        examples = [self.values.copy() for _ in corners]
        for values, (row, column) in zip(examples, corners, strict=True):
            down = slice(grid.down[row], grid.down[row + high])
            hide(values, down, slice(grid.across[column], grid.across[column + wide]))
        sums = np.zeros(grid.shape)
        counts = np.zeros(grid.shape)
        for fall, (row, column) in zip(self.falls(examples), corners, strict=True):
            sums[row : row + high, column : column + wide] += fall
            counts[row : row + high, column : column + wide] += 1
        return (sums / counts / (high * wide)).clip(min=0)


@dataclass(frozen=True)
class Explanation:
    """How much each part of one example matters to its prediction."""

    name: str
    answer: Occlusion
    importance: np.ndarray
    """(rows, columns) of cells."""
    rows: Sequence[Sequence[object]]
    columns: Sequence[Sequence[object]]
    """Where each row and each column of cells lies, as `Modality.place_columns` has it."""
    draw: Callable[[Any], None]
    inches: tuple[float, float]
    suffix: ClassVar[str] = ".png"

    def cells(self) -> Iterator[tuple[object, ...]]:
        """Yield each cell's place and its share of the importance, the highest first."""
        places = list(product(self.rows, self.columns))
        shares = self.importance.ravel() / max(self.importance.sum(), 1e-12)
        for index in np.argsort(-shares, kind="stable"):
            yield *places[index][0], *places[index][1], float(shares[index])

    def render(self, is_titled: bool = True) -> bytes:
        figure = new_figure(*self.inches)
        if is_titled:
            title = f"{self.answer.title[:60]}\n{self.name[-60:]}"
            figure.suptitle(title, fontsize=10, parse_math=False)
        self.draw(figure)
        return to_png(figure)


def veil_unimportant(
    axes: Any, importance: np.ndarray, extent: Sequence[float], origin: str
) -> None:
    """Whiten what did not matter."""
    veil = np.ones((*importance.shape, 4))
    veil[..., 3] = 0.85 * (1 - importance / max(importance.max(), 1e-12))
    axes.imshow(
        veil, extent=extent, origin=origin, aspect=axes.get_aspect(), interpolation="bilinear"
    )
