//! Semantic segmentation masks.

/// A row-major label for each pixel: 0 for background, `1 + class`, or [`VOID`](Self::VOID).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mask {
    pub width: usize,
    pub labels: Vec<u8>,
}

impl Mask {
    /// The ignore index: such a pixel counts in no loss or score.
    pub const VOID: u8 = u8::MAX;
    pub const MAX_CLASS_COUNT: usize = 254;

    /// Returns evenly spaced labels, at most `max_side` along each axis.
    pub(crate) fn subsample(&self, max_side: usize) -> Self {
        let stride = self.width.max(self.labels.len() / self.width).div_ceil(max_side);
        let labels = self.labels.chunks(self.width).step_by(stride).flat_map(|row| row.iter().step_by(stride));
        Self { width: self.width.div_ceil(stride), labels: labels.copied().collect() }
    }

    /// Returns the label in column `x` of row `y`, or [`VOID`](Self::VOID) outside the mask.
    pub fn get_label(&self, x: usize, y: usize) -> u8 {
        self.labels.get(y * self.width + x).copied().filter(|_| x < self.width).unwrap_or(Self::VOID)
    }
}
