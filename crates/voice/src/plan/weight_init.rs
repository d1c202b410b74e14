//! A voice's initial weights: a checkrail checkpoint, or the two TensorFlow checkpoints that DC-TTS writes.

use std::path::{Path, PathBuf};

use checkrail_config::bad_setting;
use checkrail_dataset::SplitRecord;
use checkrail_engine::Params;
use checkrail_findings::{Code, Finding, Result, format_count};
use checkrail_train::resolve_model_path;
use checkrail_weights::{
    KeyMapper, LabelMap, LoadReport, SourceTensor, Stage, WeightFile, WeightLoader, get_pytorch_shape,
};

use crate::audio::AudioConfig;
use crate::checkpoint::CheckpointInfo;
use crate::history::load_split_record;
use crate::models::ModelConfig;
use crate::models::dctts::EMBEDDING_WEIGHT_NAME;
use crate::text::{DEFAULT_VOCABULARY, Vocabulary, format_characters};

/// Every layer has its own name in the file, which for DC-TTS is that of its scope.
const KEY_MAP_ROW: &str = "* {0}";
/// What DC-TTS appends to its `logdir`, for Text2Mel and for SSRN.
const LOG_DIRECTORY_SUFFIXES: [&str; 2] = ["-1", "-2"];

pub struct WeightInit {
    /// Never empty.
    files: Vec<WeightFile>,
    pub audio: AudioConfig,
    pub model_config: ModelConfig,
    /// `None` if Text2Mel has not been trained.
    pub vocabulary: Option<Vocabulary>,
    /// The networks that have been trained.
    pub trained_stage: Stage,
    pub is_parametric: bool,
    pub has_phonemes: bool,
}

/// Whether the parameter `param_name` belongs to a network of `stage`.
pub fn is_param_in_stage(param_name: &str, stage: Stage) -> bool {
    if param_name.starts_with("SSRN") { stage.has_ssrn() } else { stage.has_text2mel() }
}

fn find_tensor<'a>(files: &'a [WeightFile], param_name: &str) -> Option<SourceTensor<'a>> {
    files.iter().find_map(|file| {
        let keys = file.tensors.keys().map(String::as_str);
        SourceTensor::new(file, KeyMapper::new([KEY_MAP_ROW], file).find_key(keys, param_name)?)
    })
}

/// Returns at least one path. DC-TTS writes Text2Mel to `LOGDIR-1` and SSRN to `LOGDIR-2`. If `path` is `LOGDIR`, one
/// of these directories or a checkpoint in one, the result covers both networks.
fn find_checkpoint_paths(path: &Path) -> Vec<PathBuf> {
    let list_log_directories =
        |prefix: &str| LOG_DIRECTORY_SUFFIXES.map(|suffix| PathBuf::from(format!("{prefix}{suffix}")));
    let log_directories = list_log_directories(&path.to_string_lossy());
    if !path.exists() && log_directories.iter().any(|directory| directory.is_dir()) {
        return log_directories.into_iter().filter(|directory| directory.is_dir()).collect();
    }
    let directory: PathBuf = if path.is_dir() { path } else { path.parent().unwrap_or(path) }.components().collect();
    let directory_text = directory.to_string_lossy();
    let prefix = LOG_DIRECTORY_SUFFIXES.iter().find_map(|suffix| directory_text.strip_suffix(suffix));
    let siblings =
        prefix.into_iter().flat_map(list_log_directories).filter(|sibling| *sibling != directory && sibling.is_dir());
    [path.into()].into_iter().chain(siblings).collect()
}

/// Describes how the model's `vocabulary` differs from that of the weights.
fn describe_vocabulary_change(vocabulary: &Vocabulary, stored_vocabulary: &Vocabulary) -> String {
    let format_symbols =
        |symbols: Vec<char>| if symbols.is_empty() { "none".into() } else { format_characters(symbols) };
    let added = vocabulary.difference(stored_vocabulary);
    format!(
        "kept {}; randomly initialized symbols: {}; dropped: {}",
        format_count(vocabulary.get_size() - added.len(), "symbol"),
        format_symbols(added),
        format_symbols(stored_vocabulary.difference(vocabulary))
    )
}

impl WeightInit {
    /// `weight_vocab` is the vocabulary of weights that do not record one.
    pub fn open(path: &Path, weight_vocab: Option<&str>) -> Result<Self> {
        let paths = find_checkpoint_paths(path);
        let first_file = WeightFile::open(&resolve_model_path(&paths[0])?)?;
        if first_file.metadata.is_some() {
            return Self::from_checkpoint(first_file);
        }
        let mut files = vec![first_file];
        // The other directory may have no checkpoint yet. Its network is then randomly initialized, with a note.
        for path in paths[1..].iter().filter_map(|path| resolve_model_path(path).ok()) {
            files.push(WeightFile::open(&path)?);
        }
        Self::from_dctts_files(files, weight_vocab)
    }

    fn from_checkpoint(file: WeightFile) -> Result<Self> {
        let CheckpointInfo { settings, vocabulary, trained_stage } = CheckpointInfo::parse(&file)?;
        let vocabulary = trained_stage.has_text2mel().then_some(vocabulary);
        Ok(Self {
            files: vec![file],
            is_parametric: settings.is_parametric(),
            has_phonemes: settings.has_phonemes(),
            audio: settings.audio,
            model_config: settings.architecture,
            vocabulary,
            trained_stage,
        })
    }

    /// Infers the model's sizes from the shapes in `files`.
    fn from_dctts_files(files: Vec<WeightFile>, weight_vocab: Option<&str>) -> Result<Self> {
        let find_shape = |param_name: &str| find_tensor(&files, param_name).map(|tensor| tensor.shape);
        let find_output_channels = |layer: &str| find_shape(&format!("{layer}/conv1d.weight"))?.last().copied();
        let embedding_shape = find_shape(EMBEDDING_WEIGHT_NAME);
        let ssrn_channels = find_output_channels("SSRN/C_1");
        let trained_stage = match (embedding_shape, ssrn_channels) {
            (None, None) => {
                return Err(Finding::error(Code::WeightsMismatch, "this file holds neither Text2Mel nor SSRN")
                    .file(&files[0].path)
                    .hint("give a voice's run, or DC-TTS's LOGDIR; `checkrail inspect` lists a file's tensors"));
            }
            (Some(_), Some(_)) => Stage::Both,
            (Some(_), None) => Stage::Text2Mel,
            (None, Some(_)) => Stage::Ssrn,
        };
        let vocabulary =
            embedding_shape.map(|_| Vocabulary::parse(weight_vocab.unwrap_or(DEFAULT_VOCABULARY))).transpose()?;
        if let Some(&[row_count, ..]) = embedding_shape
            && let Some(symbol_count) = vocabulary.as_ref().map(Vocabulary::get_size)
            && row_count != symbol_count
        {
            let problem = format!("has {}, and the weights have {row_count}", format_count(symbol_count, "symbol"));
            return Err(bad_setting("weight_vocab", problem)
                .hint("give the `vocab` that they were trained with: --set weight_vocab=\"PE abc...\""));
        }
        let defaults = ModelConfig::default();
        let model_config = ModelConfig {
            embedding_dim: embedding_shape.and_then(<[usize]>::last).copied().unwrap_or(defaults.embedding_dim),
            channels: find_output_channels("Text2Mel/AudioEnc/C_1").unwrap_or(defaults.channels),
            ssrn_channels: ssrn_channels.unwrap_or(defaults.ssrn_channels),
            ..defaults
        };
        Ok(Self {
            files,
            audio: AudioConfig::default(),
            model_config,
            vocabulary,
            trained_stage,
            is_parametric: false,
            has_phonemes: false,
        })
    }

    /// Returns the train/validation split of the run that wrote the weights, if that was a checkrail run. `data_path`
    /// is the new run's data.
    pub fn load_split_record(&self, data_path: &Path, findings: &mut Vec<Finding>) -> Result<Option<SplitRecord>> {
        let file = &self.files[0];
        let Some(metadata) = &file.metadata else { return Ok(None) };
        load_split_record(&file.parse_settings()?, metadata, &file.path, data_path, findings)
    }

    /// Loads the trained networks into `params`, whose embedding has the rows of `vocabulary`, and initializes all
    /// other values from `seed`. Returns notes on what was loaded.
    pub fn load_params(&self, params: &mut Params, vocabulary: &Vocabulary, seed: u64) -> Result<Vec<Finding>> {
        let token_map = self.vocabulary.as_ref().map(|stored_vocabulary| LabelMap {
            source_indices: vocabulary.map_token_ids_to(stored_vocabulary),
            source_count: stored_vocabulary.get_size(),
        });
        let loader = WeightLoader {
            find_tensor: &|name| find_tensor(&self.files, name).filter(|_| is_param_in_stage(name, self.trained_stage)),
            class_names: &[],
            token_map: token_map.as_ref(),
            is_bgr: false,
            seed,
        };
        let report = loader.load_params(params)?;
        self.check_trained_networks_loaded(params, &report)?;

        let networks = match self.trained_stage {
            Stage::Both if self.is_parametric => "loaded the parametric model",
            Stage::Both => "loaded Text2Mel and SSRN",
            Stage::Text2Mel => "loaded Text2Mel; SSRN is randomly initialized",
            Stage::Ssrn => "loaded SSRN; Text2Mel is randomly initialized",
        };
        let is_imported = self.files[0].metadata.is_none();
        let assumption = if is_imported { ", read as DC-TTS's, with its audio settings and symbols" } else { "" };
        let vocabulary_change = self.vocabulary.as_ref().map(|stored| describe_vocabulary_change(vocabulary, stored));
        let messages = [format!("{networks}{assumption}")].into_iter().chain(vocabulary_change);
        Ok(messages.map(|message| Finding::note(Code::Transfer, message).file(&self.files[0].path)).collect())
    }

    /// Fails on the first parameter of a trained network that `report` does not list as loaded.
    fn check_trained_networks_loaded(&self, params: &Params, report: &LoadReport) -> Result<()> {
        let mut required = params.iter().filter(|param| is_param_in_stage(&param.name, self.trained_stage));
        let Some(param) = required.find(|param| !report.loaded_keys.contains(&param.name)) else { return Ok(()) };
        let mismatch = report.mismatched_keys.iter().find(|mismatch| mismatch.param_name == param.name);
        let message = format!(
            "the model needs {} of shape {:?}, and the weights have {}",
            param.name,
            get_pytorch_shape(param),
            mismatch.map_or("none".into(), |mismatch| format!("{:?}", mismatch.stored_shape))
        );
        Err(Finding::error(Code::WeightsMismatch, message)
            .file(&self.files[0].path)
            .hint("omit --model and the channel counts, so that they are inferred from the weights"))
    }
}
