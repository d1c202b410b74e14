//! A directory of images that a model predicts on.

use std::path::{Path, PathBuf};

use checkrail_findings::{
    Code, DirectoryScan, Finding, Level, PrunedPath, Result, format_count, lowercase_extension, lowercase_file_name,
};
use rayon::prelude::*;

use super::image_io::probe_image;
use super::{ImageSource, Sample, is_image};

/// The extensions of files that are commonly stored with images, and are ignored with a single note.
const LABEL_EXTENSIONS: [&str; 16] = [
    "xml", "txt", "json", "jsonl", "csv", "tsv", "yaml", "yml", "toml", "names", "data", "labels", "pbtxt", "config",
    "cache", "md",
];

/// Returns the files under `directory` that satisfy `is_media`, and reports its other files in `findings`. Fails if there is none.
pub fn list_media_files(
    directory: &Path,
    is_media: fn(&Path) -> bool,
    findings: &mut Vec<Finding>,
) -> Result<Vec<PathBuf>> {
    let DirectoryScan { files, pruned, errors } = DirectoryScan::recursive(directory);
    findings.extend(errors);
    let mut images = Vec::new();
    let mut label_files = Vec::new();
    for path in files {
        if is_media(&path) {
            images.push(path);
        } else if LABEL_EXTENSIONS.contains(&&*lowercase_extension(&path)) {
            label_files.push(path);
        } else {
            let finding =
                Finding::skipped(Code::UnusedFile, "this file does not have the extension of a known image format");
            findings.push(
                finding.file(&path).hint("JPEG, PNG, TIFF, WebP, BMP, GIF and PNM are read; convert or rename it"),
            );
        }
    }
    for PrunedPath { path, reason } in pruned {
        // Hidden files such as .DS_Store and ._a.jpg belong to the operating system, and get no note.
        let name = lowercase_file_name(&path);
        if !name.starts_with('.') || (is_image(&path) && !name.starts_with("._")) {
            findings.push(Finding::note(Code::UnusedFile, format!("not predicted on: {reason}")).file(&path));
        }
    }
    if let Some(example) = label_files.first() {
        let count = format_count(label_files.len(), "label or text file");
        let message = format!("not predicted on: {count}, such as {}", example.display());
        findings.push(Finding::note(Code::UnusedFile, message).file(directory));
    }
    if images.is_empty() {
        return Err(Finding::error(Code::MissingImage, "this directory holds no images").file(directory));
    }
    Ok(images)
}

/// Returns a sample without objects for each image under `directory`. An unreadable image is skipped, with a finding.
pub fn load_unlabeled_images(directory: &Path, findings: &mut Vec<Finding>) -> Result<Vec<Sample>> {
    if !directory.is_dir() {
        let finding = Finding::error(Code::MissingImage, "`unlabeled` must be a directory of images");
        return Err(finding.file(directory));
    }
    let load_sample = |path: PathBuf| {
        let source = ImageSource::from(path);
        let info = probe_image(&source.read_image_bytes()?).map_err(|finding| source.attach_location(finding))?;
        Ok(Sample { source, size: info.get_oriented_size(), id: info.id, ..Sample::default() })
    };
    let results: Vec<Result<Sample>> =
        list_media_files(directory, is_image, findings)?.into_par_iter().map(load_sample).collect();
    let mut report_skipped = |finding: Finding| findings.push(finding.with_level(Level::Skipped));
    Ok(results.into_iter().filter_map(|result| result.map_err(&mut report_skipped).ok()).collect())
}
