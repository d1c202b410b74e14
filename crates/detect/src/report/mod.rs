//! The sections of a detector's HTML report, on its data and on its validation results.

mod audit;
mod confusion;
mod data;
mod diagnosis;
mod thumbnail;
mod validation;

pub use audit::build_audit_sections;
pub use data::{build_data_sections, build_preview_section};
pub(crate) use diagnosis::diagnose_low_score;
pub use validation::ScoredImages;
