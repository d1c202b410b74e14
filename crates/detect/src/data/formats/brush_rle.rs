//! The encoding of Label Studio's brush masks: the image's RGBA values, as a stream of bits that holds repeats and
//! literal sequences.

use checkrail_engine::Size;

use crate::structures::InstanceMask;
use crate::structures::rle::MAX_MASK_SIDE;

const CHANNEL_COUNT: u64 = 4;
/// A pixel with a higher alpha is part of the mask. The edge of a stroke is antialiased.
const MAX_BACKGROUND_ALPHA: u64 = 127;

struct BitReader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl BitReader<'_> {
    /// Reads the most significant bit first.
    fn read_bits(&mut self, bit_count: u64) -> Option<u64> {
        (0..bit_count).try_fold(0, |value, _| {
            let bit = self.bytes.get(self.position / 8)? >> (7 - self.position % 8) & 1;
            self.position += 1;
            Some(value << 1 | u64::from(bit))
        })
    }
}

/// Returns the alternating numbers of background and foreground pixels, or `None` if `bytes` is malformed.
fn decode_lengths(bytes: &[u8], pixel_count: u64) -> Option<Vec<u64>> {
    let mut reader = BitReader { bytes, position: 0 };
    let value_count = reader.read_bits(32).filter(|&count| count == CHANNEL_COUNT * pixel_count)?;
    let value_bits = reader.read_bits(5)? + 1;
    let length_bits = (0..4).map(|_| Some(reader.read_bits(4)? + 1)).collect::<Option<Vec<u64>>>()?;
    let mut lengths = vec![0];
    let mut position = 0;
    while position < value_count {
        let is_repeat = reader.read_bits(1)? == 1;
        let length_index = reader.read_bits(2)? as usize;
        let end = value_count.min(position + 1 + reader.read_bits(length_bits[length_index])?);
        while position < end {
            let is_set = reader.read_bits(value_bits)? > MAX_BACKGROUND_ALPHA;
            let next_position = if is_repeat { end } else { position + 1 };
            // Alpha is a pixel's last value.
            let alpha_count = next_position / CHANNEL_COUNT - position / CHANNEL_COUNT;
            if alpha_count > 0 && is_set == (lengths.len() % 2 == 1) {
                lengths.push(0);
            }
            *lengths.last_mut()? += alpha_count;
            position = next_position;
        }
    }
    Some(lengths)
}

pub fn decode_brush_mask(bytes: &[u8], size: Size) -> Result<InstanceMask, String> {
    let pixel_count = size.map(|side| side.min(MAX_MASK_SIDE + 1) as u64).area();
    let lengths =
        decode_lengths(bytes, pixel_count).ok_or_else(|| format!("its `rle` is not a brush mask of {size}"))?;
    InstanceMask::from_row_lengths(&lengths, size)
}
