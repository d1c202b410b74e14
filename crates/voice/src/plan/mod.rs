//! Planning a voice's run: the data is loaded and every setting is resolved before any training.

mod alignment;
mod defaults;
mod estimate;
mod model_choice;
mod run_data;
mod self_test;
mod weight_init;

use std::fmt;
use std::path::Path;

use checkrail_config::{Overrides, SettingGroup, to_json_map};
use checkrail_dataset::{Partition, SplitRecord};
use checkrail_engine::{ParamKind, Params, Tape, Tensor};
use checkrail_findings::{Code, Counts, Finding, Result, Summary, escape_control_chars, format_count};
use checkrail_train::planner::{CostEstimate, ParamSpecs, PlannedRun, Target, TaskPlanner, Workload, build_plan};
use checkrail_train::{Device, TrainerConfig, format_cost, format_duration};
use checkrail_weights::{Metadata, Stage, TaskMetadata, WeightFile, load_strict};
use defaults::{choose_dctts_config, choose_parametric_config, resolve_trainer_config};
pub(crate) use estimate::MAX_VALIDATION_CLIP_COUNT;
use run_data::{RunData, load_run_data};
use weight_init::{WeightInit, is_param_in_stage};

use crate::audio::AudioConfig;
use crate::checkpoint::CheckpointInfo;
use crate::data::partition::compute_fingerprint;
use crate::data::{Clip, FeatureCache};
use crate::models::parametric::{ALIGNER_WEIGHT_NAME, Aligner, Alignment};
use crate::models::{ModelConfig, VoiceModel};
use crate::settings::Settings;
use crate::text::Vocabulary;

pub struct Plan {
    pub settings: Settings,
    pub vocabulary: Vocabulary,
    pub train: Vec<Clip>,
    pub val: Vec<Clip>,
    pub estimate: CostEstimate,
    pub model: VoiceModel,
    /// One for each clip of `train`, if the model is parametric. A clip that could no longer be read has an error.
    pub alignments: Vec<Result<Alignment>>,
    pub cache: FeatureCache,
    /// The networks that this run or an earlier one trains.
    pub(crate) trained_stage: Stage,
    param_specs: ParamSpecs,
    weight_init: Option<WeightInit>,
    split_record: SplitRecord,
    /// The values of the fitted aligner's parameter, if the model is parametric.
    aligner_table: Vec<f32>,
    frozen_rows: Vec<usize>,
}

struct VoicePlanner {
    /// The overrides over the static defaults, with the audio settings and the vocabulary resolved.
    initial_settings: Settings,
    data: RunData,
    weight_init: Option<WeightInit>,
    /// The networks that earlier runs have trained.
    pretrained_stage: Option<Stage>,
    /// The token ids whose embeddings were trained earlier. If the embedding is frozen, only these rows are, so that
    /// those of new symbols can be trained.
    frozen_rows: Vec<usize>,
}

impl VoicePlanner {
    fn resolve_trainer_config(&self, settings: &Settings, overrides: &Overrides) -> Result<TrainerConfig> {
        let is_fine_tuning = self.pretrained_stage.is_some_and(|stage| stage.union(Some(settings.stage)) == stage);
        resolve_trainer_config(overrides, settings, self.data.partition.train.len(), is_fine_tuning)
    }
}

impl TaskPlanner for VoicePlanner {
    type Settings = Settings;
    type Model = VoiceModel;
    type Plan = Plan;
    const MEMORY_HINT: &'static str = "lower --batch or --set max_seconds=N";

    fn get_trainer_config(settings: &Settings) -> &TrainerConfig {
        &settings.training
    }

    fn get_device_mut(settings: &mut Settings) -> &mut Device {
        &mut settings.device
    }

    fn resolve_settings(&mut self, overrides: &Overrides, _summary: &mut Summary) -> Result<Settings> {
        let mut settings = self.initial_settings.clone();
        let speech_seconds = self.data.partition.train.iter().map(|clip| clip.seconds).sum();
        settings.architecture = overrides.resolve(match &self.weight_init {
            _ if settings.model == "dctts" => ModelConfig::default(),
            Some(weight_init) => weight_init.model_config.clone(),
            None if settings.is_parametric() => choose_parametric_config(speech_seconds),
            None => choose_dctts_config(speech_seconds),
        })?;
        settings.training = self.resolve_trainer_config(&settings, overrides)?;
        settings.check().map(|()| settings)
    }

    fn resolve_batch_settings(
        &self,
        settings: Settings,
        overrides: &Overrides,
        _findings: &mut Vec<Finding>,
    ) -> Result<Settings> {
        Ok(Settings { training: self.resolve_trainer_config(&settings, overrides)?, ..settings })
    }

    fn build_model(&self, settings: &Settings) -> Result<(VoiceModel, Params)> {
        let vocabulary_size = self.data.vocabulary.get_size();
        let (model, mut params) = VoiceModel::new(settings, &self.data.vocabulary)?;
        let naming_hint = match model {
            VoiceModel::DcTts(_) => {
                "the names start with Text2Mel/TextEnc, Text2Mel/AudioEnc, Text2Mel/AudioDec or SSRN"
            }
            VoiceModel::Parametric(_) => "the names start with encoder, duration, pitch or decoder",
        };
        settings.training.apply_freeze_patterns(&mut params, naming_hint)?;
        let has_new_symbols = (1..vocabulary_size).contains(&self.frozen_rows.len());
        for param in params.iter_mut() {
            if param.name == model.get_embedding_name() && param.kind == ParamKind::Frozen && has_new_symbols {
                param.kind = ParamKind::Trainable;
                param.frozen_rows.clone_from(&self.frozen_rows);
            }
            if !is_param_in_stage(&param.name, settings.stage) {
                param.kind = ParamKind::Frozen;
            }
        }
        Ok((model, params))
    }

    fn profile_workload(
        &self,
        settings: &Settings,
        model: &VoiceModel,
        params: &Params,
        target: Target,
    ) -> Result<Workload> {
        let Partition { train, val, .. } = &self.data.partition;
        estimate::profile_workload(settings, model, params, target.backend, train, val)
    }

    fn add_self_test_losses(&self, settings: &Settings, model: &VoiceModel, tape: &mut Tape) -> Result<()> {
        self_test::add_losses(settings, model, self.data.vocabulary.get_size(), tape)
    }

    fn create_plan(self, run: PlannedRun<Self>, _findings: &mut Vec<Finding>) -> Plan {
        let RunData { vocabulary, cache, partition } = self.data;
        Plan {
            trained_stage: run.settings.stage.union(self.pretrained_stage),
            settings: run.settings,
            vocabulary,
            train: partition.train,
            val: partition.val,
            estimate: run.estimate,
            model: run.model,
            alignments: Vec::new(),
            aligner_table: Vec::new(),
            cache,
            param_specs: run.param_specs,
            weight_init: self.weight_init,
            split_record: partition.record,
            frozen_rows: self.frozen_rows,
        }
    }
}

/// Returns the token ids of `vocabulary` whose embeddings were trained before the run began.
fn list_pretrained_tokens(
    vocabulary: &Vocabulary,
    weight_init: Option<&WeightInit>,
    resumed: Option<&Metadata>,
) -> Vec<usize> {
    if let Some(Metadata { task: TaskMetadata::Voice { frozen_rows, .. }, .. }) = resumed {
        return frozen_rows.clone();
    }
    let stored_vocabulary = weight_init.and_then(|weight_init| weight_init.vocabulary.as_ref());
    let stored_ids = stored_vocabulary.map(|stored| vocabulary.map_token_ids_to(stored)).unwrap_or_default();
    (0..stored_ids.len()).filter(|&token_id| stored_ids[token_id].is_some()).collect()
}

impl Plan {
    /// Applies `overrides` to the static defaults, and makes the checks that need no data.
    pub fn resolve_initial_settings(overrides: &Overrides) -> Result<Settings> {
        overrides.check_declared(&Settings::declarations())?;
        let settings = overrides.resolve(Settings::default())?;
        // The audio settings are checked later, since those that are not overridden depend on the data.
        Settings { audio: AudioConfig::default(), ..settings.clone() }.check().map(|()| settings)
    }

    /// Loads and validates the data, and resolves the settings. `resumed` is the checkpoint of a resumed run. `summary`
    /// receives the findings, also when they stop the plan.
    pub fn build(
        overrides: &Overrides,
        resumed: Option<&WeightFile>,
        target: Target,
        summary: &mut Summary,
    ) -> Result<Self> {
        summary.counts = Counts::Speech { clips: 0, seconds: 0.0, symbols: Vec::new() };
        let mut settings = Self::resolve_initial_settings(overrides)?;
        let weights_path = settings.weights.as_deref().filter(|&path| path != "none" && resumed.is_none());
        let weight_init =
            weights_path.map(|path| WeightInit::open(Path::new(path), settings.weight_vocab.as_deref())).transpose()?;
        let model_note = model_choice::resolve_model(&mut settings, overrides, weight_init.as_ref())?;
        summary.findings.extend(model_note.filter(|_| resumed.is_none()));
        let resumed_metadata = resumed.map(WeightFile::get_metadata).transpose()?;
        let data = load_run_data(&mut settings, overrides, weight_init.as_ref(), resumed_metadata, summary)?;
        let pretrained_stage = match resumed {
            Some(file) => Some(CheckpointInfo::parse(file)?.trained_stage),
            None => weight_init.as_ref().map(|weight_init| weight_init.trained_stage),
        };
        let frozen_rows = list_pretrained_tokens(&data.vocabulary, weight_init.as_ref(), resumed_metadata);
        let planner = VoicePlanner { initial_settings: settings, data, weight_init, pretrained_stage, frozen_rows };
        let mut plan = build_plan(planner, overrides, target, summary)?;
        plan.align_clips(resumed, summary)?;
        Ok(plan)
    }

    /// Fits the aligner of a parametric model, or takes that of the `resumed` checkpoint, and aligns every clip.
    fn align_clips(&mut self, resumed: Option<&WeightFile>, summary: &mut Summary) -> Result<()> {
        let VoiceModel::Parametric(model) = &self.model else { return Ok(()) };
        let mut params = self.create_params()?;
        if let Some(file) = resumed {
            load_strict(&mut params, file)?;
        } else if let Some(weight_init) = &self.weight_init {
            weight_init.load_params(&mut params, &self.vocabulary, self.settings.training.seed)?;
        }
        let table = params.iter().find(|param| param.name == ALIGNER_WEIGHT_NAME).map(|param| param.value.to_vec());
        let mut aligner = Aligner::new(&model.token_kinds, &table.transpose()?.unwrap_or_default());
        if resumed.is_none() {
            alignment::fit_aligner(&mut aligner, model, &self.train, &self.cache)?;
        }
        let clips = Vec::from_iter(self.train.iter().chain(&self.val));
        self.alignments = alignment::align_clips(&aligner, model, &clips, &self.cache);
        summary.findings.extend(alignment::report_mismatches(&clips, &self.alignments));
        summary.group_findings();
        self.alignments.truncate(self.train.len());
        self.aligner_table = aligner.get_table().into();
        Ok(())
    }

    /// Returns the model's parameters, filled with zeros. Those that this run does not train are frozen.
    pub fn create_params(&self) -> Result<Params> {
        self.param_specs.create_params()
    }

    /// Gives `params` their initial values, and returns notes on the source of those.
    pub fn initialize_params(&self, params: &mut Params) -> Result<Vec<Finding>> {
        let seed = self.settings.training.seed;
        let mut findings = match &self.weight_init {
            Some(weight_init) => weight_init.load_params(params, &self.vocabulary, seed)?,
            None => params.initialize(seed).map(|()| Vec::new())?,
        };
        for param in params.iter_mut().filter(|param| param.name == ALIGNER_WEIGHT_NAME) {
            param.value = Tensor::new(param.value.shape(), &self.aligner_table)?;
        }
        if self.trained_stage != Stage::Both {
            let missing_stage = if self.trained_stage.has_ssrn() { "text2mel" } else { "ssrn" };
            let finding = Finding::note(Code::Transfer, "this run trains one network, and a voice needs both");
            findings.push(
                finding.hint(format!("afterwards, train with --stage {missing_stage} and this run as --weights")),
            );
        }
        Ok(findings)
    }

    /// Returns the metadata that the checkpoints of this run share.
    pub fn build_metadata(&self) -> Metadata {
        let fingerprint = compute_fingerprint(&self.train, &self.val, self.split_record.rule);
        let task = TaskMetadata::Voice {
            symbols: self.vocabulary.list_symbols(),
            trained_stage: self.trained_stage,
            frozen_rows: self.frozen_rows.clone(),
        };
        Metadata::new(task, to_json_map(&self.settings), fingerprint, self.split_record.clone())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { model, weights, architecture, audio, training, stage, .. } = &self.settings;
        let ModelConfig { channels, ssrn_channels, .. } = architecture;
        let symbol_type = if self.settings.has_phonemes() { "phonemes" } else { "characters" };
        let networks = match stage {
            _ if self.settings.is_parametric() => format!("{symbol_type} to a source-filter vocoder, {channels} wide"),
            Stage::Text2Mel => format!("DC-TTS, Text2Mel {channels} wide"),
            Stage::Ssrn => format!("DC-TTS, SSRN {ssrn_channels} wide"),
            Stage::Both => format!("DC-TTS, Text2Mel {channels} wide, SSRN {ssrn_channels} wide"),
        };
        writeln!(
            formatter,
            "model   {model}: {networks}, {:.1} M weights, starting weights {}",
            self.estimate.weights as f64 / 1e6,
            escape_control_chars(weights.as_deref().unwrap_or("none"))
        )?;
        writeln!(
            formatter,
            "input   {} ({}) to train, {} to validate; {} Hz",
            format_count(self.train.len(), "clip"),
            format_duration(self.train.iter().map(|clip| f64::from(clip.seconds)).sum()),
            self.val.len(),
            audio.sample_rate
        )?;
        writeln!(formatter, "{}", training.format_run_length(self.train.len()))?;
        write!(formatter, "{}", format_cost(self.estimate.seconds, self.estimate.memory))
    }
}
