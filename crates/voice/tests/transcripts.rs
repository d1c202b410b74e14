//! The transcript parsers, through `DatasetIndex`. Indexing opens no clip, so the audio files are empty.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use checkrail_dataset::Splits;
use checkrail_findings::{Code, Finding, Level, Result, Summary};
use checkrail_voice::audio::Segment;
use checkrail_voice::data::{DatasetIndex, ReadOptions, Rules, Utterance};
use serde_json::json;
use tempfile::TempDir;

/// Returns a text of two words that differs for each `index` below 26.
fn generate_text(index: usize) -> String {
    let letter = char::from(b'a' + index as u8);
    format!("{letter}o {letter}u")
}

fn format_lines(indices: Range<usize>, format_line: impl Fn(usize, &str) -> String) -> String {
    indices.map(|index| format_line(index, &generate_text(index)) + "\n").collect()
}

fn format_table(indices: Range<usize>) -> String {
    format_lines(indices, |index, text| format!("c{index}|{text}"))
}

struct TestDataset(TempDir);

struct ParsedDataset {
    utterances: Vec<Utterance>,
    findings: Vec<Finding>,
}

impl TestDataset {
    /// Creates `wavs/cINDEX.wav` for each index below `clip_count`.
    fn with_clips(clip_count: usize) -> Self {
        let dataset = Self(tempfile::tempdir().unwrap());
        dataset.write_clips("wavs", 0..clip_count);
        dataset
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn write_clips(&self, directory: &str, indices: Range<usize>) {
        indices.for_each(|index| self.write_file(&format!("{directory}/c{index}.wav"), ""));
    }

    /// Parses the file or directory `name`, and accounts for its files as if every clip were valid.
    fn parse_with(&self, name: &str, options: &ReadOptions) -> Result<ParsedDataset> {
        let mut index = DatasetIndex::read(&self.get_path(name), options, Rules::Current)?;
        let utterances = index.utterances.clone();
        for utterance in &utterances {
            index.inventory.use_sample(utterance.splits, utterance.list_files());
        }
        let mut summary = Summary::default();
        index.close(None, &mut summary);
        Ok(ParsedDataset { utterances, findings: summary.findings })
    }

    #[track_caller]
    fn parse(&self, name: &str) -> ParsedDataset {
        let parsed = self.parse_with(name, &ReadOptions::default()).unwrap();
        assert!(parsed.findings.iter().all(|finding| finding.level != Level::Error), "{:#?}", parsed.findings);
        parsed
    }
}

impl ParsedDataset {
    /// Asserts that the utterances are the clips `cINDEX.wav` of `indices`, in order and with their generated texts.
    #[track_caller]
    fn assert_clips(&self, indices: impl IntoIterator<Item = usize>) -> &Self {
        let actual: Vec<String> = (self.utterances.iter())
            .map(|utterance| format!("{}: {}", utterance.audio_path.file_name().unwrap().display(), utterance.text))
            .collect();
        let expected: Vec<String> =
            indices.into_iter().map(|index| format!("c{index}.wav: {}", generate_text(index))).collect();
        assert_eq!(actual, expected, "{:#?}", self.findings);
        self
    }

    /// Returns the first finding with `code`.
    #[track_caller]
    fn expect_finding(&self, code: Code) -> &Finding {
        let finding = self.findings.iter().find(|finding| finding.code == code);
        finding.unwrap_or_else(|| panic!("no finding {code} in {:#?}", self.findings))
    }

    fn has_finding(&self, code: Code) -> bool {
        self.findings.iter().any(|finding| finding.code == code)
    }

    /// Returns the number of utterances in the train, val and test splits.
    fn count_by_split(&self) -> [usize; 3] {
        [Splits::TRAIN, Splits::VAL, Splits::TEST]
            .map(|split| self.utterances.iter().filter(|utterance| utterance.splits == split).count())
    }
}

#[test]
fn a_quotation_across_rows_keeps_every_row() {
    let dataset = TestDataset::with_clips(8);
    let get_text = |index: usize| match index {
        2 => format!("\"{}", generate_text(index)),
        5 => format!("{}\"", generate_text(index)),
        _ => generate_text(index),
    };
    let rows = format_lines(0..8, |index, _| format!("x\tc{index}.wav\t{}\t2", get_text(index)));
    dataset.write_file("validated.tsv", format!("client_id\tpath\tsentence\tup_votes\n{rows}"));
    dataset.write_file("clip_durations.tsv", format_lines(0..9, |index, _| format!("c{}.wav\t500", index % 8)));
    let texts = dataset.parse("").utterances.into_iter().map(|utterance| utterance.text);
    assert_eq!(Vec::from_iter(texts), Vec::from_iter((0..8).map(get_text)));
}

#[test]
fn every_layout_with_several_speakers_requires_the_speaker_setting() {
    let format_rows = |template: &str| {
        format_lines(0..12, |index, text| {
            let speaker = if index.is_multiple_of(3) { "fox" } else { "zoe" };
            template.replace("ID", &format!("c{index}")).replace("SPEAKER", speaker).replace("TEXT", text)
        })
    };
    let layouts = [
        vec![("metadata.csv", format_rows("ID|SPEAKER|TEXT"))],
        vec![("metadata.csv", format_rows("ID|TEXT|SPEAKER"))],
        vec![("metadata.csv", format_rows("ID|en|SPEAKER|TEXT"))],
        vec![("metadata.csv", format_rows("ID,SPEAKER,TEXT"))],
        vec![("validated.tsv", "client_id\tpath\tsentence\n".to_string() + &format_rows("SPEAKER\tID.wav\tTEXT"))],
        vec![("metadata.jsonl", format_rows(r#"{"file_name": "wavs/ID.wav", "text": "TEXT", "speaker": "SPEAKER"}"#))],
        vec![
            ("wav.scp", format_rows("ID wavs/ID.wav")),
            ("text", format_rows("ID TEXT")),
            ("utt2spk", format_rows("ID SPEAKER")),
        ],
    ];
    for files in layouts {
        let dataset = TestDataset::with_clips(12);
        files.iter().for_each(|(name, content)| dataset.write_file(name, content));
        let parse_speaker = |speaker: Option<&str>| {
            dataset.parse_with("", &ReadOptions { speaker: speaker.map(String::from), ..ReadOptions::default() })
        };
        assert_eq!(parse_speaker(None).err().unwrap().code, Code::Speakers);
        assert_eq!(parse_speaker(Some("ann")).err().unwrap().code, Code::BadSetting);
        parse_speaker(Some("fox")).unwrap().assert_clips([0, 3, 6, 9]);
        parse_speaker(Some("all")).unwrap().assert_clips(0..12);
    }
}

#[test]
fn a_row_without_text_does_not_use_the_speaker_as_text() {
    for separator in ["|", ","] {
        let dataset = TestDataset::with_clips(8);
        let rows = format_lines(0..8, |index, text| {
            [format!("c{index}").as_str(), "zoe", if index == 3 { "" } else { text }].join(separator)
        });
        dataset.write_file("metadata.csv", rows);
        let parsed = dataset.parse("");
        assert_eq!(parsed.assert_clips([0, 1, 2, 4, 5, 6, 7]).expect_finding(Code::BadLabelFile).place, "line 4");
    }
}

#[test]
fn the_text_column_setting_selects_by_number_header_or_key() {
    let dataset = TestDataset::with_clips(6);
    let parse_column = |name: &str, column: &str| {
        dataset.parse_with(name, &ReadOptions { text_column: Some(column.into()), ..ReadOptions::default() }).unwrap()
    };
    let has_phonemes = |parsed: &ParsedDataset| {
        parsed.utterances.len() == 6 && parsed.utterances.iter().all(|utterance| utterance.text.starts_with('ˈ'))
    };
    let rows = format_lines(0..6, |index, text| format!("c{index}|{text}|ˈ{text}"));
    dataset.write_file("metadata.csv", &rows);
    let parsed = dataset.parse("");
    assert!(has_phonemes(&parsed) && parsed.has_finding(Code::AmbiguousFormat));
    parse_column("", "2").assert_clips(0..6);
    assert_eq!(parse_column("", "4").expect_finding(Code::BadSetting).level, Level::Error);

    dataset.write_file("metadata.csv", format!("file|Text|phonemes\n{rows}"));
    assert!(
        dataset
            .parse("")
            .assert_clips(0..6)
            .expect_finding(Code::AmbiguousFormat)
            .hint
            .contains("text_column=phonemes")
    );
    assert!(has_phonemes(&parse_column("", "phonemes")));

    let format_record = |index, text: &str| {
        json!({"audio_filepath": format!("c{index}.wav"), "text": text, "Phones": format!("ˈ{text}")}).to_string()
    };
    dataset.write_file("manifest.json", format_lines(0..6, format_record));
    assert!(has_phonemes(&parse_column("manifest.json", "phones")));
    assert_eq!(parse_column("manifest.json", "words").expect_finding(Code::BadSetting).level, Level::Error);
}

#[cfg(target_os = "linux")]
#[test]
fn an_unrelated_large_file_is_not_read_in_full() {
    let dataset = TestDataset::with_clips(6);
    dataset.write_file("list.txt", format_table(0..6));
    // A sparse file of 1 TB.
    fs::File::create(dataset.get_path("corpus.txt")).unwrap().set_len(1 << 40).unwrap();
    let parsed = dataset.parse("");
    assert!(parsed.assert_clips(0..6).expect_finding(Code::UnusedFile).file.ends_with("corpus.txt"));
}

#[test]
fn manifests_and_kaldi_directories_give_the_same_utterances() {
    let assert_all_clips = |dataset: &TestDataset, name: &str| {
        assert!(!dataset.parse(name).assert_clips(0..6).has_finding(Code::UnlabelledClip), "{name}");
    };
    let nemo = TestDataset::with_clips(6);
    nemo.write_file("list.csv", format_table(0..6));
    assert_all_clips(&nemo, "");
    let format_nemo_record = |index, text: &str| {
        let path = nemo.get_path(&format!("wavs/c{index}.wav"));
        json!({"audio_filepath": path, "text": "raw", "normalized_text": text, "duration": 0.2}).to_string()
    };
    nemo.write_file("manifest.json", format_lines(0..6, format_nemo_record));
    for name in ["", "manifest.json"] {
        assert_all_clips(&nemo, name);
        assert!(nemo.parse(name).utterances.iter().all(|utterance| utterance.segment.is_whole()));
    }

    let hub = TestDataset::with_clips(6);
    let format_hub_record =
        |index, text: &str| json!({"file_name": format!("c{index}.wav"), "transcription": text}).to_string();
    hub.write_file("wavs/metadata.jsonl", format_lines(0..6, format_hub_record));
    assert_all_clips(&hub, "wavs");

    let kaldi = TestDataset::with_clips(6);
    kaldi.write_file("data/all/wav.scp", format_lines(0..6, |index, _| format!("u{index} wavs/c{index}.wav")));
    kaldi.write_file("data/all/text", format_lines(0..6, |index, text| format!("u{index}\t{text}")));
    kaldi.write_file("data/all/utt2spk", format_lines(0..6, |index, _| format!("u{index} u{index}")));
    for name in ["", "data/all", "data/all/text"] {
        assert_all_clips(&kaldi, name);
    }
}

#[test]
fn a_command_in_wav_scp_is_never_run() {
    let dataset = TestDataset::with_clips(6);
    let marker = dataset.get_path("marker");
    let recordings = format_lines(0..5, |index, _| format!("u{index} wavs/c{index}.wav"));
    dataset.write_file("wav.scp", format!("{recordings}u5 touch {}; cat wavs/c5.wav |\n", marker.display()));
    dataset.write_file("text", format_lines(0..6, |index, text| format!("u{index} {text}")));
    let parsed = dataset.parse("");
    let finding = parsed.assert_clips(0..5).expect_finding(Code::BadLabelFile);
    assert_eq!((finding.level, &*finding.place), (Level::Skipped, "line 6"));
    assert!(!marker.exists());
}

#[test]
fn clips_are_matched_in_nfc_and_never_from_another_directory() {
    let dataset = TestDataset::with_clips(0);
    dataset.write_clips("one", 0..6);
    dataset.write_clips("two", 6..8);
    dataset.write_file("one/cafe\u{301}.wav", "");
    let rows = format_lines(0..7, |index, text| format!("one/c{index}.wav|{text}"));
    dataset.write_file("metadata.csv", rows + "one/caf\u{e9}.wav|cafe\n");
    let mut parsed = dataset.parse("");
    assert_eq!(parsed.utterances.pop().unwrap().text, "cafe");
    let finding = parsed.assert_clips(0..6).expect_finding(Code::MissingClip);
    assert_eq!((finding.level, &*finding.place), (Level::Skipped, "line 7"));
}

#[test]
fn splits_come_from_file_names() {
    let dataset = TestDataset::with_clips(12);
    dataset.write_file("train.txt", format_table(0..7));
    dataset.write_file("dev.txt", format_table(7..10));
    dataset.write_file("test.txt", format_table(10..12));
    assert_eq!(dataset.parse("").count_by_split(), [7, 3, 2]);
}

#[test]
fn splits_come_from_a_column_with_or_without_a_header() {
    let dataset = TestDataset::with_clips(12);
    let get_split = |index: usize| ["train", "Train", "validation"][index % 3];
    let rows = format_lines(0..12, |index, text| format!("c{index},{text},{}", get_split(index)));
    for header in ["file,text,split\n", ""] {
        dataset.write_file("all.csv", format!("{header}{rows}"));
        assert_eq!(dataset.parse("all.csv").count_by_split(), [8, 4, 0]);
    }
}

#[test]
fn splits_come_from_the_directories_of_the_clips() {
    let dataset = TestDataset::with_clips(0);
    dataset.write_clips("train", 0..6);
    dataset.write_clips("test", 6..8);
    let get_directory = |index: usize| if index < 6 { "train" } else { "test" };
    let rows = format_lines(0..8, |index, text| format!("{}/c{index}.wav|{text}", get_directory(index)));
    dataset.write_file("metadata.csv", rows);
    assert_eq!(dataset.parse("").count_by_split(), [6, 0, 2]);
}

#[test]
fn a_validation_list_is_subtracted_from_the_full_transcript() {
    let dataset = TestDataset::with_clips(8);
    dataset.write_file("metadata.csv", format_table(0..8));
    dataset.write_file("val.csv", format_table(5..8));
    assert_eq!(dataset.parse("").count_by_split(), [5, 3, 0]);
}

#[test]
fn a_kaldi_recipe_keeps_its_splits() {
    for names in [["tr_no_dev", "dev", "eval1"], ["train_nodev", "train_dev", "test"]] {
        let dataset = TestDataset::with_clips(7);
        for (name, indices) in names.into_iter().zip([0..4, 4..6, 6..7]) {
            let recordings = format_lines(indices.clone(), |index, _| format!("u{index} wavs/c{index}.wav"));
            dataset.write_file(&format!("{name}/wav.scp"), recordings);
            dataset
                .write_file(&format!("{name}/text"), format_lines(indices, |index, text| format!("u{index} {text}")));
        }
        assert_eq!(dataset.parse("").count_by_split(), [4, 2, 1]);
        fs::remove_file(dataset.get_path(&format!("{}/wav.scp", names[1]))).unwrap();
        let parsed = dataset.parse_with("", &ReadOptions::default()).unwrap();
        assert_eq!(parsed.expect_finding(Code::UnreadableSplit).level, Level::Error);
    }
}

#[test]
fn start_and_end_columns_give_segments_only_of_a_shared_recording() {
    let parse_segments = |get_name: fn(usize) -> String| {
        let dataset = TestDataset::with_clips(6);
        let rows = format_lines(0..6, |index, text| {
            format!("{},{text},{},{}", get_name(index), 0.5 * index as f64, 0.5 * (index + 1) as f64)
        });
        dataset.write_file("metadata.csv", format!("path,text,start,end\n{rows}"));
        dataset.parse("")
    };
    let separate_clips = parse_segments(|index| format!("c{index}.wav"));
    separate_clips.assert_clips(0..6).expect_finding(Code::AmbiguousFormat);
    assert!(separate_clips.utterances.iter().all(|utterance| utterance.segment.is_whole()));

    let shared_recording = parse_segments(|_| "c0.wav".into());
    let actual = shared_recording.utterances.iter().map(|utterance| Some(utterance.segment));
    let expected = (0..6).map(|index| Segment::from_seconds(0.5 * f64::from(index), Some(0.5 * f64::from(index + 1))));
    assert_eq!(Vec::from_iter(actual), Vec::from_iter(expected));
}

#[test]
fn subtitles_give_the_sentences_of_a_recording() {
    let srt = "1\n00:00:01,000 --> 00:00:02,000\n<i>It was</i>\n\n2\n00:00:02,100 --> 00:00:04,500\nsalt &amp;\npepper.\n\n\
        3\n00:00:05,000 --> 00:00:06,000\n[music]\n\n4\n01:00:07,000 --> 01:00:08,000\n{\\an8}1984\n";
    let vtt = "WEBVTT\n\nNOTE a comment\n\n00:01.000 --> 00:02.000 align:start\nIt was\n\nsecond\n00:02.100 --> 00:04.500\n\
        salt &amp; pepper.\n\n01:00:07.000 --> 01:00:08.000\n<c.red>1984</c>\n";
    let scrolling = "WEBVTT\n\n00:01.000 --> 00:02.000\n \nIt<00:01.500><c> was</c>\n\n00:02.000 --> 00:02.010\nIt was\n \n\n\
        00:02.010 --> 00:04.500\nIt was\nsalt & pepper.\n\n01:00:07.000 --> 01:00:08.000\nsalt & pepper.\n1984\n";
    for (name, content) in [
        ("c0.srt", srt.into()),
        ("c0.SRT", format!("\u{feff}{}", srt.replace('\n', "\r\n"))),
        ("c0.en.srt", srt.replace("\n\n", "\n")),
        ("c0.srt", srt.replace('\n', "\r\r\n")),
        ("c0.srt", srt.replace("&amp;\n", "&#38;\n\n").replace("[music]", "(door\nslams)").replace("<i>", "&gt;&gt; ")),
        ("c0.vtt", vtt.into()),
        ("c0.vtt", vtt.replace("second", "NOTE two\nlines\n") + "\n01:00:09.000 --> 01:00:10.000\n"),
        ("c0.vtt", vtt.replace("<c.red>1984</c>", "1984\n\n01:00:09.000 --> 01:00:10.000\n[end]")),
        ("c0.srt", scrolling.replace("<00:01.500><c>", "").replace("WEBVTT", "")),
        ("c0.en.vtt", scrolling.into()),
    ] {
        let dataset = TestDataset::with_clips(1);
        dataset.write_file(&format!("wavs/{name}"), content);
        let actual =
            dataset.parse("").utterances.into_iter().map(|utterance| (utterance.text, Some(utterance.segment)));
        let expected = [("It was salt & pepper.", 1.0, 4.5), ("1984", 3607.0, 3608.0)]
            .map(|(text, start, end)| (text.to_string(), Segment::from_seconds(start, Some(end))));
        assert_eq!(Vec::from_iter(actual), expected, "{name}");
    }
}

#[test]
fn invalid_and_ambiguous_subtitles_are_reported() {
    let dataset = TestDataset::with_clips(1);
    let format_cue = |index| format!("00:0{index}.000 --> 00:0{index}.900\nYes.\n\n");
    let cues = format_lines(0..9, |index, _| format_cue(index));
    dataset.write_file("wavs/c0.en.vtt", format!("00:20.000 --> 00:19.000\nNo.\n\n{cues}"));
    let parsed = dataset.parse("");
    assert_eq!(parsed.utterances.len(), 9);
    assert!(parsed.expect_finding(Code::BadLabelFile).to_string().contains("line 1"));
    dataset.write_file("wavs/c0.de.vtt", cues);
    let findings = dataset.parse_with("", &ReadOptions::default()).unwrap().findings;
    assert!(findings.iter().any(|finding| finding.level == Level::Error && finding.message.contains("same recording")));
    assert_eq!(dataset.parse("wavs/c0.de.vtt").utterances.len(), 9);
}
