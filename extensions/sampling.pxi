# From logits to a token.

@cython.final
cdef class Sampler:
    cdef Cpu cpu
    cdef uint64_t[::1] scratch
    cdef int vocabulary

    def __cinit__(self, int vocabulary, Cpu cpu=None):
        require(0 < vocabulary < 2**30, "the vocabulary is empty or too large")
        self.cpu, self.vocabulary = cpu or Cpu(1), vocabulary
        self.scratch = np.zeros(2 * <Py_ssize_t>vocabulary + vocabulary // 512 + 1, np.uint64)

    def draw(
        self, const float[::1] logits not None, float temperature, int top_k, float top_p, float min_p,
        uint64_t seed, uint64_t position,
    ):
        """The random number depends only on `seed` and `position`."""
        cdef c.CSampler settings = c.CSampler(temperature, top_p, min_p, top_k, seed, position)
        cdef int token
        require(logits.shape[0] == self.vocabulary and top_k >= 0, "the logits or top_k do not fit")
        with nogil:
            token = c.sample_token(self.cpu.pool, &logits[0], self.vocabulary, &settings, &self.scratch[0])
        return token

    def logprobs(self, const float[::1] logits not None, int token, int alternatives):
        """The token's log probability, and the likeliest tokens with theirs."""
        require(logits.shape[0] == self.vocabulary and 0 <= token < self.vocabulary, "the logits or token do not fit")
        cdef int i, count = max(0, min(alternatives, self.vocabulary))
        cdef int32_t *best = <int32_t *>&self.scratch[self.vocabulary]
        cdef float total
        with nogil:
            total = c.log_sum_exp(&logits[0], self.vocabulary, <float *>&self.scratch[0])
            if count:
                c.select_top(&logits[0], self.vocabulary, count, best)
                c.sort_best_first(&logits[0], best, count, &self.scratch[0])
        return logits[token] - total, tuple([(best[i], logits[best[i]] - total) for i in range(count)])
