//! Line charts and scatter plots, as inline SVG.

use std::ops::Range;

use maud::{Markup, PreEscaped, Render, html};
use plotters::prelude::*;

use crate::palette::{get_palette_color, render_legend_entry};

/// In pixels, as is the height.
const CHART_WIDTH: u32 = 590;
const CHART_HEIGHT: u32 = 320;
/// A point with a larger or non-finite coordinate is not drawn.
const MAX_COORDINATE: f64 = 1e30;

pub struct Series {
    pub name: String,
    /// `(x, y)` pairs.
    pub points: Vec<(f64, f64)>,
    /// In pixels. `None` draws a line through the points instead of markers.
    pub marker_radius: Option<u32>,
}

impl Series {
    /// A single point is drawn as a marker, since it has no line.
    pub fn line(name: impl Into<String>, points: Vec<(f64, f64)>) -> Self {
        Self { name: name.into(), marker_radius: (points.len() == 1).then_some(3), points }
    }
}

#[derive(Clone, Copy)]
pub struct Axis {
    label: &'static str,
    is_log_scale: bool,
    /// Whether the axis includes 0 and 1, whatever the data.
    includes_unit_interval: bool,
}

impl Axis {
    pub fn linear(label: &'static str) -> Self {
        Self { label, is_log_scale: false, includes_unit_interval: false }
    }

    pub fn logarithmic(label: &'static str) -> Self {
        Self { is_log_scale: true, ..Self::linear(label) }
    }

    /// A linear axis that includes 0 and 1.
    pub fn unit_interval(label: &'static str) -> Self {
        Self { includes_unit_interval: true, ..Self::linear(label) }
    }

    fn to_coordinate(self, value: f64) -> f64 {
        if self.is_log_scale { value.log10() } else { value }
    }

    /// Returns a non-empty range that covers `coordinates` with a margin.
    fn compute_range(self, coordinates: impl Iterator<Item = f64>) -> Range<f64> {
        let mut coordinates: Vec<f64> = coordinates.collect();
        if self.includes_unit_interval {
            coordinates.extend([0.0, 1.0]);
        }
        let min = coordinates.iter().copied().reduce(f64::min).unwrap_or(0.0);
        let max = coordinates.iter().copied().reduce(f64::max).unwrap_or(0.0);
        let margin = if max - min > 1e-9 * max.abs() { 0.02 * (max - min) } else { 0.1 * max.abs().max(1e-3) };
        min - margin..max + margin
    }

    /// Formats the value at `coordinate` with 4 significant digits, or with 2 on a log scale.
    fn format_tick(self, coordinate: f64) -> String {
        let scientific =
            if self.is_log_scale { format!("{:.1e}", 10_f64.powf(coordinate)) } else { format!("{coordinate:.3e}") };
        let rounded: f64 = scientific.parse().unwrap_or(coordinate);
        if rounded != 0.0 && rounded.abs() < 1e-3 { format!("{rounded:e}") } else { rounded.to_string() }
    }
}

/// The SVG contains only static text. Series names can come from the user's data, so the legend is escaped HTML.
pub struct Chart {
    x_axis: Axis,
    y_axis: Axis,
    series: Vec<Series>,
}

impl Chart {
    pub fn with_axes(x_axis: Axis, y_axis: Axis, series: Vec<Series>) -> Self {
        Self { x_axis, y_axis, series }
    }

    /// Returns the drawable points of `series` in axis coordinates.
    fn transform_points(&self, series: &Series) -> impl Iterator<Item = (f64, f64)> {
        let points = series.points.iter().map(|&(x, y)| (self.x_axis.to_coordinate(x), self.y_axis.to_coordinate(y)));
        points.filter(|(x, y)| x.abs() < MAX_COORDINATE && y.abs() < MAX_COORDINATE)
    }

    fn draw_svg(&self, svg: &mut String) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let list_points = || self.series.iter().flat_map(|series| self.transform_points(series));
        let x_range = self.x_axis.compute_range(list_points().map(|(x, _)| x));
        let y_range = self.y_axis.compute_range(list_points().map(|(_, y)| y));
        let area = SVGBackend::with_string(svg, (CHART_WIDTH, CHART_HEIGHT)).into_drawing_area();
        let mut chart = (ChartBuilder::on(&area).margin(10).x_label_area_size(42).y_label_area_size(72))
            .build_cartesian_2d(x_range, y_range)?;
        (chart.configure_mesh().x_desc(self.x_axis.label).y_desc(self.y_axis.label).label_style(("sans-serif", 15)))
            .x_labels(7)
            .y_labels(7)
            .x_label_formatter(&|&x| self.x_axis.format_tick(x))
            .y_label_formatter(&|&y| self.y_axis.format_tick(y))
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .draw()?;
        for (index, series) in self.series.iter().enumerate() {
            let [red, green, blue] = get_palette_color(index);
            let color = RGBColor(red, green, blue);
            let points = self.transform_points(series);
            match series.marker_radius {
                Some(radius) => {
                    chart.draw_series(points.map(|center| Circle::new(center, radius, color.mix(0.7).filled())))?
                }
                None => chart.draw_series(LineSeries::new(points, color.stroke_width(2)))?,
            };
        }
        area.present()
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        let mut svg = String::new();
        let result = self.draw_svg(&mut svg);
        html! {
            figure {
                @match result {
                    Ok(()) => (PreEscaped(svg)),
                    Err(error) => (error),
                }
                figcaption {
                    @for (index, series) in self.series.iter().enumerate() {
                        (render_legend_entry(&series.name, index))
                    }
                }
            }
        }
    }
}
