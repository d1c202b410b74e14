//! Typed access to a config's fields. It tracks the visited fields, so that the others can be reported.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use checkrail_config::Overrides;
use checkrail_findings::{Code, Finding, Level};
use serde_json::Value;

use super::prototext::Field;

// Reasons for ignoring fields, which several messages of a config have in common.
pub const TENSORFLOW_ONLY_REASON: &str = "they only tune TensorFlow";
pub const INSTANCE_MASKS_REASON: &str = "instance masks are not supported; only boxes are trained on";
pub const NO_BOX_LIMIT_REASON: &str = "every box is trained on";

#[derive(Default)]
pub struct ImportState {
    pub settings: Overrides,
    pub findings: Vec<Finding>,
    /// The addresses of the visited fields.
    visited_fields: HashSet<usize>,
    /// The names that were queried, each with the address of its parent field.
    queried_names: HashSet<(usize, String)>,
    /// The deliberately ignored fields, by reason.
    ignored_fields: BTreeMap<&'static str, Vec<IgnoredField>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct IgnoredField {
    line: usize,
    name: String,
}

/// A field of a config, which may be absent. A `path` argument is a sequence of field names joined by dots.
#[derive(Clone, Copy)]
pub struct ConfigNode<'a> {
    pub field: Option<&'a Field>,
    pub file: &'a Path,
    pub state: &'a RefCell<ImportState>,
}

fn get_address(field: &Field) -> usize {
    std::ptr::from_ref(field).addr()
}

/// Returns an integral `number` as a JSON integer, which integer settings require.
fn to_json_number(number: f64) -> Value {
    if number.fract() == 0.0 && number.abs() < 1e15 { (number as i64).into() } else { number.into() }
}

impl<'a> ConfigNode<'a> {
    /// Returns every field at `path`, and marks it as visited.
    pub fn get_all(self, path: &str) -> Vec<Self> {
        let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
        let Some(parent) = self.field else { return Vec::new() };
        self.state.borrow_mut().queried_names.insert((get_address(parent), name.into()));
        let children = parent.fields.iter().filter(|field| field.name == name).map(|field| {
            self.state.borrow_mut().visited_fields.insert(get_address(field));
            Self { field: Some(field), ..self }
        });
        children.flat_map(|node| rest.map_or_else(|| vec![node], |rest| node.get_all(rest))).collect()
    }

    /// Returns the last field at `path`, which may be absent.
    pub fn get(self, path: &str) -> Self {
        self.get_all(path).pop().unwrap_or(Self { field: None, ..self })
    }

    pub fn exists(self) -> bool {
        self.field.is_some()
    }

    /// Returns a finding with this field's file and line.
    pub fn create_finding(self, level: Level, code: Code, message: impl std::fmt::Display) -> Finding {
        let location = self.field.map_or(String::new(), |field| format!("line {}", field.line));
        Finding::new(level, code, message).file(self.file).place(location)
    }

    pub fn report(self, level: Level, message: impl std::fmt::Display, hint: impl std::fmt::Display) {
        let code = if level == Level::Error { Code::BadConfig } else { Code::NotApplied };
        self.state.borrow_mut().findings.push(self.create_finding(level, code, message).hint(hint));
    }

    fn parse_value<T>(self, expected: &str, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let field = self.field?;
        let value = field.value.as_deref().and_then(parse);
        if value.is_none() {
            let actual = field.value.as_deref().map_or("a block".into(), |value| format!("`{value}`"));
            self.report(Level::Error, format!("`{}` is {actual}", field.name), format!("give {expected}"));
        }
        value
    }

    pub fn as_text(self) -> Option<&'a str> {
        self.parse_value("a value", Some)
    }

    fn as_number(self) -> Option<f64> {
        self.parse_value("a number", |text| {
            text.trim_end_matches(['f', 'F']).parse().ok().filter(|number: &f64| number.is_finite())
        })
    }

    pub fn get_number(self, path: &str, default: f64) -> f64 {
        self.get(path).as_number().unwrap_or(default)
    }

    pub fn get_numbers(self, path: &str) -> Vec<f64> {
        self.get_all(path).into_iter().filter_map(Self::as_number).collect()
    }

    pub fn get_bool(self, path: &str, default: bool) -> bool {
        let parse = |text: &str| match &*text.to_lowercase() {
            "true" | "t" | "1" => Some(true),
            "false" | "f" | "0" => Some(false),
            _ => None,
        };
        self.get(path).parse_value("true or false", parse).unwrap_or(default)
    }

    pub fn set(self, key: &str, value: impl Into<Value>) {
        self.state.borrow_mut().settings.set(key, value);
    }

    pub fn set_numbers(self, key: &str, numbers: impl IntoIterator<Item = f64>) {
        self.set(key, numbers.into_iter().map(to_json_number).collect::<Value>());
    }

    /// For each `(key, path, default)`, sets the setting `key` to the number at `path`, or else to the API's `default`.
    pub fn map_fields(self, entries: &[(&str, &str, f64)]) {
        entries.iter().for_each(|&(key, path, default)| self.set(key, to_json_number(self.get_number(path, default))));
    }

    /// Sets the list-valued setting `key` from one `(path, default)` for each of its elements.
    pub fn map_fields_to_list(self, key: &str, parts: &[(&str, f64)]) {
        self.set_numbers(key, parts.iter().map(|&(path, default)| self.get_number(path, default)));
    }

    /// For each `(path, supported)`, reports any value at `path` other than `supported`.
    pub fn report_unless_equal(self, entries: &[(&str, &str)]) {
        for (node, supported) in entries
            .iter()
            .flat_map(|&(path, supported)| self.get_all(path).into_iter().map(move |node| (node, supported)))
        {
            let name = node.field.map_or("", |field| &field.name);
            let value = node.as_text().unwrap_or(supported);
            let is_close = value
                .parse::<f64>()
                .ok()
                .zip(supported.parse::<f64>().ok())
                .is_some_and(|(value, supported)| (value - supported).abs() <= 1e-5 * supported.abs());
            if !is_close && !value.eq_ignore_ascii_case(supported) {
                node.report(
                    Level::Note,
                    format!("`{name}: {value}` is not applied; the run behaves as with {supported}"),
                    "",
                );
            }
        }
    }

    /// Marks the fields at `paths` and their descendants as ignored. `reason` completes "not applied, because".
    pub fn ignore_fields(self, paths: &[&str], reason: &'static str) {
        fn mark_visited(field: &Field, visited: &mut HashSet<usize>) {
            visited.insert(get_address(field));
            field.fields.iter().for_each(|child| mark_visited(child, visited));
        }
        for field in paths.iter().flat_map(|path| self.get_all(path)).filter_map(|node| node.field) {
            let state = &mut *self.state.borrow_mut();
            mark_visited(field, &mut state.visited_fields);
            state
                .ignored_fields
                .entry(reason)
                .or_default()
                .push(IgnoredField { line: field.line, name: field.name.clone() });
        }
    }

    fn report_unvisited(self, parent: &'a Field) {
        for field in &parent.fields {
            let is_similar =
                |name: &str| strsim::osa_distance(name, &field.name.to_lowercase()) <= 1 + usize::from(name.len() > 12);
            let is_absent = |name: &str| parent.fields.iter().all(|other| other.name != name);
            let state = self.state.borrow();
            let node = Self { field: Some(field), ..self };
            let is_visited = state.visited_fields.contains(&get_address(field));
            let queried =
                state.queried_names.iter().filter(|(address, _)| !is_visited && *address == get_address(parent));
            let suggestion =
                queried.map(|(_, name)| name).filter(|name| is_similar(name) && is_absent(name)).min().cloned();
            drop(state);
            match suggestion {
                _ if is_visited => self.report_unvisited(field),
                Some(suggestion) => node.report(
                    Level::Error,
                    format!("there is no field `{}`", field.name),
                    format!("did you mean `{suggestion}`?"),
                ),
                None => node.report(
                    Level::Note,
                    format!("`{}` is not applied: it is not supported, or does not belong here", field.name),
                    "",
                ),
            }
        }
    }

    /// Reports every field that was ignored or never visited.
    pub fn report_unused_fields(self) {
        self.field.into_iter().for_each(|root| self.report_unvisited(root));
        let ignored = std::mem::take(&mut self.state.borrow_mut().ignored_fields);
        for (reason, mut fields) in ignored {
            fields.sort();
            let names: Vec<String> =
                fields.iter().map(|IgnoredField { line, name }| format!("`{name}` (line {line})")).collect();
            Self { field: None, ..self }.report(
                Level::Note,
                format!("not applied, because {reason}: {}", names.join(", ")),
                "",
            );
        }
    }
}
