//! Transposition in vector registers.

use bytemuck::cast_slice_mut;

use crate::backend::cpu::isa::{Isa, Vector, vector_offsets};

/// Transposes `LANES` rows of `length` words in `source` into `LANES` columns of `destination`.
pub fn transpose<I: Isa>(
    isa: I,
    source: &[f32],
    source_stride: usize,
    length: usize,
    destination: &mut [f32],
    destination_stride: usize,
) {
    isa.vectorize(
        #[inline(always)]
        || {
            for word in vector_offsets::<I>(length) {
                let square = transpose_square(isa, &source[word..], source_stride);
                for (word, &values) in (word..length).zip(&square[..I::LANES]) {
                    isa.store_f32(&mut destination[word * destination_stride..][..I::LANES], values);
                }
            }
        },
    );
}

/// Transposes the square of `LANES` rows with row stride `stride`. The result is in the first `LANES` entries.
#[inline(always)]
fn transpose_square<I: Isa>(isa: I, rows: &[f32], stride: usize) -> [Vector<I>; 16] {
    let mut square = [isa.splat(0.0); 16];
    for (row, values) in square.iter_mut().enumerate().take(I::LANES) {
        *values = isa.load_f32(&rows[row * stride..][..I::LANES]);
    }
    // A perfect shuffle of rows `i` and `i + LANES / 2`, done log2(LANES) times, transposes the square.
    for _ in 0..I::LANES.ilog2() {
        let previous = square;
        for row in 0..I::LANES / 2 {
            let upper = previous[row];
            let lower = previous[row + I::LANES / 2];
            let upper: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&upper));
            let lower: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&lower));
            let interleaved: &mut [f32] = cast_slice_mut(&mut square[2 * row..2 * row + 2]);
            for lane in 0..I::LANES {
                (interleaved[2 * lane], interleaved[2 * lane + 1]) = (upper[lane], lower[lane]);
            }
        }
    }
    square
}
