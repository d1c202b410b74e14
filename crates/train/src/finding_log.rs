//! A run's findings, and their file.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};

use checkrail_findings::{Code, Finding, Occurrence, Result, group_findings, write_atomically};

pub(crate) const FINDINGS_FILE: &str = "findings.json";

/// Holds each location once, however often a run reports it, and saves the findings grouped by cause.
pub struct FindingLog {
    path: PathBuf,
    /// One for each location.
    findings: Vec<Finding>,
    /// `findings` with absolute paths, which a resumed run uses for its data.
    seen: HashSet<Finding>,
    is_saved: bool,
}

/// Returns a finding for each location of `finding`.
fn split_occurrences(mut finding: Finding) -> Vec<Finding> {
    let occurrences = std::mem::take(&mut finding.occurrences).into_vec().into_iter();
    let others =
        occurrences.map(|Occurrence { file, place, message }| Finding { file, place, message, ..finding.clone() });
    std::iter::once(finding.clone()).chain(others).collect()
}

fn to_absolute(finding: &Finding) -> Finding {
    path::absolute(&finding.file).map_or_else(|_| finding.clone(), |path| finding.clone().file(&path))
}

impl FindingLog {
    pub(crate) fn new(run_directory: &Path) -> Self {
        Self { path: run_directory.join(FINDINGS_FILE), findings: Vec::new(), seen: HashSet::new(), is_saved: false }
    }

    /// Adds the findings that earlier commands saved. If their file is unusable, returns a finding that says so.
    pub fn load_saved(&mut self) -> Option<Finding> {
        let saved = fs::read(&self.path).and_then(|bytes| Ok(serde_json::from_slice::<Vec<Finding>>(&bytes)?));
        match saved {
            Ok(findings) => {
                // A resumed run has passed its data check again.
                self.add(findings.into_iter().filter(|finding| finding.code != Code::DataLost));
                None
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            Err(cause) => Some(
                Finding::skipped(Code::CannotRead, format!("cannot read the run's earlier findings: {cause}"))
                    .file(&self.path)
                    .hint("the file is replaced, with the findings of this command"),
            ),
        }
    }

    /// Returns the locations that are new.
    pub fn add(&mut self, findings: impl IntoIterator<Item = Finding>) -> &[Finding] {
        let old_count = self.findings.len();
        let locations = findings.into_iter().flat_map(split_occurrences);
        self.findings.extend(locations.filter(|finding| self.seen.insert(to_absolute(finding))));
        self.is_saved &= self.findings.len() == old_count;
        &self.findings[old_count..]
    }

    /// Removes findings that no longer hold.
    pub(crate) fn remove_code(&mut self, code: Code) {
        self.findings.retain(|finding| finding.code != code);
        self.seen.retain(|finding| finding.code != code);
        self.is_saved = false;
    }

    pub(crate) fn to_grouped(&self) -> Vec<Finding> {
        group_findings(self.findings.clone())
    }

    /// Writes the file if anything has changed.
    pub fn save(&mut self) -> Result<()> {
        if !self.is_saved {
            write_atomically(&self.path, |file| file.write_all(&serde_json::to_vec_pretty(&self.to_grouped())?))?;
            self.is_saved = true;
        }
        Ok(())
    }
}
