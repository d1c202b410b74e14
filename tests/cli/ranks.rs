//! Data-parallel training. The ranks are threads, or with the feature `mpi`, processes that `mpirun` starts.

use std::process::Command;

use serde_json::Value;

use crate::support::{
    CommandOutput, TEXTS, TINY_DETECTOR, TINY_PARAMETRIC_VOICE, TINY_VOICE, TestDirectory, run_expecting_status,
};

impl TestDirectory {
    fn build_distributed_command(&self, world_size: usize, arguments: &str) -> Command {
        if !cfg!(feature = "mpi") {
            return self.build_command(&format!("{arguments} --device {}", vec!["cpu"; world_size].join(",")));
        }
        let rank_command = self.build_command(&format!("{arguments} --device cpu"));
        let mut launcher = Command::new("mpirun");
        launcher.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", &world_size.to_string()]);
        launcher.arg(rank_command.get_program()).args(rank_command.get_args()).current_dir(self.path(""));
        launcher.envs(rank_command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        launcher
    }

    #[track_caller]
    fn run_distributed(&self, world_size: usize, arguments: &str) -> CommandOutput {
        run_expecting_status(0, &mut self.build_distributed_command(world_size, arguments))
    }

    /// Trains on 1 rank and on `world_size` ranks, and asserts that losses and weights agree. Returns the steps of the
    /// second run.
    #[track_caller]
    pub fn assert_matches_single_rank(&self, world_size: usize, flags: &str) -> Vec<Value> {
        let flags = format!("{flags} --precision f32 --steps 4 --set optimiser=sgd --lr 0.01");
        self.run(&format!("train {flags} --device cpu --out single"));
        self.run_distributed(world_size, &format!("train {flags} --out distributed"));
        let [expected_steps, actual_steps] = ["single", "distributed"].map(|run| self.assert_trained(run, 4));
        for (expected, actual) in expected_steps.iter().zip(&actual_steps) {
            let [expected, actual] = [expected, actual].map(|step| step["loss"].as_f64().unwrap());
            assert!((expected - actual).abs() < 1e-4 * expected, "expected the loss {expected}, got {actual}");
        }
        let [expected_weights, actual_weights] =
            ["single", "distributed"].map(|run| self.read_weights(&format!("{run}/last.safetensors")));
        for ((name, expected), (_, actual)) in
            expected_weights.iter().zip(actual_weights).filter(|((name, _), _)| !name.starts_with("resume"))
        {
            assert!(expected.iter().zip(actual).all(|(expected, actual)| (expected - actual).abs() < 1e-4), "{name}");
        }
        actual_steps
    }

    /// Trains initial weights, and returns the flags that fine-tune them with frozen batch norms.
    fn prepare_frozen_batch_norm(&self) -> String {
        self.run(&format!("train data {TINY_DETECTOR} --steps 10 --val none --out start"));
        format!(
            "data {} --set train_norms=false --val none",
            TINY_DETECTOR.replace("--weights none", "--weights start")
        )
    }
}

#[test]
fn uneven_shards_with_different_image_sizes_match_a_single_rank() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.write_voc_sample("data/train/wide", [200, 40], &[("disc", [10.0, 5.0, 50.0, 35.0])]);
    test_dir.write_voc_sample("data/train/tall", [40, 200], &[("disc", [5.0, 10.0, 35.0, 50.0])]);
    let flags = test_dir.prepare_frozen_batch_norm().replace("--batch 2", "--batch 5 --set dropout=0.2");
    test_dir.assert_matches_single_rank(3, &flags);
}

#[test]
fn a_rank_with_only_background_images_matches_a_single_rank() {
    // A batch is sharded by image shape, so the second rank always has the wide image.
    let test_dir = TestDirectory::with_voc_images(1);
    test_dir.write_voc_sample("data/background", [200, 80], &[]);
    let steps = test_dir.assert_matches_single_rank(2, &test_dir.prepare_frozen_batch_norm());
    assert!(steps.iter().any(|step| step["losses"]["box"].as_f64().unwrap() > 0.0));
}

#[test]
fn batch_norm_statistics_are_synchronized() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.assert_matches_single_rank(2, &format!("data {TINY_DETECTOR} --val none"));
}

#[test]
fn a_distributed_voice_matches_a_single_rank() {
    for model in [TINY_VOICE, TINY_PARAMETRIC_VOICE] {
        TestDirectory::with_speech(&TEXTS).assert_matches_single_rank(2, &format!("data {model} --batch 4 --val none"));
    }
}

#[test]
fn all_ranks_roll_back_together_and_a_run_resumes_at_any_world_size() {
    let test_dir = TestDirectory::with_shapes();
    let flags = "--lr 30 --set optimiser=sgd --set clip_norm=none --steps 20";
    test_dir
        .run_distributed(2, &format!("train data {TINY_DETECTOR} {flags} --out run"))
        .assert_repaired("diverged", &["to step"]);
    test_dir.run("train --resume run --steps 22 --device cpu");
    test_dir.run_distributed(2, "train --resume run --steps 24");
    assert_eq!(test_dir.read_steps("run").len(), 24);
    test_dir.run_distributed(2, &format!("train data {TINY_DETECTOR} --steps 0 --out untrained"));
    run_expecting_status(1, &mut test_dir.build_distributed_command(3, "train --resume run --steps 26"))
        .assert_error("bad-setting", &["3 ranks", "--batch 3"]);
}

#[test]
fn all_ranks_skip_one_lost_image_and_stop_when_all_data_is_lost() {
    let test_dir = TestDirectory::with_shapes();
    let mut command = test_dir
        .build_distributed_command(2, &format!("train data {TINY_DETECTOR} --val none --steps 1000000 --out run"));
    let job = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    test_dir.wait_for_step("run", 1);
    std::fs::rename(test_dir.path("data/train/0000.png"), test_dir.path("0000.png")).unwrap();
    test_dir.wait_for_step("run", test_dir.read_steps("run").len() + 20);
    std::fs::rename(test_dir.path("data"), test_dir.path("unmounted")).unwrap();
    let output = job.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("error[data-lost]"));
    let checkpoint = test_dir.run("inspect run/last.safetensors --json").json();
    assert_eq!(checkpoint["description"]["step"], test_dir.read_steps("run").len());
}

#[test]
fn a_launcher_is_an_error_without_the_mpi_feature() {
    let test_dir = TestDirectory::with_voc_images(2);
    let mut command = test_dir.build_command(&format!("train data {TINY_DETECTOR} --steps 1"));
    if cfg!(feature = "mpi") {
        run_expecting_status(0, command.env("OMPI_COMM_WORLD_SIZE", "1")).assert_output_contains(&["saved"]);
    } else {
        run_expecting_status(1, command.env("OMPI_COMM_WORLD_SIZE", "2")).assert_error("ranks", &["--features mpi"]);
    }
}

#[test]
fn several_srun_tasks_without_pmi_are_refused() {
    let test_dir = TestDirectory::with_voc_images(2);
    let mut command = test_dir.build_command(&format!("train data {TINY_DETECTOR} --steps 1"));
    run_expecting_status(1, command.env("SLURM_STEP_NUM_TASKS", "4")).assert_error("ranks", &["--mpi=pmix"]);
    run_expecting_status(0, command.env("SLURM_STEP_NUM_TASKS", "1")).assert_output_contains(&["saved"]);
}

#[cfg(feature = "mpi")]
#[test]
fn killing_a_rank_ends_the_job() {
    let test_dir = TestDirectory::with_shapes();
    let mut job =
        test_dir.build_distributed_command(2, &format!("train data {TINY_DETECTOR} --steps 1000000 --out run"));
    let mut job = job.stderr(std::process::Stdio::null()).spawn().unwrap();
    test_dir.wait_for_step("run", 30);
    run_expecting_status(0, Command::new("pkill").args(["-KILL", "--newest", "--parent", &job.id().to_string()]));
    assert!(!job.wait().unwrap().success());
    let steps = test_dir.read_steps("run").len() + 5;
    test_dir.run_distributed(2, &format!("train --resume run --steps {steps}"));
    test_dir.assert_trained("run", steps);
}
