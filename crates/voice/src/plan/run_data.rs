//! Loading a run's clips, together with the audio settings and the vocabulary that they need.

use std::path::{Path, PathBuf};

use checkrail_config::Overrides;
use checkrail_dataset::Partition;
use checkrail_findings::{Code, Finding, Result, Summary};
use checkrail_phonemes::compute_dictionary_coverage;
use checkrail_weights::Metadata;

use super::defaults::find_median_sample_rate;
use super::weight_init::WeightInit;
use crate::audio::{AudioConfig, Stft};
use crate::data::partition::{count_clips, load_partition};
use crate::data::{Clip, ClipValidator, DatasetIndex, FeatureCache, Rules, format_1};
use crate::settings::Settings;
use crate::text::{DEFAULT_VOCABULARY, Language, Vocabulary, is_english};

/// Limits `sample_rate` while the other audio settings are derived from it, which precedes its range check.
const MAX_UNCHECKED_SAMPLE_RATE: usize = 1 << 20;
/// The fraction of words that must be in the dictionary for a fine-tune to keep English phonemes.
const MIN_DICTIONARY_COVERAGE: f32 = 0.85;

pub struct RunData {
    pub vocabulary: Vocabulary,
    pub cache: FeatureCache,
    pub partition: Partition<Clip>,
}

/// `dctts` reads its texts as they are written, as the published model does.
fn infer_language(settings: &Settings, index: &DatasetIndex, weight_init: Option<&WeightInit>) -> Language {
    let texts = index.utterances.iter().map(|utterance| &*utterance.text);
    // A few short texts can be English without its function words.
    let continues_phonemes = weight_init.is_some_and(|weight_init| weight_init.has_phonemes)
        && compute_dictionary_coverage(&Vec::from_iter(texts.clone()).join(" ")) >= MIN_DICTIONARY_COVERAGE;
    let is_english = settings.has_phonemes() || continues_phonemes || (settings.model != "dctts" && is_english(texts));
    if is_english { Language::English } else { Language::Other }
}

/// Resolves `language` and `phonemes` for a new run.
fn resolve_front_end(
    settings: &mut Settings,
    index: &DatasetIndex,
    weight_init: Option<&WeightInit>,
    summary: &mut Summary,
) {
    let language = settings.language.unwrap_or_else(|| infer_language(settings, index, weight_init));
    if settings.language.replace(language).is_none() && language == Language::English {
        let message =
            "the texts are English, so numbers, units and abbreviations are expanded in training and in `speak`";
        summary.findings.push(Finding::note(Code::Digits, message).hint("--set language=other keeps them as written"));
    }
    let prefers_phonemes = weight_init
        .map_or(settings.is_parametric() && settings.vocab.is_none(), |weight_init| weight_init.has_phonemes);
    settings.phonemes.get_or_insert(prefers_phonemes && language == Language::English);
}

/// Reads and validates the data that `settings` name, and resolves their `language`, `phonemes`, `audio` and `vocab`.
/// `resumed` is the metadata of a resumed run.
pub fn load_run_data(
    settings: &mut Settings,
    overrides: &Overrides,
    weight_init: Option<&WeightInit>,
    resumed: Option<&Metadata>,
    summary: &mut Summary,
) -> Result<RunData> {
    let format_1_metadata = resumed.filter(|metadata| format_1::is_format_1_run(metadata));
    let rules = if format_1_metadata.is_some() { Rules::Format1 } else { Rules::Current };
    let data_path = PathBuf::from(&settings.data);
    let mut index = DatasetIndex::read(&data_path, &settings.read_options, rules)?;
    let val_path = settings.val.as_deref().filter(|&path| path != "none");
    let mut val_index =
        val_path.map(|path| DatasetIndex::read(Path::new(path), &settings.read_options, rules)).transpose()?;
    if resumed.is_none() {
        resolve_front_end(settings, &index, weight_init, summary);
    }
    for index in std::iter::once(&mut index).chain(&mut val_index) {
        index.expand_texts(settings.language.unwrap_or_default());
    }

    let configure_audio =
        if settings.is_parametric() { AudioConfig::for_vocoder } else { AudioConfig::for_sample_rate };
    settings.audio = overrides.resolve(match weight_init {
        Some(weight_init) => weight_init.audio.clone(),
        None if overrides.contains_key("sample_rate") => {
            configure_audio(settings.audio.sample_rate.min(MAX_UNCHECKED_SAMPLE_RATE))
        }
        None if settings.model == "dctts" => AudioConfig::default(),
        None => configure_audio(find_median_sample_rate(&index.utterances)),
    })?;
    settings.audio.check()?;
    let vocabulary = match settings.parse_vocabulary()? {
        Some(vocabulary) => vocabulary,
        None if index.utterances.is_empty() => Vocabulary::parse(DEFAULT_VOCABULARY)?,
        None => {
            let stored_vocabulary = weight_init.and_then(|weight_init| weight_init.vocabulary.as_ref());
            let utterances = index.utterances.iter().chain(val_index.iter().flat_map(|index| &index.utterances));
            let texts = Vec::from_iter(utterances.map(|utterance| &*utterance.text));
            Vocabulary::from_texts(stored_vocabulary, &texts, settings.has_phonemes())?
        }
    };
    settings.vocab = Some(vocabulary.to_symbol_string());

    let cache = FeatureCache::new(Stft::new(&settings.audio));
    let validator = ClipValidator { vocabulary: &vocabulary, cache: &cache, max_seconds: settings.max_seconds };
    let partition = if let Some(metadata) = format_1_metadata {
        let partition = format_1::load_partition(&data_path, settings, metadata, validator, summary)?;
        summary.counts = count_clips(partition.train.iter().chain(&partition.val), &vocabulary);
        partition
    } else {
        let earlier_split = match weight_init {
            Some(weight_init) => weight_init.load_split_record(&data_path, &mut summary.findings)?,
            None => resumed.and_then(|metadata| metadata.split.clone()),
        };
        load_partition(index, val_index, settings, earlier_split.as_ref(), validator, summary)?
    };
    partition.summarize(summary);
    Ok(RunData { vocabulary, cache, partition })
}
