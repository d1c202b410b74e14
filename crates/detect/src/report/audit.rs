//! The page of an audit: each likely label error, in a crop of its image.

use checkrail_engine::{Rect, RgbImage, Size};
use checkrail_findings::{Result, format_count};
use checkrail_report::{Figure, Section, Stroke};

use super::thumbnail::{FALSE_COLOR_INDEX, MISSED_COLOR_INDEX, TRUE_COLOR_INDEX, create_overlay, create_thumbnail};
use crate::audit::{IssueKind, LabelIssue};
use crate::data::Sample;
use crate::inference::par_map_bounded;
use crate::structures::PixelRange;
use crate::transforms::GeometricTransform;

const MAX_SHOWN_ISSUES: usize = 300;
/// The side of a crop, as a multiple of the longer side of the issue's boxes.
const CONTEXT_FACTOR: f32 = 2.5;
/// In pixels.
const MIN_CROP_SIDE: f32 = 96.0;

/// Returns the part of `image` around `rect`, and its bounds.
fn crop_around(image: &RgbImage, rect: Rect) -> Result<(RgbImage, Rect)> {
    let side = (CONTEXT_FACTOR * rect.width().max(rect.height())).max(MIN_CROP_SIDE) as usize;
    let size = image.size().map(|image_side| image_side.min(side));
    let center = Size::from(rect.center());
    let centered_origin = center.zip_with(size, |center, side: usize| (center as usize).saturating_sub(side / 2));
    let origin =
        centered_origin.zip_with(image.size().zip_with(size, |image_side, side| image_side - side), usize::min);
    let crop = GeometricTransform::resize(image.size(), image.size())
        .with_crop(origin.map(|start| start as isize).into(), size);
    Ok((crop.apply_to_image(image)?, crop.get_crop_rect()))
}

fn create_figure(
    issue: &LabelIssue,
    number: usize,
    sample: &Sample,
    classes: &[String],
    pixel_range: PixelRange,
) -> Result<Figure> {
    let extent = issue.predicted_box.map_or(issue.rect, |rect| rect.enclosing_rect(&issue.rect));
    let (image, bounds) = crop_around(&sample.decode(pixel_range)?, extent)?;
    let create_box = |rect: Rect, color_index, stroke, label| {
        create_overlay(rect.translate([-bounds.x1, -bounds.y1]), image.size(), color_index, stroke, label)
    };
    let is_suspect = |rect: Rect| issue.kind != IssueKind::MissingLabel && rect == issue.rect;
    let neighbors =
        sample.objects.iter().filter(|object| object.rect.intersection_area(&bounds) > 0.0 && !is_suspect(object.rect));
    let neighbors =
        neighbors.map(|object| create_box(object.rect, TRUE_COLOR_INDEX, Stroke::Faint, classes[object.class].clone()));
    let label = issue.label.clone().map(|name| create_box(issue.rect, FALSE_COLOR_INDEX, Stroke::Solid, name));
    let prediction =
        issue.predicted_box.map(|rect| create_box(rect, MISSED_COLOR_INDEX, Stroke::Dashed, String::new()));
    let thumbnails = vec![create_thumbnail(&image, label.into_iter().chain(prediction).chain(neighbors))?];
    Ok(Figure { thumbnails, caption: format!("{number}. {issue}"), ..Figure::default() })
}

/// `issues` are those of `samples`, most certain first. An image that cannot be decoded is omitted.
pub fn build_audit_sections(
    issues: &[LabelIssue],
    samples: &[Sample],
    classes: &[String],
    pixel_range: PixelRange,
) -> Vec<Section> {
    let counts =
        IssueKind::ALL.map(|kind| (kind.to_string(), issues.iter().filter(|issue| issue.kind == kind).count() as f64));
    let numbered = Vec::from_iter(issues.iter().zip(1..).take(MAX_SHOWN_ISSUES));
    let figures = par_map_bounded(&numbered, |&(issue, number)| {
        create_figure(issue, number, &samples[issue.sample_index], classes, pixel_range)
    });
    let mut note = "Most certain first. Click to enlarge.".to_string();
    if issues.len() > MAX_SHOWN_ISSUES {
        note += &format!(" --json also lists the other {}.", format_count(issues.len() - MAX_SHOWN_ISSUES, "issue"));
    }
    let legend = [
        ("the suspect label", FALSE_COLOR_INDEX),
        ("the model's box", MISSED_COLOR_INDEX),
        ("other labels", TRUE_COLOR_INDEX),
    ];
    vec![
        Section::headline("Possible label errors", "", &counts.each_ref().map(|(name, count)| (name.as_str(), *count))),
        Section::figures_with_legend("Issues", &note, &legend, &Vec::from_iter(figures.flatten())),
    ]
}
