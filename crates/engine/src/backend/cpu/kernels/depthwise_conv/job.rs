//! One job of a depthwise convolution: a range of output rows, indexed over all images. The source rows in use are kept
//! in a zero-padded ring buffer, so that the inner loops have no boundary cases.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::microkernel::{MAX_WINDOW, RowSegment, SegmentOutput, TapRow, group_width};
use super::plan::DepthwisePlan;
use crate::backend::cpu::fusion::{EpilogueWriter, OperandReader, PartialChannelSums};
use crate::backend::cpu::isa::{Isa, Vector};
use crate::backend::cpu::runtime::{Partition, Prefetcher, parallel_map, with_scratch};

/// Each job reloads the source rows that it shares with the previous one, so jobs are large.
const JOB_ELEMENTS: usize = 1 << 17;
/// The maximum pixels in a segment, so that the next vector of channels finds them in L1.
const MAX_SEGMENT_PIXELS: usize = 40;

/// The layout of a job's ring buffer. Lengths are in elements.
#[derive(Clone, Copy)]
struct RingLayout {
    /// The number of source rows in the ring buffer.
    slot_count: usize,
    row_length: usize,
    /// The zeros before a row's first pixel.
    left_padding: usize,
    /// The distance between the channel groups of a row.
    group_stride: usize,
}

impl RingLayout {
    fn new<I: Isa>(plan: &DepthwisePlan<I>) -> Self {
        let geometry = plan.conv_weights.geometry;
        let horizontal = &plan.components[1];
        let slot_count = (geometry.dilation[0] * (geometry.kernel[0] - 1) + 1).min(plan.source.shape[1]).max(1);
        let offsets = || horizontal.iter().flat_map(|component| &component.taps).map(|&(_, offset)| offset);
        let [before, after] = [offsets().fold(0, isize::min), offsets().fold(0, isize::max)].map(isize::unsigned_abs);
        // A `TapRow` may extend past the last real tap.
        let extent = plan.output_shape[2].div_ceil(horizontal.len()) * horizontal[0].stride + after + MAX_WINDOW;
        let width = group_width::<I>();
        let pixels = before + plan.source.shape[2].max(extent);
        let row_length = plan.padded_channels.div_ceil(width) * pixels * width;
        Self { slot_count, row_length, left_padding: before * width, group_stride: pixels * width }
    }
}

struct Job<'a, I: Isa> {
    plan: &'a DepthwisePlan<'a, I>,
    writer: Option<&'a EpilogueWriter<'a, I>>,
    input: Option<&'a OperandReader<'a, I>>,
    layout: RingLayout,
    ring: &'a mut [I::Elem],
    /// The index of the source row in each slot of the ring buffer.
    slot_rows: Vec<Option<usize>>,
    partial_outputs: &'a mut [Vector<I>],
    partial_sums: PartialChannelSums,
    weight_grads: Vec<f32>,
}

/// Writes the output to `writer`, and correlates the source with `input`. Returns each job's channel sums and
/// weight gradient.
pub fn run_jobs<I: Isa>(
    plan: &DepthwisePlan<I>,
    writer: Option<&EpilogueWriter<I>>,
    input: Option<&OperandReader<I>>,
) -> (Vec<PartialChannelSums>, Vec<Vec<f32>>) {
    let [images, rows, columns, channels] = plan.output_shape;
    let source = plan.source.shape;
    let image_elements = (rows * columns).max(source[1] * source[2]) * channels;
    let max_rows = JOB_ELEMENTS * rows / image_elements.max(1);
    let parts = match input.is_some() || writer.is_some_and(|writer| writer.collects_stats) {
        true => Partition::deterministic(images * rows, max_rows, 1),
        false => Partition::balanced(images * rows, max_rows, 1, 1),
    };
    parallel_map(parts.count(), |part| run_job(plan, parts.get(part), writer, input)).into_iter().unzip()
}

/// Writes `output_rows` to `writer`. Returns their channel sums, and the weight gradient if `input` is given.
fn run_job<I: Isa>(
    plan: &DepthwisePlan<I>,
    output_rows: Range<usize>,
    writer: Option<&EpilogueWriter<I>>,
    input: Option<&OperandReader<I>>,
) -> (PartialChannelSums, Vec<f32>) {
    let layout @ RingLayout { slot_count, row_length, .. } = RingLayout::new(plan);
    with_scratch(
        [(slot_count * row_length).div_ceil(I::ELEMENTS_PER_WORD), MAX_SEGMENT_PIXELS * plan.padded_channels],
        |ring, partial_outputs| {
            ring.fill(0.0);
            let ring = cast_slice_mut(ring);
            let partial_outputs = cast_slice_mut(partial_outputs);
            let partial_sums = writer.map(EpilogueWriter::create_partial_sums).unwrap_or_default();
            let weight_grads = vec![0.0; input.map_or(0, |_| plan.weights.len())];
            let mut job = Job {
                plan,
                writer,
                input,
                layout,
                ring,
                slot_rows: vec![None; slot_count],
                partial_outputs,
                partial_sums,
                weight_grads,
            };
            output_rows.for_each(|row_index| job.process_row(row_index));
            (job.partial_sums, job.weight_grads)
        },
    )
}

fn row_pixels(row_index: usize, columns: usize) -> Range<usize> {
    row_index * columns..(row_index + 1) * columns
}

impl<I: Isa> Job<'_, I> {
    fn process_row(&mut self, row_index: usize) {
        let plan = self.plan;
        let components = &self.plan.components[1];
        let starts = Vec::from_iter(
            plan.source_rows_for(row_index).map(|(row, source_row)| (row, self.load_source_row(source_row))),
        );
        let mut prefetcher = self.create_prefetcher(row_index);
        let mut rows = Vec::new();
        for (first, component) in components.iter().enumerate().take(plan.output_shape[2]) {
            rows.clear();
            for adjacent_taps in
                component.taps.chunk_by(|tap, next| tap.1 + 1 == next.1).flat_map(|run| run.chunks(MAX_WINDOW))
            {
                rows.extend(starts.iter().map(|&(row, start)| self.create_tap_row(row, start, adjacent_taps)));
            }
            let count = (plan.output_shape[2] - first).div_ceil(components.len());
            for positions in Partition::new(count, count.div_ceil(count.div_ceil(MAX_SEGMENT_PIXELS))).iter() {
                self.process_segment(row_index * plan.output_shape[2] + first, positions, &rows, &mut prefetcher);
            }
        }
    }

    /// Describes `taps`, adjacent `(tap, offset)` pairs in kernel row `row`, over the source row at `start` in the ring
    /// buffer.
    fn create_tap_row(&self, row: usize, start: usize, taps: &[(usize, isize)]) -> TapRow {
        let DepthwisePlan { conv_weights, weights, padded_channels, .. } = self.plan;
        let mut starts = [weights.len() - padded_channels; MAX_WINDOW];
        for (start, (tap, _)) in starts.iter_mut().zip(taps) {
            *start = (row * conv_weights.geometry.kernel[1] + tap) * padded_channels;
        }
        let offset = taps.first().map_or(0, |&(_, offset)| offset) * group_width::<I>() as isize;
        TapRow { source_offset: start.strict_add_signed(offset), weight_offsets: starts, tap_count: taps.len() }
    }

    /// Loads source row `row_index` into the ring buffer if it is absent, and returns the offset of its first pixel.
    fn load_source_row(&mut self, row_index: usize) -> usize {
        let source = &self.plan.source;
        let RingLayout { slot_count, row_length, left_padding, group_stride } = self.layout;
        let [_, _, columns, channels] = source.shape;
        let start = row_index % slot_count * row_length + left_padding;
        if self.slot_rows[row_index % slot_count].replace(row_index) != Some(row_index) {
            for (group, channels) in Partition::new(channels, group_width::<I>()).iter().enumerate() {
                let destination = &mut self.ring[start + group * group_stride..];
                source.read_rows(row_pixels(row_index, columns), channels, destination, group_width::<I>());
            }
        }
        start
    }

    /// Creates a prefetcher for the memory that the row after `row_index` reads and writes.
    fn create_prefetcher(&self, row_index: usize) -> Prefetcher {
        let source = &self.plan.source;
        let [_, _, columns, channels] = self.plan.output_shape;
        let output_regions = self
            .writer
            .iter()
            .flat_map(|writer| writer.prefetch_regions(row_pixels(row_index + 1, columns), 0..channels));
        let missing = self
            .plan
            .source_rows_for(row_index + 1)
            .filter(|&(_, row_index)| !self.slot_rows.contains(&Some(row_index)));
        let sources = missing
            .flat_map(|(_, row_index)| source.prefetch_regions(row_pixels(row_index, source.shape[2]), 0..channels));
        let inputs = self.input.filter(|input| !self.writer.is_some_and(|writer| writer.is_masked_by(input)));
        let inputs =
            inputs.iter().flat_map(|input| input.prefetch_regions(row_pixels(row_index + 1, columns), 0..channels));
        let loop_count = self.writer.iter().len() + self.input.iter().len();
        Prefetcher::with_work_budget(
            loop_count * columns * self.plan.padded_channels / I::LANES,
            output_regions.chain(sources).chain(inputs),
        )
    }

    /// Computes `positions` of the polyphase component that starts at pixel `first`.
    fn process_segment(&mut self, first: usize, positions: Range<usize>, rows: &[TapRow], prefetcher: &mut Prefetcher) {
        let plan = self.plan;
        let components = &self.plan.components[1];
        let source_stride = components[0].stride * group_width::<I>();
        let pass_count = rows.len().div_ceil(MAX_WINDOW).max(1);
        let zero_taps = self.create_tap_row(0, rows.first().map_or(0, |row| row.source_offset), &[]);
        for pass in 0..pass_count {
            let segment = RowSegment {
                isa: plan.isa,
                first_pixel: first + positions.start * components.len(),
                pixel_stride: components.len(),
                pixel_count: positions.len(),
                channels: plan.output_shape[3],
                tap_rows: std::array::from_fn(|row| rows.get(pass * MAX_WINDOW + row).copied().unwrap_or(zero_taps)),
                source: &self.ring[positions.start * source_stride..],
                source_stride,
                group_stride: self.layout.group_stride,
            };
            if self.writer.is_some() {
                let writer = self.writer.filter(|_| pass + 1 == pass_count);
                let output = SegmentOutput {
                    writer,
                    partial_sums: &mut self.partial_sums,
                    partial_outputs: self.partial_outputs,
                    accumulate: pass > 0,
                };
                // SAFETY: each job writes distinct rows.
                unsafe { segment.convolve(&plan.weights, output, prefetcher) };
            }
            if let Some(input) = self.input {
                segment.accumulate_weight_grads(input, &mut self.weight_grads, prefetcher);
            }
        }
    }
}
