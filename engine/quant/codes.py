"""How a matrix is described to the kernels: a row of integers, so that one compiled function takes them all."""

F32, BF16, F16 = range(3)  # kinds of floating point
FLOAT_NAMES = {F32: "f32", BF16: "bf16", F16: "f16"}

GROUP = 32  # the fewest weights that a kernel decodes at once. Rows must be a whole number of groups.

# A descriptor's fields. EXTRA is a format's third tensor, counted from DATA, and EXTRA_ROWS rows share a row of it.
DATA, ROW_BYTES, SCALES, SCALE_ROW_BYTES, EXTRA, EXTRA_ROW_BYTES, EXTRA_ROWS, ROWS, COLUMNS = range(9)
# The addresses of its format's CPU kernels. ROUND is 0 if inputs are taken as they are.
ROUND, DOT, DOT_PAIR, READ = range(9, 13)
# A job is a descriptor, then the addresses of an fp32 input and output.
INPUT, OUTPUT = 13, 14
FIELDS = 15
