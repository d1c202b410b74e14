//! An utterance whose clip has passed its checks.

use std::path::Path;

use checkrail_dataset::{Media, SampleId, SplitSample, Splits, compute_perceptual_hash};
use checkrail_findings::{Finding, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::cache::{FeatureCache, FeatureLoader, Features};
use super::media::MEDIA;
use super::utterance::Utterance;
use crate::audio::{AudioConfig, get_center_frequency};
use crate::vocoder::Vocoder;

/// In Hz. Codecs and sample rates change the higher bands of one recording.
const MAX_HASHED_FREQUENCY: f64 = 3400.0;

#[derive(Clone, Debug)]
pub struct Clip {
    pub utterance: Utterance,
    /// Ends with the end-of-sequence token.
    pub token_ids: Vec<usize>,
    /// The duration after trimming.
    pub seconds: f32,
    /// Includes the appended silence.
    pub time_step_count: usize,
    pub sample_id: SampleId,
    /// The hash of the whole audio file, even for a segment.
    pub file_hash: u64,
}

pub struct ClipAudio {
    /// `[time_step_count, mel_count]`, including the appended silence.
    pub mels: Vec<f32>,
    /// Trimmed and normalized.
    pub waveform: Vec<f32>,
}

impl Clip {
    pub fn load_audio(&self, cache: &FeatureCache) -> Result<ClipAudio> {
        let features =
            FeatureLoader::new(cache, &self.utterance.audio_path, self.file_hash).load_features(self.utterance.segment);
        let Features { waveform, mut mels, .. } = features.map_err(|finding| self.locate_finding(finding))?;
        mels.resize(self.time_step_count * cache.stft.config.n_mels, 0.0);
        Ok(ClipAudio { mels, waveform })
    }

    pub fn load_vocoder_frames(&self, cache: &FeatureCache, vocoder: &Vocoder) -> Result<Vec<f32>> {
        let mut loader = FeatureLoader::new(cache, &self.utterance.audio_path, self.file_hash);
        loader.load_vocoder_frames(self.utterance.segment, vocoder).map_err(|finding| self.locate_finding(finding))
    }
}

impl SplitSample for Clip {
    const MEDIA: Media = MEDIA;

    fn get_id(&self) -> SampleId {
        self.sample_id
    }

    fn get_splits(&self) -> Splits {
        self.utterance.splits
    }

    fn get_file(&self) -> Option<&Path> {
        self.utterance.segment.is_whole().then_some(&self.utterance.audio_path)
    }

    fn get_name(&self) -> String {
        let Utterance { audio_path, segment, .. } = &self.utterance;
        if segment.is_whole() {
            audio_path.display().to_string()
        } else {
            format!("{}, {segment}", audio_path.display())
        }
    }

    fn locate_finding(&self, finding: Finding) -> Finding {
        self.utterance.locate_at_clip(finding)
    }
}

/// Returns the perceptual hash of a clip from its `mels` `[time_step_count, mel_count]` and its `text`.
///
/// It is XORed with a hash of the text's letters and digits, so clips with different words are never near-duplicates,
/// however similar their coarse spectrograms are.
pub fn hash_clip(mels: &[f32], text: &str, config: &AudioConfig) -> u64 {
    let band_count =
        (1..=config.n_mels).take_while(|&index| get_center_frequency(config, index) < MAX_HASHED_FREQUENCY).count();
    let values: Vec<f32> = mels.chunks_exact(config.n_mels).flat_map(|frame| &frame[..band_count]).copied().collect();
    let audio_hash = compute_perceptual_hash(&values, band_count as f32, (mels.len() / config.n_mels) as f32);
    let alphanumerics: String = text.to_lowercase().matches(char::is_alphanumeric).collect();
    if audio_hash == 0 { 0 } else { audio_hash ^ xxh3_64(alphanumerics.as_bytes()) }
}
