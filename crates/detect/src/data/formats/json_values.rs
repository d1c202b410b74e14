//! Lenient access to JSON values, so that a malformed annotation does not fail its whole file.

use serde::Deserialize;
use serde_json::Value;

use crate::data::record::parse_number;

/// Returns a number, a string or a Boolean as text: tools disagree about which an id is.
pub fn to_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string().trim_end_matches(".0").into(),
    }
}

pub fn to_number(value: &Value) -> Result<f32, String> {
    value.as_f64().map_or_else(|| parse_number(&to_text(value)), |number| Ok(number as f32))
}

/// Returns the numbers of a list, or of a list of lists.
pub fn to_numbers(value: &Value) -> Result<Vec<f32>, String> {
    let items = value.as_array().ok_or_else(|| format!("{value} is not a list"))?;
    items
        .iter()
        .flat_map(|item| item.as_array().map_or(std::slice::from_ref(item), Vec::as_slice))
        .map(to_number)
        .collect()
}

/// Returns the items of a list, and none for any other value.
pub fn list_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A value as [`to_text`] gives it.
#[derive(Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Value")]
pub struct Scalar(pub Box<str>);

impl From<Value> for Scalar {
    fn from(value: Value) -> Self {
        Self(to_text(&value).into())
    }
}
