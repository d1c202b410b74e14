//! The finding type, and its form on the terminal.

use std::fmt::{self, Display};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::code::Code;
use crate::text::{escape_control_chars, write_stderr};

/// The number of findings with one code that commands other than `check` print.
pub const MAX_PRINTED_PER_CODE: usize = 5;

pub type Result<T> = std::result::Result<T, Finding>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// Information; the data is used unchanged.
    Note,
    /// The data was corrected in memory. Its file is unchanged.
    Repaired,
    /// The item is not used.
    Skipped,
    /// The command fails.
    Error,
}

/// Fields that do not apply are empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Finding {
    pub code: Code,
    pub level: Level,
    pub file: String,
    /// The location within `file`, such as `line 3`, or a setting or step.
    pub place: String,
    pub message: String,
    /// How to fix the cause.
    pub hint: String,
    /// The other locations of a grouped finding.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub occurrences: Box<[Occurrence]>,
}

/// A further location of a grouped finding.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Occurrence {
    pub file: String,
    pub place: String,
    pub message: String,
}

impl Finding {
    pub fn new(level: Level, code: Code, message: impl Display) -> Self {
        Self {
            code,
            level,
            file: String::new(),
            place: String::new(),
            message: message.to_string(),
            hint: String::new(),
            occurrences: Box::default(),
        }
    }

    pub fn note(code: Code, message: impl Display) -> Self {
        Self::new(Level::Note, code, message)
    }

    pub fn repaired(code: Code, message: impl Display) -> Self {
        Self::new(Level::Repaired, code, message)
    }

    pub fn skipped(code: Code, message: impl Display) -> Self {
        Self::new(Level::Skipped, code, message)
    }

    pub fn error(code: Code, message: impl Display) -> Self {
        Self::new(Level::Error, code, message)
    }

    pub fn cannot_read(path: &Path, cause: impl Display) -> Self {
        Self::error(Code::CannotRead, format!("cannot read this: {cause}"))
            .file(path)
            .hint("check the path and its permissions")
    }

    pub fn cannot_write(path: &Path, cause: impl Display) -> Self {
        let hint = "check the free disk space and the directory's permissions";
        Self::error(Code::CannotWrite, format!("cannot write this: {cause}")).file(path).hint(hint)
    }

    pub fn out_of_memory(message: impl Display) -> Self {
        Self::error(Code::OutOfMemory, message).hint("lower --batch or --imgsz")
    }

    /// Returns the error for a GPU that failed during an operation.
    pub fn device_failure(message: impl Display) -> Self {
        Self::error(Code::Internal, message)
            .hint("check whether `nvidia-smi` reports an error; continue a run with --resume, also with --device cpu")
    }

    /// Returns the error for a collective operation that failed, or a rank that exited.
    pub fn rank_failure(message: impl Display) -> Self {
        Self::error(Code::Ranks, message).hint("continue the run with --resume")
    }

    /// Returns the error for a bug in checkrail.
    pub fn internal(message: impl Display) -> Self {
        Self::error(Code::Internal, message).hint("this is a bug in checkrail; please report it")
    }

    pub fn file(self, path: &Path) -> Self {
        Self { file: path.display().to_string(), ..self }
    }

    pub fn place(self, place: impl Display) -> Self {
        Self { place: place.to_string(), ..self }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: hint.to_string(), ..self }
    }

    pub fn with_level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Returns `FILE, PLACE: MESSAGE`, without the parts that are empty.
    pub fn format_with_location(&self) -> String {
        let location: Vec<&str> = [&*self.file, &*self.place].into_iter().filter(|part| !part.is_empty()).collect();
        escape_control_chars(&if location.is_empty() {
            self.message.clone()
        } else {
            format!("{}: {}", location.join(", "), self.message)
        })
    }
}

impl Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}[{}]: {}", self.level, self.code, self.format_with_location())?;
        if !self.occurrences.is_empty() {
            write!(formatter, "\n  and {} more like it; `checkrail check --json` lists them", self.occurrences.len())?;
        }
        if self.hint.is_empty() { Ok(()) } else { write!(formatter, "\n  hint: {}", escape_control_chars(&self.hint)) }
    }
}

impl std::error::Error for Finding {}

/// Prints `findings` to standard error, errors last. Of each level and code it prints up to `max_per_code`, and counts
/// the rest.
pub fn print_findings(findings: &[Finding], max_per_code: usize) {
    let mut sorted: Vec<&Finding> = findings.iter().collect();
    sorted.sort_by_key(|finding| (finding.level, finding.code));
    for group in sorted.chunk_by(|left, right| left.level == right.level && left.code == right.code) {
        let (printed, omitted) = group.split_at(group.len().min(max_per_code));
        for (index, finding) in printed.iter().enumerate() {
            let next_has_same_hint = printed.get(index + 1).is_some_and(|next| next.hint == finding.hint);
            write_stderr(Finding::clone(finding).hint(if next_has_same_hint { "" } else { &finding.hint }));
        }
        if !omitted.is_empty() {
            write_stderr(format_args!("  and {} more of this kind; `checkrail check` lists them all", omitted.len()));
        }
    }
}
