//! The macro that declares a struct of settings.

/// Defines a struct, and implements [`SettingGroup`](crate::SettingGroup) for it.
///
/// A field's name is its key, and its doc comment is its description. An optional `#[setting(..)]` follows the doc
/// comment, and lists builder methods of [`Setting`](crate::Setting). One `#[serde(..)]` attribute may come last. With
/// `rename = "key"`, that is the key and the field's name is its standard term. With `flatten`, the field is a nested
/// group. If every field ends in `= value`, `Default` is implemented too.
///
/// ```
/// use checkrail_config::{SettingGroup, settings};
///
/// settings! {
///     #[derive(serde::Serialize, serde::Deserialize)]
///     pub struct OptimizerConfig {
///         /// Samples per step.
///         #[setting(range = 1..=4096)]
///         pub batch: usize = 2,
///         /// The decay of the mean squared gradient.
///         #[setting(range = 0.0..1.0)]
///         #[serde(rename = "square_decay")]
///         pub beta2: Option<f64> = None,
///     }
/// }
///
/// let error = OptimizerConfig { batch: 0, ..OptimizerConfig::default() }.check_ranges().unwrap_err();
/// assert_eq!(error.format_with_location(), "setting `batch`: must be in 1..=4096, got 0");
/// ```
#[macro_export]
macro_rules! settings {
    // Each field has a default value.
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {$(
            $(#[doc = $doc:literal])*
            $(#[setting($($options:tt)*)])?
            $(#[serde($($serde:tt)*)])?
            $field_visibility:vis $field:ident: $type:ty = $default:expr,
        )*}
    ) => {
        $crate::settings! {
            $(#[$attribute])*
            $visibility struct $name {$(
                $(#[doc = $doc])*
                $(#[setting($($options)*)])?
                $(#[serde($($serde)*)])?
                $field_visibility $field: $type,
            )*}
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default),* }
            }
        }
    };
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {$(
            $(#[doc = $doc:literal])*
            $(#[setting($($option:ident $(= $argument:expr)?),* $(,)?)])?
            $(#[serde($($serde:tt)*)])?
            $field_visibility:vis $field:ident: $type:ty,
        )*}
    ) => {
        $(#[$attribute])*
        $visibility struct $name {$(
            $(#[doc = $doc])*
            $(#[serde($($serde)*)])?
            $field_visibility $field: $type,
        )*}

        impl $crate::SettingGroup for $name {
            fn declarations() -> Vec<$crate::Setting> {
                [$($crate::settings!(
                    @declare [$($($serde)*)?] $type,
                    $crate::settings!(@new [$($($serde)*)?] $field, concat!($($doc),*))
                        $($(.$option($($argument)?))*)?
                )),*].concat()
            }

            fn check_ranges(&self) -> $crate::CheckResult {
                $($crate::settings!(
                    @check [$($($serde)*)?] [$($($option)*)?] &self.$field,
                    $crate::settings!(@new [$($($serde)*)?] $field, concat!($($doc),*))
                        $($(.$option($($argument)?))*)?
                );)*
                Ok(())
            }
        }
    };

    // The declaration of one field without its setting options, given its serde options.
    (@new [rename = $key:literal $($rest:tt)*] $field:ident, $description:expr) => {
        $crate::Setting::new($key, $description).term(stringify!($field))
    };
    (@new [$skipped:tt $($rest:tt)*] $field:ident, $description:expr) => {
        $crate::settings!(@new [$($rest)*] $field, $description)
    };
    (@new [] $field:ident, $description:expr) => { $crate::Setting::new(stringify!($field), $description) };

    // The declarations of one field, given its serde options.
    (@declare [flatten] $type:ty, $setting:expr) => { <$type as $crate::SettingGroup>::declarations() };
    (@declare [$($serde:tt)*] $type:ty, $setting:expr) => { vec![$setting] };

    // The check of one field, given its serde options and the names of its setting options. Only a field with a
    // constraint needs a numeric type.
    (@check [flatten] $options:tt $value:expr, $setting:expr) => { $crate::SettingGroup::check_ranges($value)? };
    (@check $serde:tt [] $value:expr, $setting:expr) => {};
    (@check $serde:tt [range $($rest:ident)*] $value:expr, $setting:expr) => { $setting.check_value($value)? };
    (@check $serde:tt [greater_than $($rest:ident)*] $value:expr, $setting:expr) => { $setting.check_value($value)? };
    (@check $serde:tt [one_of $($rest:ident)*] $value:expr, $setting:expr) => { $setting.check_value($value)? };
    (@check $serde:tt [$option:ident $($rest:ident)*] $value:expr, $setting:expr) => {
        $crate::settings!(@check $serde [$($rest)*] $value, $setting)
    };
}
