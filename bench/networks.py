"""Exact inference on published networks, beside pyAgrum and pgmpy.

    python -m bench.networks [warm] [observed] [batch] [first] [trees] [many] [accuracy]

With no argument it runs all but the last. `observed` is `warm` with much more evidence, and
`accuracy` checks every reference answer in both precisions.
"""

import argparse
import gzip
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pgmjax as pg
from bench.harness import DATA, in_fresh_process, print_setting, print_table, race, seconds

NETWORKS = ["alarm", "hepar2", "pathfinder", "andes", "pigs", "water", "barley", "munin2"]
# Positions among the reference queries.
FEW_LEAVES, MUCH_EVIDENCE = 1, 2
SPEED_UPS = ["Speed-up", "In float64"]
REPEATS = {"alarm": 51, "hepar2": 51, "water": 3, "barley": 3, "munin2": 3}
BATCH = 1024
PGMPY_SECONDS = 2
# pyAgrum cannot read the first, and its trees for the others are vast.
WITHOUT_PYAGRUM = {"child", "link", "munin1"}
AGREEMENT = 1e-4

Evidence = dict[str, str]
Solver = Callable[[Evidence], dict[str, Any]]


def network_path(name: str, data: Path = DATA) -> Path:
    return data / "networks" / "bif" / f"{name}.bif.gz"


def queries(name: str, data: Path = DATA) -> list[dict[str, Any]]:
    return json.loads((data / "networks" / "answers" / f"{name}.json").read_text())["queries"]


@contextmanager
def unzipped(name: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{name}.bif"
        path.write_bytes(gzip.decompress(network_path(name).read_bytes()))
        yield str(path)


def ours(path: str, x64: bool = False) -> Solver:
    with jax.enable_x64(x64):
        net = pg.io.read(path)

    def solve(evidence: Evidence) -> dict[str, Any]:
        with jax.enable_x64(x64):
            return dict(pg.junction_tree(net, evidence).marginals)

    return solve


def pyagrum(path: str, engine: str, threads: int = 1) -> Solver:
    import pyagrum as gum

    net = gum.loadBN(path)
    inference = getattr(gum, engine)(net)
    inference.setNumberOfThreads(threads)
    nodes = {net.variable(node).name(): node for node in net.nodes()}

    def solve(evidence: Evidence) -> dict[str, Any]:
        inference.setEvidence(evidence)
        inference.makeInference()
        return {name: inference.posterior(node) for name, node in nodes.items()}

    solve.net = net  # The engine does not keep its network alive.
    return solve


def pyagrum_settings(path: str) -> dict[str, Solver]:
    return {
        f"{label}, {threads}": pyagrum(path, engine, threads)
        for label, engine in (
            ("lazy", "LazyPropagation"),
            ("Shafer-Shenoy", "ShaferShenoyInference"),
        )
        for threads in (1, 2)
    }


def pgmpy(path: str) -> Solver:
    """One elimination for each variable, until its time runs out."""
    from pgmpy.inference import VariableElimination
    from pgmpy.readwrite import BIFReader

    net = BIFReader(path).get_model()
    inference = VariableElimination(net)

    def solve(evidence: Evidence) -> dict[str, Any]:
        deadline, found = time.perf_counter() + PGMPY_SECONDS, {}
        for name in [name for name in net.nodes if name not in evidence]:
            if time.perf_counter() > deadline:
                break
            found[name] = inference.query([name], evidence, show_progress=False).values
        return found

    return solve


def check(found: dict[str, Any], expected: dict[str, Any]) -> None:
    for name, values in found.items():
        values = values.toarray() if hasattr(values, "toarray") else values
        np.testing.assert_allclose(values, expected[name], atol=AGREEMENT, err_msg=name)


def time_pgmpy(solve: Solver, evidence: Evidence, expected: dict[str, Any]) -> float | str:
    """Milliseconds, or a lower bound if it ran out of time."""
    start = time.perf_counter()
    found = solve(evidence)
    elapsed = 1e3 * (time.perf_counter() - start)
    check(found, expected)
    return elapsed if len(found) + len(evidence) == len(expected) else f"> {elapsed:,.0f}"


def milliseconds(runners: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    # Results are dropped inside the timing, so that the harness does not walk through them.
    times = race({name: lambda run=run: run() and None for name, run in runners.items()}, repeats)
    return {name: 1e3 * time for name, time in times.items()}


def warm_row(name: str, query: int) -> list[Any]:
    evidence, repeats = queries(name)[query]["evidence"], REPEATS.get(name, 7)
    with unzipped(name) as path:
        solvers = {"float32": ours(path), "float64": ours(path, x64=True)}
        peers, slow = pyagrum_settings(path), pgmpy(path)
    trial = milliseconds({k: partial(solve, evidence) for k, solve in peers.items()}, repeats // 3)
    solvers["pyagrum"] = peers[min(trial, key=trial.__getitem__)]
    expected = solvers["float64"](evidence)
    for solve in solvers.values():
        check(solve(evidence), expected)
    times = milliseconds({k: partial(solve, evidence) for k, solve in solvers.items()}, repeats)
    other = time_pgmpy(slow, evidence, expected)
    rival = min(times["pyagrum"], other if isinstance(other, float) else math.inf)
    return [name, *times.values(), other, rival / times["float32"], rival / times["float64"]]


def warm_table(query: int, workload: str) -> None:
    rows = [warm_row(name, query) for name in NETWORKS]
    means = [statistics.geometric_mean(row[i] for row in rows) for i in (-2, -1)]
    print_table(
        f"A warm query for all marginals, with evidence on {workload} (ms)",
        ["Network", "float32", "float64", "pyAgrum", "pgmpy", *SPEED_UPS],
        [*rows, ["Geometric mean", *[""] * 4, *means]],
    )


def warm() -> None:
    warm_table(FEW_LEAVES, "up to five leaves")


def observed() -> None:
    warm_table(MUCH_EVIDENCE, "a fifth of the variables")


def batch_row(name: str) -> list[Any]:
    """Sampled rows that observe the reference query's leaves. The peers answer the first few."""
    net = pg.io.read(network_path(name))
    seen = list(queries(name)[FEW_LEAVES]["evidence"])
    rows = np.where(np.isin(net.variables.names, seen), net.sample(jax.random.key(0), BATCH), -1)
    named = [{v: net.variables[v][row[net.variables.index(v)]] for v in seen} for row in rows[:16]]

    def batched(x64: bool) -> Callable[[], Any]:
        with jax.enable_x64(x64):
            model = pg.io.read(network_path(name))

        def run() -> dict[str, Any]:
            with jax.enable_x64(x64):
                return dict(jax.vmap(lambda row: pg.junction_tree(model, row))(rows).marginals)

        return run

    runners = {"float32": batched(False), "float64": batched(True)}
    with unzipped(name) as path:
        peers, slow = pyagrum_settings(path), pgmpy(path)
    for run in runners.values():
        answers = run()
        for i, evidence in enumerate(named):
            expected = {v: values[i] for v, values in answers.items()}
            for solve in peers.values():
                check(solve(evidence), expected)
    pgmpy_ms = time_pgmpy(slow, named[-1], expected)
    runners |= {label: lambda f=solve: list(map(f, named)) for label, solve in peers.items()}
    times = milliseconds(runners, 7)
    single, double = times["float32"] / BATCH, times["float64"] / BATCH
    rival = min(times[setting] for setting in peers) / len(named)
    return [name, single, double, rival, pgmpy_ms, rival / single, rival / double]


def batch() -> None:
    print_table(
        f"{BATCH:,} evidence rows under vmap (ms a query)",
        ["Network", "float32", "float64", "pyAgrum", "pgmpy", *SPEED_UPS],
        map(batch_row, NETWORKS[:2]),
    )


def first() -> None:
    """Each library has answered once, on another network."""

    def from_file(load: Callable[[str], Solver], name: str) -> float:
        evidence = queries(name)[FEW_LEAVES]["evidence"]
        with unzipped(name) as path:
            return seconds(lambda: load(path)(evidence) and None)

    def row(name: str) -> list[Any]:
        own = from_file(ours, name)
        if name in WITHOUT_PYAGRUM:
            return [name, own, "", ""]
        rival = min(from_file(load, name) for load in peers)
        return [name, own, rival, f"{own - rival:+.3f}"]

    peers = [partial(pyagrum, engine=own) for own in ("LazyPropagation", "ShaferShenoyInference")]
    for load in (ours, *peers):
        with unzipped("asia") as path:
            load(path)({})
    names = sorted(path.name.split(".")[0] for path in DATA.glob("networks/bif/*.gz"))
    header = ["Network", "pgmjax", "pyAgrum", "Difference"]
    print_table("From file to first answer (s)", header, map(row, names))


def tree_times(shape: str, count: int, x64: bool) -> tuple[float, float]:
    """Seconds for the first and for a warm `sum_product` on a binary field."""
    jax.config.update("jax_enable_x64", x64)
    rng, children = np.random.default_rng(0), np.arange(1, count)
    parents = {"chain": children - 1, "binary": (children - 1) // 2, "star": 0 * children}[shape]
    edges, nodes = rng.uniform(0.5, 1, (count - 1, 2, 2)), rng.uniform(0.5, 1, (count, 2))
    tree = pg.FactorGraph.pairwise(np.stack([parents, children], 1), edges, nodes)
    run = partial(pg.sum_product, tree)
    times = seconds(run), race({"warm": run}, 3)["warm"]

    log_z = 0.0
    for child, parent in zip(children[::-1], parents[::-1], strict=True):
        nodes[parent] *= edges[child - 1] @ nodes[child]
        log_z += math.log(total := nodes[parent].sum())
        nodes[parent] /= total
    np.testing.assert_allclose(run().log_z, log_z, rtol=1e-5)
    np.testing.assert_allclose(run().marginals[0], nodes[0], atol=AGREEMENT)
    return times


def trees() -> None:
    def row(shape: str, count: int, x64: bool = False) -> list[Any]:
        (cold, again), memory = in_fresh_process(tree_times, shape, count, x64)
        precision = "float64" if x64 else "float32"
        return [shape, f"{count:,}", precision, cold, again, 1e6 * again / count, memory]

    cases = [(shape, count) for shape in ("chain", "binary", "star") for count in (10**4, 10**5)]
    print_table(
        "sum_product on trees",
        ["Tree", "Nodes", "Precision", "First answer (s)", "Warm (s)", "Warm µs a node", "Peak MB"],
        (row(*case) for case in [*cases, ("chain", 10**5, True)]),
    )


def many() -> None:
    """Reads and queries thousands of different small networks in this process."""
    rng = np.random.default_rng(0)

    def rows(path: Path) -> Iterator[list[Any]]:
        for count in range(1, 5001):
            sizes = {f"v{count}_{i}": int(rng.integers(2, 5)) for i in range(rng.integers(4, 12))}
            names = list(sizes)
            parents = {v: list(rng.permutation(names[:i])[:2]) for i, v in enumerate(names)}
            tables = {
                v: rng.dirichlet(np.ones(sizes[v]), [sizes[u] for u in parents[v]]) for v in names
            }
            pg.io.write(path, pg.BayesianNetwork(sizes, parents, tables), keep_names=False)
            net = pg.io.read(path)
            evidence = {names[-1]: net.variables[names[-1]][0]}
            pg.junction_tree(net, evidence).marginals[names[0]]
            pg.variable_elimination(net, names[:2], evidence), pg.most_probable(net, evidence)
            if count % 1000 == 0:
                kilobytes = Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]
                mappings = Path("/proc/self/maps").read_text().count("\n")
                yield [f"{count:,}", int(kilobytes) / 1024, mappings]

    with tempfile.TemporaryDirectory() as folder:
        header = ["Networks", "Memory, MB", "Mappings"]
        print_table("Many networks in one process", header, rows(Path(folder) / "net.bif"))


def log_error(found: Any, expected: float) -> float:
    """Absolute in float64. Relative in float32, which cannot hold a large logarithm to 1e-4."""
    scale = max(abs(expected), 1) if found.dtype == np.float32 else 1
    return abs(float(found) - expected) / scale


def network_errors(data: Path, name: str) -> list[float]:
    """The worst errors in marginals, log Z and most probable scores, over the reference queries."""
    net, errors = pg.io.read(network_path(name, data)), []
    for query in (cases := queries(name, data)):
        evidence = query["evidence"]
        beliefs = pg.junction_tree(net, evidence)
        best = pg.most_probable(net, evidence)
        expected = {v: [p[s] for s in net.variables[v]] for v, p in query["marginals"].items()}
        found = [(beliefs.marginals[v], p) for v, p in expected.items()]
        log_zs = [beliefs.log_z]
        if len(evidence) == max(len(other["evidence"]) for other in cases):
            asked = next(iter(expected))
            single = pg.variable_elimination(net, [asked], evidence)
            found.append((single.joint, expected[asked]))
            log_zs.append(single.log_z)
        scores = best.score, net.log_prob(best.assignment)
        errors.append(
            [
                np.max([np.abs(a - np.array(b)).max() for a, b in found]),
                np.max([log_error(x, query["log_evidence"]) for x in log_zs]),
                np.max([log_error(x, query["mpe_log_prob"]) for x in scores]),
            ]
        )
    return np.max(errors, 0).tolist()


def instance_errors(data: Path, name: str) -> list[float]:
    """The same for an instance of the UAI competition."""
    folder = data / "networks" / "uai"
    answers = json.loads((folder / "answers.json").read_text())[f"exact/{name}.uai"]
    model = pg.io.read(folder / "exact" / f"{name}.uai")
    evidence = pg.io.read_evidence(folder / "exact" / f"{name}.uai.evid", model.variables)
    beliefs, best = pg.junction_tree(model, evidence), pg.most_probable(model, evidence)
    attained = model.log_score if isinstance(model, pg.FactorGraph) else model.log_prob
    scores = best.score, attained(best.assignment)
    return [
        float(np.abs(beliefs.marginals.flat - np.concatenate(answers["marginals"])).max()),
        log_error(beliefs.log_z, answers["log_z"]),
        float(np.max([log_error(x, answers["map_log_value"]) for x in scores])),
    ]


def accuracy() -> None:
    def row(path: Path) -> list[Any]:
        name, errors = path.name.split(".")[0], []
        measure = instance_errors if path.suffix == ".uai" else network_errors
        for x64, tolerance in (False, 1e-4), (True, 1e-9):
            with jax.enable_x64(x64):
                errors += (found := measure(DATA, name))
            assert np.max(found) < tolerance, (name, found)
        jax.clear_caches()
        plan = pg.elimination_plan(pg.io.read(path))
        return [name, plan.width, f"{plan.total_entries:,}", plan.memory / 2**20, *errors]

    folder = DATA / "networks"
    kinds = ["marginals", "log Z", "best score"]
    print_table(
        "Plans, and the worst errors against the reference answers",
        ["Model", "Width", "Entries", "MiB", *(f"float{n} {k}" for n in (32, 64) for k in kinds)],
        map(row, [*sorted(folder.glob("bif/*.gz")), *sorted(folder.glob("uai/exact/*.uai"))]),
    )


def main() -> None:
    sections = {
        section.__name__: section
        for section in (warm, observed, batch, first, trees, many, accuracy)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    chosen = parser.parse_args().sections or list(sections)[:-1]
    if unknown := set(chosen) - set(sections):
        parser.error(f"there is no section {min(unknown)!r}")
    print_setting("pyagrum", "pgmpy")
    for name in chosen:
        sections[name]()


if __name__ == "__main__":
    main()
