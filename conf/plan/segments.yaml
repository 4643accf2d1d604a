# Equal work for every thread, whatever the rows' lengths. Rows then straddle threads, so each level joins the sums
# that the one below left open.
block: nonzeros(2048) SEGMENT
thread: nonzeros(8) BITMAP
