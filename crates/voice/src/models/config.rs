//! The hyperparameters of the models.

use checkrail_config::settings;
use serde::{Deserialize, Serialize};

settings! {
    /// The default is the published DC-TTS. The parametric model has only `channels` and `dropout`.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct ModelConfig {
        /// The dimension of the symbol embedding.
        #[setting(range = 8..=2048)]
        #[serde(rename = "embedding")]
        pub embedding_dim: usize = 128,
        /// The channels of the parametric model, or of Text2Mel's keys, values, audio encoder and audio decoder.
        #[setting(range = 8..=2048)]
        #[serde(rename = "width")]
        pub channels: usize = 256,
        /// The base channel count of SSRN.
        #[setting(range = 8..=2048)]
        #[serde(rename = "ssrn_width")]
        pub ssrn_channels: usize = 512,
        /// The channels of the three layers before SSRN's output layer. `none` is the number of frequency bins.
        #[setting(range = 8..=2048, nullable)]
        #[serde(rename = "ssrn_hidden")]
        pub ssrn_hidden_channels: Option<usize> = None,
        /// Whether the output layers have layer norm and dropout, like all others.
        pub output_norm: bool = true,
        /// The dropout probability after each layer.
        #[setting(range = 0.0..=0.9)]
        pub dropout: f32 = 0.05,
    }
}
