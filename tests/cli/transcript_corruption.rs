//! Reading corrupt speech data gives an error, or the original clips minus exactly those that the findings name.

use std::collections::BTreeSet;
use std::fs;

use checkrail_dataset::Splits;
use checkrail_engine::derive_rng;
use checkrail_findings::{Code, Level, Summary};
use checkrail_voice::Vocabulary;
use checkrail_voice::audio::{AudioConfig, Stft};
use checkrail_voice::data::{ClipValidator, DatasetIndex, FeatureCache, ReadOptions, Rules};
use rand::RngExt;

use crate::support::{MONO_WAV, TestDirectory, generate_text, synthesize_tones};

const CLIP_COUNT: usize = 16;
const TRAIN_COUNT: usize = 11;
const SEED_COUNT: u64 = 40;

/// A file with a line for each clip. In `path` and `line`, SPLIT, ID and TEXT are placeholders for the clip's values.
struct FileTemplate {
    path: &'static str,
    header: Option<&'static str>,
    line: &'static str,
}

const fn build_template(path: &'static str, header: Option<&'static str>, line: &'static str) -> FileTemplate {
    FileTemplate { path, header, line }
}

const LAYOUTS: [&[FileTemplate]; 9] = [
    &[build_template("SPLIT.txt", None, "ID|TEXT|TEXT")],
    &[build_template("SPLIT.txt", None, "SPLIT/ID.wav|zoe|TEXT")],
    &[build_template("SPLIT.tsv", Some("client_id\tpath\tsentence\tvotes"), "zoe\tID.wav\tTEXT\t2")],
    &[build_template("metadata.csv", Some("file_name,text,split"), "SPLIT/ID.wav,\"TEXT\",SPLIT")],
    &[build_template("SPLIT/metadata.csv", None, "ID;TEXT")],
    &[build_template("SPLIT/metadata.jsonl", None, r#"{"file_name": "ID.wav", "transcription": "TEXT"}"#)],
    &[build_template(
        "SPLIT.json",
        None,
        r#"{"audio_filepath": "SPLIT/ID.wav", "offset": 0, "duration": 0.5, "text": "TEXT"}"#,
    )],
    &[build_template("SPLIT/ID.txt", None, "TEXT")],
    &[
        build_template("SPLIT/text", None, "ID TEXT"),
        build_template("SPLIT/wav.scp", None, "recording-ID SPLIT/ID.wav"),
        build_template("SPLIT/segments", None, "ID recording-ID 0 0.5"),
        build_template("SPLIT/utt2spk", None, "ID zoe"),
    ],
];

fn get_split_name(index: usize) -> &'static str {
    if index < TRAIN_COUNT { "train" } else { "val" }
}

fn fill_template(template: &str, index: usize, text: &str) -> String {
    template.replace("SPLIT", get_split_name(index)).replace("ID", &format!("c{index}")).replace("TEXT", text)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum FaultKind {
    RemoveClip,
    CorruptClip,
    RemoveLine,
    EmptyText,
    GarbleLine,
    InvalidByte,
    RemoveFile,
}

#[derive(Debug)]
struct Fault {
    kind: FaultKind,
    clip_index: usize,
    template_index: usize,
}

/// A file or a line by which a finding refers to a clip.
struct Reference {
    clip_index: usize,
    file: String,
    location: String,
}

fn write_data(test_dir: &TestDirectory, layout: &[FileTemplate], faults: &[Fault]) -> Vec<Reference> {
    let mut references = Vec::new();
    for clip_index in 0..CLIP_COUNT {
        let text = generate_text(clip_index);
        let clip_path = fill_template("data/SPLIT/ID.wav", clip_index, "");
        let fault = faults.iter().find(|fault| fault.clip_index == clip_index);
        match fault.map(|fault| fault.kind) {
            Some(FaultKind::RemoveClip) => {}
            Some(FaultKind::CorruptClip) => test_dir.write(&clip_path, "RIFF"),
            _ => test_dir.write_clip(&clip_path, MONO_WAV, &synthesize_tones(&text, 8000)),
        }
        references.push(Reference { clip_index, file: clip_path, location: String::new() });
        for (template_index, template) in layout.iter().enumerate() {
            let path = format!("data/{}", fill_template(template.path, clip_index, ""));
            let is_per_clip = template.path.contains("ID");
            let line: Vec<u8> =
                match fault.filter(|fault| fault.template_index == template_index).map(|fault| fault.kind) {
                    Some(FaultKind::RemoveLine) => continue,
                    Some(FaultKind::EmptyText) => fill_template(template.line, clip_index, "").into(),
                    // Any text is valid in a clip's own file.
                    Some(FaultKind::GarbleLine) if !is_per_clip => b"{\"garbled".into(),
                    Some(FaultKind::InvalidByte) => {
                        [fill_template(template.line, clip_index, &text).as_bytes(), b"\xff"].concat()
                    }
                    _ => fill_template(template.line, clip_index, &text).into(),
                };
            let header = template.header.map_or(String::new(), |header| format!("{header}\n"));
            let content = [fs::read(test_dir.path(&path)).unwrap_or(header.into()), line, b"\n".into()].concat();
            let line_count = content.iter().filter(|&&byte| byte == b'\n').count();
            test_dir.write(&path, content);
            let location = if is_per_clip { String::new() } else { format!("line {line_count}") };
            references.push(Reference { clip_index, file: path, location });
        }
    }
    for fault in faults.iter().filter(|fault| fault.kind == FaultKind::RemoveFile) {
        let path = fill_template(layout[fault.template_index].path, fault.clip_index, "");
        // Two faults may remove one file.
        fs::remove_file(test_dir.path("data").join(path)).ok();
    }
    references
}

/// Returns the indices of the clips that the findings report as skipped.
fn list_skipped_clips(test_dir: &TestDirectory, summary: &Summary, references: &[Reference]) -> BTreeSet<usize> {
    let is_exclusion = |finding: &&checkrail_findings::Finding| {
        finding.level == Level::Skipped || finding.code == Code::UnlabelledClip
    };
    let locations = summary.findings.iter().filter(is_exclusion).flat_map(|finding| {
        let grouped_locations = finding.occurrences.iter().map(|occurrence| (&occurrence.file, &occurrence.place));
        grouped_locations.chain([(&finding.file, &finding.place)])
    });
    let find_clip = |(file, location): (&String, &String)| {
        let is_named = |reference: &&Reference| {
            test_dir.path(&reference.file).as_os_str() == &**file
                && (reference.location.is_empty() || reference.location == *location)
        };
        references.iter().find(is_named).unwrap_or_else(|| panic!("{file}, {location} refers to no clip")).clip_index
    };
    locations.map(find_clip).collect()
}

#[test]
fn corrupt_data_yields_the_original_clips_minus_those_in_findings() {
    use FaultKind::*;
    let fault_kinds =
        [RemoveClip, CorruptClip, RemoveLine, EmptyText, GarbleLine, RemoveClip, RemoveLine, InvalidByte, RemoveFile];
    let cache_directory = tempfile::tempdir().unwrap();
    let cache =
        FeatureCache { stft: Stft::new(&AudioConfig::for_sample_rate(8000)), directory: cache_directory.path().into() };
    // The vocabulary has every ASCII character, so that no wrong text is skipped for its symbols.
    let vocabulary = Vocabulary::parse(&String::from_iter(' '..='~')).unwrap();
    let validator = ClipValidator { vocabulary: &vocabulary, cache: &cache, max_seconds: 20.0 };
    for (layout_index, layout) in LAYOUTS.into_iter().enumerate() {
        let mut lossy_success_count = 0;
        for seed in 0..SEED_COUNT {
            let mut rng = derive_rng(seed, "speech damage", [layout_index as u64]);
            let draw_fault = |_| Fault {
                kind: fault_kinds[rng.random_range(..fault_kinds.len())],
                clip_index: rng.random_range(..CLIP_COUNT),
                template_index: rng.random_range(..layout.len()),
            };
            let faults: Vec<Fault> = (0..seed % 5).map(draw_fault).collect();
            let test_dir = TestDirectory::new();
            let references = write_data(&test_dir, layout, &faults);
            let options = ReadOptions { max_skipped: if seed % 2 == 0 { 1.0 } else { 0.2 }, ..ReadOptions::default() };
            let mut summary = Summary::default();
            let dataset_index = DatasetIndex::read(&test_dir.path("data"), &options, Rules::Current);
            let result = dataset_index.map(|dataset_index| validator.validate_clips(dataset_index, None, &mut summary));
            let result = result.and_then(|clips| summary.ensure_no_errors().map(|()| clips));
            let context = format!("layout {layout_index}, seed {seed}, {faults:?}: {:#?}", summary.findings);
            let Ok(clips) = result else {
                assert!(!faults.is_empty(), "{context}");
                continue;
            };
            let skipped_clips = list_skipped_clips(&test_dir, &summary, &references);
            let describe_original = |index: usize| {
                let clip = test_dir.path(&fill_template("data/SPLIT/ID.wav", index, ""));
                format!("{} {} {}", clip.display(), get_split_name(index), generate_text(index))
            };
            // A clip leaves no evidence once both its audio and its transcript are deleted.
            let has_remaining_file = |index: &usize| {
                references
                    .iter()
                    .any(|reference| reference.clip_index == *index && test_dir.path(&reference.file).exists())
            };
            let expected = (0..CLIP_COUNT)
                .filter(|index| !skipped_clips.contains(index))
                .filter(has_remaining_file)
                .map(describe_original);
            let actual = clips.iter().map(|clip| &clip.utterance).map(|utterance| {
                format!("{} {} {}", utterance.audio_path.display(), utterance.splits.join_names(), utterance.text)
            });
            assert_eq!(BTreeSet::from_iter(actual), BTreeSet::from_iter(expected), "{context}");
            let splits: Splits = clips.iter().map(|clip| clip.utterance.splits).collect();
            assert_eq!(splits, Splits::TRAIN | Splits::VAL, "{context}");
            assert!(
                skipped_clips.iter().all(|&index| faults.iter().any(|fault| fault.clip_index == index)),
                "{context}"
            );
            lossy_success_count += usize::from(!skipped_clips.is_empty());
        }
        assert!(lossy_success_count >= 5, "layout {layout_index} nearly always fails");
    }
}
