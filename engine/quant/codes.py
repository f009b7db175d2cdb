"""How a matrix is described to the kernels: a row of integers, so that one compiled function takes them all."""

F32, BF16, F16, INT8, INT4, MXFP4, FP8 = range(7)

GROUP = 32  # weights that a kernel decodes at once. Rows must be a whole number of groups.

# A descriptor's fields. BLOCK_ROWS rows share one row of scales, and BLOCK_GROUPS groups share one scale.
KIND, DATA, ROW_BYTES, SCALES, SCALE_ROW_BYTES, BLOCK_ROWS, BLOCK_GROUPS, ROWS, COLUMNS = range(9)
# A job is a descriptor, then the addresses of an fp32 input and output.
INPUT, OUTPUT = 9, 10
FIELDS = 11
