// Scratch memory: A written out dense | the workspace of cuBLAS | a copy of C
DEVICE Element* copy_of_c(const Params& p) { return reinterpret_cast<Element*>(p.call.scratch + {{ workspace_bytes }}) + u64(p.row_tiles) * p.k_tiles * TILE * TILE; }

{% include "dense_product.cuh" %}
