"""Time OpenAI-compatible servers on image and text workloads, and print a Markdown table of medians."""

import argparse
import secrets
import sys
from collections import defaultdict
from statistics import median

from benchmark.client import HttpTarget, Inputs, Target
from benchmark.workloads import WORKLOADS, Figures

ONE_AT_A_TIME = ("decode_1", "followup", "screens")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmark", description=__doc__)
    parser.add_argument("--url", nargs="+", default=["http://127.0.0.1:30000"], help="a column for each")
    parser.add_argument("--api-key")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="a seed used before meets warm caches")
    parser.add_argument("--transformers", metavar="MODEL", help="add a column for `generate` on this SmolVLM model")
    parser.add_argument("--limits", action="store_true", help="add a column for this machine's limits")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    targets: dict[str, Target] = {url: HttpTarget(url, args.api_key) for url in args.url}
    if args.transformers:
        from benchmark.baseline import TransformersTarget

        targets["transformers"] = TransformersTarget(args.transformers)
    inputs = {column: Inputs(args.seed) for column in targets}
    samples: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(column: str, figures: Figures) -> None:
        print(column, figures, file=sys.stderr)
        for name, value in figures.items():
            samples[name][column].append(value)

    for column, target in targets.items():
        target.ask([inputs[column].question()], 8)
    # Columns take turns, so that a slow minute on a shared machine costs them all alike.
    for _ in range(args.rounds):
        for name in args.workloads:
            for column, target in targets.items():
                if isinstance(target, HttpTarget) or name in ONE_AT_A_TIME:
                    record(column, WORKLOADS[name](target, inputs[column]))
        if args.limits:
            from benchmark.limits import measure_limits

            record("limit", measure_limits())

    columns = [*targets, *["limit"] * args.limits]
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, row in samples.items():
        print(f"| {name} | {' | '.join(f'{median(row[c]):.4g}' if row[c] else '' for c in columns)} |")


if __name__ == "__main__":
    main()
