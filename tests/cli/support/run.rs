//! Reads the metrics and checkpoints of a run. `run` is the name of its directory.

use std::time::{Duration, Instant};

use checkrail_weights::WeightFile;
use serde_json::Value;

use super::TestDirectory;

const STEP_TIMEOUT: Duration = Duration::from_secs(300);

impl TestDirectory {
    /// Returns the complete lines of `metrics.jsonl`, which the run may still be writing.
    pub fn read_metrics(&self, run: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap_or_default();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn read_steps(&self, run: &str) -> Vec<Value> {
        self.read_metrics(run).into_iter().filter(|line| line.get("loss").is_some()).collect()
    }

    pub fn read_validations(&self, run: &str) -> Vec<Value> {
        self.read_metrics(run).into_iter().filter(|line| line.get("val").is_some()).collect()
    }

    pub fn wait_for_step(&self, run: &str, step: usize) {
        let start_time = Instant::now();
        while self.read_steps(run).len() < step {
            assert!(start_time.elapsed() < STEP_TIMEOUT, "`{run}` did not reach step {step} in {STEP_TIMEOUT:?}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Returns the name and the values of each tensor in `checkpoint`.
    pub fn read_weights(&self, checkpoint: &str) -> Vec<(String, Vec<f32>)> {
        let file = WeightFile::open(&self.path(checkpoint)).unwrap();
        file.tensors.keys().map(|name| (name.clone(), file.read_tensor(name).unwrap())).collect()
    }

    /// Returns the step that `inspect` reports for `checkpoint`.
    pub fn read_saved_step(&self, checkpoint: &str) -> usize {
        self.run(&format!("inspect {checkpoint} --json")).json()["description"]["step"].as_u64().unwrap() as usize
    }

    #[track_caller]
    pub fn assert_finite_weights(&self, run: &str) {
        for (name, values) in self.read_weights(&format!("{run}/last.safetensors")) {
            assert!(values.iter().all(|value| value.is_finite()), "{name} of `{run}` is not finite");
        }
    }

    /// Asserts that `run` took `step_count` steps with finite losses and no rollback, and that its weights are finite.
    /// Returns the steps.
    #[track_caller]
    pub fn assert_trained(&self, run: &str, step_count: usize) -> Vec<Value> {
        let steps = self.read_steps(run);
        assert_eq!(steps.len(), step_count);
        assert!(steps.iter().all(|step| step["loss"].as_f64().is_some_and(|loss| loss >= 0.0)));
        assert!(!self.read_text(&format!("{run}/findings.json")).contains("diverged"));
        self.assert_finite_weights(run);
        steps
    }
}
