//! An audio file as a stream of decoded packets. The format is detected from the content, never from the file's name.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use checkrail_findings::Result;
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use symphonia::core::packet::Packet;

use super::block::{SampleBlock, report_unreadable};
use super::opus::OpusDecoder;
use super::riff::{is_wav, open_wav};

enum Decoder {
    Symphonia(Box<dyn AudioDecoder>),
    Opus(Box<OpusDecoder>),
}

impl Decoder {
    fn decode_packet(&mut self, packet: &Packet, block: &mut SampleBlock) -> Option<()> {
        match self {
            Self::Opus(decoder) => decoder.decode_packet(packet, block),
            Self::Symphonia(decoder) => {
                let buffer = decoder.decode(packet).ok()?;
                buffer.copy_to_vec_interleaved(&mut block.samples);
                block.channel_count = buffer.spec().channels().count().max(1);
                block.sample_rate = buffer.spec().rate() as usize;
                Some(())
            }
        }
    }
}

pub struct PacketStream {
    reader: Box<dyn FormatReader>,
    decoder: Decoder,
    track_id: u32,
    has_ended: bool,
    /// The duration in seconds that the header declares.
    pub declared_seconds: Option<f64>,
    /// The number of decoding errors in the part of the file that has been read.
    pub error_count: usize,
}

impl PacketStream {
    // Symphonia's MP4 reader panics on a sample offset of 2^63 or more. Such a file must not end the whole check.
    pub fn open(path: &Path) -> Result<Self> {
        catch_unwind(|| Self::open_unguarded(path)).unwrap_or_else(|_| Err(report_unreadable("its header is damaged")))
    }

    fn open_unguarded(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(report_unreadable)?;
        let mut error_count = 0;
        let source: Box<dyn MediaSource> = if is_wav(&mut file).map_err(report_unreadable)? {
            let wav = open_wav(file).map_err(report_unreadable)?;
            error_count += usize::from(wav.is_damaged);
            Box::new(ReadOnlySource::new(wav.bytes))
        } else {
            Box::new(file)
        };
        let stream = MediaSourceStream::new(source, Default::default());
        let reader = symphonia::default::get_probe()
            .probe(&Default::default(), stream, Default::default(), Default::default())
            .map_err(|_| report_unreadable("its content is in no supported audio format"))?;
        let report_no_track = || report_unreadable("it has no audio track");
        let track = reader.default_track(TrackType::Audio).ok_or_else(report_no_track)?;
        let codec = track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or_else(report_no_track)?;
        let declared_rate = codec.sample_rate.filter(|&rate| rate > 0).map(f64::from);
        let declared_seconds = track.num_frames.zip(declared_rate).map(|(frame_count, rate)| frame_count as f64 / rate);
        let decoder = if codec.codec == CODEC_ID_OPUS {
            Decoder::Opus(OpusDecoder::new(codec.extra_data.as_deref().unwrap_or_default())?.into())
        } else {
            let decoder = symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default());
            Decoder::Symphonia(decoder.map_err(report_unreadable)?)
        };
        let track_id = track.id;
        Ok(Self { reader, decoder, track_id, has_ended: false, declared_seconds, error_count })
    }

    /// Decodes the next valid packet into `block`. Returns `false` at the end of the stream.
    pub fn read_block(&mut self, block: &mut SampleBlock) -> bool {
        catch_unwind(AssertUnwindSafe(|| self.read_block_unguarded(block))).unwrap_or_else(|_| {
            self.error_count += 1;
            self.has_ended = true;
            false
        })
    }

    fn read_block_unguarded(&mut self, block: &mut SampleBlock) -> bool {
        while !self.has_ended {
            match self.reader.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track_id => {}
                Ok(Some(packet)) if self.decoder.decode_packet(&packet, block).is_some() => return true,
                Ok(Some(_)) => self.error_count += 1,
                end => {
                    self.error_count += usize::from(end.is_err());
                    self.has_ended = true;
                }
            }
        }
        false
    }
}
