//! The registry of model families and of named models.

use std::ops::{Deref, DerefMut};

use checkrail_config::{Overrides, Setting, SettingGroup, bad_setting};
use checkrail_findings::{Result, closest_match};
use serde::{Deserialize, Serialize};

use super::anchor_free::presets::LITE;
use super::backbone::resnet::{RESNET18, RESNET50, RESNET101, RESNET152};
use super::backbone::vgg::VGG16;
use super::detr::presets::DETR_R50;
use super::faster_rcnn::presets::{C4, FPN};
use super::interface::OutChannelsFn;
use super::rf_detr::presets::{
    RF_DETR_BASE, RF_DETR_MEDIUM, RF_DETR_NANO, RF_DETR_SEG_LARGE, RF_DETR_SEG_MEDIUM, RF_DETR_SEG_NANO,
    RF_DETR_SEG_SMALL, RF_DETR_SMALL,
};
use super::ssd::presets::{BLITZNET300, BLITZNET512, SSD_MOBILENET_V1};
use super::{
    AnchorFreeConfig, BackboneConfig, BackboneSpec, DetrConfig, FasterRcnnConfig, ModelConfig, Preset, Recipe,
    RfDetrConfig, SsdConfig, WeightKeys,
};

/// Defines [`FamilyConfig`], with one variant for each `Name(Config)`.
macro_rules! register_families {
    ($($name:ident($config:ty)),+ $(,)?) => {
        /// The settings of one family. The setting `family` is the name of the variant in kebab case. It dereferences
        /// to a [`ModelConfig`].
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "family", rename_all = "kebab-case")]
        pub enum FamilyConfig {
            $($name($config)),+
        }

        impl FamilyConfig {
            /// Lists the default settings of each family.
            pub fn list_defaults() -> Vec<Self> {
                vec![$(Self::$name(<$config>::default())),+]
            }
        }

        impl SettingGroup for FamilyConfig {
            fn declarations() -> Vec<Setting> {
                let mut declarations = vec![Setting::new("family", "The model family, which `model` determines.")];
                // Families may share a key, such as `anchor_ratios`.
                for setting in [$(<$config>::declarations()),+].concat() {
                    if declarations.iter().all(|declared| declared.key != setting.key) {
                        declarations.push(setting);
                    }
                }
                declarations
            }

            fn check_ranges(&self) -> Result<()> {
                match self {
                    $(Self::$name(config) => config.check_ranges()),+
                }
            }
        }

        impl Deref for FamilyConfig {
            type Target = dyn ModelConfig;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$name(config) => config),+
                }
            }
        }

        impl DerefMut for FamilyConfig {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self {
                    $(Self::$name(config) => config),+
                }
            }
        }
    };
}

register_families! {
    FasterRcnn(FasterRcnnConfig),
    Ssd(SsdConfig),
    Detr(DetrConfig),
    RfDetr(RfDetrConfig),
    AnchorFree(AnchorFreeConfig),
}

/// The named models. Each has its published layers, anchors, sample counts, input size and augmentation.
pub const MODELS: &[ModelSpec] = &[
    ModelSpec { name: "frcnn-r18-fpn", backbone: RESNET18, ..FPN },
    ModelSpec { name: "frcnn-r50-fpn", backbone: RESNET50, ..FPN },
    ModelSpec { name: "frcnn-r101-fpn", backbone: RESNET101, ..FPN },
    ModelSpec { name: "frcnn-r50-c4", backbone: RESNET50, ..C4 },
    ModelSpec { name: "frcnn-r101-c4", backbone: RESNET101, ..C4 },
    ModelSpec { name: "frcnn-r152-c4", backbone: RESNET152, ..C4 },
    ModelSpec { name: "frcnn-vgg16", backbone: VGG16, ..C4 },
    SSD_MOBILENET_V1,
    BLITZNET300,
    BLITZNET512,
    DETR_R50,
    RF_DETR_NANO,
    RF_DETR_SMALL,
    RF_DETR_MEDIUM,
    RF_DETR_BASE,
    RF_DETR_SEG_NANO,
    RF_DETR_SEG_SMALL,
    RF_DETR_SEG_MEDIUM,
    RF_DETR_SEG_LARGE,
    LITE,
];

/// The model whose settings are fitted to the data. It has no row in [`MODELS`].
pub const AUTO_MODEL_NAME: &str = "auto";

/// The pretrained detector that `auto` becomes where it suits the data.
pub const PRETRAINED_CANDIDATE: ModelSpec = DETR_R50;

/// A row of [`MODELS`].
pub struct ModelSpec {
    pub name: &'static str,
    pub backbone: BackboneSpec,
    /// Returns the default settings. The overrides select among the model's variants.
    pub(super) build_preset: fn(BackboneConfig, &Overrides) -> Result<Preset>,
    pub recipe: Recipe,
    pub weight_keys: &'static WeightKeys,
    /// The hub name of the published detector that a run starts from by default, instead of the backbone's weights.
    pub pretrained: Option<&'static str>,
    /// A layer that identifies this model in another framework's weight file. If several rows match, the last counts.
    pub signature_layer: Option<&'static str>,
    /// Whether, in fine-tuning a checkpoint of this model, `auto` fits the input size and the limits to the new data.
    /// Otherwise the run keeps the model's name and all of the checkpoint's settings.
    pub is_refittable: bool,
}

impl ModelSpec {
    /// Returns the default settings for the backbone and the variant that `overrides` select.
    pub fn create_preset(&self, overrides: &Overrides) -> Result<Preset> {
        let backbone = overrides.resolve(BackboneConfig::from_spec(self.backbone))?.spec;
        (self.build_preset)(BackboneConfig::from_spec(backbone), overrides)
    }
}

impl Default for FamilyConfig {
    fn default() -> Self {
        Self::FasterRcnn(FasterRcnnConfig::default())
    }
}

/// Lists the values of the setting `model`.
pub fn list_model_names() -> impl Iterator<Item = &'static str> + Clone {
    [AUTO_MODEL_NAME].into_iter().chain(MODELS.iter().map(|model| model.name))
}

/// Returns the row of the model `name`, or `None` for `auto`.
pub fn find_model(name: &str) -> Result<Option<&'static ModelSpec>> {
    let model = MODELS.iter().find(|model| model.name == name);
    if model.is_none() && name != AUTO_MODEL_NAME {
        let suggestion = closest_match(name, list_model_names()).unwrap_or_default();
        let names = Vec::from_iter(list_model_names()).join(", ");
        return Err(bad_setting("model", format!("there is no model `{name}`"))
            .hint(format!("did you mean {suggestion}? The models are {names}")));
    }
    Ok(model)
}

/// Lists the weight keys of each family.
pub fn list_weight_keys() -> impl Iterator<Item = &'static WeightKeys> {
    FamilyConfig::list_defaults().into_iter().map(|family| family.get_weight_keys())
}

/// Returns the name of the model whose `signature_layer` a weight file has.
pub fn identify_model(has_layer: impl Fn(&str) -> bool) -> Option<&'static str> {
    MODELS.iter().rfind(|model| model.signature_layer.is_some_and(&has_layer)).map(|model| model.name)
}

/// Returns the number of classes, without the background, in a weight file of any family.
pub fn count_file_classes(get_out_channels: &OutChannelsFn) -> Option<usize> {
    list_weight_keys().find_map(|keys| (keys.count_classes)(get_out_channels))
}

#[cfg(test)]
mod tests {
    use checkrail_engine::Size;

    use super::*;

    #[test]
    fn models_have_their_published_anchor_counts() {
        let cases = [
            ("ssd-mobilenet-v1", false, 1917),
            ("blitznet300", false, 11_640),
            ("blitznet300", true, 45_390),
            ("blitznet512", false, 32_766),
            ("blitznet512", true, 131_070),
        ];
        for (name, stride4, expected_count) in cases {
            let model = find_model(name).unwrap().unwrap();
            let preset = model.create_preset(Overrides::default().set("stride4", stride4)).unwrap();
            let input_size = preset.input.compute_input_size(Size::new(500, 375));
            assert_eq!(preset.architecture.generate_anchors(input_size).unwrap().count, expected_count);
        }
    }

    #[test]
    fn every_preset_is_valid_and_has_the_weight_keys_of_its_row() {
        for model in MODELS {
            let architecture = model.create_preset(&Overrides::default()).unwrap().architecture;
            architecture.check().unwrap();
            assert!(std::ptr::eq(architecture.family.get_weight_keys(), model.weight_keys), "{}", model.name);
        }
    }
}
