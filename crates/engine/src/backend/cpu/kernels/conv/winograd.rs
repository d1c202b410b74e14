//! 3x3 Winograd convolution: a tile of `TILE` x `TILE` outputs is computed from `PATCH` x `PATCH` inputs.
//!
//! Each of the `PATCH` x `PATCH` *components* of the transformed domain is one GEMM over the channels.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::im2col::find_nonzero_rows;
use super::weights::WeightMatrix;
use super::winograd_transforms::{F2x3, F4x3, WinogradTransform, transform_2d};
use crate::backend::cpu::fusion::{EpilogueWriter, OperandReader};
use crate::backend::cpu::gemm::{
    accumulator_length, accumulator_stride, for_each_row, gemm, gemm_tn, panel_width, row_granularity,
};
use crate::backend::cpu::isa::{Isa, Vector, vector_offsets};
use crate::backend::cpu::operands::{Lhs, MR, MatrixShape, Panels, Rhs, STRIP_ROWS};
use crate::backend::cpu::runtime::{Allocation, DisjointSlice, Partition, with_scratch};
use crate::geometry::conv::unravel_index;
use crate::{ConvGeometry, Result, Shape, Tensor};

/// The L2 budget for a job's transformed inputs.
const JOB_BYTES: usize = 384 << 10;
const JOB_COLUMNS: usize = 64;
/// The shape of a job that uses the int16 GEMM with a large K. Quantizing each operand less often outweighs the cache
/// misses.
const QUANTIZED_JOB_TILES: usize = 96;
const QUANTIZED_JOB_COLUMNS: usize = 128;
/// Transforming one component of the filter costs about as much as multiplying it by this many tiles in f32.
const FILTER_TRANSFORM_COST: usize = 32;

/// Whether the transforms cost less than they save. The channels must also fill whole vectors on every instruction set.
pub fn is_applicable(geometry: ConvGeometry, input: Shape, outputs: usize) -> bool {
    let is_supported = |channels: usize| channels >= 32 && channels.is_multiple_of(16);
    geometry == ConvGeometry::square(3, 1)
        && is_supported(input[3])
        && is_supported(outputs)
        && Winograd2x2::tile_count(input) >= 48
}

struct WinogradConv<S, const TILE: usize, const PATCH: usize>(PhantomData<S>);
type Winograd2x2 = WinogradConv<F2x3, 2, 4>;
type Winograd4x4 = WinogradConv<F4x3, 4, 6>;

/// Whether F(4x4, 3x3) is less work than F(2x2, 3x3), given the tile count of each. bf16 lacks the precision for it.
fn is_f4x3_cheaper<I: Isa>(isa: I, f2x3_tiles: usize, f4x3_tiles: impl FnOnce() -> usize) -> bool {
    let filter_cost = isa.quantized_gemm().map_or(FILTER_TRANSFORM_COST, |_| 2 * FILTER_TRANSFORM_COST);
    I::ELEMENTS_PER_WORD == 1
        && Winograd4x4::COMPONENT_COUNT * (f4x3_tiles() + filter_cost)
            < Winograd2x2::COMPONENT_COUNT * (f2x3_tiles + filter_cost)
}

/// Whether F(4x4, 3x3) is faster for a forward pass over an input of shape `input`.
pub fn prefers_f4x3<I: Isa>(isa: I, input: Shape) -> bool {
    is_f4x3_cheaper(isa, Winograd2x2::tile_count(input), || Winograd4x4::tile_count(input))
}

pub fn pack_weights<I: Isa>(isa: I, weights: &WeightMatrix, use_f4x3: bool) -> Result<Panels> {
    if use_f4x3 { Winograd4x4::pack_weights(isa, weights) } else { Winograd2x2::pack_weights(isa, weights) }
}

pub fn forward<I: Isa>(isa: I, input: &Tensor, panels: &Panels, writer: &EpilogueWriter<I>) -> Result<()> {
    let input = PaddedImage::new(isa, input)?;
    let all_tiles = |count| Vec::from_iter(0..count);
    match I::ELEMENTS_PER_WORD == 1 && panels.batch_count == Winograd4x4::COMPONENT_COUNT {
        true => Winograd4x4::convolve(isa, &input, &all_tiles(Winograd4x4::tile_count(input.shape)), panels, writer),
        false => Winograd2x2::convolve(isa, &input, &all_tiles(Winograd2x2::tile_count(input.shape)), panels, writer),
    }
    Ok(())
}

pub fn backward_data<I: Isa>(isa: I, grad: &Tensor, weights: &WeightMatrix, writer: &EpilogueWriter<I>) -> Result<()> {
    let is_nonzero = find_nonzero_rows::<I>(grad)?;
    let grad = PaddedImage::new(isa, grad)?;
    let f2x3_tiles = Winograd2x2::partition_tiles::<4>(&is_nonzero, grad.shape);
    let f4x3_tiles = || Winograd4x4::partition_tiles::<6>(&is_nonzero, grad.shape);
    match is_f4x3_cheaper(isa, f2x3_tiles.nonzero.len(), || f4x3_tiles().nonzero.len()) {
        true => Winograd4x4::backward_data(isa, &grad, f4x3_tiles(), weights, writer),
        false => Winograd2x2::backward_data(isa, &grad, f2x3_tiles, weights, writer),
    }
}

pub fn backward_weight<I: Isa>(
    isa: I,
    grad: &Tensor,
    weights: &WeightMatrix,
    input: &Tensor,
    destination: &mut [f32],
) -> Result<()> {
    let input = PaddedImage::new(isa, input)?;
    let is_nonzero = find_nonzero_rows::<I>(grad)?;
    let grad = PaddedImage::new(isa, grad)?;
    let f2x3_tiles = Winograd2x2::partition_tiles::<2>(&is_nonzero, grad.shape).nonzero;
    let f4x3_tiles = || Winograd4x4::partition_tiles::<4>(&is_nonzero, grad.shape).nonzero;
    match is_f4x3_cheaper(isa, f2x3_tiles.len(), || f4x3_tiles().len()) {
        true => Winograd4x4::backward_weight(isa, &grad, &input, &f4x3_tiles(), weights, destination),
        false => Winograd2x2::backward_weight(isa, &grad, &input, &f2x3_tiles, weights, destination),
    }
}

/// Tile indices, divided by whether the tile's window of the gradient has a nonzero pixel.
struct TilePartition {
    nonzero: Vec<usize>,
    zero: Vec<usize>,
}

/// Stores one vector in each component.
#[inline(always)]
fn store_components<I: Isa, const PATCH: usize>(
    isa: I,
    destination: &mut [I::Elem],
    component_stride: usize,
    values: [[Vector<I>; PATCH]; PATCH],
) {
    assert!((PATCH * PATCH - 1) * component_stride + I::LANES <= destination.len());
    for (component, &values) in values.as_flattened().iter().enumerate() {
        let start = component * component_stride;
        // SAFETY: the assertion covers the last component, and so all of them.
        isa.store(unsafe { destination.get_unchecked_mut(start..start + I::LANES) }, values);
    }
}

/// Loads one vector from each component.
#[inline(always)]
fn load_components<I: Isa, const PATCH: usize>(
    isa: I,
    source: &[f32],
    component_stride: usize,
) -> [[Vector<I>; PATCH]; PATCH] {
    assert!((PATCH * PATCH - 1) * component_stride + I::LANES <= source.len());
    let mut components = [[isa.splat(0.0); PATCH]; PATCH];
    for (component, values) in components.as_flattened_mut().iter_mut().enumerate() {
        // SAFETY: the assertion covers the last component, and so all of them.
        *values = isa.load_f32(unsafe {
            source.get_unchecked(component * component_stride..component * component_stride + I::LANES)
        });
    }
    components
}

/// An `[N, H, W, C]` tensor, with a pixel of zeros that stands for its padding.
struct PaddedImage<'a, I: Isa> {
    /// A lazy batch norm with a ReLU, or else materialized values.
    reader: OperandReader<'a, I>,
    shape: Shape,
    zero_pixel: Vec<I::Elem>,
}

impl<'a, I: Isa> PaddedImage<'a, I> {
    fn new(isa: I, tensor: &'a Tensor) -> Result<Self> {
        let batch_norm = OperandReader::new(isa, tensor)?.as_batch_norm_relu();
        let reader = batch_norm.map_or_else(|| OperandReader::materialized(isa, tensor), Ok)?;
        Ok(Self { reader, shape: tensor.shape(), zero_pixel: vec![I::Elem::zeroed(); tensor.channels()] })
    }

    /// Transforms the pixels of `patch`, and writes one row of channels for each component, `component_stride` apart.
    fn transform<const INPUT_SIZE: usize, const PATCH: usize>(
        &self,
        isa: I,
        patch: [[Option<usize>; INPUT_SIZE]; INPUT_SIZE],
        destination: &mut [I::Elem],
        component_stride: usize,
        transform_1d: impl Fn([Vector<I>; INPUT_SIZE]) -> [Vector<I>; PATCH] + Copy,
    ) {
        let channels = self.shape[3];
        let Some(stored_values) = self.reader.as_slice() else {
            return self.transform_batch_norm(isa, patch, destination, component_stride, transform_1d);
        };
        isa.vectorize(
            #[inline(always)]
            || {
                let mut pixels = [[&self.zero_pixel[..channels]; INPUT_SIZE]; INPUT_SIZE];
                for (slot, pixel) in pixels.as_flattened_mut().iter_mut().zip(patch.as_flattened()) {
                    if let Some(pixel) = pixel {
                        *slot = &stored_values[pixel * channels..][..channels];
                    }
                }
                for offset in vector_offsets::<I>(channels - channels % I::LANES) {
                    let mut values = [[isa.splat(0.0); INPUT_SIZE]; INPUT_SIZE];
                    for (values, pixel) in values.as_flattened_mut().iter_mut().zip(pixels.as_flattened()) {
                        // SAFETY: every pixel has `channels` values, and the loop covers whole vectors only.
                        *values = isa.load(unsafe { pixel.get_unchecked(offset..offset + I::LANES) });
                    }
                    store_components(
                        isa,
                        &mut destination[offset..],
                        component_stride,
                        transform_2d(isa, values, transform_1d),
                    );
                }
            },
        );
    }

    /// [`transform`](Self::transform) for a lazy batch norm, which it applies in registers.
    fn transform_batch_norm<const INPUT_SIZE: usize, const PATCH: usize>(
        &self,
        isa: I,
        patch: [[Option<usize>; INPUT_SIZE]; INPUT_SIZE],
        destination: &mut [I::Elem],
        component_stride: usize,
        transform_1d: impl Fn([Vector<I>; INPUT_SIZE]) -> [Vector<I>; PATCH] + Copy,
    ) {
        let channels = self.shape[3];
        isa.vectorize(
            #[inline(always)]
            || {
                let Some(reader) = self.reader.as_batch_norm_relu() else { return };
                let mut values = [[isa.splat(0.0); INPUT_SIZE]; INPUT_SIZE];
                for offset in vector_offsets::<I>(channels - channels % I::LANES) {
                    let coefficients = reader.load_coefficients::<1>(offset, I::LANES);
                    for (values, pixel) in values.as_flattened_mut().iter_mut().zip(patch.as_flattened()) {
                        if let Some(pixel) = pixel {
                            [*values] = reader.load_group(pixel * channels + offset, I::LANES, &coefficients);
                        }
                    }
                    let components = transform_2d(isa, values, transform_1d);
                    store_components(isa, &mut destination[offset..], component_stride, components);
                }
            },
        );
    }
}

impl<S: WinogradTransform<TILE, PATCH>, const TILE: usize, const PATCH: usize> WinogradConv<S, TILE, PATCH> {
    const COMPONENT_COUNT: usize = PATCH * PATCH;

    fn tile_grid([images, rows, columns, _]: Shape) -> Shape {
        [images, rows.div_ceil(TILE), columns.div_ceil(TILE), 1]
    }

    fn tile_count(shape: Shape) -> usize {
        Self::tile_grid(shape).iter().product()
    }

    /// The pixel indices of the `WIDTH` x `WIDTH` window centered on `tile`: its outputs or its inputs. `None` is
    /// padding.
    #[inline(always)]
    fn window_pixels<const WIDTH: usize>(tile: usize, shape: Shape) -> [[Option<usize>; WIDTH]; WIDTH] {
        let [image, y, x] = unravel_index(tile, Self::tile_grid(shape));
        let [_, rows, columns, _] = shape;
        let mut pixels = [[None; WIDTH]; WIDTH];
        let margin = (WIDTH - TILE) / 2;
        for (tile_row, pixel_row) in pixels.iter_mut().enumerate() {
            for (tile_column, pixel) in pixel_row.iter_mut().enumerate() {
                let row = (TILE * y + tile_row).wrapping_sub(margin);
                let column = (TILE * x + tile_column).wrapping_sub(margin);
                if row < rows && column < columns {
                    *pixel = Some((image * rows + row) * columns + column);
                }
            }
        }
        pixels
    }

    fn partition_tiles<const WIDTH: usize>(is_nonzero: &[bool], shape: Shape) -> TilePartition {
        let (nonzero, zero) = (0..Self::tile_count(shape)).partition(|&tile| {
            Self::window_pixels::<WIDTH>(tile, shape).as_flattened().iter().flatten().any(|&pixel| is_nonzero[pixel])
        });
        TilePartition { nonzero, zero }
    }

    fn transform_input<I: Isa>(
        isa: I,
        input: &PaddedImage<I>,
        tile: usize,
        destination: &mut [I::Elem],
        component_stride: usize,
    ) {
        input.transform(
            isa,
            Self::window_pixels::<PATCH>(tile, input.shape),
            destination,
            component_stride,
            #[inline(always)]
            |line| S::transform_input(isa, line),
        );
    }

    /// Writes `[components, output channels]` for channel `input`. `flipped` rotates the filter by 180 degrees, for the
    /// input gradient.
    fn transform_filter<I: Isa>(
        isa: I,
        weights: &WeightMatrix,
        input: usize,
        flipped: bool,
        destination: &mut [I::Elem],
    ) {
        let rows: [&[f32]; 9] = std::array::from_fn(|tap| {
            weights.row(if flipped { 8 - tap } else { tap } * weights.input_channels + input)
        });
        isa.vectorize(
            #[inline(always)]
            || {
                for offset in vector_offsets::<I>(weights.output_channels) {
                    let mut filter = [[isa.splat(0.0); 3]; 3];
                    for (values, row) in filter.as_flattened_mut().iter_mut().zip(rows) {
                        *values = isa.apply_scale(isa.load_f32(&row[offset..][..I::LANES]), weights.scale, offset);
                    }
                    let components = transform_2d(
                        isa,
                        filter,
                        #[inline(always)]
                        |line| S::transform_filter(isa, line),
                    );
                    store_components(isa, &mut destination[offset..], weights.output_channels, components);
                }
            },
        );
    }

    fn pack_weights<I: Isa>(isa: I, weights: &WeightMatrix) -> Result<Panels> {
        let shape = MatrixShape {
            batch_count: Self::COMPONENT_COUNT,
            rows: weights.input_channels,
            columns: weights.output_channels,
        };
        Panels::from_rows(
            isa,
            shape,
            panel_width::<I>(),
            for_each_row(|input, destination| Self::transform_filter(isa, weights, input, false, destination)),
        )
    }

    /// Computes the outputs of `tiles`, which must be distinct.
    fn convolve<I: Isa>(isa: I, input: &PaddedImage<I>, tiles: &[usize], panels: &Panels, writer: &EpilogueWriter<I>) {
        let k = panels.k;
        let [max_tiles, job_columns] = match isa.quantized_gemm() {
            Some(_) if k >= 128 => [QUANTIZED_JOB_TILES, QUANTIZED_JOB_COLUMNS],
            _ => [(JOB_BYTES / (4 * Self::COMPONENT_COUNT * k)).clamp(6 * MR, 8 * MR), JOB_COLUMNS],
        };
        Partition::balanced(tiles.len(), max_tiles, row_granularity(isa), 1).for_each_parallel(|part| {
            let tiles = &tiles[part];
            // One cache line of padding between components avoids cache set conflicts.
            let input_stride = tiles.len() * k + 16;
            let accumulator_step = accumulator_length::<I>(tiles.len(), job_columns) + 16;
            with_scratch(
                [Self::COMPONENT_COUNT * input_stride, Self::COMPONENT_COUNT * accumulator_step],
                |inputs, accumulators| {
                    for (slot, &tile) in tiles.iter().enumerate() {
                        let destination = cast_slice_mut(&mut inputs[slot * k..]);
                        Self::transform_input(isa, input, tile, destination, input_stride * I::ELEMENTS_PER_WORD);
                    }
                    for columns in Partition::new(panels.column_count, job_columns).iter() {
                        for component in 0..Self::COMPONENT_COUNT {
                            let lhs = Lhs::row_major(&inputs[component * input_stride..], tiles.len(), k);
                            let rhs = Rhs { panels, batch_index: component, k_range: 0..k, columns: columns.clone() };
                            gemm(isa, lhs, rhs, &mut accumulators[component * accumulator_step..]);
                        }
                        Self::transform_outputs(
                            isa,
                            tiles,
                            accumulators,
                            accumulator_step,
                            columns.start,
                            columns.len(),
                            writer,
                        );
                    }
                },
            );
        });
    }

    /// Applies the output transform to `accumulators`, and writes `width` channels from `first_channel` of `tiles`,
    /// which the job owns.
    fn transform_outputs<I: Isa>(
        isa: I,
        tiles: &[usize],
        accumulators: &[f32],
        component_stride: usize,
        first_channel: usize,
        width: usize,
        writer: &EpilogueWriter<I>,
    ) {
        isa.vectorize(
            #[inline(always)]
            || {
                let mut outputs = [[[0.0; QUANTIZED_JOB_COLUMNS]; TILE]; TILE];
                for (slot, &tile) in tiles.iter().enumerate() {
                    let accumulators = &accumulators[slot * accumulator_stride::<I>(width)..];
                    for offset in vector_offsets::<I>(width) {
                        let patch = transform_2d(
                            isa,
                            load_components(isa, &accumulators[offset..], component_stride),
                            #[inline(always)]
                            |line| S::transform_output(isa, line),
                        );
                        for (pixel, &values) in outputs.as_flattened_mut().iter_mut().zip(patch.as_flattened()) {
                            isa.store_f32(&mut pixel[offset..offset + I::LANES], values);
                        }
                    }
                    let pixels = Self::window_pixels::<TILE>(tile, writer.shape);
                    for (pixel, accumulators) in pixels.as_flattened().iter().zip(outputs.as_flattened()) {
                        if let Some(pixel) = *pixel {
                            // SAFETY: each job has distinct tiles, and tiles do not overlap.
                            unsafe { writer.write_row(pixel, first_channel, &accumulators[..width]) };
                        }
                    }
                }
            },
        );
    }

    fn backward_data<I: Isa>(
        isa: I,
        grad: &PaddedImage<I>,
        TilePartition { nonzero: nonzero_tiles, zero: zero_tiles }: TilePartition,
        weights: &WeightMatrix,
        writer: &EpilogueWriter<I>,
    ) -> Result<()> {
        let panels = Panels::from_columns(
            isa,
            MatrixShape {
                batch_count: Self::COMPONENT_COUNT,
                rows: weights.output_channels,
                columns: weights.input_channels,
            },
            |input, destination| {
                Self::transform_filter(isa, weights, input, true, destination);
            },
        )?;
        Self::convolve(isa, grad, &nonzero_tiles, &panels, writer);
        let zeros = vec![0.0; weights.input_channels];
        Partition::new(zero_tiles.len(), 256).for_each_parallel(|part| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for &tile in &zero_tiles[part] {
                        for &pixel in Self::window_pixels::<TILE>(tile, writer.shape).as_flattened().iter().flatten() {
                            // SAFETY: each job has distinct tiles, and tiles do not overlap.
                            unsafe { writer.write_row(pixel, 0, &zeros) };
                        }
                    }
                },
            );
        });
        Ok(())
    }

    fn backward_weight<I: Isa>(
        isa: I,
        grad: &PaddedImage<I>,
        input: &PaddedImage<I>,
        tiles: &[usize],
        &WeightMatrix { input_channels: inputs, output_channels: outputs, scale, .. }: &WeightMatrix,
        destination: &mut [f32],
    ) -> Result<()> {
        let mut components = Allocation::new_temporary(Self::COMPONENT_COUNT * size_of_val(destination) / 9)?;
        let batch_count = Self::COMPONENT_COUNT;
        let pack = |k_range: Range<usize>| {
            let tiles = &tiles[k_range];
            let write_input =
                |index: usize, values: &mut _| Self::transform_input(isa, input, tiles[index], values, inputs);
            let write_grad = |index: usize, values: &mut _| {
                grad.transform(
                    isa,
                    Self::window_pixels::<TILE>(tiles[index], grad.shape),
                    values,
                    outputs,
                    #[inline(always)]
                    |line| S::transform_output_grad(isa, line),
                );
            };
            let shape = |columns| MatrixShape { batch_count, rows: tiles.len(), columns };
            Ok([
                Panels::from_rows(isa, shape(inputs), STRIP_ROWS, for_each_row(write_input))?,
                Panels::from_rows(isa, shape(outputs), panel_width::<I>(), for_each_row(write_grad))?,
            ])
        };
        let shape = MatrixShape { batch_count, rows: inputs, columns: outputs };
        gemm_tn(isa, tiles.len(), shape, pack, scale, cast_slice_mut(components.bytes_mut()))?;
        let components = cast_slice::<_, f32>(components.bytes());
        let destination = DisjointSlice::new(destination);
        let tap_length = inputs * outputs;
        Partition::new(tap_length, 4096).for_each_parallel(|part| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for offset in part.step_by(I::LANES) {
                        let filter = transform_2d(
                            isa,
                            load_components(isa, &components[offset..], tap_length),
                            #[inline(always)]
                            |line| S::transform_filter_grad(isa, line),
                        );
                        for (tap, &values) in filter.as_flattened().iter().enumerate() {
                            // SAFETY: each job writes a distinct range of every tap.
                            isa.store_f32(
                                unsafe { destination.slice_mut(tap * tap_length + offset, I::LANES) },
                                values,
                            );
                        }
                    }
                },
            );
        });
        Ok(())
    }
}
