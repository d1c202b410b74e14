//! Nearest-neighbor resizing and its gradient.

use crate::backend::cpu::fusion::run_with_epilogue;
use crate::backend::cpu::isa::{Isa, vector_offsets};
use crate::backend::cpu::runtime::{parallel_chunks_mut, partition_rows, with_scratch};
use crate::error::check_shape;
use crate::geometry::conv::unravel_index;
use crate::tensor::Element;
use crate::{Epilogue, Result, Shape, Size, Tensor};

pub fn resize_nearest<T: Element>(input: &Tensor, Size { width: columns, height: rows }: Size) -> Result<Tensor> {
    let [images, input_rows, input_columns, channels] = input.shape();
    let values = input.as_slice::<T>()?;
    let mut output = Tensor::empty([images, rows, columns, channels], T::DTYPE)?;
    parallel_chunks_mut(output.as_slice_mut::<T>()?, columns * channels, 1, |output_row, destination| {
        let source_row = output_row / rows * input_rows + output_row % rows * input_rows / rows;
        for (column, destination) in destination.chunks_exact_mut(channels).enumerate() {
            let pixel = source_row * input_columns + column * input_columns / columns;
            destination.copy_from_slice(&values[pixel * channels..][..channels]);
        }
    });
    Ok(output)
}

pub fn resize_nearest_backward<I: Isa>(
    isa: I,
    grad: &Tensor,
    input_shape: Shape,
    epilogue: Epilogue,
) -> Result<Tensor> {
    let [_, rows, columns, channels] = grad.shape();
    let grads = grad.as_slice::<I::Elem>()?;
    check_shape("resize_nearest_backward", [input_shape[0], rows, columns, input_shape[3]], grad.shape())?;
    let output_range = |position: usize, input_length: usize, output_length: usize| {
        (position * output_length).div_ceil(input_length)..((position + 1) * output_length).div_ceil(input_length)
    };
    run_with_epilogue(isa, input_shape, epilogue, |writer| {
        partition_rows(input_shape[..3].iter().product(), channels).for_each_parallel(|pixels| {
            with_scratch([channels, 0], |accumulators, _| {
                isa.vectorize(
                    #[inline(always)]
                    || {
                        for pixel in pixels {
                            let [image, y, x] = unravel_index(pixel, input_shape);
                            let output_rows = output_range(y, input_shape[1], rows);
                            let output_columns = output_range(x, input_shape[2], columns);
                            for offset in vector_offsets::<I>(channels) {
                                let mut sum = isa.splat(0.0);
                                for row in output_rows.clone() {
                                    for column in output_columns.clone() {
                                        let index = ((image * rows + row) * columns + column) * channels + offset;
                                        sum = isa.add(sum, isa.load(&grads[index..]));
                                    }
                                }
                                isa.store_f32(&mut accumulators[offset..], sum);
                            }
                            // SAFETY: each job writes distinct pixels.
                            unsafe { writer.write_row(pixel, 0, accumulators) };
                        }
                    },
                );
            });
        });
        Ok(())
    })
}
