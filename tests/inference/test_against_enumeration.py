import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pg
from tests.inference.enumeration import Case, by_name, marginal, random_case

pytestmark = pytest.mark.usefixtures("float64")

# Odd seeds are factor graphs. The larger cases have wide rows and sums in several stages.
CASES = [(seed, 8, 4) for seed in (0, 2, 3, 5)] + [(6, 11, 9), (9, 12, 7)]
each_case = pytest.mark.parametrize(("seed", "count", "most_states"), CASES)


def draw(seed, count, most_states):
    rng = np.random.default_rng(seed)
    case = random_case(seed, count, most_states=most_states)
    soft = {int(v): rng.random(case.sizes[v]) * (1 + seed) for v in rng.permutation(count)[:2]}
    return rng, case, case.possible_row(rng), soft


def check_beliefs(result, case, weights):
    assert_allclose(result.log_z, np.log(weights.sum()), atol=1e-11)
    for v, found in result.marginals.items():
        assert_allclose(found, marginal(weights, [v]), rtol=1e-10)
    for (scope, _), found in zip(case.factors, result.factor_marginals, strict=True):
        assert found.shape == tuple(case.sizes[scope])
        assert_allclose(found, marginal(weights, scope), rtol=1e-10)


@each_case
def test_junction_tree(seed, count, most_states):
    _, case, row, soft = draw(seed, count, most_states)
    check_beliefs(pg.junction_tree(case.model), case, case.weights())
    check_beliefs(pg.junction_tree(case.model, row), case, case.weights(row))
    result = pg.junction_tree(case.model, by_name(row), likelihoods=soft)
    check_beliefs(result, case, case.weights(row, soft))


@each_case
def test_variable_elimination(seed, count, most_states):
    rng, case, row, soft = draw(seed, count, most_states)
    weights = case.weights(row, soft)
    shuffled = rng.permutation(count).tolist()
    query, rest = shuffled[: seed % 5], shuffled[seed % 5 :]
    for evidence, order in (by_name(row), None), (row, rest):
        result = pg.variable_elimination(case.model, query, evidence, likelihoods=soft, order=order)
        assert_allclose(result.log_z, np.log(weights.sum()), atol=1e-11)
        assert_allclose(result.joint, marginal(weights, query), rtol=1e-10, strict=True)


@each_case
def test_most_probable(seed, count, most_states):
    _, case, row, soft = draw(seed, count, most_states)
    weights = case.weights(row, soft)
    result = pg.most_probable(case.model, row, likelihoods=soft)
    assert_allclose(result.score, np.log(weights.max()), atol=1e-11)
    assert_allclose(weights[tuple(result.assignment.tolist())], weights.max())


@each_case
def test_marginal_map(seed, count, most_states):
    rng, case, row, soft = draw(seed, count, most_states)
    weights, query = case.weights(row, soft), rng.permutation(count)[: seed % 5].tolist()
    table = marginal(weights, query) * weights.sum()
    evidence = row if seed % 3 else by_name(row)
    result = pg.most_probable(case.model, evidence, query=query, likelihoods=soft)
    assert_allclose(result.score, np.log(table.max()), atol=1e-11)
    assert_allclose(table[tuple(result.states[v] for v in query)], table.max())
    assert result.states.keys() == {*query, *by_name(row)}


@pytest.mark.parametrize("seed", range(2))
def test_samples_follow_the_joint_posterior(seed):
    _, case, row, soft = draw(seed, 6, 3)
    weights, draws = case.weights(row, soft), 20_000
    rows = pg.sample_posterior(
        jax.random.key(seed), case.model, row, likelihoods=soft, num_samples=draws
    )
    counts = np.zeros(weights.shape)
    np.add.at(counts, tuple(np.asarray(rows).T), 1)
    expected = draws * weights / weights.sum()
    assert not counts[weights == 0].any()
    assert np.all(np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2)


@pytest.mark.parametrize("seed", range(4))
def test_sum_product_on_forests(seed):
    rng = np.random.default_rng(seed)
    sizes, scopes, placed = rng.integers(1, 4, 11), [[0], [3]], 1
    while placed < len(sizes):
        new = list(range(placed, min(placed + rng.integers(1, 3), len(sizes))))
        joint = [int(rng.integers(placed))] if rng.random() < 0.8 else []
        scopes.append(rng.permutation(joint + new).tolist())
        placed += len(new)
    scopes.append(max(scopes, key=len)[:2])
    factors = [(scope, rng.random(sizes[scope])) for scope in scopes]
    case = Case(pg.FactorGraph(dict(enumerate(sizes.tolist())), factors), factors)
    row = case.possible_row(rng)
    check_beliefs(pg.sum_product(case.model, row), case, case.weights(row))


@pytest.mark.parametrize("seed", [6, 9])
def test_evidence_by_name_is_cut_out_to_fit_the_budget(seed):
    rng, case, _, soft = draw(seed, 11, 9)
    row = case.possible_row(rng, observed=0.5)
    weights = case.weights(row, soft)
    options = {"likelihoods": soft, "memory_budget": pg.elimination_plan(case.model).memory - 1}
    check_beliefs(pg.junction_tree(case.model, by_name(row), **options), case, weights)
    with pytest.raises(MemoryError):
        jax.jit(lambda row: pg.junction_tree(case.model, row, **options))(row)

    options["memory_budget"] = pg.elimination_plan(case.model, maximize=True).memory - 1
    best = pg.most_probable(case.model, by_name(row), **options)
    assert_allclose(weights[tuple(best.assignment.tolist())], weights.max())
    rows = pg.sample_posterior(
        jax.random.key(0), case.model, by_name(row), num_samples=9, **options
    )
    assert weights[tuple(np.asarray(rows).T)].all()
