"""Rank the nodes of a graph by PageRank. Row i of the matrix holds the links that leave node i.

python examples/pagerank.py matrix_example/mycielskian8.mtx
"""

import sys

import numpy as np

import gsparse

DAMPING, TOLERANCE = 0.85, 1e-10

links = gsparse.read(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
if links.shape[0] != links.shape[1]:
    sys.exit("a graph's matrix must be square")
nodes, degrees = links.shape[0], np.diff(links.indptr)
links.data = np.repeat(1 / np.maximum(degrees, 1), degrees)
op = gsparse.compile(links.T, precision="fp64")

# With CuPy arrays instead of NumPy's, the vectors would stay on the GPU.
rank, change = np.full(nodes, 1 / nodes), np.inf
while change > TOLERANCE:
    following = op(rank, alpha=DAMPING)
    following += (1 - following.sum()) / nodes  # Spread the random jumps and the rank of dead ends evenly.
    rank, change = following, abs(following - rank).sum()

for node in np.argsort(-rank, kind="stable")[:5]:
    print(f"node {node}: {rank[node]:.6f}")
