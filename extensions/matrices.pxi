# Weights and activations. Both are declared by shape first and given memory later, so that a model
# can be described, packed and planned without being loaded.

cdef c.CMatrix shape_of(encoding, Py_ssize_t available) except *:
    cdef c.CMatrix matrix = c.CMatrix(NULL, encoding.format, encoding.rows, encoding.cols, encoding.group)
    require(c.F32 <= matrix.format <= c.GROUPED4, "unknown format")
    require(0 < matrix.rows < 2**30 and 0 < matrix.cols <= c.MAX_COLS, "a matrix has 1 to 65,536 columns, and rows")
    require(0 <= matrix.group <= c.MAX_COLS and matrix.group % 16 == 0, "a group is a multiple of 16 columns")
    require(matrix.group == 0 or matrix.format >= c.GROUPED8, "this format has no groups")
    require(encoding.nbytes <= available, "the memory is smaller than the matrix")
    return matrix


cdef c.CMatrix matrix_in(encoding, const uint8_t[::1] memory, Py_ssize_t offset) except *:
    cdef c.CMatrix matrix = shape_of(encoding, memory.shape[0] - offset)
    matrix.data = &memory[offset]
    require(<uintptr_t>matrix.data % 4 == 0, "a matrix must be aligned to 4 bytes")
    return matrix


cdef bytes_of(memory):
    return memoryview(memory).cast("B")


def encode(encoding, const float[:, ::1] values not None, out):
    """Rotate and quantise `values` into Q8 or Q4 tiles."""
    cdef uint8_t[::1] target = bytes_of(out)
    cdef c.CMatrix shape = matrix_in(encoding, target, 0)
    require(shape.format == c.Q8 or shape.format == c.Q4, "only Q8 and Q4 are encoded")
    require(values.shape[0] == shape.rows and values.shape[1] == shape.cols, "the values have another shape")
    with nogil:
        c.matrix_encode(&shape, &values[0, 0], &target[0])


def retile(encoding, values, scales, out):
    """Rearrange row-major signed bytes, or nibbles biased by 8, into grouped tiles. No value changes."""
    cdef const uint8_t[::1] value_bytes = bytes_of(values), scale_bytes = bytes_of(scales)
    cdef uint8_t[::1] target = bytes_of(out)
    cdef c.CMatrix shape = matrix_in(encoding, target, 0)
    cdef Py_ssize_t row_bytes = shape.cols if shape.format == c.GROUPED8 else (shape.cols + 1) // 2
    cdef Py_ssize_t groups = (shape.cols + shape.group - 1) // shape.group if shape.group else 1
    require(shape.format >= c.GROUPED8, "only grouped formats are retiled")
    require(value_bytes.shape[0] == shape.rows * row_bytes, "the values have another size")
    require(scale_bytes.shape[0] == 4 * shape.rows * groups, "the scales have another size")
    with nogil:
        c.matrix_retile(&shape, &value_bytes[0], &scale_bytes[0], &target[0])


def decode(encoding, data):
    cdef const uint8_t[::1] source = bytes_of(data)
    cdef c.CMatrix matrix = matrix_in(encoding, source, 0)
    values = np.empty((matrix.rows, matrix.cols), np.float32)
    cdef float[:, ::1] out = values
    cdef int row
    with nogil:
        for row in range(matrix.rows):
            c.matrix_row(&matrix, row, 1, &out[row, 0])
    return values


@cython.final
cdef class Matrix:
    cdef c.CMatrix bound
    cdef const uint8_t[::1] memory
    cdef readonly int rows, cols

    def __cinit__(self, int rows, int cols):
        require(rows > 0 and 0 < cols <= c.MAX_COLS, f"a [{rows}, {cols}] matrix is empty or has over 65,536 columns")
        self.rows, self.cols = rows, cols

    def bind(self, encoding, memory):
        cdef const uint8_t[::1] view = bytes_of(memory)
        require(encoding.rows == self.rows and encoding.cols == self.cols, "the encoding has another shape")
        self.bound = matrix_in(encoding, view, 0)
        self.memory = view

    cdef c.CMatrix loaded(self) except *:
        require(self.bound.data != NULL, "the matrix is not loaded")
        return self.bound

    cdef const float *vector(self, int length) except NULL:
        require(self.loaded().format == c.F32 and self.rows == 1 and self.cols == length, "the vector does not fit")
        return <const float *>self.bound.data


@cython.final
cdef class Buffer:
    """Float32 activations, a row per token. A kernel that fills a buffer sets how many rows it holds."""

    cdef Buffer whole  # of which this is some columns, or None
    cdef float[:, ::1] memory
    cdef int first, count, capacity
    cdef readonly int width

    def __cinit__(self, int width):
        require(0 < width <= MAX_WIDTH, "a buffer has 1 to 67,108,864 columns")
        self.width = width

    def bind(self, float[:, ::1] memory not None):
        require(self.whole is None and memory.shape[1] >= self.width, "the memory is narrower than the buffer")
        require(memory.shape[0] <= MAX_WIDTH, "the memory has too many rows")
        self.memory = memory
        self.count = self.capacity = memory.shape[0]

    def unbind(self):
        self.memory = None
        self.count = self.capacity = 0

    def columns(self, int first, int width):
        require(width > 0 and 0 <= first <= self.width - width, "the columns lie outside the buffer")
        cdef Buffer part = Buffer(width)
        part.whole = self.root()
        part.first = self.first + first
        return part

    def array(self):
        cdef c.Rows rows = self.read()
        return np.asarray(self.root().memory)[:rows.count, self.first:self.first + self.width]

    cdef Buffer root(self):
        return self if self.whole is None else self.whole

    cdef c.Rows read(self) except *:
        cdef Buffer root = self.root()
        require(root.capacity > 0, "the buffer has no memory")
        return c.Rows(&root.memory[0, self.first], root.memory.shape[1], root.count, self.width)

    cdef c.Rows read_exactly(self, int count) except *:
        require(self.root().count == count, "the buffer holds another number of rows")
        return self.read()

    cdef c.Rows write(self, int count) except *:
        require(count <= self.root().capacity, "the buffer is too small")
        self.root().count = count
        return self.read()
