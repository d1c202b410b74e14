//! Device selection. The tests run on the CPU, unless `CHECKRAIL_TEST_DEVICE` names another device.

use crate::support::{TINY_DETECTOR, TestDirectory, run_expecting_status};

#[test]
fn without_a_gpu_cuda_is_an_error_and_auto_falls_back_to_the_cpu() {
    let test_dir = TestDirectory::with_voc_images(2);
    let train_on = |status: i32, device: &str| {
        let mut command =
            test_dir.build_command(&format!("train data {TINY_DETECTOR} --steps 1 --device {device} --out run"));
        run_expecting_status(status, command.env("CUDA_VISIBLE_DEVICES", ""))
    };
    train_on(1, "cuda").assert_error("no-device", &["NVIDIA driver", "nvidia-smi"]);
    train_on(1, "cuda:x").assert_error("bad-setting", &["`device`", "auto", "cpu", "cuda:N"]);
    train_on(1, "cuda --precision int16").assert_error("no-device", &["int16", "CPU"]);
    train_on(1, "cpu --precision int16 --set instructions=scalar").assert_error("no-device", &["--precision"]);
    assert!(!test_dir.path("run").exists());
    train_on(0, "auto").assert_output_contains(&["device  cpu (", "NVIDIA driver"]);
}

#[test]
fn a_run_resumes_on_another_device() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 20 --out run"));
    test_dir.run("train --resume run --steps 40 --device cpu").assert_output_contains(&["device  cpu (", "requested"]);
    test_dir.run("train --resume run --steps 300");
    test_dir.assert_trained("run", 300);
    let scores = ["", "--device cpu"].map(|device| test_dir.run(&format!("eval run data --json {device}")).json());
    let [test_device_ap, cpu_ap] = scores.map(|scores| scores["ap50"].as_f64().unwrap());
    assert!(
        cpu_ap > 0.1 && (test_device_ap - cpu_ap).abs() < 0.05,
        "AP50 is {test_device_ap}, and {cpu_ap} on the CPU"
    );
}

#[test]
fn auto_selects_the_device_under_test() {
    let test_dir = TestDirectory::with_voc_images(2);
    let device = std::env::var("CHECKRAIL_TEST_DEVICE").unwrap_or("cpu".into());
    test_dir
        .run(&format!("train data {TINY_DETECTOR} --steps 1 --device auto --out run"))
        .assert_output_contains(&[&format!("device  {device}")]);
}
