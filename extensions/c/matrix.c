/* Into and out of the tile layout. */
#include "isa.h"

/* Writes `width` values of one row, a byte each, into their places in a zeroed tile. */
static void scatter_row(const uint8_t *values, int width, int row, int four_bit, uint8_t *tile) {
    for (int col = 0; col < width; col += 4) {
        uint32_t four;
        memcpy(&four, values + col, 4);
        if (four_bit) ((uint32_t *)tile)[col * 4 + row % 16] |= four << row / 16 * 4;
        else ((uint32_t *)tile)[col * 8 + row] = four ^ 0x80808080;
    }
}

void matrix_encode(const Matrix *shape, const float *values, uint8_t *out) {
    const int width = padded(shape->cols), four_bit = shape->format == Q4;
    float rotated[width];
    _Alignas(64) uint8_t coded[width];
    for (int row = 0; row < shape->rows; row++, values += shape->cols) {
        uint8_t *tile = out + row / TILE_ROWS * tile_bytes(shape);
        if (row % TILE_ROWS == 0) memset(tile, 0, tile_bytes(shape));
        float *scale = (float *)tile + row % TILE_ROWS;
        isa->hadamard(values, shape->cols, rotated);
        *scale = (four_bit ? isa->quantise_nibbles : isa->quantise_weights)(rotated, width, coded);
        scatter_row(coded, width, row % TILE_ROWS, four_bit, tile + tile_scale_bytes(shape));
    }
}

void matrix_retile(const Matrix *shape, const uint8_t *values, const uint8_t *scales, uint8_t *out) {
    const int four_bit = shape->format == GROUPED4, groups = shape->group ? ceil_div(shape->cols, shape->group) : 1;
    const ptrdiff_t row_bytes = four_bit ? ceil_div(shape->cols, 2) : shape->cols;
    for (ptrdiff_t first = 0; first < shape->rows; first += TILE_ROWS, out += tile_bytes(shape)) {
        int count = least(TILE_ROWS, shape->rows - first);
        memset(out, 0, tile_scale_bytes(shape));
        for (int row = 0; row < count; row++)
            for (int group = 0; group < groups; group++)
                memcpy(out + 4 * (group * TILE_ROWS + row), scales + 4 * ((first + row) * groups + group), 4);
        uint8_t *tile_values = out + tile_scale_bytes(shape);
        isa->interleave(values + first * row_bytes, row_bytes, count, shape->cols, four_bit, tile_values);
    }
}

void matrix_row(const Matrix *matrix, int row, float scale, float *out) {
    if (matrix->format <= BF16) {
        const uint8_t *values = matrix->data + row * (tile_bytes(matrix) / TILE_ROWS);
        for (int col = 0; col < matrix->cols; col++) out[col] = load_float(values, col, matrix->format) * scale;
        return;
    }
    const uint8_t *tile = matrix->data + row / TILE_ROWS * tile_bytes(matrix);
    const uint8_t *values = tile + tile_scale_bytes(matrix);
    const int8_t *levels = matrix->format == Q4 ? Q4_LEVELS : GROUPED4_LEVELS;
    const int width = padded(matrix->cols), r = row % TILE_ROWS;
    float decoded[width];
    for (int col = 0; col < width; col++) {
        int value = is_four_bit(matrix->format) ? levels[values[col / 4 * 64 + r % 16 * 4 + col % 4] >> r / 16 * 4 & 15]
                                                : values[col / 4 * 128 + r * 4 + col % 4] - 128;
        decoded[col] = value * ((const float *)tile)[(matrix->group ? col / matrix->group : 0) * TILE_ROWS + r];
    }
    if (coding_of(matrix->format) == ROTATED) isa->hadamard(decoded, width, decoded);
    for (int col = 0; col < matrix->cols; col++) out[col] = decoded[col] * scale;
}
