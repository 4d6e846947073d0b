/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#include "isa.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

#define ISA_TABLE isa_avx2
#define ISA_NAME "avx2"
#define WEIGHT_BIAS 0
#include "simd/avx256.h"

/* maddubs saturates on full-range unsigned bytes. With the sign moved to x, a pair's sum fits 16 bits. */
INLINE vi v_dot4(vi sum, vi w, vi x) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w));
    sum += (vi)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__("" : "+x"(sum)); /* or gcc gathers the products first, and spills them */
    return sum;
}

#include "simd/table.h"
END_TARGET
#endif
