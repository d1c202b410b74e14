//! Run-length encodings of an [`InstanceMask`]: lengths that alternate between background and foreground, starting with
//! background.

use checkrail_engine::{Rect, Size};
use serde::Serialize;

use super::{InstanceMask, PixelRun};

/// The limit on the sides of a decoded mask, which bounds the runs that one length can expand to.
pub(crate) const MAX_MASK_SIDE: usize = 200_000;

/// In COCO's compressed form, a character minus this holds 5 bits of a length, least significant first.
const CHARACTER_OFFSET: u8 = b'0';
const PAYLOAD_BITS: u32 = 5;
const PAYLOAD_MASK: i64 = 0x1f;
const SIGN_BIT: i64 = 0x10;
const CONTINUATION_BIT: i64 = 0x20;

/// A mask in COCO's compressed form, as pycocotools reads it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CocoRle {
    /// `[height, width]`
    pub size: [usize; 2],
    pub counts: String,
}

/// From the fourth on, a compressed length is stored as its difference from the previous length of the same kind.
fn get_reference_length(earlier_lengths: &[u64]) -> i64 {
    if let [_, .., reference, _] = earlier_lengths { *reference as i64 } else { 0 }
}

/// Returns the lengths that COCO's compressed `text` holds, or `None` if it is malformed.
pub(crate) fn decompress_lengths(text: &str) -> Option<Vec<u64>> {
    let mut lengths = Vec::new();
    let mut value = 0_i64;
    let mut bit_count = 0;
    for byte in text.bytes() {
        let group = i64::from(byte.checked_sub(CHARACTER_OFFSET).filter(|&group| group < 64 && bit_count < 55)?);
        value |= (group & PAYLOAD_MASK) << bit_count;
        bit_count += PAYLOAD_BITS;
        if group & CONTINUATION_BIT == 0 {
            let difference = if group & SIGN_BIT == 0 { value } else { value - (1 << bit_count) };
            lengths.push(difference.checked_add(get_reference_length(&lengths))?.try_into().ok()?);
            value = 0;
            bit_count = 0;
        }
    }
    (bit_count == 0).then_some(lengths)
}

fn compress_lengths(lengths: &[u64]) -> String {
    let mut text = String::new();
    for (index, &length) in lengths.iter().enumerate() {
        let mut value = length as i64 - get_reference_length(&lengths[..index]);
        let mut is_continued = true;
        while is_continued {
            let payload = value & PAYLOAD_MASK;
            value >>= PAYLOAD_BITS;
            is_continued = value != if payload & SIGN_BIT == 0 { 0 } else { -1 };
            text.push((CHARACTER_OFFSET + (payload | if is_continued { CONTINUATION_BIT } else { 0 }) as u8).into());
        }
    }
    text
}

impl InstanceMask {
    /// Decodes `lengths` that run down the columns of an image of `size`.
    pub(crate) fn from_column_lengths(lengths: &[u64], size: Size) -> Result<Self, String> {
        if size.longer_side() > MAX_MASK_SIDE {
            return Err(format!("a side of its mask exceeds the limit of {MAX_MASK_SIDE} pixels"));
        }
        let pixel_count = lengths.iter().fold(0_u64, |sum, &length| sum.saturating_add(length));
        if pixel_count > size.area() as u64 {
            return Err(format!("its runs cover {pixel_count} pixels, and its mask has {}", size.area()));
        }
        let height = size.height as u64;
        let mut runs = Vec::new();
        let mut position = 0;
        for &[gap, length] in lengths.as_chunks().0 {
            position += gap;
            let end = position + length;
            while position < end {
                let y1 = position % height;
                let y2 = height.min(y1 + end - position);
                runs.push(PixelRun { x: (position / height) as u32, y1: y1 as u32, y2: y2 as u32 });
                position += y2 - y1;
            }
        }
        Ok(runs.into_iter().collect())
    }

    /// Decodes `lengths` that run along the rows of an image of `size`.
    pub(crate) fn from_row_lengths(lengths: &[u64], size: Size) -> Result<Self, String> {
        Self::from_column_lengths(lengths, size.transpose()).map(|mask| mask.transpose())
    }

    /// Moves a mask that a file stores relative to its box to `origin`, the box's top left corner `[x, y]`.
    pub(crate) fn move_to(&self, origin: [f32; 2]) -> Result<Self, String> {
        match origin.iter().all(|coordinate| (0.0..=MAX_MASK_SIDE as f32).contains(coordinate)) {
            true => Ok(self.translate(origin.map(|coordinate| coordinate as u32))),
            false => Err(format!("it starts at {origin:?}, which is outside the image")),
        }
    }

    /// Returns the lengths down the columns of an image of `size`, which contains the mask.
    pub fn to_column_lengths(&self, size: Size) -> Vec<u64> {
        let mut lengths: Vec<u64> = Vec::new();
        let mut position = 0;
        for run in self.get_runs() {
            let start = u64::from(run.x) * size.height as u64 + u64::from(run.y1);
            let length = u64::from(run.y2 - run.y1);
            match lengths.last_mut() {
                Some(last) if start == position => *last += length,
                _ => lengths.extend([start - position, length]),
            }
            position = start + length;
        }
        lengths.extend((size.area() as u64).checked_sub(position).filter(|&gap| gap > 0));
        lengths
    }

    /// Returns the lengths along the rows of `bounds`, which contains the mask and has whole coordinates.
    pub fn to_row_lengths(&self, bounds: Rect) -> Vec<u64> {
        let [x, y] = [bounds.x1 as u32, bounds.y1 as u32];
        let runs = self.get_runs().iter().map(|run| PixelRun { x: run.x - x, y1: run.y1 - y, y2: run.y2 - y });
        Self::from_iter(runs)
            .transpose()
            .to_column_lengths(Size::new(bounds.height() as usize, bounds.width() as usize))
    }

    /// `size` is that of the image, which contains the mask.
    pub fn to_coco_rle(&self, size: Size) -> CocoRle {
        CocoRle { size: [size.height, size.width], counts: compress_lengths(&self.to_column_lengths(size)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::structures::instance_mask::tests::{SIZE, generate_mask};

    #[test]
    fn a_mask_survives_compression() {
        for mask in (0..200).map(generate_mask) {
            let lengths = decompress_lengths(&mask.to_coco_rle(SIZE).counts).unwrap();
            assert_eq!(InstanceMask::from_column_lengths(&lengths, SIZE).unwrap(), mask);
        }
    }

    #[test]
    fn malformed_encodings_are_errors() {
        for text in ["a", "é", "O", &"o".repeat(40)] {
            assert_eq!(decompress_lengths(text), None, "{text}");
        }
        assert!(InstanceMask::from_column_lengths(&[3, u64::MAX], SIZE).is_err());
        assert!(InstanceMask::from_column_lengths(&[0, 1], Size::new(usize::MAX, 2)).is_err());
    }
}
