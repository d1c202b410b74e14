//! End-to-end tests of the `checkrail` binary, on data that each test writes. They need no network.
// The tests of signals and of full disks run on Linux alone.
#![cfg_attr(not(target_os = "linux"), allow(unused_imports))]

mod audio_containers;
mod augmentation;
mod box_validation;
mod checkpoint_formats;
mod class_lists;
mod commands;
mod conversion;
mod crowded_images;
mod data_yaml;
mod devices;
mod explain;
mod explain_data;
mod failure_reports;
mod file_accounting;
mod fine_tuning;
mod generated_datasets;
mod hub;
mod image_decoding;
mod imported_detectors;
mod instance_masks;
mod label_audit;
mod lite;
mod model_choice;
mod output_files;
mod parametric_voices;
mod pipeline_config;
mod prediction_settings;
mod ranks;
mod recovery;
mod reports;
mod runs;
mod segmentation;
mod split_leakage;
mod splits;
mod stages;
mod support;
mod teacher;
mod transcript_corruption;
mod transcripts;
mod transformers;
mod video;
mod vit_backbone;
mod voices;
