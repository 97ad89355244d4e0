// Reorder the trits of a matrix in place, once, as it loads. A warp takes a tile.
//
// The host brings each row's bytes as trits.py has them. Afterwards they lie as `Trits` in tile.cuh reads
// them.
#include "tile.cuh"

constexpr int ROW_BYTES = PLANE_BYTES / TILE_ROWS;

struct Recode {
    char* weights;
};

INLINE u32 trit(const u8* row, int column) {
    int first = column < 80 ? 0 : column < 120 ? 80 : 120, run = column < 80 ? 16 : column < 120 ? 8 : 2;
    u32 fraction = row[first / 5 + (column - first) % run];
    for (int digit = (column - first) / run; digit > 0; digit--) fraction = fraction * 3 % 256;
    return fraction * 3 / 256;
}

INLINE u32 fraction_of(u32 five_digits) { return (five_digits * 256 + 242) / 243; }

KERNEL(THREADS, 1) recode(const Recode p) {
    u8* tile = (u8*)p.weights + u64(blockIdx.x) * TILE_BYTES;
    auto own = [&](int row, int column) {
        return trit(tile + (lane() / 4 * 2 + row) * ROW_BYTES, lane() % 4 * 32 + column);
    };
    wait_for_earlier_kernels();
    u32 words[3] = {}, last = 0;
    UNROLL for (int word = 0; word < 3; word++)
        ROLLED for (int byte = 0; byte < 4; byte++) {
            u32 digits = 0;
            for (int pair = 5 * word; pair < 5 * word + 5; pair++)
                digits = 3 * digits + own(byte % 2, 2 * pair + byte / 2);
            words[word] |= fraction_of(digits) << 8 * byte;
        }
    for (int digit = 0; digit < 4; digit++) last = 3 * last + own(digit % 2, 30 + digit / 2);
    __syncwarp();
    UNROLL for (int word = 0; word < 3; word++) ((u32*)tile)[word * 32 + lane()] = words[word];
    tile[3 * 128 + lane()] = fraction_of(3 * last);
}
