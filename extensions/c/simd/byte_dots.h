/* Dot products for x86 without VNNI, of rotated rows, from v_dot2 and v_byte_dot2 (maddubs).
 *
 * maddubs saturates unless each pair of inputs sums to at most 128 in size. After the rotation few pairs do not,
 * so their excess is moved to a short list of spills, which are multiplied afterwards. The sum stays exact.
 * A row in blocks of 32 would spill too often, and keeps to word_dots.h.
 */
#define SPILLS

typedef struct {
    uint16_t excess; /* a byte each for the middle two of four columns */
    uint16_t four;   /* which four */
} Spill;

INLINE vi v_dot4(vi sum, vi w, vi x) {
    sum += v_dot2(v_byte_dot2(w, x), 0x00010001 + (vi){0});
    __asm__("" : "+v"(sum));
    return sum;
}

INLINE int8_t excess_of(int16_t sum) { return sum > 128 ? sum - 128 : sum < -128 ? sum + 128 : 0; }

/* `spills` has room for one in every four columns. Returns how many there are. */
INLINE int spill_excess(int8_t *restrict values, int cols, Spill *restrict spills) {
    int count = 0;
    for (int four = 0; four < cols / 4; four++, values += 4) {
        int8_t left = excess_of(values[0] + values[1]), right = excess_of(values[2] + values[3]);
        values[1] -= left;
        values[2] -= right;
        spills[four].excess = (uint8_t)left | (uint8_t)right << 8;
    }
    for (int four = 0; four < cols / 4; four++) {
        uint16_t excess = spills[four].excess;
        spills[count] = (Spill){excess, four};
        count += excess != 0;
    }
    return count;
}
