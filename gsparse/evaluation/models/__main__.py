"""python -m gsparse.evaluation.models perplexity | decode | gcn | routing | experts"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from gsparse.evaluation.exits import plain_messages
from gsparse.evaluation.models import decode, gcn, perplexity
from gsparse.evaluation.models.experts import experiment as experts
from gsparse.evaluation.models.experts import recording, traces
from gsparse.evaluation.store import ledger
from gsparse.evaluation.versions import PIPELINE
from gsparse.torch.bridge import place_named

record = partial(ledger.record, torch=torch.__version__)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser("python -m gsparse.evaluation.models", description="Measures whole models.")
    experiments = whole.add_subparsers(dest="experiment", required=True)

    def experiment(name: str, description: str) -> argparse.ArgumentParser:
        one = experiments.add_parser(name, help=description)
        one.add_argument("--results", type=Path, default=Path("results/local"), help="the folder to write into")
        return one

    quality = experiment("perplexity", "what each method and sparsity costs a model, on the CPU")
    quality.add_argument("model", help="a Hugging Face name or folder")
    quality.add_argument("text", help="a text file")
    quality.add_argument("--sparsities", nargs="+", default=perplexity.SPARSITIES)
    instead = quality.add_mutually_exclusive_group()
    instead.add_argument("--activations", nargs="+", type=float, help="measure dropping these shares of inputs instead")
    instead.add_argument("--quantize", nargs="+", help="such as int8 or int4-g32: measure these after Wanda instead")

    decoding = experiment("decode", "tokens a second of full-size architectures with random weights")
    decoding.add_argument("--models", nargs="+", choices=decode.MODELS, default=list(decode.MODELS))
    decoding.add_argument("--sparsities", nargs="+", default=decode.SPARSITIES)
    decoding.add_argument("--batches", nargs="+", type=positive, default=decode.BATCHES)
    decoding.add_argument("--skip-measured", action="store_true", help="go on where an earlier run was cut off")

    training = experiment("gcn", "epochs of a GCN, against torch.sparse and PyG")
    training.add_argument("--graphs", nargs="+", default=gcn.GRAPHS, help="the suite's names, SuiteSparse's, or files")
    training.add_argument("--hidden", nargs="+", type=positive, default=gcn.HIDDEN)

    routing = experiment("routing", "which experts a model chooses, on the CPU")
    routing.add_argument("model", help="a Hugging Face name or folder")
    routing.add_argument("text", help="a text file")

    caching = experiment("experts", "recorded routing through caches of experts")
    caching.add_argument("--routing", type=Path, default=PIPELINE / "results" / "cpu" / "routing.npz")
    caching.add_argument("--forms", nargs="+", choices=experts.FORMS, default=experts.USUAL_FORMS)
    caching.add_argument("--tokens", type=positive, default=experts.TOKENS, help="of each held-out text")
    for timed in (decoding, training, caching):
        timed.add_argument("--device", default="cuda")
    return whole


def main(arguments: Sequence[str] | None = None) -> None:
    given = parser().parse_args(arguments)
    table = given.results / f"{given.experiment}.csv"
    with plain_messages():
        if given.experiment == "perplexity" and given.quantize:
            rows = perplexity.quantised_rows(given.model, given.text, given.sparsities, given.quantize)
            record(table, perplexity.KEY, rows)
        elif given.experiment == "perplexity" and given.activations:
            record(table, perplexity.KEY, perplexity.activation_rows(given.model, given.text, given.activations))
        elif given.experiment == "perplexity":
            record(table, perplexity.KEY, perplexity.rows(given.model, given.text, given.sparsities))
        elif given.experiment == "routing":
            traces.write(recording.record(given.model, given.text), table.with_suffix(".npz"))
        elif given.experiment == "experts":
            place, routing = place_named(given.device), traces.read(given.routing)
            record(table, experts.KEY, experts.rows(routing, given.forms, given.tokens, place))
        elif given.experiment == "decode":
            setting = decode.Setting(place_named(given.device))
            earlier = ledger.rows_in(table, decode.KEY) if given.skip_measured else {}
            done = {key for key, row in earlier.items() if row.get("status") in decode.SETTLED}
            record(table, decode.KEY, decode.rows(given.models, given.sparsities, given.batches, setting, done))
        else:
            place = place_named(given.device)
            graphs = list(map(gcn.graph_named, given.graphs))
            record(table, gcn.KEY, gcn.rows(graphs, given.hidden, place))


if __name__ == "__main__":
    main()
