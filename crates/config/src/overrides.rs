//! The user's `key = value` pairs, which replace defaults. Flags, `--set` and `--config` all become [`Overrides`].

use std::path::Path;

use checkrail_findings::{Code, Finding, Result, closest_match, read_text};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::declaration::Setting;
use crate::error::bad_setting;

/// Each of these sets the length of a run.
const RUN_LENGTH_KEYS: [&str; 3] = ["epochs", "steps", "time"];

/// Serializes a group of settings. Going through text keeps the short decimal form of an f32 such as 0.05.
pub fn to_json_map(settings: &impl Serialize) -> Map<String, Value> {
    serde_json::to_string(settings).and_then(|text| serde_json::from_str(&text)).unwrap_or_default()
}

/// Values for settings, by key.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    values: Map<String, Value>,
}

impl From<Map<String, Value>> for Overrides {
    fn from(values: Map<String, Value>) -> Self {
        Self { values }
    }
}

impl Overrides {
    /// Reads a TOML file. A key inside a section becomes `section.key`, which [`Self::check_declared`] rejects.
    pub fn from_file(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let table: toml::Table = toml::from_str(&text).map_err(|cause| {
            let preceding_text = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            Finding::error(Code::BadSetting, cause.message())
                .file(path)
                .place(format!("line {}", preceding_text.matches('\n').count() + 1))
                .hint("write TOML: one `key = value` a line")
        })?;
        let mut values = Map::new();
        for (key, value) in to_json_map(&table) {
            match value {
                Value::Object(section) => {
                    values.extend(section.into_iter().map(|(name, value)| (format!("{key}.{name}"), value)))
                }
                value => drop(values.insert(key, value)),
            }
        }
        Ok(Self { values })
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.values.insert(key.into(), value.into());
        self
    }

    /// Adds an `assignment` of the form `key=value`. A value that is not valid TOML is a string.
    pub fn parse_assignment(&mut self, assignment: &str) -> Result<()> {
        let Some((key, text)) = assignment.split_once('=') else {
            return Err(bad_setting(assignment, "has no value").hint("write --set key=value"));
        };
        let parsed = text.trim().parse::<toml::Value>().ok().and_then(|value| serde_json::to_value(value).ok());
        self.set(&key.trim().replace('-', "_"), parsed.unwrap_or_else(|| text.trim().into()));
        Ok(())
    }

    /// Adds the values of `higher_priority`. If it sets a run length, that replaces every run length of `self`.
    pub fn merge(mut self, higher_priority: Self) -> Self {
        if higher_priority.has_run_length() {
            self.values.retain(|key, _| !RUN_LENGTH_KEYS.contains(&key.as_str()));
        }
        self.values.extend(higher_priority.values);
        self
    }

    /// Returns whether `epochs`, `steps` or `time` is set.
    pub fn has_run_length(&self) -> bool {
        RUN_LENGTH_KEYS.iter().any(|key| self.contains_key(key))
    }

    /// Returns whether `key` has a value other than null.
    pub fn contains_key(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| !value.is_null())
    }

    /// Returns a copy that lacks `key`.
    pub fn without(&self, key: &str) -> Self {
        let mut values = self.values.clone();
        values.shift_remove(key);
        Self { values }
    }

    /// Returns the value of `key`, if it is a string.
    pub fn get_str(&self, key: &str) -> Option<&str> {
        self.values.get(key)?.as_str()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Fails on a key that is not among `declarations`, and suggests the setting with the closest key or standard term.
    pub fn check_declared(&self, declarations: &[Setting]) -> Result<()> {
        let is_unknown = |key: &&str| declarations.iter().all(|setting| setting.key != *key);
        self.keys().find(is_unknown).map_or(Ok(()), |key| Err(unknown_setting(key, declarations)))
    }

    /// Returns `defaults` with every overridden field replaced. The value `none` clears an optional setting. Keys that
    /// `T` does not have are ignored.
    pub fn resolve<T: Serialize + DeserializeOwned>(&self, defaults: T) -> Result<T> {
        let mut fields = to_json_map(&defaults);
        let mut resolved = defaults;
        for (key, value) in self.values.iter().filter(|(key, _)| fields.contains_key(*key)).collect::<Vec<_>>() {
            let mut deserialize_with = |value: Value| {
                fields.insert(key.clone(), value);
                T::deserialize(&fields)
            };
            resolved = match deserialize_with(value.clone()) {
                Err(cause) if value == "none" => deserialize_with(Value::Null).map_err(|_| cause),
                // `imgsz = 640` means the string "640".
                Err(cause) if value.is_number() => deserialize_with(value.to_string().into()).map_err(|_| cause),
                result => result,
            }
            .map_err(|cause| {
                find_unparsable_field(&resolved).unwrap_or_else(|| {
                    bad_setting(key, format!("cannot be {value}: {cause}")).hint("docs/settings.md lists every setting")
                })
            })?;
        }
        Ok(resolved)
    }
}

fn unknown_setting(key: &str, declarations: &[Setting]) -> Finding {
    let (section, name) = key.rsplit_once('.').unwrap_or(("", key));
    let terms = declarations.iter().filter_map(|setting| setting.standard_term);
    let closest = closest_match(name, terms.chain(declarations.iter().map(|setting| setting.key))).unwrap_or_default();
    let mut hint = match declarations.iter().find(|setting| setting.standard_term == Some(closest)) {
        Some(setting) => format!("did you mean `{}`? It is the key for `{closest}`.", setting.key),
        None => format!("did you mean `{closest}`?"),
    };
    if !section.is_empty() {
        hint += " Settings belong at the top level, in no section.";
    }
    Finding::error(Code::UnknownSetting, format!("there is no setting `{key}`")).hint(hint)
}

/// Returns an error if `settings` do not deserialize from their serialized form, in which case no override is at fault.
fn find_unparsable_field<T: Serialize + DeserializeOwned>(settings: &T) -> Option<Finding> {
    let fields = to_json_map(settings);
    let cause = T::deserialize(&fields).err()?;
    let parses_without = |key: &str| {
        let mut other_fields = fields.clone();
        other_fields.remove(key);
        T::deserialize(&other_fields).is_ok()
    };
    Some(match fields.iter().find(|(key, _)| parses_without(key)) {
        Some((key, value)) => bad_setting(key, format!("cannot be {value}: {cause}")),
        None => Finding::error(Code::Internal, format!("the resolved settings do not deserialize: {cause}")),
    })
}
