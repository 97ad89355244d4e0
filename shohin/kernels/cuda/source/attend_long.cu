// Attention for long spans, once `store` has run. Warps share out the rows, and each reads every page.
#include "attention.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) attend_long(const Attend p) {
    __shared__ __align__(16) u16 queries[WARPS][WARP_ROWS][QUERY_PITCH];
    if (blockIdx.x >= *p.count) return;
    const Piece piece = p.pieces[blockIdx.x];
    int first_row = warp() * WARP_ROWS;
    Rotor rotor = Rotor::prepare(p);
    wait_for_earlier_kernels();
    if (first_row >= piece.rows) return;
    UNROLL_BY(4)
    for (int row = 0; row < WARP_ROWS; row++)
        rotor.load_query(piece, min(first_row + row, piece.rows - 1), queries[warp()][row]);
    __syncwarp();

    Softmax softmax(piece, first_row, queries[warp()][0]);
    softmax.walk(p, p.pages + piece.table, 0, 1, false);
    UNROLL for (int r = 0; r < ROW_TILES; r++) UNROLL for (int n = 0; n < 2; n++) {
        float inverse = __fdividef(1, softmax.of_own_row(warp_sum<4>(softmax.masses[r]), n));
        int row = first_row + r * TILE_ROWS + lane() % 4 * 2 + n;
        if (row >= piece.rows) continue;
        UNROLL for (int slab = 0; slab < SLABS; slab++) UNROLL for (int i = 0; i < 2; i++) emit_row(
            p, piece, row, slab * 16 + i * 8 + lane() / 4, softmax.mixed[r][slab][2 * i + n] * inverse);
    }
}
