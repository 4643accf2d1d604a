# @package _global_
# Times epochs of a graph convolutional network. It needs gsparse[torch].
defaults:
  - /study: gcn

study:
  # A graph is a file, a SuiteSparse name, or a matrix of the suite `collection`.
  # These are that suite's graphs from GNN research, and then its road, social, web and R-MAT graphs.
  graphs: [cora, pubmed, amazon_computers, coauthor_physics, blogcatalog, tolokers, usroads, soc-Slashdot0902, cnr-2000, rmat20]
  hidden: [16, 32, 64, 128]
