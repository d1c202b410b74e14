//! A self-contained HTML report. It has no scripts and no external resources, and all text is escaped.
//!
//! Every list has a maximum length, so the size of the report does not grow with the dataset.

mod chart;
mod figure;
mod page;
mod palette;
mod tables;
mod text;

pub use chart::{Axis, Chart, Series};
pub use figure::{BoxOverlay, Figure, Stroke, Thumbnail};
pub use page::{Section, render_page};
pub use palette::get_palette_color;
