# Kernel calls that are listed once, and then made without the interpreter.
#
# A decoded layer streams megabytes of weights through the caches, so any Python after it runs from RAM.

cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject **arguments, size_t count, PyObject *keywords)

cdef enum:
    MAX_ARGUMENTS = 16


cdef class Steps:
    """Call it with a Cpu or a Span, and with Picks if a step needs them."""

    cdef list calls

    def __cinit__(self, *arguments, **keywords):
        self.calls = []

    def add(self, kernel, *arguments):
        """The classes Cpu, Span and Picks stand for those of each call.

        Other Steps are copied in as they are now, unless they are given arguments of their own.
        """
        require(len(arguments) <= MAX_ARGUMENTS, "a step has at most 16 arguments")
        if type(kernel).__call__ is Steps.__call__ and all([x is Cpu or x is Span or x is Picks for x in arguments]):
            self.calls += (<Steps>kernel).calls
        else:
            self.calls.append((kernel, *arguments))

    def __call__(self, place, Picks picks=None):
        cdef PyObject *arguments[MAX_ARGUMENTS]
        cdef tuple call
        cdef Py_ssize_t i
        cpu = (<Span>place).cpu if type(place) is Span else place
        for call in self.calls:
            for i in range(1, len(call)):
                given = call[i]
                given = cpu if given is Cpu else place if given is Span else picks if given is Picks else given
                arguments[i - 1] = <PyObject *>given
            PyObject_Vectorcall(call[0], arguments, len(call) - 1, NULL)


@cython.final
cdef class Sweep:
    """Runs layers on one span while every expert is resident, as nothing has to be decided between them.

    Each layer is (attention, norm, router, mlp, bank). `counts` gets each bank's tokens per expert.
    """

    cdef tuple layers
    cdef list resident
    cdef Buffer normed, residual
    cdef int32_t[:, ::1] counts
    cdef readonly double attention_s, feed_forward_s  # of the last run
    cdef readonly int lookups

    def __cinit__(
        self, layers, list resident not None, Buffer normed not None, Buffer residual not None,
        int32_t[:, ::1] counts not None,
    ):
        require(counts.shape[0] == len(resident), "each bank needs a row of counts")
        self.layers, self.resident, self.counts = tuple([tuple(layer) for layer in layers]), resident, counts
        self.normed, self.residual = normed, residual

    def run(self, Span span not None, Mixer mixer not None, int layer, double seconds):
        """From `layer`, until the last has run or `seconds` have passed. Returns the next layer."""
        cdef double attended, began = monotonic(), now = began
        require(0 <= layer < len(self.layers), "there is no such layer")
        require(mixer.picks.experts == self.counts.shape[1], "the mixer has another number of experts")
        self.attention_s = self.lookups = 0
        while True:
            attention, norm, router, mlp, bank = <tuple>self.layers[layer]
            attention(span)
            attended = monotonic()
            self.attention_s += attended - now
            norm(span.cpu)
            if router is not None:
                mixer.begin()
                router(span.cpu, mixer.picks)
                mixer.take(self.normed)
            if mlp is not None:
                mlp(span.cpu)
            if router is not None:
                self.mix(mixer, bank)
            layer, now = layer + 1, monotonic()
            if layer == len(self.layers) or now - began >= seconds:
                self.feed_forward_s = now - began - self.attention_s
                return layer

    cdef int mix(self, Mixer mixer, int bank) except -1:
        require(0 <= bank < len(self.resident) == self.counts.shape[0], "there is no such bank")
        cdef dict resident = self.resident[bank]
        cdef list needed = mixer.group()
        memcpy(&self.counts[bank, 0], &mixer.count_view[0], self.counts.shape[1] * sizeof(int32_t))
        self.lookups += len(needed)
        mixer.run([resident[expert] for expert in needed], self.residual)
        mixer.finish(self.residual)


cdef double monotonic() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9
