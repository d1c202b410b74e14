//! The progress line. A terminal redraws it, and any other standard error gets it at intervals.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use checkrail_findings::{Code, Finding, MAX_PRINTED_PER_CODE, write_stderr};
use indicatif::{ProgressBar, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(15);

/// Formats `seconds` as `42s`, `3m 5s` or `2h 10m`.
pub fn format_duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
    }
}

/// Returns the line of a plan with its estimated time and memory.
pub fn format_cost(seconds: f64, bytes: u64) -> String {
    format!("cost    about {} and {:.1} GiB of memory", format_duration(seconds), crate::memory::to_gibibytes(bytes))
}

/// Prints the first [`MAX_PRINTED_PER_CODE`] distinct findings of each code.
#[derive(Default)]
pub struct FindingPrinter {
    printed: HashMap<Code, HashSet<Finding>>,
}

impl FindingPrinter {
    pub fn print_finding(&mut self, finding: &Finding) {
        let printed = self.printed.entry(finding.code).or_default();
        if printed.len() > MAX_PRINTED_PER_CODE || !printed.insert(finding.clone()) {
            return;
        }
        if printed.len() > MAX_PRINTED_PER_CODE {
            write_stderr(format_args!("further findings with the code {} are not printed", finding.code));
        } else {
            write_stderr(finding);
        }
    }
}

pub struct Progress {
    bar: ProgressBar,
    last_log_time: Option<Instant>,
    printer: FindingPrinter,
}

impl Progress {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{bar:20} {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
        Self { bar: ProgressBar::new(1000).with_style(style), last_log_time: None, printer: FindingPrinter::default() }
    }

    /// `fraction` is the completed part of the run, from 0 to 1.
    pub fn update(&mut self, fraction: f64, line: String) {
        if !self.bar.is_hidden() {
            self.bar.set_position((1000.0 * fraction) as u64);
            self.bar.set_message(line);
        } else if self.last_log_time.is_none_or(|time| time.elapsed() >= LOG_INTERVAL) {
            self.last_log_time = Some(Instant::now());
            write_stderr(line);
        }
    }

    pub fn print_finding(&mut self, finding: &Finding) {
        self.bar.suspend(|| self.printer.print_finding(finding));
    }

    /// Prints `line` above the progress bar.
    pub fn print_line(&self, line: impl std::fmt::Display) {
        self.bar.suspend(|| write_stderr(line));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
