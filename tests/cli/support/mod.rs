//! Helpers that the tests share. [`TestDirectory`] has its methods in the file of their subject.

mod command;
mod directory;
mod images;
mod output;
mod run;
mod speech;
#[path = "../../../crates/detect/tests/labels/tfrecord_writer.rs"]
mod tfrecord_writer;
mod weights;

pub use command::{run_expecting_status, send_signal};
pub use directory::TestDirectory;
pub use images::{CAT_LABELS, LabeledBox, create_noise_image, format_voc_xml};
pub use output::CommandOutput;
pub use speech::{MONO_WAV, TEXTS, decode_tones, generate_text, synthesize_tones};
pub use tfrecord_writer::encode_image_record;
pub use weights::{StateDict, StoredTensor, TIMM_CONFIG};

/// Flags for a detector whose training step takes a few milliseconds.
pub const TINY_DETECTOR: &str =
    "--backbone mini --weights none --imgsz 64 --batch 2 --threads 1 --set head_width=32 --set pyramid_width=16";
/// Flags for a Faster R-CNN with the published layers, anchors and sample counts.
pub const R18_FPN: &str = "--model frcnn-r18-fpn --weights none --val none --threads 1";
/// Flags for a voice with 16 channels in every layer.
pub const TINY_PARAMETRIC_VOICE: &str = "--threads 1 --set width=16";
/// A DC-TTS, since only that has most of these settings.
pub const TINY_VOICE: &str = "--threads 1 --set embedding=16 --set width=16 --set ssrn_width=16 --set ssrn_hidden=16";
