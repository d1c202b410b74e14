//! The fused backward pass of a convolution with few weights. Such a layer is memory-bound, so each job runs both
//! gradients' GEMMs on a block of pixels while it is in cache.

use std::ops::Range;

use super::im2col::Im2col;
use super::im2col_gemm::pack_transposed_weights;
use super::weights::WeightMatrix;
use crate::Result;
use crate::backend::cpu::fusion::{EpilogueWriter, OperandReader, PartialChannelSums};
use crate::backend::cpu::gemm::{accumulator_length, accumulator_stride, gemm_into, panel_width, staging_stride};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::kernels::weight_grad::reduce_weight_grads;
use crate::backend::cpu::operands::{Accumulator, Lhs, Panels, Rhs, STRIP_ROWS};
use crate::backend::cpu::runtime::{Partition, Prefetcher, parallel_map, with_scratch};

/// Each job accumulates a whole weight gradient, which must fit in its cache.
const MAX_WEIGHT_COUNT: usize = 256 * 256;
const JOB_PIXELS: usize = 1024;
const BLOCK_PIXELS: usize = 128;

/// Requires a lazy batch-norm gradient, which is dense. A materialized `grad` may have zero pixels that im2col skips.
pub fn is_applicable<I: Isa>(grad: &OperandReader<I>, weights: &WeightMatrix) -> bool {
    let count = weights.tap_count * weights.input_channels * weights.output_channels;
    grad.as_slice().is_none()
        && (1..=MAX_WEIGHT_COUNT).contains(&count)
        && weights.output_channels.is_multiple_of(I::ELEMENTS_PER_WORD)
}

/// Writes the weight gradient to `destination`, and the input gradient to `writer`, which requires a pointwise
/// convolution.
pub fn backward<I: Isa>(
    isa: I,
    grad: OperandReader<I>,
    weights: &WeightMatrix,
    im2col: &Im2col<I>,
    writer: Option<&EpilogueWriter<I>>,
    destination: &mut [f32],
) -> Result<Vec<PartialChannelSums>> {
    let inputs = im2col.patch_length();
    let outputs = weights.output_channels;
    let runs = im2col.plan_runs(0..im2col.patch_length());
    let data_grad_operands = writer.zip(writer.map(|_| pack_transposed_weights(isa, weights, &[0])).transpose()?);
    let job = |pixels: Range<usize>| {
        let mut partial_sums = writer.map(EpilogueWriter::create_partial_sums).unwrap_or_default();
        let mut weight_grads = vec![0.0; accumulator_length::<I>(inputs, outputs)];
        let mut strips = Panels::new::<I>(1, BLOCK_PIXELS, inputs, STRIP_ROWS)?;
        let mut panels = Panels::new::<I>(1, BLOCK_PIXELS, outputs, panel_width::<I>())?;
        let quantizer = panels.quantized_gemm(isa);
        let lengths = [outputs, inputs].map(|columns| accumulator_length::<I>(BLOCK_PIXELS, staging_stride(columns)));
        with_scratch(lengths, |grad_staging, accumulators| {
            for block in Partition::deterministic(pixels.len(), BLOCK_PIXELS, 8).iter() {
                let block = pixels.start + block.start..pixels.start + block.end;
                strips.repack(isa, quantizer, block.len(), accumulators, |rows| {
                    im2col.copy_patches(block.clone(), &runs, rows)
                });
                let stride = panels.repack(isa, quantizer, block.len(), grad_staging, |rows| {
                    grad.read_rows(block.clone(), 0..outputs, rows, rows.len() / block.len());
                });
                let next = block.end..block.end + block.len();
                let regions = (writer.into_iter().flat_map(|writer| writer.prefetch_regions(block.clone(), 0..inputs)))
                    .chain(im2col.prefetch_regions(next.clone(), &runs))
                    .chain(grad.prefetch_regions(next, 0..outputs));
                let prefetcher = &mut Prefetcher::with_work_budget(
                    (1 + data_grad_operands.iter().len()) * block.len() * inputs * outputs,
                    regions,
                );

                let words = 0..block.len().div_ceil(I::ELEMENTS_PER_WORD);
                let rhs = Rhs { panels: &panels, batch_index: 0, k_range: words, columns: 0..outputs };
                let lhs = Lhs::from_transposed_strips(&strips, 0, 0..inputs, 0);
                gemm_into(isa, lhs, rhs, Accumulator { values: &mut weight_grads, accumulate: true, prefetcher });

                let Some((writer, transposed)) = &data_grad_operands else { continue };
                let rhs = Rhs { panels: transposed, batch_index: 0, k_range: 0..transposed.k, columns: 0..inputs };
                let lhs = Lhs::row_major(grad_staging, block.len(), stride / I::ELEMENTS_PER_WORD);
                gemm_into(isa, lhs, rhs, Accumulator { values: accumulators, accumulate: false, prefetcher });
                // SAFETY: each job writes distinct pixels.
                unsafe {
                    writer.write_rows(
                        block,
                        0..inputs,
                        accumulators,
                        accumulator_stride::<I>(inputs),
                        &mut partial_sums,
                    )
                };
            }
        });
        Ok((partial_sums, weight_grads))
    };
    let parts = Partition::deterministic(im2col.patch_count(), JOB_PIXELS, 8);
    let (job_sums, weight_grads): (_, Vec<_>) =
        parallel_map(parts.count(), |part| job(parts.get(part))).into_iter().collect::<Result<_>>()?;
    reduce_weight_grads(&weight_grads, accumulator_stride::<I>(outputs), weights.scale, destination, outputs);
    Ok(job_sums)
}
