/* Vectors of LANES 32-bit values. Operators work on them lane by lane, and a cast keeps the bits. */
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));
