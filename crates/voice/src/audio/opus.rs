//! Opus packets, which Symphonia extracts from Ogg but does not decode.

use checkrail_findings::Result;
use symphonia::core::packet::Packet;

use super::block::{SampleBlock, report_unreadable};

const SAMPLE_RATE: usize = 48_000;
/// The samples per channel in the longest packet, which is 120 ms.
const MAX_FRAME_COUNT: usize = 5760;

pub struct OpusDecoder {
    decoder: rusty_opus::OpusDecoder,
    channel_count: usize,
    /// The samples per channel of encoder delay that are still to be discarded.
    pre_skip_count: usize,
    /// The output gain of the header, as a linear factor.
    gain: f32,
}

impl OpusDecoder {
    /// `header` is the identification header of RFC 7845, section 5.1.
    pub fn new(header: &[u8]) -> Result<Self> {
        let Some(&[_, channel_count @ 1..=2, skip_low, skip_high, _, _, _, _, gain_low, gain_high, 0, ..]) =
            header.strip_prefix(b"OpusHead")
        else {
            return Err(report_unreadable("only mono and stereo Opus streams are read"));
        };
        let channel_count = usize::from(channel_count);
        let gain_decibels = f32::from(i16::from_le_bytes([gain_low, gain_high])) / 256.0;
        Ok(Self {
            decoder: rusty_opus::OpusDecoder::new(SAMPLE_RATE as i32, channel_count).map_err(report_unreadable)?,
            channel_count,
            pre_skip_count: u16::from_le_bytes([skip_low, skip_high]).into(),
            gain: 10_f32.powf(gain_decibels / 20.0),
        })
    }

    /// Returns `None` for an invalid packet.
    pub fn decode_packet(&mut self, packet: &Packet, block: &mut SampleBlock) -> Option<()> {
        if packet.data.is_empty() {
            return None;
        }
        block.samples.resize(MAX_FRAME_COUNT * self.channel_count, 0.0);
        let frame_count = self.decoder.decode(&packet.data, MAX_FRAME_COUNT, &mut block.samples).ok()?;
        let frame_count = frame_count.min(MAX_FRAME_COUNT).saturating_sub(packet.trim_end.get() as usize);
        let skipped_count = self.pre_skip_count.min(frame_count);
        self.pre_skip_count -= skipped_count;
        block.samples.truncate(frame_count * self.channel_count);
        block.samples.drain(..skipped_count * self.channel_count);
        block.samples.iter_mut().for_each(|sample| *sample *= self.gain);
        block.channel_count = self.channel_count;
        block.sample_rate = SAMPLE_RATE;
        Some(())
    }
}
