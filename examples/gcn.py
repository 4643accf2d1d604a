"""Train a two-layer GCN (Kipf and Welling, 2017) twice from one seed, once with gsparse and once with torch.sparse.

    python examples/gcn.py cora.npz

The file holds a graph, features and labels as in github.com/shchur/gnn-benchmark (data/npz/cora.npz).
"""

import sys

import numpy as np
import scipy.sparse
import torch
from torch import nn

from gsparse.torch import SparseMatrix

LABELS_PER_CLASS = 20


class GCN(nn.Module):
    def __init__(self, features, classes, hidden=16):
        super().__init__()
        self.first, self.second = nn.Linear(features, hidden), nn.Linear(hidden, classes)

    def forward(self, graph, x):
        x = (graph @ self.first(x)).relu()
        return graph @ self.second(nn.functional.dropout(x, 0.5, self.training))


def read(path):
    """Return the normalised adjacency matrix, the features and the labels."""
    with np.load(path) as file:
        links, words = (
            scipy.sparse.csr_array((file[f"{k}_data"], file[f"{k}_indices"], file[f"{k}_indptr"]), file[f"{k}_shape"])
            for k in ("adj", "attr")
        )
        labels = torch.from_numpy(file["labels"]).long()
    links = (links + links.T + scipy.sparse.eye_array(links.shape[0]) != 0).astype(np.float32)
    scale = scipy.sparse.diags_array(links.sum(axis=1) ** -0.5)
    features = nn.functional.normalize(torch.from_numpy(words.toarray()).float(), p=1)
    return (scale @ links @ scale).tocoo(), features, labels


def accuracy_after_training(graph, features, labels, epochs):
    """Train a GCN, and return its accuracy on the nodes whose labels it did not see."""
    torch.manual_seed(0)
    shuffled = torch.randperm(len(labels)).to(labels.device)
    known = torch.cat([shuffled[labels[shuffled] == label][:LABELS_PER_CLASS] for label in labels.unique()])
    model = GCN(features.shape[1], int(labels.max()) + 1).to(features.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(graph, features)[known], labels[known]).backward()
        optimizer.step()
    right = model.eval()(graph, features).argmax(1) == labels
    return float(right.sum() - right[known].sum()) / (len(labels) - len(known))


def main(path, epochs=200):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    adjacency, features, labels = read(path)
    coo = torch.sparse_coo_tensor(np.stack(adjacency.coords), adjacency.data, adjacency.shape, check_invariants=True)
    graphs = {"gsparse": SparseMatrix(adjacency, device=device), "torch.sparse": coo.coalesce().to(device)}
    for name, graph in graphs.items():
        accuracy = accuracy_after_training(graph, features.to(device), labels.to(device), epochs)
        print(f"{name}: {accuracy:.1%} on {device}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
