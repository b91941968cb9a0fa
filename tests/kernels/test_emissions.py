"""The native kernels of emissions against their definitions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pg
from pgmjax._kernels import gaussian_log_probs, gaussian_moments, look_up, tally
from tests.kernels.paths import needs_native, on_each_instruction_set, on_path

pytestmark = needs_native


def everything(x, unbounded, weights, means, log_scales, inverses, covariances):
    def about_the_means(count, centre, gaps, squares):
        shift = centre - means
        more = gaps[..., None] * shift[:, None] + shift[..., None] * (gaps + count * shift)[:, None]
        more = more if squares.ndim == 3 else more.diagonal(0, 1, 2)
        return count, gaps + count * shift, squares + more

    return [
        gaussian_log_probs(unbounded, means, log_scales),
        gaussian_log_probs(unbounded, means, log_scales, inverses, covariances),
        *about_the_means(*gaussian_moments(x, weights)),
        *about_the_means(*gaussian_moments(x, weights, means, covariances)),
    ]


@pytest.mark.parametrize(
    ("rows", "states", "channels"), [(1, 1, 1), (37, 3, 2), (4500, 2, 5), (300, 9, 8)]
)
def test_every_instruction_set_agrees_with_the_definitions(rows, states, channels, float64):
    rng = np.random.default_rng(rows)
    defined, natives = on_path("reference", everything), on_each_instruction_set(everything)
    for missing in (0, 0.01, 0.5):
        x, means = (1e3 + rng.normal(size=(count, channels)) for count in (rows, states))
        x[rng.random(x.shape) < missing] = np.nan
        unbounded = np.where(rng.random(x.shape) < missing / 5, -np.inf, x)
        weights = rng.random((rows, states)) * (np.arange(states) != 1)
        factors = np.tril(rng.normal(size=(states, channels, channels)), -1) / 3
        factors += np.eye(channels) * rng.uniform(0.5, 2, (states, channels, 1))
        matrices = np.tril(np.linalg.inv(factors)), factors @ factors.mT
        log_scales = np.log(factors.diagonal(0, 1, 2))
        given = [x, unbounded, weights, means, log_scales, *matrices]
        given = [own.astype(np.float32) for own in given]
        truth = defined(*(own.astype(float) for own in given))
        for native in natives.values():
            for dtype, tolerance in [(np.float32, 1e-4), (np.float64, 1e-9)]:
                found = native(*(own.astype(dtype) for own in given))
                # The factor and the matrix were rounded apart, and each path may use either.
                for number, (own, expected) in enumerate(zip(found, truth, strict=True)):
                    slack = max(tolerance, 1e-5 * (number == 1))
                    assert_allclose(own, expected, slack, slack * rows**0.5)


def test_a_batch_shares_any_of_the_operands():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(3, 50, 2)), rng.random((5, 50, 4))
    run = jax.vmap(jax.vmap(gaussian_moments, (None, 0)), (0, None))
    expected = np.einsum("bnk,and->abkd", weights, x) / weights.sum(1)[..., None]
    assert_allclose(run(x, weights)[1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "states", "channels"), [(1, 1, 1), (20_000, 2, 1), (50, 4, 3), (90, 21, 2)]
)
def test_symbols_out_of_range_pick_nothing(rows, states, channels, dtype):
    rng = np.random.default_rng(rows)
    table, weights = rng.random((7, states), dtype), rng.random((rows, states), dtype)
    symbols = rng.choice([*range(-2, 9), 2**31 - 1, -(2**31)], (rows, channels)).astype(np.int32)
    picked = (symbols[..., None] == np.arange(7)).sum(1)

    def both(table, weights, symbols):
        return look_up(table, symbols), tally(weights, symbols, 7)

    for run in [on_path("reference", both), *on_each_instruction_set(both).values()]:
        found = run(table, weights, symbols)
        assert_allclose(found[0], picked @ table, 1e-6)
        assert_allclose(found[1], picked.T @ weights, 1e-5)


@pytest.mark.parametrize(
    ("x", "weights"), [((5, 3), (5, 2)), ((5, 2), (4, 2)), ((5, 2), (5, 3)), ((5,), (5, 2))]
)
def test_arrays_that_do_not_fit_never_reach_the_native_code(x, weights):
    emission = pg.emissions.Gaussian(np.zeros((2, 2)), [np.eye(2)] * 2)
    with pytest.raises(ValueError, match="must have shape"):
        emission.statistics(np.ones(x, np.float32), np.ones(weights, np.float32))
