/* Dot products of bytes for x86 without VNNI, from v_dot2 (of 16-bit pairs) and v_high_bytes.
 *
 * maddubs saturates on full-range bytes, and the sign trick that avoids it takes three multiplier slots a step.
 * Products of 16-bit values take two. Of each four columns, 0 and 2 are `even`, and 1 and 3 `odd`.
 */
typedef struct {
    vi even, odd;
} Operand;

INLINE Operand v_weights(vi bytes) { return (Operand){bytes & 0x00ff00ff, v_high_bytes(bytes)}; }

INLINE Operand v_inputs(const uint8_t *four) {
    const int32_t *pairs = (const int32_t *)four;
    return (Operand){pairs[0] + (vi){0}, pairs[1] + (vi){0}};
}

/* The empty asm keeps gcc from gathering the products first, and spilling them. */
INLINE vi v_dot4(vi sum, Operand w, Operand x) {
    sum += v_dot2(w.even, x.even);
    __asm__("" : "+v"(sum));
    sum += v_dot2(w.odd, x.odd);
    __asm__("" : "+v"(sum));
    return sum;
}
