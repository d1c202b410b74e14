//! Convolution of any geometry, as a GEMM of im2col patches and packed weights.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::im2col::{Im2col, find_nonzero_rows};
use super::weights::{WeightMatrix, write_scaled_row};
use crate::backend::cpu::fusion::{EpilogueWriter, OperandReader, PartialChannelSums};
use crate::backend::cpu::gemm::{
    accumulator_length, accumulator_stride, for_each_row, gemm_into, gemm_tn, panel_width, row_granularity,
    select_quantized_gemm,
};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::operands::{Accumulator, KC, Lhs, MatrixShape, Panels, Rhs, STRIP_ROWS};
use crate::backend::cpu::runtime::{Partition, Prefetcher, parallel_map, with_scratch};
use crate::geometry::conv::unravel_index;
use crate::{ConvGeometry, Result, Size, Tensor};

// A job's patches and accumulators take about 400 KiB, and stay in L2 while the weights are streamed.
const JOB_ROWS: usize = 192;
const JOB_COLUMNS: usize = 256;
/// Quantized weights are cheap to stream, so a job takes more columns, and copies and quantizes its patches less often.
const QUANTIZED_JOB_COLUMNS: usize = 1024;
const QUANTIZED_JOB_ACCUMULATORS: usize = 36 << 10;
/// With so few rows, reading the weights limits the speed, so the threads divide the columns instead.
const MAX_UNDIVIDED_ROWS: usize = 64;

/// Packs `weights` as the right operand `[taps * input channels, output channels]`.
pub fn pack_weights<I: Isa>(isa: I, weights: &WeightMatrix) -> Result<Panels> {
    let rows = weights.tap_count * weights.input_channels;
    let columns = weights.output_channels;
    let quantizer = select_quantized_gemm(isa, rows, columns);
    Panels::from_blocks(isa, quantizer, rows, columns, panel_width::<I>(), |rows, columns, values| {
        let write_rows =
            for_each_row(|row, destination| write_scaled_row(isa, weights, row, columns.clone(), destination));
        write_rows(rows, values);
    })
}

/// Packs `taps` of `weights` as `[taps * output channels, input channels]`, for the input gradient.
pub fn pack_transposed_weights<I: Isa>(isa: I, weights: &WeightMatrix, taps: &[usize]) -> Result<Panels> {
    Panels::from_columns(
        isa,
        MatrixShape::new(taps.len() * weights.output_channels, weights.input_channels),
        |input, destination| {
            for (tap, destination) in taps.iter().zip(destination.chunks_exact_mut(weights.output_channels)) {
                write_scaled_row(
                    isa,
                    weights,
                    tap * weights.input_channels + input,
                    0..weights.output_channels,
                    destination,
                );
            }
        },
    )
}

pub fn forward<I: Isa>(
    isa: I,
    im2col: &Im2col<I>,
    panels: &Panels,
    writer: &EpilogueWriter<I>,
) -> Vec<PartialChannelSums> {
    convolve(isa, im2col, panels, None, writer)
}

/// The output pixels `origin + (y, x) * stride`.
#[derive(Clone, Copy)]
struct StridedOutputGrid {
    origin: [usize; 2],
    stride: [usize; 2],
}

/// Returns the rows and the columns of the jobs. With `collects_stats`, the rows do not depend on the thread count.
fn partition_output<I: Isa>(isa: I, row_count: usize, panels: &Panels, collects_stats: bool) -> (Partition, Partition) {
    if row_count <= MAX_UNDIVIDED_ROWS {
        let column_parts = Partition::balanced(panels.column_count, JOB_COLUMNS, panels.width, 1);
        return (Partition::new(row_count, MAX_UNDIVIDED_ROWS), column_parts);
    }
    let column_parts =
        Partition::new(panels.column_count, if panels.is_quantized { QUANTIZED_JOB_COLUMNS } else { JOB_COLUMNS });
    let max_rows = if panels.is_quantized {
        QUANTIZED_JOB_ACCUMULATORS / column_parts.get(0).len().max(JOB_COLUMNS)
    } else {
        JOB_ROWS
    };
    let row_parts = match collects_stats {
        true => Partition::deterministic(row_count, max_rows, row_granularity(isa)),
        false => Partition::balanced(row_count, max_rows, row_granularity(isa), column_parts.count()),
    };
    (row_parts, column_parts)
}

fn convolve<I: Isa>(
    isa: I,
    im2col: &Im2col<I>,
    panels: &Panels,
    output_grid: Option<StridedOutputGrid>,
    writer: &EpilogueWriter<I>,
) -> Vec<PartialChannelSums> {
    let writer = &if panels.k == 0 { writer.for_zero_accumulators() } else { *writer };
    let (row_parts, column_parts) = partition_output(isa, im2col.patch_count(), panels, writer.collects_stats);
    let input_matrix = im2col.as_matrix().filter(|_| im2col.patch_length().is_multiple_of(I::ELEMENTS_PER_WORD));
    let plan_runs = |k_range: &Range<usize>| {
        let end = im2col.patch_length().min(k_range.end * I::ELEMENTS_PER_WORD);
        im2col.plan_runs(k_range.start * I::ELEMENTS_PER_WORD..end)
    };
    let blocks = Vec::from_iter(Partition::new(panels.k, KC).iter().map(|k_range| (plan_runs(&k_range), k_range)));
    parallel_map(row_parts.count() * column_parts.count(), |job| {
        let rows = row_parts.get(job / column_parts.count());
        let columns = column_parts.get(job % column_parts.count());
        let mut partial_sums = writer.create_partial_sums();
        let stride = accumulator_stride::<I>(columns.len());
        with_scratch([rows.len() * KC, accumulator_length::<I>(rows.len(), columns.len())], |staging, accumulators| {
            if blocks.is_empty() {
                accumulators.fill(0.0);
            }
            for (block_index, (runs, k_range)) in blocks.iter().enumerate() {
                let lhs = match input_matrix {
                    Some(matrix) => {
                        let matrix: &[f32] = bytemuck::cast_slice(matrix);
                        Lhs::row_major(&matrix[rows.start * panels.k + k_range.start..], rows.len(), panels.k)
                    }
                    None => {
                        im2col.copy_patches(
                            rows.clone(),
                            runs,
                            cast_slice_mut(&mut staging[..rows.len() * k_range.len()]),
                        );
                        Lhs::row_major(staging, rows.len(), k_range.len())
                    }
                };
                // Prefetch the next K block, or after the last one the output and the first block of the likely next
                // job.
                let is_last = block_index + 1 == blocks.len();
                let output_regions =
                    (is_last && output_grid.is_none()).then(|| writer.prefetch_regions(rows.clone(), columns.clone()));
                let row_shift = if is_last && columns.end == panels.column_count { rows.len() } else { 0 };
                let input_regions = im2col.prefetch_regions(
                    rows.start + row_shift..rows.end + row_shift,
                    &blocks[(block_index + 1) % blocks.len()].0,
                );
                let work = rows.len() * columns.len() * k_range.len() * I::ELEMENTS_PER_WORD;
                let prefetcher =
                    &mut Prefetcher::with_work_budget(work, output_regions.into_iter().flatten().chain(input_regions));
                let rhs = Rhs { panels, batch_index: 0, k_range: k_range.clone(), columns: columns.clone() };
                gemm_into(isa, lhs, rhs, Accumulator { values: accumulators, accumulate: block_index > 0, prefetcher });
            }
            let Some(StridedOutputGrid { origin, stride: grid_stride }) = output_grid else {
                // SAFETY: each job has distinct patches and columns, and each patch has a distinct output pixel.
                return unsafe { writer.write_rows(rows, columns, accumulators, stride, &mut partial_sums) };
            };
            for (patch, accumulators) in rows.zip(accumulators.chunks_exact(stride)) {
                let [image, y, x] = unravel_index(patch, im2col.grid);
                let pixel = (image * writer.shape[1] + origin[0] + y * grid_stride[0]) * writer.shape[2]
                    + origin[1]
                    + x * grid_stride[1];
                // SAFETY: as above.
                unsafe {
                    writer.write_rows(pixel..pixel + 1, columns.clone(), accumulators, stride, &mut partial_sums)
                };
            }
        });
        partial_sums
    })
}

/// Computes the input gradient. Each pair of a vertical and a horizontal polyphase component is a stride-1 convolution
/// of `grad`.
pub fn backward_data<I: Isa>(
    isa: I,
    grad: &Tensor,
    weights: &WeightMatrix,
    geometry: ConvGeometry,
    writer: &EpilogueWriter<I>,
) -> Result<Vec<PartialChannelSums>> {
    let stride = geometry.stride;
    let components = [0, 1].map(|axis| geometry.backward_components(axis));
    let mut job_sums = Vec::new();
    for origin in (0..stride[0]).flat_map(|y| (0..stride[1]).map(move |x| [y, x])) {
        let [vertical, horizontal] = [0, 1].map(|axis| &components[axis][origin[axis]]);
        let taps =
            vertical.taps.iter().flat_map(|y| horizontal.taps.iter().map(move |x| y.0 * geometry.kernel[1] + x.0));
        let panels = pack_transposed_weights(isa, weights, &Vec::from_iter(taps))?;
        let [height, width] =
            [0, 1].map(|axis| writer.shape[1 + axis].saturating_sub(origin[axis]).div_ceil(stride[axis]));
        let im2col = Im2col::new(isa, grad, Size { width, height }, [vertical, horizontal])?;
        let output_grid = (stride != [1, 1]).then_some(StridedOutputGrid { origin, stride });
        job_sums.extend(convolve(isa, &im2col, &panels, output_grid, writer));
    }
    Ok(job_sums)
}

/// `(pixels, columns, values)`: fills the front of each row of `values` with that block of an im2col matrix.
type ReadPatches<'a, T> = &'a (dyn Fn(Range<usize>, Range<usize>, &mut [T]) + Sync);

/// Writes the weight gradient to `destination`, skipping the pixels where `grad` is zero.
pub fn backward_weight<I: Isa>(
    isa: I,
    grad: &Tensor,
    scale: Option<&[f32]>,
    read_patches: ReadPatches<I::Elem>,
    destination: &mut [f32],
) -> Result<()> {
    let outputs = grad.channels();
    let inputs = destination.len() / outputs.max(1);
    let is_nonzero = find_nonzero_rows::<I>(grad)?;
    let pixels = Vec::from_iter((0..is_nonzero.len()).filter(|&pixel| is_nonzero[pixel]));
    let grad = OperandReader::new(isa, grad)?;
    let pack = |k_range: Range<usize>| {
        let pixels = &pixels[k_range.clone()];
        let quantizer = select_quantized_gemm(isa, k_range.len(), outputs);
        let strips =
            Panels::from_blocks(isa, quantizer, pixels.len(), inputs, STRIP_ROWS, |k_range, columns, values| {
                for_each_contiguous_run(&pixels[k_range], values, |pixels, rows| {
                    read_patches(pixels, columns.clone(), rows)
                });
            })?;
        let panels = Panels::from_blocks(
            isa,
            quantizer,
            pixels.len(),
            outputs,
            panel_width::<I>(),
            |k_range, columns, values| {
                let stride = values.len() / k_range.len();
                for_each_contiguous_run(&pixels[k_range], values, |pixels, rows| {
                    grad.read_rows(pixels, columns.clone(), rows, stride)
                });
            },
        )?;
        Ok([strips, panels])
    };
    gemm_tn(isa, pixels.len(), MatrixShape::new(inputs, outputs), pack, scale, destination)
}

/// Calls `write` for each run of consecutive indices in `pixels`, with the corresponding rows of `values`.
fn for_each_contiguous_run<T>(pixels: &[usize], mut values: &mut [T], write: impl Fn(Range<usize>, &mut [T])) {
    let row_length = values.len() / pixels.len();
    for run in pixels.chunk_by(|pixel, next| pixel + 1 == *next) {
        let rows;
        (rows, values) = values.split_at_mut(run.len() * row_length);
        write(run[0]..run[0] + run.len(), rows);
    }
}
