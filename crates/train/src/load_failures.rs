//! The limit on samples that become unreadable during a run.

use std::collections::{HashSet, VecDeque};

use checkrail_findings::{Code, Finding, Level, Result};

/// The fraction of a split that may fail to load.
const MAX_FAILED_FRACTION: f64 = 0.2;
/// Samples are shuffled, so if over half of this many consecutive loads fail, the split is far beyond the limit.
const WINDOW_LENGTH: usize = 128;

/// Returns the number of samples that a batch load or a validation with these `findings` skipped.
pub fn count_skipped_samples(findings: &[Finding]) -> usize {
    findings.iter().filter(|finding| finding.level == Level::Skipped).map(|finding| 1 + finding.occurrences.len()).sum()
}

/// Returns whether `failed_count` unreadable samples in a split of `sample_count` must stop the run. A single sample
/// does not, unless it is the whole split.
pub fn exceeds_failure_limit(failed_count: usize, sample_count: usize) -> bool {
    let exceeds_fraction = failed_count > 1 && failed_count as f64 > MAX_FAILED_FRACTION * sample_count as f64;
    exceeds_fraction || failed_count >= sample_count
}

/// The training samples that failed to load. Every rank records the same loads, so all reach the same decision.
pub struct LoadFailureTracker {
    sample_count: usize,
    /// The indices of the samples whose latest load failed.
    failed_samples: HashSet<usize>,
    /// Whether each of the last [`WINDOW_LENGTH`] loads failed.
    recent_failures: VecDeque<bool>,
}

impl LoadFailureTracker {
    pub fn new(sample_count: usize) -> Self {
        Self { sample_count, failed_samples: HashSet::new(), recent_failures: VecDeque::new() }
    }

    pub fn record_load(&mut self, sample_index: usize, has_failed: bool) {
        if has_failed {
            self.failed_samples.insert(sample_index);
        } else {
            self.failed_samples.remove(&sample_index);
        }
        self.recent_failures.push_front(has_failed);
        self.recent_failures.truncate(WINDOW_LENGTH);
    }

    /// Fails with [`Code::DataLost`] if too many samples are unreadable.
    pub fn check_limit(&self) -> Result<()> {
        let failed_count = self.failed_samples.len();
        let recent_count = self.recent_failures.iter().filter(|&&has_failed| has_failed).count();
        if !exceeds_failure_limit(failed_count, self.sample_count) && 2 * recent_count <= WINDOW_LENGTH {
            return Ok(());
        }
        let message =
            format!("at least {failed_count} of the {} training samples can no longer be read", self.sample_count);
        Err(Finding::error(Code::DataLost, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_unreadable_data_set_is_detected_within_the_window() {
        let mut tracker = LoadFailureTracker::new(1_000_000);
        (0..100_000).for_each(|sample_index| tracker.record_load(sample_index, sample_index % 10 == 0));
        assert_eq!(tracker.check_limit(), Ok(()));
        (0..WINDOW_LENGTH).for_each(|offset| tracker.record_load(100_000 + offset, true));
        assert_eq!(tracker.check_limit().unwrap_err().code, Code::DataLost);
    }
}
