"""python -m gsparse.evaluation.models perplexity"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gsparse.evaluation.exits import plain_messages
from gsparse.evaluation.models import perplexity
from gsparse.evaluation.models.records import record


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m gsparse.evaluation.models", description="Measures whole models.")
    experiments = parser.add_subparsers(dest="experiment", required=True)

    def experiment(name: str, description: str) -> argparse.ArgumentParser:
        one = experiments.add_parser(name, help=description)
        one.add_argument("--results", type=Path, default=Path("results/local"), help=f"the folder for {name}.csv")
        return one

    quality = experiment("perplexity", "what each method and sparsity costs a model, on the CPU")
    quality.add_argument("model", help="a Hugging Face name or folder")
    quality.add_argument("text", help="a text file")
    quality.add_argument("--sparsities", nargs="+", default=perplexity.SPARSITIES)

    given = parser.parse_args(arguments)
    table = given.results / f"{given.experiment}.csv"
    with plain_messages():
        record(table, ("model", "method", "sparsity"), perplexity.rows(given.model, given.text, given.sparsities))


if __name__ == "__main__":
    main()
