//! The settings of the training loop: run length, optimizer, learning-rate schedule, validation and checkpoints.

use checkrail_config::{SettingGroup, bad_setting, ensure_setting, settings};
use checkrail_engine::{OptimizerKind, ParamKind, Params};
use checkrail_findings::{Result, format_count};
use serde::{Deserialize, Serialize};

use crate::progress::format_duration;

/// The values of the setting `optimiser`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerType {
    AdamW,
    Sgd,
    RmsProp,
}

/// The learning-rate decay. All but `Fitted` are functions of the step alone, whatever the length of the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LrSchedule {
    /// Cosine decay over the whole run.
    Fitted,
    /// Multi-step decay: `lr * decay_factors[i]` from step `decay_steps[i]` on.
    Steps,
    /// `lr * decay_factors[0] ^ (step / decay_steps[0])`.
    Exponential,
    /// As `Exponential`, with the exponent rounded down.
    Staircase,
    /// Cosine decay that reaches 0 at step `decay_steps[0]`.
    Cosine,
}

/// A duration, written as `90`, `90s`, `15m` or `1h 30m`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Seconds(pub f64);

impl TryFrom<String> for Seconds {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        // humantime rejects fractions of a nanosecond, which a computed duration can have.
        let number = text.strip_suffix('s').unwrap_or(&text).parse().ok();
        let seconds = number.or_else(|| Some(humantime::parse_duration(&text).ok()?.as_secs_f64()));
        seconds.filter(|seconds| (1e-3..1e9).contains(seconds)).map(Self).ok_or("give a time such as 90s, 15m or 2h")
    }
}

impl From<Seconds> for String {
    fn from(Seconds(seconds): Seconds) -> Self {
        format!("{seconds}s")
    }
}

settings! {
    /// The run ends at whichever of `epochs`, `steps` and `time` it reaches first.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct TrainerConfig {
        /// The maximum number of passes over the training data.
        #[setting(range = 0..=1_000_000, mutable_on_resume)]
        pub epochs: Option<u64> = None,
        /// The maximum number of optimizer steps.
        #[setting(range = 0..=1_u64 << 40, mutable_on_resume)]
        pub steps: Option<u64> = None,
        /// The maximum wall time.
        #[setting(mutable_on_resume)]
        pub time: Option<Seconds> = None,
        /// The number of samples in a step, over all ranks.
        #[setting(range = 1..=4096)]
        pub batch: usize = 2,
        /// The seed of every random number generator.
        // TOML integers are signed, so config.toml cannot hold a larger one.
        #[setting(range = 0..1_u64 << 63)]
        pub seed: u64 = 0,
        /// The optimizer: `adamw`, `sgd` or `rmsprop`.
        #[serde(rename = "optimiser")]
        pub optimizer: OptimizerType = OptimizerType::AdamW,
        /// The peak learning rate, which the warm-up ends at.
        #[setting(greater_than = 0)]
        pub lr: f64 = 1e-4,
        /// The multiplier of `lr` for the backbone.
        #[setting(range = 0..=1)]
        #[serde(rename = "backbone_rate")]
        pub backbone_lr_multiplier: f32 = 1.0,
        /// The length of the linear warm-up.
        pub warmup_steps: u64 = 100,
        /// The multiplier of `lr` at the start of the warm-up.
        #[setting(range = 0..=1)]
        #[serde(rename = "warmup_start")]
        pub warmup_factor: f64 = 0.0,
        /// The learning-rate decay after the warm-up.
        pub schedule: LrSchedule = LrSchedule::Fitted,
        /// The milestones of the `steps` schedule, or the period of another.
        pub decay_steps: Vec<u64> = Vec::new(),
        /// The multiplier of `lr` at each milestone. A missing one is a tenth of the previous.
        #[setting(range = 0..=1_000_000)]
        pub decay_factors: Vec<f64> = Vec::new(),
        /// The momentum of SGD and RMSProp, or AdamW's beta1.
        #[setting(range = 0..1)]
        pub momentum: f64 = 0.9,
        /// The decay of the mean squared gradient: AdamW's beta2, or RMSProp's alpha.
        #[setting(range = 0..1)]
        #[serde(rename = "square_decay")]
        pub beta2: Option<f64> = None,
        /// The epsilon in the denominator of AdamW and RMSProp.
        #[setting(range = 1e-20..=1e3)]
        pub epsilon: Option<f64> = None,
        /// The weight decay coefficient.
        #[setting(range = 0..=10)]
        pub weight_decay: f32 = 0.05,
        /// The maximum L2 norm of the gradient. A larger gradient is scaled down to it.
        #[setting(greater_than = 0, nullable)]
        pub clip_norm: Option<f64> = None,
        /// The momentum of batch norm's running statistics.
        #[setting(range = 0..=1)]
        pub norm_momentum: f32 = 0.1,
        /// The window of the moving average of the weights, as a fraction of the steps so far. 0 disables it.
        #[setting(range = 0..=1)]
        #[serde(rename = "averaging")]
        pub ema_window_fraction: f32 = 0.0,
        /// The number of epochs between validations.
        #[setting(range = 1..=1_000_000)]
        pub validate_every: u64 = 1,
        /// The number of epochs without a better validation score after which the run stops.
        #[setting(range = 1.., mutable_on_resume)]
        pub patience: Option<u64> = None,
        /// The maximum time between checkpoints.
        #[setting(mutable_on_resume)]
        pub checkpoint_every: Seconds = Seconds(300.0),
        /// Patterns for the names of frozen parameters. A later pattern that starts with `!` unfreezes its matches.
        pub freeze: Vec<String> = Vec::new(),
    }
}

impl TrainerConfig {
    /// Checks the declared ranges, and the rules that involve `schedule`.
    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        let Self { schedule, decay_steps, decay_factors, .. } = self;
        let ensure_steps = |condition: bool, requirement: &str| {
            ensure_setting(condition, "decay_steps", format!("{requirement}, got {decay_steps:?}"))
        };
        ensure_steps(decay_steps.is_sorted(), "must be in ascending order")?;
        match schedule {
            LrSchedule::Steps => return Ok(()),
            LrSchedule::Fitted => ensure_steps(decay_steps.is_empty(), "needs another schedule, such as steps")?,
            _ => ensure_steps(decay_steps.first() > Some(&0), "must start with a step above 0 for this schedule")?,
        }
        ensure_setting(
            decay_factors.iter().all(|&factor| factor <= 1.0),
            "decay_factors",
            format!("must be in 0..=1 unless schedule is steps, got {decay_factors:?}"),
        )
    }

    pub(crate) fn optimizer_kind(&self) -> OptimizerKind {
        match self.optimizer {
            OptimizerType::Sgd => OptimizerKind::Sgd { momentum: self.momentum },
            OptimizerType::AdamW => OptimizerKind::AdamW {
                betas: [self.momentum, self.beta2.unwrap_or(0.999)],
                epsilon: self.epsilon.unwrap_or(1e-8),
            },
            OptimizerType::RmsProp => OptimizerKind::RmsProp {
                momentum: self.momentum,
                decay: self.beta2.unwrap_or(0.9),
                epsilon: self.epsilon.unwrap_or(1.0),
            },
        }
    }

    /// Returns how many further tensors of its shape a trainable parameter needs: gradient, optimizer state and EMA.
    pub fn state_tensors_per_param(&self) -> usize {
        1 + self.optimizer_kind().initial_state().len() + usize::from(self.ema_window_fraction > 0.0)
    }

    /// Freezes the `params` that the setting `freeze` selects. `naming_hint` describes the model's parameter names, for
    /// the error about a pattern that matches none.
    pub fn apply_freeze_patterns(&self, params: &mut Params, naming_hint: &str) -> Result<()> {
        let mut is_frozen = vec![false; params.iter().len()];
        for entry in &self.freeze {
            let pattern = entry.strip_prefix('!').unwrap_or(entry);
            let matcher = wildmatch::WildMatch::new(&format!("*{pattern}*"));
            let mut has_match = false;
            for (_, is_frozen) in params.iter().zip(&mut is_frozen).filter(|(param, _)| matcher.matches(&param.name)) {
                *is_frozen = !entry.starts_with('!');
                has_match = true;
            }
            if !has_match {
                let hint = format!("{naming_hint}; `checkrail inspect` lists them all");
                return Err(bad_setting("freeze", format!("no parameter name contains `{pattern}`")).hint(hint));
            }
        }
        for (param, _) in params.iter_mut().zip(is_frozen).filter(|&(_, is_frozen)| is_frozen) {
            param.kind = ParamKind::Frozen;
        }
        Ok(())
    }

    /// Estimates the duration of a run with `sample_count` samples in an epoch. `seconds_for_steps` estimates that of a
    /// number of steps.
    pub fn estimate_seconds(&self, sample_count: usize, seconds_for_steps: impl Fn(u64) -> f64) -> f64 {
        let until_last_step = self.total_steps(sample_count).map(seconds_for_steps);
        until_last_step.into_iter().chain(self.time.map(|time| time.0)).fold(f64::INFINITY, f64::min)
    }

    /// Returns the line of a plan with the run length, batch size, optimizer and learning rate.
    pub fn format_run_length(&self, sample_count: usize) -> String {
        let step_limit = self.total_steps(sample_count).map(|step_count| {
            let epoch_count = step_count.div_ceil(self.steps_per_epoch(sample_count));
            format!("{} ({})", format_count(step_count as usize, "step"), format_count(epoch_count as usize, "epoch"))
        });
        let limits: Vec<String> = step_limit.into_iter().chain(self.time.map(|time| format_duration(time.0))).collect();
        let Self { batch, optimizer, lr, .. } = self;
        format!(
            "length  {}; batches of {batch}; {optimizer:?} at a peak learning rate of {lr:.1e}",
            limits.join(" or ")
        )
    }

    /// Rounds up, since the last batch of an epoch is filled from the next epoch.
    pub fn steps_per_epoch(&self, sample_count: usize) -> u64 {
        sample_count.div_ceil(self.batch).max(1) as u64
    }

    /// Returns `None` if only `time` limits the run.
    pub fn total_steps(&self, sample_count: usize) -> Option<u64> {
        self.epochs.map(|epochs| epochs * self.steps_per_epoch(sample_count)).into_iter().chain(self.steps).min()
    }
}

#[cfg(test)]
mod tests {
    use checkrail_config::Overrides;

    use super::*;

    #[test]
    fn a_computed_time_survives_serialization() {
        for elapsed in [159.270308728, 0.1 + 0.2, 1e-3 / 3.0] {
            let config = TrainerConfig { time: Some(Seconds(elapsed + 120.0)), ..TrainerConfig::default() };
            let resolved = Overrides::default().set("batch", 5).resolve(config).unwrap();
            assert_eq!(resolved.time, Some(Seconds(elapsed + 120.0)));
        }
    }

    #[test]
    fn an_error_names_the_invalid_setting() {
        let config = TrainerConfig { time: Some(Seconds(-1.0)), ..TrainerConfig::default() };
        assert_eq!(Overrides::default().set("batch", 5).resolve(config).unwrap_err().place, "setting `time`");
        let error = Overrides::default().set("batch", -5).resolve(TrainerConfig::default()).unwrap_err();
        assert_eq!(error.place, "setting `batch`");
    }
}
