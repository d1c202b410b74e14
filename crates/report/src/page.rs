//! The HTML document and its sections.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::chart::Chart;
use crate::figure::Figure;
use crate::palette::render_legend_entry;
use crate::text::{format_number, truncate_text};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:";

/// A rendered part of the report: a title, an optional note under it, and a body. Each constructor is named for its
/// body.
#[derive(Clone, Debug)]
pub struct Section(Markup);

impl Section {
    pub(crate) fn new(title: &str, note: &str, body: Markup) -> Self {
        Self(html! { section { h2 { (title) } @if !note.is_empty() { p.note { (note) } } (body) } })
    }

    /// `text` is shown preformatted.
    pub fn text(title: &str, text: &str) -> Self {
        Self::new(title, "", html! { pre { (text) } })
    }

    pub fn charts(title: &str, note: &str, charts: &[Chart]) -> Self {
        Self::new(title, note, html! { div.row { @for chart in charts { (chart) } } })
    }

    pub fn figures(title: &str, note: &str, figures: &[Figure]) -> Self {
        Self::figures_with_legend(title, note, &[], figures)
    }

    /// `legend` has the meaning and the index of each color.
    pub fn figures_with_legend(title: &str, note: &str, legend: &[(&str, usize)], figures: &[Figure]) -> Self {
        let body = html! {
            p.note { @for &(name, color_index) in legend { (render_legend_entry(name, color_index)) } }
            div.row { @for figure in figures { (figure) } }
        };
        Self::new(title, note, body)
    }

    /// Shows each of `numbers` in large type, above its name.
    pub fn headline(title: &str, note: &str, numbers: &[(&str, f64)]) -> Self {
        let body = html! { div.row { @for (name, number) in numbers { div.number { b { (format_number(*number)) } (name) } } } };
        Self::new(title, note, body)
    }
}

/// Returns the HTML document. `status` is the line under the title.
pub fn render_page<'a>(title: &str, status: &str, sections: impl IntoIterator<Item = &'a Section>) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (truncate_text(title)) " · checkrail" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (truncate_text(title)) }
                p.status { (truncate_text(status)) }
                @for section in sections { (section.0) }
            }
        }
    };
    page.into_string()
}
