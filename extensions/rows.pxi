# Kernels that treat each token's row by itself.

def embed(Matrix table not None, const int32_t[::1] tokens not None, Buffer out not None, float scale=1):
    cdef c.CMatrix matrix = table.loaded()
    cdef c.Rows rows = out.write(tokens.shape[0])
    cdef int row
    require(rows.width == matrix.cols, "the output is not as wide as the table")
    for row in range(rows.count):
        require(0 <= tokens[row] < matrix.rows, "a token id lies outside the table")
    with nogil:
        for row in range(rows.count):
            c.matrix_row(&matrix, tokens[row], scale, rows.data + row * rows.stride)


def normalise(
    Cpu cpu not None, Buffer x not None, Buffer out not None, Matrix weight not None, float eps, Matrix bias=None
):
    """RMSNorm, or LayerNorm with a bias, on each run of columns as long as the weight. `out` may be `x`."""
    cdef c.Rows source = x.read(), target = out.write(source.count)
    cdef const float *weights = weight.vector(weight.cols)
    cdef const float *biases = NULL
    if bias is not None:
        biases = bias.vector(weight.cols)
    require(source.width == target.width and source.width % weight.cols == 0, "the norm does not fit the rows")
    with nogil:
        c.normalise_rows(cpu.pool, source, target, weights, biases, weight.cols, eps)


def rotate(Cpu cpu not None, Buffer x not None, Buffer angles not None, int heads, int first=0, bint pairs=False):
    """RoPE, in place, on `angles.width` values of each head from `first`."""
    cdef c.Rows rows = x.read(), table = angles.read_exactly(rows.count)
    require(heads > 0 and rows.width % heads == 0, "the heads do not divide the row")
    require(table.width % 2 == 0 and 0 <= first <= rows.width // heads - table.width, "the angles do not fit a head")
    with nogil:
        c.rotate_rows(cpu.pool, rows, table, c.Rotation(heads, first, table.width, pairs))


def clamp(Buffer x not None, float limit):
    cdef c.Rows rows = x.read()
    with nogil:
        c.clamp_rows(rows, limit)


def copy(Buffer x not None, Buffer out not None, int heads=1, int source_first=0, int target_first=0):
    """Copy the end of each head, from `source_first`, to the end of that head in `out`, from `target_first`."""
    cdef c.Rows source = x.read(), target = out.write(source.count)
    require(heads > 0 and source.width % heads == 0 and target.width % heads == 0, "the heads do not divide the rows")
    cdef int row, head, i, source_head = source.width // heads, target_head = target.width // heads
    require(0 <= source_first <= source_head and target_first >= 0, "the columns lie outside a head")
    require(source_head - source_first == target_head - target_first, "the parts differ in width")
    with nogil:
        for row in range(source.count):
            for head in range(heads):
                for i in range(source_head - source_first):
                    target.data[row * target.stride + head * target_head + target_first + i] = (
                        source.data[row * source.stride + head * source_head + source_first + i]
                    )
