// The keys and values of long spans. A piece stores the tokens whose first row it has.
#include "attention.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) store(const Attend p) {
    let_next_kernel_start();
    if (piece_index() >= *p.count) return;
    const Piece piece = p.pieces[piece_index()];
    int first = ceil_div(piece.first_row, SHARING), end = ceil_div(piece.first_row + piece.rows, SHARING);
    Rotor rotor = Rotor::prepare(p);
    wait_for_earlier_kernels();
    for (int token = first + warp(); token < end; token += WARPS) rotor.store(piece, token, blockIdx.z);
}
