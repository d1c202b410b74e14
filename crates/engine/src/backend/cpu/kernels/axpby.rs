//! The sum of one or two tensors with per-channel scales, through an epilogue. A channel slice is a special case.

use std::ops::Range;

use crate::backend::cpu::fusion::run_with_epilogue;
use crate::backend::cpu::isa::{Isa, for_each_vector_group};
use crate::backend::cpu::runtime::partition_rows;
use crate::error::check_shape;
use crate::{Epilogue, Result, ScaledOperand, StridedCopy, Tensor};

pub fn axpby<I: Isa>(
    isa: I,
    first: ScaledOperand,
    second: Option<ScaledOperand>,
    epilogue: Epilogue,
) -> Result<Tensor> {
    sum_scaled_operands(isa, first, second, 0..first.tensor.channels(), epilogue)
}

pub fn slice_channels<I: Isa>(isa: I, input: &Tensor, channels: Range<usize>, epilogue: Epilogue) -> Result<Tensor> {
    sum_scaled_operands(isa, ScaledOperand::new(input), None, channels, epilogue)
}

fn sum_scaled_operands<I: Isa>(
    isa: I,
    first: ScaledOperand,
    second: Option<ScaledOperand>,
    channel_range: Range<usize>,
    epilogue: Epilogue,
) -> Result<Tensor> {
    let shape = first.tensor.shape();
    let output_shape = StridedCopy::slice(first.tensor, 3, channel_range.clone())?.shape;
    let total_channels = first.tensor.channels();
    let channels = channel_range.len();
    let ones = vec![1.0; total_channels];
    let read_operand = |ScaledOperand { tensor, scale }| {
        check_shape("axpby", shape, tensor.shape())?;
        Ok((tensor.as_slice::<I::Elem>()?, scale.map_or(Ok(&ones[..]), Tensor::as_f32_slice)?))
    };
    let pixels = first.tensor.row_count();
    let first = read_operand(first)?;
    let second = second.map(read_operand).transpose()?;
    run_with_epilogue(isa, output_shape, epilogue, |writer| {
        partition_rows(pixels, channels).for_each_parallel(|pixels| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for pixel in pixels {
                        for_each_vector_group!(I, channels, |offset, width, N| {
                            let channel = channel_range.start + offset;
                            let mut accumulators = [isa.splat(0.0); N];
                            let values = isa.load_group(&first.0[pixel * total_channels + channel..], width);
                            accumulators =
                                isa.mul_add_group(values, isa.load_group_f32(&first.1[channel..], width), accumulators);
                            if let Some((values, scale)) = second {
                                let values = isa.load_group(&values[pixel * total_channels + channel..], width);
                                accumulators = isa.mul_add_group(
                                    values,
                                    isa.load_group_f32(&scale[channel..], width),
                                    accumulators,
                                );
                            }
                            // SAFETY: each job writes distinct pixels.
                            unsafe { writer.write_group(pixel, offset, width, accumulators) };
                        });
                    }
                },
            );
        });
        Ok(())
    })
}
