"""A key keeps its draws from one release to the next. These are the first release's."""

import jax
import numpy as np

import pgmjax as pg
from tests.inference.enumeration import random_case


def test_posterior_samples_of_a_network():
    rows = pg.sample_posterior(jax.random.key(1), random_case(9, 12).model, {3: 0}, num_samples=2)
    assert rows.tolist() == [
        [1, 1, 1, 0, 0, 1, 2, 2, 2, 0, 3, 0],
        [1, 0, 1, 0, 0, 2, 0, 1, 1, 0, 3, 0],
    ]


def test_posterior_paths_of_a_chain():
    rng = np.random.default_rng(0)
    scores = [rng.normal(size=shape) for shape in [(3,), (3, 3), (20, 3)]]
    path = pg.chain.sample_path(jax.random.key(1), *scores)
    assert path.tolist() == [1, 1, 1, 1, 0, 2, 1, 0, 0, 0, 1, 1, 1, 1, 1, 0, 2, 1, 1, 2]
