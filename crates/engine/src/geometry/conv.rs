//! The geometry of convolution and pooling. An `axis` is 0 for the height and 1 for the width.

use crate::Shape;

/// A sliding window. Each pair is `[height, width]`, as in PyTorch's `Conv2d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvGeometry {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub pad_before: [usize; 2],
    pub pad_after: [usize; 2],
}

impl ConvGeometry {
    /// A square kernel, with a padding of `kernel / 2` on every side.
    pub const fn square(kernel: usize, stride: usize) -> Self {
        let pad = [kernel / 2; 2];
        Self { kernel: [kernel; 2], stride: [stride; 2], dilation: [1; 2], pad_before: pad, pad_after: pad }
    }

    pub const fn without_padding(self) -> Self {
        Self { pad_before: [0; 2], pad_after: [0; 2], ..self }
    }

    /// Sets `dilation`, and multiplies the padding by it.
    pub fn with_dilation(self, dilation: usize) -> Self {
        let [pad_before, pad_after] = [self.pad_before, self.pad_after].map(|pair| pair.map(|pad| pad * dilation));
        Self { dilation: [dilation; 2], pad_before, pad_after, ..self }
    }

    /// Sets TensorFlow's `SAME` padding for an input of shape `input`: the minimum for an output length of
    /// `ceil(length / stride)`, with an odd remainder at the end.
    pub fn with_same_padding(self, input: Shape) -> Self {
        let total = [0, 1].map(|axis| {
            let length = input[1 + axis];
            let last_start = length.div_ceil(self.stride[axis]).saturating_sub(1) * self.stride[axis];
            (last_start + self.effective_kernel_size(axis)).saturating_sub(length)
        });
        Self { pad_before: total.map(|pad| pad / 2), pad_after: total.map(|pad| pad.div_ceil(2)), ..self }
    }

    /// The extent of the dilated kernel.
    pub(crate) fn effective_kernel_size(&self, axis: usize) -> usize {
        self.dilation[axis] * (self.kernel[axis] - 1) + 1
    }

    /// The output's shape for an input of shape `input`. An axis that is shorter than the kernel gets length zero.
    pub fn output_shape(&self, input: Shape, out_channels: usize) -> Shape {
        let [height, width] = [0, 1].map(|axis| {
            let length = input[1 + axis];
            let padded = length + self.pad_before[axis] + self.pad_after[axis];
            let last_start = padded.checked_sub(self.effective_kernel_size(axis)).filter(|_| length > 0);
            last_start.map_or(0, |last_start| last_start / self.stride[axis] + 1)
        });
        [input[0], height, width, out_channels]
    }

    /// The input position of `tap`, relative to `output_position * stride`.
    pub(crate) fn tap_offset(&self, axis: usize, tap: usize) -> isize {
        (tap * self.dilation[axis]) as isize - self.pad_before[axis] as isize
    }

    /// Each `(tap, input_position)` of `output_position` that falls inside an input of `length`.
    pub(crate) fn valid_taps(
        &self,
        axis: usize,
        output_position: usize,
        length: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        (0..self.kernel[axis]).filter_map(move |tap| {
            let position = (output_position * self.stride[axis]).checked_add_signed(self.tap_offset(axis, tap))?;
            (position < length).then_some((tap, position))
        })
    }

    /// How the output reads the input.
    pub(crate) fn forward_component(&self, axis: usize) -> PolyphaseComponent {
        PolyphaseComponent {
            taps: (0..self.kernel[axis]).map(|tap| (tap, self.tap_offset(axis, tap))).collect(),
            stride: self.stride[axis],
        }
    }

    /// How the input's gradient reads the output's. Component `p` has the input positions `p + n * stride`, and only the
    /// taps that reach them, so no zero of an upsampled gradient is multiplied.
    pub(crate) fn backward_components(&self, axis: usize) -> Vec<PolyphaseComponent> {
        let stride = self.stride[axis] as isize;
        let build_component = |phase: isize| {
            let distances = (0..self.kernel[axis]).rev().map(|tap| (tap, phase - self.tap_offset(axis, tap)));
            let aligned = distances.filter(|(_, distance)| distance % stride == 0);
            PolyphaseComponent { taps: aligned.map(|(tap, distance)| (tap, distance / stride)).collect(), stride: 1 }
        };
        (0..stride).map(build_component).collect()
    }
}

/// A sequence of positions along one axis. For each `(tap, offset)`, position `n` reads its source at `n * stride + offset`.
pub(crate) struct PolyphaseComponent {
    pub taps: Vec<(usize, isize)>,
    pub stride: usize,
}

impl PolyphaseComponent {
    /// Each `(tap, source_position)` of position `n` that falls inside a source of `length`.
    pub fn valid_taps(&self, n: usize, length: usize) -> impl Iterator<Item = (usize, usize)> {
        let positions = self
            .taps
            .iter()
            .filter_map(move |&(tap, offset)| Some((tap, (n * self.stride).checked_add_signed(offset)?)));
        positions.filter(move |&(_, position)| position < length)
    }
}

/// Returns `[image, y, x]` for the flat index `pixel` into the first three axes of a shape.
#[inline(always)]
pub(crate) fn unravel_index(pixel: usize, [_, height, width, _]: Shape) -> [usize; 3] {
    let row = pixel / width;
    [row / height, row % height, pixel % width]
}
