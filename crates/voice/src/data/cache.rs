//! The disk cache of clip features, keyed by hashes of the file's content and of the audio settings.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use checkrail_findings::{Finding, Result, get_cache_directory};
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

use crate::audio::{AudioReader, Recording, Segment, Stft, compute_rms};
use crate::vocoder::Vocoder;

/// Increment this when feature extraction changes its results for the same settings.
const VERSION: u32 = 3;

pub struct Features {
    /// Trimmed and normalized. The magnitude spectrogram is four times as large, so it is computed on demand.
    pub waveform: Vec<f32>,
    /// `[time_step_count, mel_count]`
    pub mels: Vec<f32>,
    pub stats: ClipStats,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ClipStats {
    sample_count: u32,
    /// 0 or 1.
    pub is_damaged: u32,
    pub clipped_fraction: f32,
    /// The RMS amplitude after trimming, and before loudness normalization.
    pub rms: f32,
}

pub fn hash_file(path: &Path) -> Result<u64> {
    let mut hasher = Xxh3::new();
    let copied = fs::File::open(path).and_then(|mut file| io::copy(&mut file, &mut hasher));
    copied.map(|_| hasher.digest()).map_err(|cause| Finding::cannot_read(path, cause))
}

/// Returns the hash that identifies `segment` of the file with `file_hash`.
pub fn hash_segment(file_hash: u64, segment: Segment) -> u64 {
    let channel = segment.channel.map_or(u64::MAX, |channel| channel as u64);
    let fields = [channel, segment.start_microseconds, segment.end_microseconds.unwrap_or(u64::MAX)];
    if segment.is_whole() {
        file_hash
    } else {
        xxh3_64_with_seed(fields.map(u64::to_le_bytes).as_flattened(), file_hash)
    }
}

pub struct FeatureCache {
    pub stft: Stft,
    pub directory: PathBuf,
}

impl FeatureCache {
    pub fn new(stft: Stft) -> Self {
        let config_hash = xxh3_64(format!("{VERSION} {:?}", stft.config).as_bytes());
        Self { stft, directory: get_cache_directory().join(format!("features/{config_hash:016x}")) }
    }

    fn compute_features(&self, recording: &Recording) -> Features {
        let config = &self.stft.config;
        let trimmed = config.trim_silence(&recording.waveform);
        let waveform = config.normalize_loudness(trimmed);
        let stats = ClipStats {
            sample_count: waveform.len() as u32,
            is_damaged: recording.is_damaged.into(),
            clipped_fraction: recording.clipped_fraction,
            rms: compute_rms(trimmed),
        };
        Features { mels: self.stft.compute_mels(&waveform), waveform, stats }
    }

    /// Writes `bytes`, and then their hash.
    fn write_entry(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(&[bytes, &xxh3_64(bytes).to_le_bytes()].concat())?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    }
}

/// Returns `None` if the entry is missing or damaged.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = fs::read(path).ok()?;
    let (content, _) = bytes.split_last_chunk().filter(|(content, hash)| xxh3_64(content).to_le_bytes() == **hash)?;
    bytes.truncate(content.len());
    Some(bytes)
}

impl Features {
    fn to_bytes(&self) -> Vec<u8> {
        [bytemuck::bytes_of(&self.stats), bytemuck::cast_slice(&self.waveform), bytemuck::cast_slice(&self.mels)]
            .concat()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (stats, values) = bytes.split_at_checked(size_of::<ClipStats>())?;
        let stats: ClipStats = bytemuck::pod_read_unaligned(stats);
        let values = bytemuck::pod_collect_to_vec::<u8, f32>(values);
        let (waveform, mels) = values.split_at_checked(stats.sample_count as usize)?;
        Some(Self { waveform: waveform.into(), mels: mels.into(), stats })
    }
}

/// Loads the features of segments of one channel of a file. The file is decoded once at most.
pub struct FeatureLoader<'a> {
    cache: &'a FeatureCache,
    path: &'a Path,
    pub file_hash: u64,
    reader: Option<Result<AudioReader>>,
    /// Why features could not be written to the cache.
    pub write_error: Option<io::Error>,
}

impl<'a> FeatureLoader<'a> {
    /// `file_hash` is the [`hash_file`] that `path` had when it was checked.
    pub fn new(cache: &'a FeatureCache, path: &'a Path, file_hash: u64) -> Self {
        Self { cache, path, file_hash, reader: None, write_error: None }
    }

    fn get_entry_path(&self, segment: Segment) -> PathBuf {
        self.cache.directory.join(format!("{:016x}", hash_segment(self.file_hash, segment)))
    }

    /// `vocoder` must have the audio settings of the cache.
    pub fn load_vocoder_frames(&mut self, segment: Segment, vocoder: &Vocoder) -> Result<Vec<f32>> {
        let entry_path = self.get_entry_path(segment).with_extension("vocoder");
        if let Some(bytes) = read_entry(&entry_path) {
            return Ok(bytemuck::pod_collect_to_vec(&bytes));
        }
        let frames = vocoder.analyze(&self.load_features(segment)?.waveform);
        // The check of the clips has already reported a cache that cannot be written.
        let _ = self.cache.write_entry(&entry_path, bytemuck::cast_slice(&frames));
        Ok(frames)
    }

    /// `segment` must not start before one that was loaded earlier.
    pub fn load_features(&mut self, segment: Segment) -> Result<Features> {
        let entry_path = self.get_entry_path(segment);
        if let Some(features) = read_entry(&entry_path).and_then(|bytes| Features::from_bytes(&bytes)) {
            return Ok(features);
        }
        let reader = self.reader.get_or_insert_with(|| {
            if hash_file(self.path)? != self.file_hash {
                return Err(Finding::cannot_read(self.path, "it has changed"));
            }
            AudioReader::open(self.path, segment.channel)
        });
        let reader = reader.as_mut().map_err(|finding| finding.clone())?;
        let features = self.cache.compute_features(&reader.read_segment(segment, self.cache.stft.config.sample_rate)?);
        self.write_error = self.cache.write_entry(&entry_path, &features.to_bytes()).err().or(self.write_error.take());
        Ok(features)
    }
}
