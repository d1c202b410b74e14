//! Detecting whether a path holds speech data or image data, from a bounded sample of its files.

use std::path::Path;

use checkrail_findings::{DirectoryScan, Encoding, parent_directory};

use super::discovery::get_name_priority;
use super::formats::{Format, kaldi};
use crate::audio::is_audio;

const HEAD_BYTES: u64 = 4096;
const MAX_SCAN_DEPTH: usize = 4;
const MAX_SCANNED_FILE_COUNT: usize = 2000;
const MAX_OPENED_FILE_COUNT: usize = 20;
/// Column names and keys that only the labels of images have.
const IMAGE_FIELDS: [&str; 8] = ["xmin", "x_min", "bbox", "objects", "image", "image_id", "imageid", "images"];

/// What the start of a text file shows.
#[derive(PartialEq)]
enum Evidence {
    Images,
    Clips,
    /// A table separated by `|`, as LJ Speech's is.
    PipeSeparated,
    None,
}

fn find_evidence(file: &Path, is_image: fn(&Path) -> bool) -> Evidence {
    let head =
        Encoding::default().decode_file(file, HEAD_BYTES).map(|head| head.text.replace('\0', "")).unwrap_or_default();
    let list_fields = || head.split(['|', ',', ';', '\t', '"', '\n']).map(str::trim);
    let count_paths = |is_media: fn(&Path) -> bool| list_fields().filter(|field| is_media(Path::new(field))).count();
    let clip_count = count_paths(is_audio);
    let image_count = count_paths(is_image);
    if clip_count > image_count {
        Evidence::Clips
    } else if image_count > 0 {
        Evidence::Images
    } else if head.contains('|') && Format::from_path(file) == Some(Format::Table) {
        Evidence::PipeSeparated
    } else if list_fields().take(32).any(|field| IMAGE_FIELDS.contains(&&*field.to_lowercase())) {
        Evidence::Images
    } else {
        Evidence::None
    }
}

struct MediaCounts {
    clip_count: usize,
    image_count: usize,
}

fn count_media(scan: &DirectoryScan, is_image: fn(&Path) -> bool) -> MediaCounts {
    let count_files = |is_media: fn(&Path) -> bool| scan.files.iter().filter(|file| is_media(file)).count();
    MediaCounts { clip_count: count_files(is_audio), image_count: count_files(is_image) }
}

fn is_transcript(file: &Path, is_image: fn(&Path) -> bool) -> bool {
    let count_neighbors =
        || count_media(&DirectoryScan::new(parent_directory(file), MAX_SCAN_DEPTH, MAX_SCANNED_FILE_COUNT), is_image);
    match Format::from_path(file).map(|_| find_evidence(file, is_image)) {
        _ if kaldi::find_recordings_file(file).is_some() => true,
        None | Some(Evidence::Images) => false,
        Some(Evidence::Clips) => true,
        Some(evidence) => {
            let MediaCounts { clip_count, image_count } = count_neighbors();
            let is_likely = evidence == Evidence::PipeSeparated || get_name_priority(file).is_some();
            clip_count > image_count || (is_likely && (image_count == 0 || clip_count > 0))
        }
    }
}

/// Returns whether `path` is a transcript, or a directory of speech data.
pub fn is_speech(path: &Path, is_image: fn(&Path) -> bool) -> bool {
    if path.is_file() {
        return is_transcript(path, is_image);
    }
    let scan = DirectoryScan::new(path, MAX_SCAN_DEPTH, MAX_SCANNED_FILE_COUNT);
    let MediaCounts { clip_count, image_count } = count_media(&scan, is_image);
    // The clips may be elsewhere, or be outnumbered by their spectrograms.
    let names_clips = |file: &Path| match find_evidence(file, is_image) {
        Evidence::Clips => true,
        Evidence::Images => false,
        evidence => get_name_priority(file).is_some() && (image_count == 0 || evidence == Evidence::PipeSeparated),
    };
    let list_transcripts = || scan.files.iter().filter(|file| Format::from_path(file).is_some());
    clip_count > image_count
        || list_transcripts().any(|file| Format::from_path(file) == Some(Format::Kaldi))
        || ((image_count == 0 || clip_count > 0)
            && list_transcripts().take(MAX_OPENED_FILE_COUNT).any(|file| names_clips(file)))
}
