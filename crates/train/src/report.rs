//! Writing a run's `report.html` during training, at a bounded fraction of the run's time.

use std::time::{Duration, Instant};

use checkrail_findings::Result;
use checkrail_report::{Section, render_page};

use crate::curves::plot_metrics;
use crate::run_directory::RunDirectory;

/// Report sections that are expensive to build, and are built only when the report is written.
pub type LazySections<'a> = Box<dyn FnOnce() -> Vec<Section> + Send + Sync + 'a>;

const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(10);
/// The interval between writes is at least this many times the duration of the last write.
const WRITE_INTERVAL_FACTOR: u32 = 200;

struct ValidationReport<'a> {
    /// The step and the main metrics.
    summary: String,
    /// Builds `sections` on the first write, and is `None` afterwards.
    pending_sections: Option<LazySections<'a>>,
    sections: Vec<Section>,
}

pub(crate) struct ReportWriter<'a> {
    /// The sections on the plan and the data.
    plan_sections: Vec<Section>,
    validation: Option<ValidationReport<'a>>,
    next_write_time: Instant,
}

impl<'a> ReportWriter<'a> {
    pub fn new(plan_sections: Vec<Section>) -> Self {
        Self { plan_sections, validation: None, next_write_time: Instant::now() }
    }

    pub fn has_validation(&self) -> bool {
        self.validation.is_some()
    }

    /// Replaces the validation that the report shows.
    pub fn set_validation(&mut self, summary: String, sections: LazySections<'a>) {
        self.validation = Some(ValidationReport { summary, pending_sections: Some(sections), sections: Vec::new() });
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next_write_time
    }

    /// Writes the report into `run_directory`, with `status` below its title.
    pub fn write(&mut self, run_directory: &RunDirectory, status: &str) -> Result<()> {
        let start_time = Instant::now();
        self.next_write_time = start_time + MIN_WRITE_INTERVAL;
        let mut status = status.to_string();
        if let Some(validation) = &mut self.validation {
            if let Some(build_sections) = validation.pending_sections.take() {
                validation.sections = build_sections();
            }
            status = format!("{status}. {}", validation.summary);
        }
        let curves = plot_metrics(run_directory.open_metrics()?);
        let findings = Section::findings(&run_directory.findings.to_grouped());
        let mut validation_sections = self.validation.iter().flat_map(|validation| &validation.sections);
        let main_scores = validation_sections.next();
        let sections = main_scores
            .into_iter()
            .chain(&curves)
            .chain([&findings])
            .chain(validation_sections)
            .chain(&self.plan_sections);
        run_directory.write_report(&render_page(&run_directory.path.to_string_lossy(), &status, sections))?;
        self.next_write_time = Instant::now() + MIN_WRITE_INTERVAL.max(WRITE_INTERVAL_FACTOR * start_time.elapsed());
        Ok(())
    }
}
