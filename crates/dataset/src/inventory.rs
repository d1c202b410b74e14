//! The status of every file and sample of a dataset.
//!
//! A file starts as pending, and ends as used, skipped or excluded. One that is still pending when the inventory is
//! closed gets a finding, so a reader cannot drop it silently. The skip limit is computed from the same record.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use checkrail_findings::{
    Code, DirectoryScan, FileReport, Finding, Level, Summary, format_count, lowercase_extension, lowercase_file_name,
    parent_directory,
};

use crate::{Media, Splits, split_words};

/// The default of the setting `max_skipped`, as a fraction of a split's samples.
pub const DEFAULT_MAX_SKIPPED: f64 = 0.2;
const LABEL_EXTENSIONS: [&str; 13] =
    ["txt", "csv", "tsv", "json", "jsonl", "xml", "yaml", "yml", "lab", "xlsx", "xls", "parquet", "mat"];

enum FileStatus {
    Pending,
    /// It belongs to a sample that has not been validated yet.
    Claimed,
    Used,
    /// With the index of the finding that says why.
    Skipped(usize),
    /// It is not part of the data. If `is_certain` is false, it may still belong to an unreadable split.
    Excluded {
        reason: String,
        is_certain: bool,
    },
}

/// Samples of the dataset that cannot be used.
struct SkippedSamples {
    splits: Splits,
    sample_count: usize,
    finding_index: usize,
}

pub struct Inventory {
    media: Media,
    root: PathBuf,
    files: HashMap<OsString, FileStatus>,
    /// Paths that could not be listed.
    unreadable_paths: Vec<PathBuf>,
    /// The splits of each used sample.
    used_sample_splits: Vec<Splits>,
    skipped: Vec<SkippedSamples>,
    /// Errors that stop only the commands that need one of these splits; without splits, every command.
    split_errors: Vec<(Splits, Finding)>,
    findings: Vec<Finding>,
}

impl Inventory {
    /// Returns an empty inventory for the data under `root`.
    pub fn new(media: Media, root: &Path) -> Self {
        Self {
            media,
            root: root.into(),
            files: HashMap::new(),
            unreadable_paths: Vec::new(),
            used_sample_splits: Vec::new(),
            skipped: Vec::new(),
            split_errors: Vec::new(),
            findings: Vec::new(),
        }
    }

    /// Adds everything in `scan`, with its files pending.
    pub fn add_scan(&mut self, scan: &DirectoryScan) {
        self.files.reserve(scan.files.len());
        scan.files.iter().for_each(|file| self.add_file(file));
        scan.pruned.iter().for_each(|pruned| self.exclude_without_finding(&pruned.path, pruned.reason));
        for finding in &scan.errors {
            self.unreadable_paths.push(finding.file.clone().into());
            self.skip_samples(0, Splits::NONE, [Path::new(&finding.file)], finding.clone());
        }
    }

    /// Adds a pending file, unless it is known.
    pub fn add_file(&mut self, file: &Path) {
        self.files.entry(file.into()).or_insert(FileStatus::Pending);
    }

    pub fn is_pending(&self, file: &Path) -> bool {
        matches!(self.files.get(file.as_os_str()), Some(FileStatus::Pending))
    }

    /// Records that a pending file belongs to a sample that is still to be checked.
    pub fn claim_file(&mut self, file: &Path) {
        if let Some(status @ FileStatus::Pending) = self.files.get_mut(file.as_os_str()) {
            *status = FileStatus::Claimed;
        }
    }

    pub fn add_finding(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    /// Records a file that describes the data, such as a class list or a split list.
    pub fn use_file(&mut self, file: &Path) {
        match self.files.get_mut(file.as_os_str()) {
            Some(status) => *status = FileStatus::Used,
            None => drop(self.files.insert(file.into(), FileStatus::Used)),
        }
    }

    /// Records a usable sample, and the `files` that it comes from.
    pub fn use_sample<'a>(&mut self, splits: Splits, files: impl IntoIterator<Item = &'a Path>) {
        self.used_sample_splits.push(splits);
        files.into_iter().for_each(|file| self.use_file(file));
    }

    fn set_unless_used(&mut self, file: &Path, new_status: FileStatus) {
        let status = self.files.entry(file.into()).or_insert(FileStatus::Pending);
        if !matches!(status, FileStatus::Used) {
            *status = new_status;
        }
    }

    /// Records samples that were meant to be used and cannot be. They count towards the skip limit of `splits`. Of their
    /// `files`, those that no usable sample comes from are skipped.
    pub fn skip_samples<'a>(
        &mut self,
        sample_count: usize,
        splits: Splits,
        files: impl IntoIterator<Item = &'a Path>,
        finding: Finding,
    ) {
        let finding_index = self.findings.len();
        files.into_iter().for_each(|file| self.set_unless_used(file, FileStatus::Skipped(finding_index)));
        self.skipped.push(SkippedSamples { splits: splits.resolve_trainval(), sample_count, finding_index });
        self.findings.push(finding.with_level(Level::Skipped));
    }

    /// Records that `file` is not part of the data. `finding` gives the reason, and is reported as a note.
    pub fn exclude_file(&mut self, file: &Path, finding: Finding) {
        self.set_unless_used(file, FileStatus::Excluded { reason: finding.message.clone(), is_certain: false });
        let finding = if finding.file.is_empty() { finding.file(file) } else { finding };
        self.findings.push(finding.with_level(Level::Note));
    }

    /// Like [`exclude_file`](Self::exclude_file), for a file that is not expected to be used or that another finding
    /// covers.
    pub fn exclude_without_finding(&mut self, file: &Path, reason: &str) {
        self.set_unless_used(file, FileStatus::Excluded { reason: reason.into(), is_certain: true });
    }

    /// Records that an unknown number of samples of `splits` cannot be read, which stops a command that needs them.
    pub fn fail_split(&mut self, splits: Splits, finding: Finding) {
        if self.files.contains_key(std::ffi::OsStr::new(&finding.file)) {
            self.exclude_without_finding(Path::new(&finding.file), &finding.message);
        }
        self.split_errors.push((splits.resolve_trainval(), finding.with_level(Level::Error)));
    }

    /// Returns the splits that have skipped samples or errors. They are declared, although they may have no usable sample.
    pub fn get_splits_with_errors(&self) -> Splits {
        let errors = self.split_errors.iter().map(|(splits, _)| *splits);
        self.skipped.iter().map(|entry| entry.splits).chain(errors).collect()
    }

    /// Fails the train or val split if file names declare it, none of those files gave a sample, and another split
    /// would replace it. `listed` are the splits of the samples that the readers found.
    pub fn check_named_splits(&mut self, listed: Splits) {
        let listed = listed | self.get_splits_with_errors();
        let missing = match listed {
            Splits::NONE => return,
            _ if !listed.intersects(Splits::TRAIN) => Splits::TRAIN,
            _ if !listed.intersects(Splits::VAL) => Splits::VAL,
            _ => return,
        };
        let declares_split = |path: &&Path| {
            let relative = path.strip_prefix(&self.root).unwrap_or(Path::new(""));
            let is_media = (self.media.is_media)(path);
            let named = if is_media { parent_directory(relative) } else { relative };
            // Ultralytics and others leave logs and plots called `val_...` and `runs/val` near the data.
            let is_output = split_words(&named.to_string_lossy().to_lowercase())
                .any(|word| matches!(word, "runs" | "results" | "predictions" | "log" | "logs" | "output" | "outputs"));
            Splits::from_path(named).resolve_trainval() == missing && !is_output
        };
        let unused = self.files.iter().filter(|(_, status)| {
            matches!(status, FileStatus::Pending | FileStatus::Excluded { is_certain: false, .. })
        });
        let unused = unused.map(|(path, _)| Path::new(path)).filter(|path| self.is_data_file(path));
        let candidates = unused.chain(self.unreadable_paths.iter().map(PathBuf::as_path)).filter(declares_split);
        let Some(path) = candidates.min_by_key(|path| ((self.media.is_media)(path), *path)) else { return };
        let name = missing.join_names();
        let message = format!("this belongs to the {name} split, for which no labels could be read");
        let alternative = if missing == Splits::VAL { "give --val none" } else { "give another split's path as DATA" };
        let hint = format!("add or correct that split's labels (docs/data.md has the formats), or {alternative}");
        self.split_errors.push((missing, Finding::error(Code::UnreadableSplit, message).file(path).hint(hint)));
    }

    fn is_data_file(&self, path: &Path) -> bool {
        let is_documentation =
            || ["readme", "license", "licence"].iter().any(|prefix| lowercase_file_name(path).starts_with(prefix));
        (self.media.is_media)(path) || (LABEL_EXTENSIONS.contains(&&*lowercase_extension(path)) && !is_documentation())
    }

    /// Returns an error if more than `max_skipped` of the samples of the split `scope` are skipped. With a `scope` of
    /// `None`, the skipped samples outside the `checked` splits are compared with all used samples.
    fn check_skip_limit(&self, scope: Option<Splits>, checked: Splits, max_skipped: f64) -> Option<Finding> {
        let is_in_scope = |entry: &&SkippedSamples| {
            scope.map_or(!entry.splits.intersects(checked), |split| entry.splits.intersects(split))
        };
        let skipped_entries = || self.skipped.iter().filter(is_in_scope);
        let skipped_count: usize = skipped_entries().map(|entry| entry.sample_count).sum();
        let used_count =
            self.used_sample_splits.iter().filter(|splits| scope.is_none_or(|split| splits.intersects(split))).count();
        // A single skipped sample is tolerated, however small the split is.
        let is_within_limit =
            skipped_count <= 1 || skipped_count as f64 <= max_skipped * (skipped_count + used_count) as f64;
        let is_optional = scope == Some(Splits::TEST) && max_skipped >= 1.0;
        if skipped_count == 0 || is_optional || (is_within_limit && used_count > 0) {
            return None;
        }
        let location = scope.map_or(String::new(), |splits| format!(" of the {} split", splits.join_names()));
        let total = format_count(skipped_count + used_count, self.media.noun);
        let causes = skipped_entries().map(|entry| &self.findings[entry.finding_index]);
        let mut error = Finding::too_much_skipped(&format!("{skipped_count} of the {total}{location}"), causes);
        if used_count > 0 {
            error.hint += "; --set max_skipped=1 continues with the remaining samples";
        }
        Some(error.file(&self.root))
    }

    /// Gives every pending file its status, and moves the findings and the file report into `summary`. `needed` are the
    /// splits that the command uses, or `None` for all of the data. Errors in other splits become notes.
    pub fn close(mut self, needed: Option<Splits>, max_skipped: f64, summary: &mut Summary) {
        let pending =
            self.files.iter().filter(|(_, status)| matches!(status, FileStatus::Pending | FileStatus::Claimed));
        let mut pending: Vec<PathBuf> = pending.map(|(path, _)| path.into()).collect();
        pending.sort_unstable_by(|first, second| first.as_os_str().cmp(second.as_os_str()));
        let noun = self.media.noun;
        for path in pending {
            if (self.media.is_media)(&path) {
                let finding =
                    Finding::note(self.media.unlabeled_code, format!("this {noun} has no labels, and is not used"));
                self.exclude_file(&path, finding);
            } else if self.is_data_file(&path) {
                let finding = Finding::note(
                    Code::UnusedFile,
                    format!("this file holds no labels for these {noun}s in a known format, and is not used"),
                );
                self.exclude_file(&path, finding);
            } else {
                self.exclude_without_finding(&path, &format!("not a label file or {noun}"));
            }
        }
        let declared = self.used_sample_splits.iter().copied().collect::<Splits>() | self.get_splits_with_errors();
        let has_splits = declared.count() > 1 || needed.is_some();
        let checked = if has_splits { declared } else { Splits::NONE };
        let scopes = checked.iter().map(|(split, _)| split);
        let scopes = scopes.filter(|&split| needed.is_none_or(|needed| needed.intersects(split)));
        let scopes =
            scopes.map(Some).chain(needed.is_none_or(|needed| needed.intersects(Splits::TRAIN)).then_some(None));
        let limit_error = scopes.into_iter().find_map(|scope| self.check_skip_limit(scope, checked, max_skipped));
        let mut report = FileReport::default();
        for (path, status) in &self.files {
            match status {
                FileStatus::Used | FileStatus::Pending | FileStatus::Claimed => report.used += 1,
                FileStatus::Skipped(index) => report.add_skipped(path.as_ref(), &self.findings[*index].message),
                FileStatus::Excluded { reason, .. } => report.add_excluded(path.as_ref(), reason),
            }
        }
        summary.files.merge(report);
        summary.findings.append(&mut self.findings);
        for (splits, finding) in self.split_errors {
            let is_needed = splits.is_empty() || needed.is_none_or(|needed| needed.intersects(splits));
            summary.findings.push(if is_needed { finding } else { finding.with_level(Level::Note) });
        }
        summary.findings.extend(limit_error);
    }
}
