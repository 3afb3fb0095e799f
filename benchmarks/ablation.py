"""What it costs to fix each family of factors at 1, with the source left out.

python benchmarks/ablation.py MEASUREMENTS [--cache FOLDER]
"""

import numpy as np

import refit
from fitting.fit import Problem
from optracker.prediction.timing.factors import DECLARED


def unseen_errors(problem: Problem, without_family: str | None) -> dict[str, float]:
    """The mean error of each source's steps, and of its operators, in points."""
    observations, weights, found = problem.observations, problem.weights(), {}
    # An operator's stopwatch cannot be known without its source, and is no part of the model.
    is_stopwatch = [name.startswith("(launch") for name in problem.names]
    stopwatches = problem.solve(without_family=without_family) * is_stopwatch
    for source in sorted({each.source for each in observations}):
        logs = problem.solve(lambda each, source=source: each.source != source, without_family)
        errors = np.abs(np.expm1(problem.errors(problem.as_shipped(logs) + stopwatches)))
        for title, is_step in (("steps", True), ("operators", False)):
            rows = [
                at
                for at, each in enumerate(observations)
                if each.source == source and any(s.launches for s in each.stretches) == is_step
            ]
            if rows:
                found[f"{title} of {source}"] = 100 * np.average(
                    errors[rows], weights=weights[rows]
                )
    return found


def main() -> None:
    args = refit.arguments("Score the fit without each family of factors.")
    problem = refit.held_out(args.measurements, args.cache).problem
    usual = unseen_errors(problem, None)
    for family in dict.fromkeys(factor.family for factor in DECLARED.values()):
        costs = {key: error - usual[key] for key, error in unseen_errors(problem, family).items()}
        worst = sorted(costs, key=costs.__getitem__, reverse=True)[:3]
        print(f"{family}: {', '.join(f'{costs[key]:+.1f} on {key}' for key in worst)}", flush=True)


if __name__ == "__main__":
    main()
