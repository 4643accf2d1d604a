"""Times training steps of GraphSAGE on sampled neighbourhoods, with PyTorch Geometric's layers converted or not.

Every step has a graph of another size, so the steps run eagerly, and their times include the host's work. The sampling
is done beforehand. All that a contender builds from a batch's `edge_index` is timed.
"""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv

from gsparse.evaluation.studies import gcn
from gsparse.evaluation.studies.graph_layers import in_float64, is_correct
from gsparse.evaluation.studies.profiling import time_steps
from gsparse.evaluation.studies.running import WRONG, Row, Run
from gsparse.evaluation.studies.schema import SageStudy
from gsparse.torch import convert_pyg


class Batch(NamedTuple):
    """A subgraph as PyG's NeighborLoader lays it out: the seeds come first, and then the nodes of each hop."""

    nodes: Tensor  # These are their numbers in the whole graph.
    edge_index: Tensor
    seeds: int


def sample(
    graph: csr_array, size: int, neighbours: Sequence[int], rng: np.random.Generator, device: torch.device
) -> Batch:
    """Draw seeds, and in each hop at most so many distinct edges into each node that the hop before has reached."""
    nodes = frontier = rng.choice(graph.shape[0], min(size, graph.shape[0]), replace=False)
    seeds, hops = len(nodes), []
    for most in neighbours:
        degrees = graph.indptr[frontier + 1] - graph.indptr[frontier]
        which, draw = np.nonzero(np.arange(most) < degrees[:, None])
        degree, first = degrees[which], rng.integers(2**31, size=len(frontier))[which]
        # The places are evenly spaced, and so distinct.
        places = (first + draw * degree // np.minimum(degree, most)) % degree
        hops.append(np.stack([graph.indices[graph.indptr[frontier[which]] + places], frontier[which]]))
        frontier = np.setdiff1d(hops[-1][0], nodes)
        nodes = np.concatenate([nodes, frontier])
    local = np.empty(graph.shape[0], np.int64)
    local[nodes] = np.arange(len(nodes))
    return Batch(torch.from_numpy(nodes).to(device), torch.from_numpy(local[np.hstack(hops)]).to(device), seeds)


def measure(study: SageStudy, run: Run) -> Iterator[Row]:
    return gcn.measure_cases(study, run, ("gsparse", "pyg"), partial(_time_step, study), "step_us")


def _time_step(study: SageStudy, contender: str, graph: csr_array, hidden: int, device: torch.device) -> gcn.Outcome:
    rng = np.random.default_rng(0)
    batches = [sample(graph, study.batch, study.neighbours, rng, device) for _ in range(study.samples)]
    features, labels = gcn.draw_task(graph.shape[0], device)
    widths = [gcn.FEATURES, *[hidden] * (len(study.neighbours) - 1), gcn.CLASSES]
    layers = nn.ModuleList(map(SAGEConv, widths, widths[1:])).to(device)
    references, (nodes, edge_index, _) = in_float64(layers), batches[0]
    if contender == "gsparse":
        convert_pyg(layers)
    pairs = zip(layers, references, strict=True)
    if not all(is_correct(ours, (edge_index,), theirs, len(nodes), edge_index) for ours, theirs in pairs):
        return "", WRONG
    optimizer = torch.optim.Adam(layers.parameters(), 0.01, fused=True)
    losses: list[Tensor] = []

    def train() -> None:
        losses.clear()
        for nodes, edge_index, seeds in batches:
            optimizer.zero_grad()
            # A loader gives a new tensor, of which nothing is known.
            x, edge_index = features[nodes], edge_index.clone()
            for layer in layers[:-1]:
                x = layer(x, edge_index).relu()
            loss = gcn.cross_entropy(layers[-1](x, edge_index)[:seeds], labels[nodes[:seeds]])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())

    train()
    before = float(sum(losses))
    seconds = statistics.median(time_steps(train, device) for _ in range(gcn.REPEATS))
    return gcn.outcome_of(1e6 * seconds / len(batches), before, float(sum(losses)))
