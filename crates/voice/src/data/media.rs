//! How the rules that images and clips have in common apply to clips.

use checkrail_dataset::Media;
use checkrail_findings::Code;

use crate::audio::is_audio;

/// Speech datasets are small, and a few clips suffice for validation, so the holdout is small.
pub const MEDIA: Media = Media {
    noun: "clip",
    is_media: is_audio,
    preferred_extensions: &["wav", "flac", "ogg", "mp3"],
    unlabeled_code: Code::UnlabelledClip,
    duplicate_code: Code::DuplicateClip,
    holdout_fraction: 0.05,
    max_holdout_count: 24,
    min_count_for_holdout: 5,
    // Most re-encodings are within this Hamming distance, and few separate takes of a word are. See docs/voices.md.
    near_duplicate_distance: 4,
};
