# For fp16 and bf16. In each strip of 16 rows, the columns that four or more of them use go to tensor cores; a warp
# takes what is left of each row.
tensor_cores: {rows: 16, threshold: 4}
warp: rows(1) TOTAL
