//! The colors of classes and of chart series.

use maud::{Markup, html};

use crate::text::truncate_text;

/// Okabe and Ito's palette for color blindness, without its black and with a lighter shade of its dark blue.
const PALETTE: [[u8; 3]; 7] =
    [[230, 159, 0], [86, 180, 233], [0, 158, 115], [240, 228, 66], [204, 121, 167], [213, 94, 0], [60, 140, 220]];

/// Returns an RGB color. `index` wraps around at the end of the palette.
pub fn get_palette_color(index: usize) -> [u8; 3] {
    PALETTE[index % PALETTE.len()]
}

pub fn format_css_color(index: usize) -> String {
    let [red, green, blue] = get_palette_color(index);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

pub fn render_legend_entry(name: &str, color_index: usize) -> Markup {
    html! { span.legend { i style={ "background:" (format_css_color(color_index)) } {} (truncate_text(name)) } }
}
