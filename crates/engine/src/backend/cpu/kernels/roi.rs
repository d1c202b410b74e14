//! RoI feature extraction and its gradient.

use crate::backend::cpu::fusion::run_with_epilogue;
use crate::backend::cpu::isa::{Isa, vector_offsets};
use crate::backend::cpu::runtime::{Partition, parallel_chunks_mut, parallel_for, parallel_map, with_scratch};
use crate::error::{check_index, check_shape};
use crate::tensor::Element;
use crate::{Epilogue, Result, RoiBatch, Shape, Tensor};

/// The rows of a feature map whose gradient one job accumulates.
const JOB_ROWS: usize = 4;
/// The RoIs whose taps one job computes.
const JOB_ROIS: usize = 32;

/// Computes `destination = sum of weight * source` over `sources`, which have the length of `destination`. Four vectors
/// at a time hide the latency of the additions.
#[inline(always)]
fn weighted_sum<I: Isa>(isa: I, sources: &[(&[I::Elem], f32)], destination: &mut [I::Elem]) {
    let grouped_length = destination.len() - destination.len() % (4 * I::LANES);
    for (group, destination) in destination[..grouped_length].chunks_exact_mut(4 * I::LANES).enumerate() {
        let mut accumulators = [isa.splat(0.0); 4];
        for &(source, weight) in sources {
            let source = &source[group * 4 * I::LANES..][..4 * I::LANES];
            for (vector, sum) in accumulators.iter_mut().enumerate() {
                *sum = isa.mul_add(isa.splat(weight), isa.load(&source[vector * I::LANES..]), *sum);
            }
        }
        for (vector, sum) in accumulators.into_iter().enumerate() {
            isa.store(&mut destination[vector * I::LANES..], sum);
        }
    }
    for offset in (grouped_length..destination.len()).step_by(I::LANES) {
        let mut sum = isa.splat(0.0);
        for &(source, weight) in sources {
            sum = isa.mul_add(isa.splat(weight), isa.load(&source[offset..]), sum);
        }
        isa.store(&mut destination[offset..], sum);
    }
}

pub fn roi_extract<I: Isa>(isa: I, feature_maps: &[&Tensor], batch: &RoiBatch) -> Result<Tensor> {
    let shapes: Vec<Shape> = feature_maps.iter().map(|map| map.shape()).collect();
    let values = feature_maps.iter().map(|map| map.as_slice::<I::Elem>()).collect::<Result<Vec<_>>>()?;
    let mut output = Tensor::empty(batch.output_shape(&shapes)?, I::Elem::DTYPE)?;
    let channels = output.channels();
    let roi_length = batch.output_size.area() * channels;
    parallel_chunks_mut(output.as_slice_mut::<I::Elem>()?, roi_length, 1, |index, destination| {
        let roi = &batch.rois[index];
        let sources = &mut Vec::with_capacity(16);
        let [_, rows, columns, _] = shapes[roi.level];
        let map = values[roi.level];
        let [row_taps, column_taps] = batch.compute_taps(roi, shapes[roi.level]);
        isa.vectorize(
            #[inline(always)]
            || {
                for (destination, row_taps) in
                    destination.chunks_exact_mut(batch.output_size.width * channels).zip(&row_taps)
                {
                    for (destination, column_taps) in destination.chunks_exact_mut(channels).zip(&column_taps) {
                        sources.clear();
                        for &(row, row_weight) in row_taps.entries() {
                            for &(column, column_weight) in column_taps.entries() {
                                let pixel = (roi.image * rows + row) * columns + column;
                                sources.push((&map[pixel * channels..][..channels], row_weight * column_weight));
                            }
                        }
                        weighted_sum(isa, sources, destination);
                    }
                }
            },
        );
    });
    Ok(output)
}

/// Computes the gradient of feature map `level`. Each job gathers the contributions to its rows in RoI order, so the
/// sums are deterministic.
pub fn roi_extract_backward<I: Isa>(
    isa: I,
    grad: &Tensor,
    batch: &RoiBatch,
    map_shapes: &[Shape],
    level: usize,
    epilogue: Epilogue,
) -> Result<Tensor> {
    check_shape("roi_extract_backward", batch.output_shape(map_shapes)?, grad.shape())?;
    check_index("roi_extract_backward", level, map_shapes.len())?;
    let [images, rows, columns, channels] = map_shapes[level];
    let grads = grad.as_slice::<I::Elem>()?;
    let row_parts = Partition::new(rows, JOB_ROWS);
    let roi_parts = Partition::new(batch.rois.len(), JOB_ROIS);
    let level_rois = parallel_map(roi_parts.count(), |part| {
        let rois = roi_parts.get(part).map(|index| (index, &batch.rois[index])).filter(|(_, roi)| roi.level == level);
        Vec::from_iter(rois.map(|(index, roi)| (index, roi.image, batch.compute_taps(roi, map_shapes[level]))))
    });
    // For each row of the feature map: the output rows that read it, with their column taps and row weight.
    let mut contributions = vec![Vec::new(); images * rows];
    for (index, image, [row_taps, column_taps]) in level_rois.iter().flatten() {
        for (bin_row, taps) in row_taps.iter().enumerate() {
            for &(row, weight) in taps.entries() {
                contributions[image * rows + row].push((
                    index * batch.output_size.height + bin_row,
                    column_taps,
                    weight,
                ));
            }
        }
    }
    let stride = channels.next_multiple_of(I::LANES);
    run_with_epilogue(isa, map_shapes[level], epilogue, |writer| {
        parallel_for(images * row_parts.count(), |job| {
            with_scratch([columns * stride, 0], |accumulators, _| {
                isa.vectorize(
                    #[inline(always)]
                    || {
                        for map_row in
                            row_parts.get(job % row_parts.count()).map(|row| job / row_parts.count() * rows + row)
                        {
                            accumulators.fill(0.0);
                            for &(output_row, column_taps, row_weight) in &contributions[map_row] {
                                for (bin, taps) in column_taps.iter().enumerate() {
                                    let grads =
                                        &grads[(output_row * batch.output_size.width + bin) * channels..][..channels];
                                    for &(column, column_weight) in taps.entries() {
                                        let weight = isa.splat(row_weight * column_weight);
                                        let accumulators =
                                            accumulators[column * stride..][..stride].chunks_exact_mut(I::LANES);
                                        for (accumulators, offset) in accumulators.zip(vector_offsets::<I>(channels)) {
                                            let sum = isa.mul_add(
                                                weight,
                                                isa.load(&grads[offset..]),
                                                isa.load_f32(accumulators),
                                            );
                                            isa.store_f32(accumulators, sum);
                                        }
                                    }
                                }
                            }
                            for (column, accumulators) in accumulators.chunks_exact(stride).enumerate() {
                                // SAFETY: each job writes distinct rows.
                                unsafe { writer.write_row(map_row * columns + column, 0, &accumulators[..channels]) };
                            }
                        }
                    },
                );
            });
        });
        Ok(())
    })
}
