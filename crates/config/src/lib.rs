//! Declarations of settings, and the user's overrides of them.
//!
//! A setting is declared once, as a field of a struct inside [`settings!`]. Range checks, the suggestion for an unknown
//! key, the rules for resuming and the test of `docs/settings.md` all read that declaration.

mod constraint;
mod declaration;
mod error;
mod macros;
mod overrides;

pub use constraint::{Constraint, Number, Numeric};
pub use declaration::{Setting, SettingGroup};
pub use error::{bad_setting, ensure_setting};
pub use overrides::{Overrides, to_json_map};

/// The result type in the code that [`settings!`] generates.
#[doc(hidden)]
pub type CheckResult = checkrail_findings::Result<()>;
