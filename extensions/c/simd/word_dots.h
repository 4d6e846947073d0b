/* Dot products for x86 without VNNI, of rows in blocks of 32, from v_dot2 (of 16-bit pairs) and v_high_bytes.
 *
 * maddubs saturates on full-range bytes, and the sign trick that avoids it takes three multiplier slots a step.
 * Products of 16-bit values take two. Each four inputs are stored as columns 0 and 2, then 1 and 3.
 */

/* The empty asm keeps gcc from gathering the products first, and spilling them. */
INLINE vi v_block_dot4(vi sum, vi w, const uint8_t *row, ptrdiff_t col) {
    const int32_t *pairs = (const int32_t *)(row + 2 * col);
    sum += v_dot2(w & 0x00ff00ff, pairs[0] + (vi){0});
    __asm__("" : "+v"(sum));
    sum += v_dot2(v_high_bytes(w), pairs[1] + (vi){0});
    __asm__("" : "+v"(sum));
    return sum;
}
