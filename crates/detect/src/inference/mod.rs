//! Inference with a trained model: tiled prediction, masks, and export to ONNX.

mod detector;
mod export;
mod predictor;
mod segmentation;
mod settings;
mod static_export;
mod tile_export;
mod tile_merge;

pub use detector::Detector;
pub(crate) use predictor::Predictor;
pub use predictor::{DEFAULT_SCORE_THRESHOLD, Prediction, par_map_bounded};
pub use segmentation::encode_mask;
pub use settings::PredictionSettings;
pub use static_export::StaticExportOptions;
