# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False, binding=False
"""The kernels' Python face. Every shape is checked here, then C runs with the GIL released.

The parts are included into one module, so that they share one pool and one choice of instruction set.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cimport native as c

import os

import numpy as np

from colibrid.errors import SettingError
from colibrid.extensions.activations import SILU, Activation
from colibrid.extensions.memory import allocate


# Far above any vocabulary, and low enough that a row's bytes can be counted in an int.
cdef enum:
    MAX_WIDTH = 1 << 26


cdef inline int require(bint condition, str message) except -1:
    if not condition:
        raise ValueError(message)


include "cpu.pxi"
include "matrices.pxi"
include "products.pxi"
include "rows.pxi"
include "pages.pxi"
include "attention.pxi"
include "recurrent.pxi"
include "streams.pxi"
include "rope.pxi"
include "routing.pxi"
include "mixer.pxi"
include "steps.pxi"
include "residents.pxi"
include "state_copy.pxi"
include "layers.pxi"
include "sampling.pxi"
include "system.pxi"
