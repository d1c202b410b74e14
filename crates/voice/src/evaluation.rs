//! Evaluating a trained voice on a dataset.

use std::path::Path;

use checkrail_config::{Overrides, SettingGroup};
use checkrail_findings::{Code, Finding, Result, Summary};

use crate::data::partition::{count_clips, load_scored_clips};
use crate::data::{ClipValidator, DatasetIndex, Rules, format_1};
use crate::history::load_split_record;
use crate::metrics::{Scores, score_clips};
use crate::settings::{ALL_SPEAKERS, ReadOptions};
use crate::voice::Voice;

impl Voice {
    /// Applies `overrides` to the training run's read options if `data` is one of its datasets, and else to the
    /// defaults.
    fn resolve_read_options(&self, data: &Path, overrides: &Overrides) -> Result<ReadOptions> {
        overrides.check_declared(&ReadOptions::declarations())?;
        let is_same_dataset = |run_data: &String| {
            data.canonicalize()
                .is_ok_and(|data| Path::new(run_data).canonicalize().is_ok_and(|run_data| run_data == data))
        };
        let mut options = ReadOptions::default();
        if is_same_dataset(&self.settings.data) || self.settings.val.as_ref().is_some_and(is_same_dataset) {
            options = self.settings.read_options.clone();
            if format_1::is_format_1_run(&self.metadata) {
                options.speaker = Some(ALL_SPEAKERS.into());
            }
        }
        let options = overrides.resolve(options)?;
        options.check_ranges().map(|()| options)
    }

    /// Scores the voice on `split` of `data`. The default is `val`, else `test`, else the clips that the training run
    /// held out, else all clips. Findings and counts are added to `summary`.
    pub fn evaluate(&self, data: &Path, split: Option<&str>, summary: &mut Summary) -> Result<Scores> {
        self.evaluate_with(data, split, &Overrides::default(), summary)
    }

    /// Like [`evaluate`](Self::evaluate), with `overrides` of the settings that control how `data` is read.
    pub fn evaluate_with(
        &self,
        data: &Path,
        split: Option<&str>,
        overrides: &Overrides,
        summary: &mut Summary,
    ) -> Result<Scores> {
        let mut index = DatasetIndex::read(data, &self.resolve_read_options(data, overrides)?, Rules::Current)?;
        index.expand_texts(self.settings.language.unwrap_or_default());
        let record = load_split_record(&self.settings, &self.metadata, &self.path, data, &mut summary.findings)?;
        let validator =
            ClipValidator { vocabulary: &self.vocabulary, cache: &self.cache, max_seconds: self.settings.max_seconds };
        let clips = load_scored_clips(index, split, record.as_ref(), validator, summary)?;
        summary.counts = count_clips(clips.iter(), &self.vocabulary);
        let (scores, findings) = score_clips(&self.get_synthesizer(), &clips, &self.cache, self.trained_stage)?;
        summary.findings.extend(findings);
        summary.group_findings();
        scores
            .ok_or_else(|| Finding::error(Code::TooMuchSkipped, "no clip can be read, so there is no score").file(data))
    }
}
