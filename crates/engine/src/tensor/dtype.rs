//! The number types of tensors.

use half::bf16;

use super::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum DType {
    F32,
    Bf16,
}

impl DType {
    /// The size of a tensor of `shape`. It saturates, so that an oversized allocation fails with an error.
    pub(crate) fn size_in_bytes(self, shape: Shape) -> usize {
        shape.iter().fold(if self == Self::F32 { 4 } else { 2 }, |bytes: usize, &length| bytes.saturating_mul(length))
    }
}

/// The Rust type of a [`DType`].
pub(crate) trait Element: bytemuck::Pod + Send + Sync {
    const DTYPE: DType;

    fn from_f32(value: f32) -> Self;

    fn is_zero(self) -> bool;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;

    fn from_f32(value: f32) -> Self {
        value
    }

    fn is_zero(self) -> bool {
        self == 0.0
    }
}

impl Element for bf16 {
    const DTYPE: DType = DType::Bf16;

    fn from_f32(value: f32) -> Self {
        bf16::from_f32(value)
    }

    fn is_zero(self) -> bool {
        self.to_bits() << 1 == 0
    }
}
