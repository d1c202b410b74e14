//! The forward pass for an input that is in memory and an output that needs no channel sums, as under a frozen batch
//! norm. It reads the input in place, and keeps a block of output pixels in registers while it visits all taps.

use super::plan::DepthwisePlan;
use crate::backend::cpu::fusion::EpilogueWriter;
use crate::backend::cpu::isa::{Isa, for_each_vector_group};
use crate::backend::cpu::runtime::{Partition, prefetch_range};

/// The adjacent output pixels that share each load of a weight.
const BLOCK_PIXELS: usize = 2;
const JOB_ELEMENTS: usize = 1 << 15;

/// Convolves `source`, the values of `plan.source`, and writes the output to `writer`.
pub fn convolve<I: Isa>(plan: &DepthwisePlan<I>, source: &[I::Elem], writer: &EpilogueWriter<I>) {
    let [images, rows, columns, channels] = plan.output_shape;
    let row_length = plan.source.shape[2] * channels;
    let weight_row_length = plan.conv_weights.geometry.kernel[1] * plan.padded_channels;
    Partition::balanced(images * rows, JOB_ELEMENTS / (columns * channels), 1, 1).for_each_parallel(|output_rows| {
        let mut kernel_rows = Vec::new();
        for output_row in output_rows {
            kernel_rows.clear();
            kernel_rows.extend(plan.source_rows_for(output_row).map(|(kernel_row, source_row)| KernelRow {
                weights: &plan.weights[kernel_row * weight_row_length..][..weight_row_length],
                source: &source[source_row * row_length..][..row_length],
            }));
            // SAFETY: each job has distinct rows.
            unsafe { convolve_row(plan, &kernel_rows, output_row, writer) };
        }
    });
}

/// One row of the kernel, with the source row under it.
struct KernelRow<'a, T> {
    /// `[taps, padded_channels]`.
    weights: &'a [f32],
    /// `[pixels, channels]`.
    source: &'a [T],
}

/// # Safety
/// No other job may write `output_row`.
#[inline(never)]
unsafe fn convolve_row<I: Isa>(
    plan: &DepthwisePlan<I>,
    kernel_rows: &[KernelRow<I::Elem>],
    output_row: usize,
    writer: &EpilogueWriter<I>,
) {
    let DepthwisePlan { isa, output_shape: [_, _, columns, channels], padded_channels, .. } = *plan;
    let horizontal = &plan.components[1][0];
    let pixel_stride = horizontal.stride * channels;
    let tap_stride = plan.conv_weights.geometry.dilation[1] * channels;
    let first_tap_offset = horizontal.taps.first().map_or(0, |&(_, offset)| offset) * channels as isize;
    let tap_count = horizontal.taps.len();
    // The source rows that only the next output row reads follow the last of this one's, and are prefetched in order.
    let next_rows = kernel_rows.last().map_or(std::ptr::null(), |row| row.source.as_ptr_range().end);
    let source_pixels_per_output = plan.conv_weights.geometry.stride[0] * horizontal.stride;
    isa.vectorize(
        #[inline(always)]
        move || {
            for first_column in (0..columns).step_by(BLOCK_PIXELS) {
                for_each_vector_group!(I, channels, |offset, width, N| {
                    let origin = (first_column * pixel_stride + offset).wrapping_add_signed(first_tap_offset);
                    let next_offset = (first_column * channels + BLOCK_PIXELS * offset) * source_pixels_per_output;
                    prefetch_range(
                        next_rows.wrapping_add(next_offset),
                        BLOCK_PIXELS * width * source_pixels_per_output,
                    );
                    let mut accumulators = [[isa.splat(0.0); N]; BLOCK_PIXELS];
                    for row in kernel_rows {
                        for tap in 0..tap_count {
                            let weights =
                                isa.load_group_f32::<N>(&row.weights[tap * padded_channels + offset..], N * I::LANES);
                            for (pixel, sums) in accumulators.iter_mut().enumerate() {
                                // A tap in the padding is out of bounds, on the left by wrapping around.
                                let start = origin.wrapping_add(tap * tap_stride + pixel * pixel_stride);
                                if start <= row.source.len() - width {
                                    // SAFETY: `start + width` is in bounds, since a row has at least `width` values.
                                    let values = unsafe { row.source.get_unchecked(start..start + width) };
                                    *sums = isa.mul_add_group(weights, isa.load_group(values, width), *sums);
                                }
                            }
                        }
                    }
                    for (pixel, sums) in accumulators.into_iter().enumerate() {
                        if first_column + pixel < columns {
                            let output_pixel = output_row * columns + first_column + pixel;
                            // SAFETY: the caller owns the row.
                            unsafe { writer.write_group(output_pixel, offset, width, sums) };
                        }
                    }
                });
            }
        },
    );
}
