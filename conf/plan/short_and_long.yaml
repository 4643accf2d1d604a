# A part for each band of row lengths: a thread for a short row, a warp for a middling one, and blocks for the rest.
parts:
  - {longest: 16, sort: length, thread: rows(1) TOTAL}
  - {longest: 512, warp: rows(1) TOTAL}
  - {block: runs(4096) TOTAL}
block_size: 128
