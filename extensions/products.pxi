# Matrix products on resident weights.

cdef c.Activation activation_of(activation) except *:
    require(isinstance(activation, Activation), "an activation is needed")
    return c.Activation(activation.gating, 0 if activation.limit == float("inf") else activation.limit)


@cython.final
cdef class Product:
    """out = (matrix x + bias) * scale, on `out.width` rows of the matrix from `first_row`.

    With a gate, activation(gate x, matrix x) stands for matrix x. With `accumulate`, the result is added to `out`.
    """

    cdef Matrix matrix, gate, bias
    cdef Buffer x, out
    cdef c.Activation activation
    cdef float scale
    cdef int first_row
    cdef bint accumulate

    def __cinit__(
        self, Matrix matrix not None, Buffer x not None, Buffer out not None, *,
        Matrix gate=None, Matrix bias=None, float scale=1, int first_row=0, bint accumulate=False, activation=SILU,
    ):
        require(x.width == matrix.cols, "the input is not as wide as the matrix")
        require(0 <= first_row <= matrix.rows - out.width, "the output is wider than the matrix is tall")
        require(first_row % c.TILE_ROWS == 0, "a product starts on a tile")
        require(gate is None or (gate.rows, gate.cols) == (matrix.rows, matrix.cols), "the gate has another shape")
        self.matrix, self.gate, self.bias, self.x, self.out = matrix, gate, bias, x, out
        self.scale, self.first_row, self.accumulate = scale, first_row, accumulate
        self.activation = activation_of(activation)

    cdef inline int show_input(self, Cpu cpu, Matrix matrix) except -1:
        if matrix.observer is not None:
            cpu.wait_for(c.pool_posted(cpu.pool))
            matrix.observer(self.first_row, self.x.array())

    cdef int describe(self, Cpu cpu, c.CProduct *product, int count) except -1:
        cdef c.Rows out = self.out.read_exactly(count) if self.accumulate else self.out.write(count)
        memset(product, 0, sizeof(c.CProduct))
        product.matrix = c.matrix_slice(self.matrix.loaded(), self.first_row, out.width)
        self.show_input(cpu, self.matrix)
        if self.gate is not None:
            self.show_input(cpu, self.gate)
            product.gate = c.matrix_slice(self.gate.loaded(), self.first_row, out.width)
            product.activation = self.activation
        if self.bias is not None:
            product.bias = self.bias.vector(self.matrix.rows) + self.first_row
        product.out, product.out_stride = out.data, out.stride
        product.scale, product.count, product.accumulate = self.scale, count, self.accumulate


cdef inline bint uses_coding(const c.CProduct *product, int coding) noexcept nogil:
    return c.coding_of(product.matrix.format) == coding or (
        product.gate.data != NULL and c.coding_of(product.gate.format) == coding
    )


@cython.final
cdef class Products:
    """Independent products that run as one job. Neighbours with the same input quantise it once."""

    cdef tuple terms
    cdef uint8_t[::1] product_memory, conversion_memory

    def __cinit__(self, *terms):
        require(len(terms) > 0 and all([isinstance(term, Product) for term in terms]), "products are needed")
        self.terms = terms
        self.product_memory = bytearray(len(terms) * sizeof(c.CProduct))
        self.conversion_memory = bytearray(len(terms) * 2 * sizeof(c.Conversion))

    def __call__(self, Cpu cpu not None):
        cdef c.CProduct *products = <c.CProduct *>&self.product_memory[0]
        cdef c.Conversion *conversions = <c.Conversion *>&self.conversion_memory[0]
        cdef int i, coding, converted = 0, total = len(self.terms), count = (<Product>self.terms[0]).x.read().count
        cdef Py_ssize_t size = 0
        cdef Product term
        cdef Buffer previous = None
        cdef c.Rows x
        cdef c.Coded coded[<int>c.CODINGS]
        for i in range(total):
            term = self.terms[i]
            term.describe(cpu, &products[i], count)
            for coding in range(c.CODINGS):
                if coding != c.PLAIN and uses_coding(&products[i], coding):
                    size += count * c.coded_stride(coding, term.x.width)

        cdef uint8_t *free = cpu.borrow(size)
        for i in range(total):
            term = self.terms[i]
            if term.x is not previous:
                previous, x = term.x, term.x.read_exactly(count)
                memset(coded, 0, sizeof(coded))
                coded[<int>c.PLAIN] = c.Coded(<uint8_t *>x.data, x.stride * sizeof(float))
            for coding in range(c.CODINGS):
                if coded[coding].data == NULL and uses_coding(&products[i], coding):
                    coded[coding] = c.Coded(free, c.coded_stride(coding, x.width))
                    free += count * coded[coding].stride
                    conversions[converted] = c.Conversion(x, coding, coded[coding])
                    converted += 1
                products[i].input[coding] = coded[coding]
        with nogil:
            c.convert_rows(cpu.pool, conversions, converted)
            c.run_products(cpu.pool, products, total)
