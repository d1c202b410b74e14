//! What is declared about one setting, and about a struct of them.

use std::ops::RangeBounds;

use checkrail_findings::Result;

use crate::constraint::{Constraint, Number, Numeric};
use crate::error::bad_setting;

/// A struct or enum whose serialized form is a flat map of settings. [`settings!`](crate::settings) implements it.
pub trait SettingGroup {
    /// Returns the declaration of every key that a value of this type can have, in serialization order.
    fn declarations() -> Vec<Setting>;

    /// Fails on the first setting whose value is outside its declared range. Flattened groups are checked too.
    fn check_ranges(&self) -> Result<()>;
}

/// The declaration of one setting. Each builder method is also an option of `#[setting(..)]`.
#[derive(Clone, Debug)]
pub struct Setting {
    pub key: &'static str,
    /// The field's doc comment, on one line.
    pub description: String,
    pub standard_term: Option<&'static str>,
    pub constraint: Option<Constraint>,
    pub is_mutable_on_resume: bool,
    pub is_path: bool,
    pub is_nullable: bool,
}

impl Setting {
    pub fn new(key: &'static str, description: &str) -> Self {
        Self {
            key,
            description: description.trim().into(),
            standard_term: None,
            constraint: None,
            is_mutable_on_resume: false,
            is_path: false,
            is_nullable: false,
        }
    }

    /// Sets the name that other frameworks use for this setting. It is suggested in errors, and is not an alias.
    /// Giving the key itself means that it has no other term.
    pub fn term(self, standard_term: &'static str) -> Self {
        Self { standard_term: (standard_term != self.key).then_some(standard_term), ..self }
    }

    /// Requires every number in the value to be in `range`.
    pub fn range<T: Into<Number> + Copy>(self, range: impl RangeBounds<T>) -> Self {
        Self { constraint: Some(Constraint::from_range(&range)), ..self }
    }

    /// Requires every number in the value to be greater than `bound`.
    pub fn greater_than(self, bound: impl Into<Number>) -> Self {
        Self { constraint: Some(Constraint::GreaterThan(bound.into())), ..self }
    }

    /// Requires every number in the value to be among `choices`.
    pub fn one_of<T: Into<Number>>(self, choices: impl IntoIterator<Item = T>) -> Self {
        Self { constraint: Some(Constraint::OneOf(choices.into_iter().map(T::into).collect())), ..self }
    }

    /// Lets a resumed run change the setting. A change to any other setting would make it a different run.
    pub fn mutable_on_resume(self) -> Self {
        Self { is_mutable_on_resume: true, ..self }
    }

    /// Marks a value that may be a path. Checkpoints store it as an absolute path, and no output may replace its file.
    pub fn path(self) -> Self {
        Self { is_path: true, ..self }
    }

    /// Marks an optional setting to which some model or data set gives a default value. A run's `config.toml` then
    /// writes `none` for it, since omitting it would restore that default.
    pub fn nullable(self) -> Self {
        Self { is_nullable: true, ..self }
    }

    /// Fails if a number in `value` violates the constraint.
    pub fn check_value(&self, value: &impl Numeric) -> Result<()> {
        let Some(constraint) = &self.constraint else { return Ok(()) };
        let Some(invalid) = value.to_numbers().into_iter().find(|&number| !constraint.contains(number)) else {
            return Ok(());
        };
        Err(bad_setting(self.key, format!("{}, got {invalid}", constraint.format_requirement()))
            .hint(&self.description))
    }
}
