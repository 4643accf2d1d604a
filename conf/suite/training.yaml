# Generated matrices that widen the cost model's training data, from 10^4 to 10^7 nonzeros.
generators:
  mesh2d_small: {generator: mesh, side: 64, dimensions: 2}
  mesh2d_large: {generator: mesh, side: 800, dimensions: 2}
  mesh2d_shell: {generator: mesh, side: 40, dimensions: 2, axes: 2, unknowns: 6}
  mesh3d_solid: {generator: mesh, side: 34, axes: 3, unknowns: 3}
  mesh3d_flow: {generator: mesh, side: 14, axes: 2, unknowns: 4, kept: 0.8, scatter: 50}
  mesh3d_irregular: {generator: mesh, side: 48, axes: 3, kept: 0.55, scatter: 3000}
  band_wide: {generator: banded, size: 6000, bandwidth: 100}
  roads: {generator: mesh, side: 280, dimensions: 2, kept: 0.45, scatter: 400}
  netlist: {generator: communities, nodes: 40000, size: 64, mean_length: 5, inside: 0.9, exponent: 2.2}

  rmat13: {generator: rmat, scale: 13, edges_per_node: 4, seed: 1}
  rmat16: {generator: rmat, scale: 16, edges_per_node: 24, seed: 2}
  rmat19: {generator: rmat, scale: 19, edges_per_node: 18, seed: 3}
  citations: {generator: communities, nodes: 3500, size: 300, mean_length: 4, exponent: 3, scatter: 1000000}
  purchases: {generator: communities, nodes: 25000, size: 200, mean_length: 16, scatter: 1000000}
  friends: {generator: communities, nodes: 8000, size: 1000, mean_length: 130, inside: 0.5, exponent: 2.1, scatter: 1000000}
  web: {generator: communities, nodes: 250000, size: 30, mean_length: 24, inside: 0.95, exponent: 2.4}

  arrow_small: {generator: arrow, size: 5000}
  arrow_large: {generator: arrow, size: 400000}
  kkt_control: {generator: kkt, variables: 9000, constraints: 7000, length: 5, reach: 12, dense_rows: 1, dense_share: 0.9}
  kkt_budget: {generator: kkt, variables: 120000, constraints: 60000, length: 2, dense_rows: 8, dense_share: 0.3}
  kkt_plain: {generator: kkt, variables: 50000, constraints: 40000, length: 6, reach: 500}
  kkt_cameras: {generator: kkt, variables: 8000, constraints: 4000, length: 6, reach: 6, dense_rows: 200, dense_share: 0.12}
  lp_wide: {generator: power_law, rows: 80, cols: 150000, mean_length: 12000, exponent: 3}

  layer_small: {generator: pruned, rows: 256, cols: 576, sparsity: 0.8}
  layer_square: {generator: pruned, rows: 1024, cols: 1024, sparsity: 0.93}
  layer_wide: {generator: pruned, rows: 768, cols: 3072, sparsity: 0.6}
  layer_blocks: {generator: pruned, rows: 3072, cols: 1024, sparsity: 0.85, block: 4}
  embedding: {generator: pruned, rows: 20000, cols: 768, sparsity: 0.96}
  samples_tall: {generator: uniform, rows: 150000, cols: 64, density: 0.25}
  documents: {generator: power_law, rows: 12000, cols: 400000, mean_length: 90, exponent: 2.6}

  bibd_13_6: {generator: bibd, points: 13, block: 6}
  bibd_22_5: {generator: bibd, points: 22, block: 5}
  mycielskian13: {generator: mycielskian, order: 13}
  Trefethen_20000: {generator: trefethen, size: 20000}
  boundary_tall: {generator: uniform, rows: 60000, cols: 1500, density: 0.003}
  boundary_wide: {generator: power_law, rows: 4000, cols: 30000, mean_length: 35, exponent: 4}

# A model that is to plan one of the collection's groups is trained without these too.
groups:
  meshes: [mesh*, band_wide, roads, netlist]
  graphs: [rmat*, citations, purchases, friends, web]
  optimisation: [arrow*, kkt*, lp_wide]
  learning: [layer*, embedding, samples_tall, documents]
  combinatorial: [bibd*, mycielskian13, Trefethen_20000, boundary*]
