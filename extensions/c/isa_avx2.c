/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#include "isa.h"

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

#define ISA_TABLE isa_avx2
#define ISA_NAME "avx2"
#define WEIGHT_BIAS 128
#define INPUT_BYTES 2
#include "simd/avx256.h"

/* maddubs saturates on full-range bytes, and the sign trick that avoids it takes three multiplier slots a step.
 * Products of 16-bit values take two. Of each four columns, 0 and 2 are `even`, and 1 and 3 `odd`. */
typedef struct {
    __m256i even, odd;
} Operand;

INLINE Operand v_weights(vi bytes) {
    return (Operand){(__m256i)(bytes & 0x00ff00ff), _mm256_srli_epi16((__m256i)bytes, 8)};
}

INLINE Operand v_inputs(const uint8_t *four) {
    const int32_t *pairs = (const int32_t *)four;
    return (Operand){_mm256_set1_epi32(pairs[0]), _mm256_set1_epi32(pairs[1])};
}

INLINE void v_store_inputs(uint8_t *to, vi v) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storeu_si128((__m128i *)to, _mm_shufflehi_epi16(_mm_shufflelo_epi16(words, 0xd8), 0xd8));
}

/* The empty asm keeps gcc from gathering the products first, and spilling them. */
INLINE vi v_dot4(vi sum, Operand w, Operand x) {
    sum += (vi)_mm256_madd_epi16(w.even, x.even);
    __asm__("" : "+x"(sum));
    sum += (vi)_mm256_madd_epi16(w.odd, x.odd);
    __asm__("" : "+x"(sum));
    return sum;
}

#include "simd/table.h"
END_TARGET
#endif
