//! `checkrail compare`

use std::collections::HashSet;
use std::path::PathBuf;

use checkrail_findings::Result;
use checkrail_train::format_duration;
use serde_json::Value;

use super::output::{format_table, print_standalone_findings, to_json_string, write_stdout};
use crate::compare::{ComparedRun, Comparison, compare};

/// The cell of a value that a run does not have.
const ABSENT: &str = "-";
const MAX_SETTING_CHARS: usize = 48;

#[derive(clap::Args)]
pub struct Arguments {
    /// Run directories or checkpoints
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

fn format_score(score: &Value) -> String {
    score
        .as_u64()
        .map(|count| count.to_string())
        .or(score.as_f64().map(|score| format!("{score:.3}")))
        .unwrap_or(ABSENT.into())
}

/// A long value keeps its end, where paths differ.
fn format_setting(value: &Value) -> String {
    let text = match value {
        Value::Null => ABSENT.into(),
        Value::String(text) => text.clone(),
        value => value.to_string(),
    };
    text.char_indices().nth_back(MAX_SETTING_CHARS).map_or(text.clone(), |(start, _)| format!("…{}", &text[start..]))
}

fn format_comparison(Comparison { runs, settings, .. }: &Comparison) -> String {
    let create_row = |name: &str, format_cell: &dyn Fn(&ComparedRun) -> String| {
        Vec::from_iter([name.to_string()].into_iter().chain(runs.iter().map(format_cell)))
    };
    let get_scores = |run: &ComparedRun, pointer: &[&str]| {
        run.scores
            .as_ref()
            .map(|scores| pointer.iter().fold(scores, |value, key| &value[key]).clone())
            .unwrap_or_default()
    };
    let mut rows = vec![
        create_row("", &|run| run.run.clone()),
        create_row("best step", &|run| run.step.to_string()),
        create_row("time", &|run| run.seconds.map_or(ABSENT.into(), format_duration)),
    ];
    let mut seen_keys = HashSet::new();
    let scores = runs.iter().filter_map(|run| run.scores.as_ref()?.as_object()).flatten();
    let keys = scores.filter(|(key, score)| score.is_number() && !key.starts_with("best_") && seen_keys.insert(*key));
    rows.extend(keys.map(|(key, _)| create_row(key, &|run| format_score(&get_scores(run, &[key])))));
    let mut seen_classes = HashSet::new();
    let classes = Vec::from_iter(runs.iter().flat_map(|run| &run.classes).filter(|name| seen_classes.insert(*name)));
    rows.extend([vec![], vec!["AP of each class".into()]].into_iter().filter(|_| !classes.is_empty()));
    rows.extend(classes.into_iter().map(|name| {
        create_row(&format!("  {name}"), &|run| match run
            .scores
            .as_ref()
            .and_then(|scores| scores["per_class"].get(name))
        {
            Some(scores) => format_score(&scores["ap"]),
            None if run.classes.contains(name) => "no score".into(),
            None => ABSENT.into(),
        })
    }));
    rows.extend([
        vec![],
        vec![if settings.is_empty() { "the settings are equal" } else { "settings that differ" }.into()],
    ]);
    rows.extend(settings.iter().map(|(key, values)| {
        Vec::from_iter([format!("  {key}")].into_iter().chain(values.iter().map(format_setting)))
    }));
    format_table(&rows)
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut findings = Vec::new();
    let comparison = compare(&arguments.runs, &mut findings)?;
    print_standalone_findings(findings);
    write_stdout(if arguments.json { to_json_string(&comparison) } else { format_comparison(&comparison) }).map(drop)
}
