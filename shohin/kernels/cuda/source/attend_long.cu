// Attention for long spans, once `store` has run. Warps share out the rows, and each reads every page.
// Set by the host: CHAINS, which is how many warps `attend_short` has, or 0 to take the pages in any order.
#include "attention.cuh"

// A warp's attention over some pages. Lane 4g + t has rows 2t and 2t + 1, and their channels as in `Softmax`.
struct Mixture {
    Weighing rows[ROW_TILES][2];
    float mixed[ROW_TILES][SLABS][4] = {};

    Mixture() = default;

    INLINE Mixture(const Softmax& softmax) {
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
            float mass = warp_sum<4>(softmax.masses[r]);
            UNROLL for (int n = 0; n < 2; n++)
                rows[r][n] = {softmax.of_own_row(softmax.tops[r], n), softmax.of_own_row(mass, n)};
            UNROLL for (int slab = 0; slab < SLABS; slab++)
                UNROLL for (int i = 0; i < 4; i++) mixed[r][slab][i] = softmax.mixed[r][slab][i];
        }
    }

    INLINE void add(const Mixture& other) {
        UNROLL for (int r = 0; r < ROW_TILES; r++)
            UNROLL for (int n = 0; n < 2; n++) {
                Blend blend = rows[r][n].add(other.rows[r][n]);
                UNROLL for (int slab = 0; slab < SLABS; slab++)
                    UNROLL for (int i = n; i < 4; i += 2)
                        mixed[r][slab][i] = blend(mixed[r][slab][i], other.mixed[r][slab][i]);
            }
    }
};

INLINE Mixture attend(const Attend& p, const Piece& piece, int first_row, const u16* queries) {
    int pages = position_of(piece, first_row + WARP_ROWS - 1) / PAGE_TOKENS + 1;
    auto chain = [&](int first, int end, int stride) {
        Softmax softmax(piece, first_row, queries);
        softmax.walk(p, p.pages + piece.table, first, end, stride, false);
        return Mixture(softmax);
    };
    if constexpr (CHAINS == 0) return chain(0, pages, 1);
    Mixture total;
    ROLLED for (int segment = 0; first_page(segment) < pages; segment++) {
        int first = first_page(segment), end = min(pages, first_page(segment + 1));
        Mixture part;
        ROLLED for (int page = first; page < min(end, first + CHAINS); page++)
            part.add(chain(page, end, CHAINS));
        total.add(part);
    }
    return total;
}

KERNEL(THREADS, RESIDENT_BLOCKS) attend_long(const Attend p) {
    __shared__ __align__(16) u16 queries[WARPS][WARP_ROWS][QUERY_PITCH];
    if (piece_index() >= *p.count) return;
    const Piece piece = p.pieces[piece_index()];
    int first_row = warp() * WARP_ROWS;
    Rotor rotor = Rotor::prepare(p);
    wait_for_earlier_kernels();
    if (first_row >= piece.rows) return;
    UNROLL_BY(4)
    for (int row = 0; row < WARP_ROWS; row++)
        rotor.load_query(piece, min(first_row + row, piece.rows - 1), queries[warp()][row]);
    __syncwarp();

    Mixture total = attend(p, piece, first_row, queries[warp()][0]);
    UNROLL for (int r = 0; r < ROW_TILES; r++)
        UNROLL for (int n = 0; n < 2; n++) {
            int row = first_row + r * TILE_ROWS + lane() % 4 * 2 + n;
            if (row >= piece.rows) continue;
            UNROLL for (int slab = 0; slab < SLABS; slab++)
                UNROLL for (int i = 0; i < 2; i++)
                    emit_row(p, piece, row, slab * 16 + i * 8 + lane() / 4, total.mixed[r][slab][2 * i + n],
                             total.rows[r][n]);
        }
    if constexpr (FINISHES) {
        __syncwarp();
        hand_in_row(p, piece, lane() < WARP_ROWS ? first_row + lane() : piece.rows);
    }
}
