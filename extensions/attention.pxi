# The paged KV cache, and the kernels that read it.

PAGE_TOKENS = c.C_PAGE_TOKENS


@cython.final
cdef class Plane:
    """Where one layer's keys, or values, lie in every page. `offset` counts the values per token before it."""

    cdef readonly int offset, heads, width
    cdef readonly bint transposed

    def __cinit__(self, int offset, int heads, int width, bint transposed):
        require(offset >= 0 and 0 < heads <= 1024, "a plane has 1 to 1,024 heads")
        require(0 < width <= 4096 and width % 16 == 0, f"a cached head of {width} values is not a multiple of 16")
        self.offset, self.heads, self.width, self.transposed = offset, heads, width, transposed


@cython.final
cdef class PageTable:
    """One sequence's pages, in order."""

    cdef uintptr_t[::1] addresses
    cdef list pages
    cdef Py_ssize_t values_per_token
    cdef bint half

    def __cinit__(self, int values_per_token, bint half, int max_pages):
        require(values_per_token > 0 and max_pages > 0, "a page table cannot be empty")
        require(max_pages <= 2**30 // c.C_PAGE_TOKENS, "a sequence has at most 1,073,741,824 positions")
        self.addresses = np.zeros(max_pages, np.uintp)
        self.pages = []
        self.values_per_token, self.half = values_per_token, half

    def append(self, uint8_t[::1] page not None):
        require(len(self.pages) < self.addresses.shape[0], "the page table is full")
        require(page.shape[0] >= self.values_per_token * c.C_PAGE_TOKENS * (2 if self.half else 4), "a page is short")
        require(<uintptr_t>&page[0] % 4 == 0, "a page must be aligned to 4 bytes")
        self.addresses[len(self.pages)] = <uintptr_t>&page[0]
        self.pages.append(page)


@cython.final
cdef class Span:
    """The tokens that a layer works on: successive ones of one sequence, or one each from several."""

    cdef readonly Cpu cpu
    cdef tuple tables
    cdef int32_t[::1] positions
    cdef uintptr_t[::1] table_addresses
    cdef c.Tokens tokens
    cdef PageTable layout
    cdef int count, longest

    def __cinit__(self, Cpu cpu not None, tables, positions):
        self.cpu, self.tables, self.positions = cpu, tuple(tables), np.array(positions, np.int32)
        self.count = len(self.tables)
        require(0 < self.count == self.positions.shape[0], "each token needs a page table and a position")
        self.layout = self.tables[0]
        self.table_addresses = np.empty(self.count, np.uintp)
        self.tokens = c.Tokens(&self.positions[0], <void *>&self.table_addresses[0], True)
        cdef PageTable table
        cdef int row
        for row in range(self.count):
            table = self.tables[row]
            require(table is not None, "a page table is missing")
            require(0 <= self.positions[row] < len(table.pages) * c.C_PAGE_TOKENS, "a position has no page")
            require(table.values_per_token == self.layout.values_per_token, "the pages differ in size")
            require(table.half == self.layout.half, "the pages differ in type")
            self.table_addresses[row] = <uintptr_t>&table.addresses[0]
            self.tokens.consecutive &= table is self.layout and self.positions[row] == self.positions[0] + row
            self.longest = max(self.longest, self.positions[row] + 1)

    cdef c.CPlane locate(self, Plane plane) except *:
        require(plane.offset <= self.layout.values_per_token - plane.heads * plane.width, "a plane exceeds the page")
        cdef Py_ssize_t offset = <Py_ssize_t>plane.offset * c.C_PAGE_TOKENS * (2 if self.layout.half else 4)
        return c.CPlane(offset, plane.heads, plane.width, plane.transposed, self.layout.half)


def fill_angles(Span span not None, Buffer angles not None, float theta):
    cdef c.Rows rows = angles.write(span.count)
    with nogil:
        c.fill_angles(span.cpu.pool, rows, span.tokens.positions, theta)


def store(Span span not None, Buffer x not None, Plane plane not None):
    cdef c.Rows rows = x.read_exactly(span.count)
    cdef c.CPlane place = span.locate(plane)
    require(rows.width == plane.heads * plane.width, "the rows do not fit the plane")
    with nogil:
        c.store_rows(span.cpu.pool, span.tokens, rows, place)


cdef int attend(
    Span span, Buffer queries, Buffer out, Plane keys, Plane values, float scale, Buffer chosen
) except -1:
    cdef c.Attention job
    cdef c.Rows lists
    memset(&job, 0, sizeof(job))
    job.tokens, job.queries, job.out = span.tokens, queries.read_exactly(span.count), out.write(span.count)
    job.keys, job.values = span.locate(keys), span.locate(values)
    job.heads, job.scale = queries.width // keys.width, scale
    require(queries.width % (keys.heads * keys.width) == 0, "the queries do not fit the keys")
    require(values.heads == keys.heads and not values.transposed, "the values do not fit the keys")
    require(out.width % (16 * job.heads) == 0, "an output head is not a multiple of 16 wide")
    require(out.width // job.heads <= values.width, "the output is wider than the values")
    if chosen is not None:
        require(not keys.transposed, "chosen keys must be stored as rows")
        lists = chosen.read_exactly(span.count)
        job.chosen, job.chosen_stride, job.chosen_count = <int32_t *>lists.data, lists.stride, lists.width
    with nogil:
        c.run_attention(span.cpu.pool, &job)


def attend_heads(
    Span span not None, Buffer queries not None, Buffer out not None, Plane keys not None, Plane values not None,
    float scale,
):
    """Causal multi-head or grouped-query attention."""
    attend(span, queries, out, keys, values, scale, None)


def attend_latent(
    Span span not None, Buffer queries not None, Buffer out not None, Plane latents not None, float scale,
    Buffer chosen=None,
):
    """Absorbed MLA: a token's cached row is its key, and the start of that row is its value."""
    attend(span, queries, out, latents, latents, scale, chosen)


def choose_keys(
    Span span not None, Buffer queries not None, Buffer head_weights not None, Plane keys not None,
    Buffer chosen not None,
):
    """The DSA indexer. Each row of `chosen` gets the token's best positions, as int32, in ascending order."""
    cdef c.Indexing job
    cdef c.Rows lists = chosen.write(span.count)
    cdef int stride = (span.longest // 4096 + 1) * 4096
    require(keys.heads == 1 and keys.transposed, "index keys are one transposed head")
    require(queries.width == <Py_ssize_t>head_weights.width * keys.width, "the queries do not fit the keys")
    job.tokens, job.keys = span.tokens, span.locate(keys)
    job.queries, job.head_weights = queries.read_exactly(span.count), head_weights.read_exactly(span.count)
    job.scores = c.Rows(<float *>span.cpu.borrow(sizeof(float) * span.cpu.threads * stride), stride, 0, stride)
    job.chosen, job.chosen_stride, job.chosen_count = <int32_t *>lists.data, lists.stride, lists.width
    with nogil:
        c.run_indexer(span.cpu.pool, &job)
