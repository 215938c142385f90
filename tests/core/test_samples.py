"""Pictures for a person to look at."""

import numpy as np

from common.core.samples import Spectrograms, Traces
from common.vision.sheets import Sheet, Tile


def test_a_sheet_draws_accents_and_cyrillic_as_letters():
    tile = Tile(np.zeros((8, 8, 3), np.uint8))
    assert len({Sheet([[tile]], notes=[letter]).render() for letter in "éèжю"}) == 4


def test_the_end_of_a_long_title_is_drawn():
    titles = [f"1. {'Red-Grapefruit-Juice-' * 4}Large, taken for {guess}" for guess in "AB"]
    tile, values = Tile(np.zeros((8, 8, 3), np.uint8)), np.eye(4)
    assert len({Sheet([[tile]], notes=[title]).render() for title in titles}) == 2
    assert len({Traces({title: values}).render() for title in titles}) == 2
    assert len({Spectrograms({title: values}, 100).render() for title in titles}) == 2
