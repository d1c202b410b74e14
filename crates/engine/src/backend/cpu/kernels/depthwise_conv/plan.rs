//! The operands and geometry that all jobs of a depthwise pass share.

use crate::backend::cpu::fusion::OperandReader;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::kernels::weight_grad::reduce_weight_grads;
use crate::error::check_shape;
use crate::geometry::conv::PolyphaseComponent;
use crate::{ConvWeights, DType, Result, Shape, Tensor};

/// One depthwise pass. Forward, `source` is the input; backward, it is the output gradient, and the output is the input
/// gradient.
pub struct DepthwisePlan<'a, I: Isa> {
    pub isa: I,
    pub source: OperandReader<'a, I>,
    pub conv_weights: ConvWeights<'a>,
    pub output_shape: Shape,
    /// The vertical and the horizontal polyphase components.
    pub components: [Vec<PolyphaseComponent>; 2],
    /// `[taps + 1, padded_channels]`. The last row is zeros.
    pub weights: Vec<f32>,
    pub padded_channels: usize,
}

impl<'a, I: Isa> DepthwisePlan<'a, I> {
    pub fn new(
        isa: I,
        source: &'a Tensor,
        conv_weights: ConvWeights<'a>,
        output_shape: Shape,
        is_backward: bool,
    ) -> Result<Self> {
        let channels = output_shape[3];
        let geometry = conv_weights.geometry;
        let padded_channels = channels.max(1).next_multiple_of(I::LANES);
        let scale = conv_weights.scale.map_or(Ok(&[1.0][..]), Tensor::as_f32_slice)?;
        let mut weights = vec![0.0; (conv_weights.weight.row_count() + 1) * padded_channels];
        for (row, values) in
            weights.chunks_mut(padded_channels).zip(conv_weights.weight.as_f32_slice()?.chunks(channels.max(1)))
        {
            row.iter_mut()
                .zip(values)
                .zip(scale.iter().cycle())
                .for_each(|((destination, value), scale)| *destination = value * scale);
        }
        let components = [0, 1].map(|axis| {
            if is_backward { geometry.backward_components(axis) } else { vec![geometry.forward_component(axis)] }
        });
        Ok(Self {
            isa,
            source: OperandReader::new(isa, source)?,
            conv_weights,
            output_shape,
            components,
            weights,
            padded_channels,
        })
    }

    pub fn for_backward(isa: I, grad: &'a Tensor, conv_weights: ConvWeights<'a>, input_shape: Shape) -> Result<Self> {
        check_shape("conv_backward", conv_weights.output_shape(input_shape)?, grad.shape())?;
        Self::new(isa, grad, conv_weights, input_shape, true)
    }

    /// Sums the jobs' `weight_grads` into the weight gradient.
    pub fn reduce_weight_grads(&self, weight_grads: &[Vec<f32>]) -> Result<Tensor> {
        let mut grad = Tensor::empty(self.conv_weights.weight.shape(), DType::F32)?;
        let scale = self.conv_weights.scale.map(Tensor::as_f32_slice).transpose()?;
        reduce_weight_grads(weight_grads, self.padded_channels, scale, grad.as_f32_slice_mut()?, self.output_shape[3]);
        Ok(grad)
    }

    /// Iterates over the `(kernel row, source row)` pairs that `output_row` reads.
    pub fn source_rows_for(&self, output_row: usize) -> impl Iterator<Item = (usize, usize)> {
        let vertical = &self.components[0];
        let source_rows = self.source.shape[1];
        let image = output_row / self.output_shape[1];
        let row = output_row % self.output_shape[1];
        let taps = vertical[row % vertical.len()].valid_taps(row / vertical.len(), source_rows);
        taps.map(move |(tap, row)| (tap, image * source_rows + row))
    }
}
