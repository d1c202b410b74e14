//! Images as a network's input.

use crate::{ImageInput, Normalization, Result, Size, Tape, Var};

impl Tape<'_> {
    /// Transforms and normalizes `images` into a batch `[N, H, W, 3]`, padded with zeros at the bottom and right to
    /// `size`, or to the largest size of any rank.
    pub fn preprocess_images(
        &self,
        images: &[ImageInput],
        mut size: Size,
        normalization: &Normalization,
    ) -> Result<Var> {
        if let Some(group) = self.process_group {
            let largest = group.all_reduce_with(&[size.width as f64, size.height as f64], f64::max)?;
            size = Size::new(largest[0] as usize, largest[1] as usize);
        }
        self.backend.preprocess_images(images, size, normalization).map(Var::constant)
    }
}
